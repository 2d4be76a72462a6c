"""Sources by row number that are made of others."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from batchkit._collate._columns import Columns, Empty, take_rows
from batchkit._collate._rules import Rules, see_only_numbers
from batchkit._core._checks import mixing_weights, row_numbers, true_or_false, whole_number
from batchkit._core._errors import SourceError, log
from batchkit._core._tensors import Array
from batchkit._memory._arena import SCRATCH
from batchkit._random import _mixing

from ._epochs import heeds_epoch, pass_epoch
from ._fixed import is_fixed
from ._identity._fingerprint import digest, fingerprint
from ._identity._survey import surveying
from ._recognise import by_number
from ._source import (
    Source,
    announcer,
    gives_columns,
    positions,
    reads_many,
    rotates,
    runs_user_code,
    whence,
)

Rows = NDArray[np.int64]

_LOOKED_AT = 1 << 14  # The rows of a Mix by which its pattern is judged.


class _Combined(Source):
    def __init__(self, sources: Iterable[Any]) -> None:
        name = type(self).__name__
        if not isinstance(sources, (list, tuple)) and hasattr(sources, "__getitem__"):
            raise TypeError(f"{name} takes a list of sources, not one {type(sources).__name__}.")
        self._parts = [by_number(source) for source in sources]
        if not self._parts:
            raise ValueError(f"{name} needs at least one source.")
        for number, part in enumerate(self._parts):
            if part is None:
                raise SourceError(
                    f"{name} reads rows by number, and its source {number} is a stream.\n"
                    "Wrap it in bk.sources.Cached, or join streams with bk.sources.Interleave "
                    "(at_once=1 gives one after another)."
                )

    def set_epoch(self, epoch: int) -> None:
        """Pass the epoch on to the sources that take one."""
        for part in self._parts:
            pass_epoch(part, epoch)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(rows={len(self)})"

    def __getitem__(self, row: int) -> Any:
        part, place = self._find(self._position(row))
        return self._parts[part][place]

    def __getitems__(self, rows: Sequence[int]) -> list[Any]:
        samples: list[Any] = [None] * len(rows)
        for source, at, places in self._by_source(positions(self, rows)):
            if reads_many(source):
                found = source.__getitems__(places.tolist())
            else:
                found = [source[place] for place in places.tolist()]
            for number, sample in zip(at.tolist(), found, strict=True):
                samples[number] = sample
        return samples

    def _find(self, row: int) -> tuple[int, int]:
        """Which source holds a row, and under which number."""
        parts, places = self._find_many(np.array([row], np.int64))
        return parts.item(), places.item()

    def _find_many(self, rows: Rows) -> tuple[Rows, Rows]:
        """As ``_find``, for rows that are known to exist."""
        raise NotImplementedError

    def _by_source(self, rows: Rows) -> Iterator[tuple[Any, Rows, Rows]]:
        """Each source that holds some of ``rows``, their places among them, and its own numbers."""
        parts, places = self._find_many(rows)
        # In the order of their first rows, which decides the draws of sources that use `random`.
        for part in dict.fromkeys(parts.tolist()):
            at = (parts == part).nonzero()[0]
            yield self._parts[part], at, places[at]

    def _whence(self, row: int) -> str | None:
        part, place = self._find(row)
        return whence(self._parts[part], place)

    def _expect(self, rows: Rows) -> None:
        """Tell the sources that fetch files which of their rows come next. No rows end that."""
        hearing = [part for part in self._parts if announcer(part) is not None]
        if not len(rows):
            for part in hearing:
                part._expect(rows)
        elif hearing:
            known = set(map(id, hearing))
            for part, _, own in self._by_source(rows):
                if id(part) in known:
                    part._expect(own)

    def _gives_columns(self) -> bool:
        return all(map(gives_columns, self._parts))

    def _lazy_columns(self, rows: Array, empty: Empty, rules: Rules | None) -> Columns:
        inner: Rules | None = {} if see_only_numbers(rules) else None
        which, places = np.empty(len(rows), np.int64), np.empty(len(rows), np.int64)
        blocks = []
        for number, (source, at, own) in enumerate(self._by_source(rows)):
            blocks.append(source._lazy_columns(own, SCRATCH.empty, inner))
            which[at], places[at] = number, np.arange(len(at))
        return take_rows(blocks, which, places)

    def _heeds_epoch(self) -> bool:
        return any(map(heeds_epoch, self._parts))

    def _rotates(self) -> bool:
        return any(map(rotates, self._parts))

    def _runs_user_code(self) -> bool:
        return any(map(runs_user_code, self._parts))

    def _fingerprint(self) -> str:
        return digest([[fingerprint(part), len(part)] for part in self._parts])

    def _is_fixed(self) -> bool:
        return all(map(is_fixed, self._parts))


class Concat(_Combined):
    """The rows of several sources, one source after another.

    >>> import batchkit as bk
    >>> list(bk.sources.Concat([["a", "b"], ["c"]]))
    ['a', 'b', 'c']
    """

    def __init__(self, sources: Iterable[Any]) -> None:
        super().__init__(sources)
        self._count()

    def set_epoch(self, epoch: int) -> None:
        """Pass the epoch on to the sources that take one, and count their rows again."""
        super().set_epoch(epoch)
        self._count()

    def _count(self) -> None:
        self._starts = [0, *itertools.accumulate(map(len, self._parts))]
        self._first_rows = np.array(self._starts, np.int64)

    def __len__(self) -> int:
        return self._starts[-1]

    def locate(self, indices: ArrayLike) -> tuple[Rows, Rows]:
        """For each of a batch's ``indices``: the number of its source, and its row there."""
        return self._find_many(row_numbers("indices", indices, len(self)))

    def _find(self, row: int) -> tuple[int, int]:
        part = bisect.bisect_right(self._starts, row) - 1
        return part, row - self._starts[part]

    def _find_many(self, rows: Rows) -> tuple[Rows, Rows]:
        parts = self._first_rows.searchsorted(rows, "right").astype(np.int64, copy=False) - 1
        return parts, rows - self._first_rows[parts]


class Subset(_Combined):
    """The given rows of a source, in the given order: row numbers, a range, or a bool mask.

    >>> import batchkit as bk
    >>> list(bk.sources.Subset(["a", "b", "c"], [2, 0]))
    ['c', 'a']
    """

    def __init__(self, source: Any, indices: ArrayLike | range) -> None:
        super().__init__([source])
        length = len(self._parts[0])
        self._rows: Any
        if isinstance(indices, range):
            row_numbers("indices", [*indices[:1], *indices[-1:]], length)
            self._rows = indices
        elif (mask := np.asarray(indices)).dtype == bool:
            if mask.shape != (length,):
                raise SourceError(f"the mask has shape {mask.shape}; the source has {length} rows.")
            self._rows = np.flatnonzero(mask)
        else:
            self._rows = row_numbers("indices", mask, length)

    def __len__(self) -> int:
        return len(self._rows)

    def locate(self, indices: ArrayLike) -> Rows:
        """For each of a batch's ``indices``, its row in the whole source."""
        return self._outer(row_numbers("indices", indices, len(self)))

    def _outer(self, rows: Array) -> Rows:
        chosen = self._rows
        outer: Rows = chosen.start + rows * chosen.step if type(chosen) is range else chosen[rows]
        return outer

    def _find(self, row: int) -> tuple[int, int]:
        return 0, int(self._rows[row])

    def _find_many(self, rows: Rows) -> tuple[Rows, Rows]:
        return np.zeros_like(rows), self._outer(rows)

    def _lazy_columns(self, rows: Array, empty: Empty, rules: Rules | None) -> Columns:
        columns: Columns = self._parts[0]._lazy_columns(self._outer(rows), empty, rules)
        return columns

    def _fingerprint(self) -> str:
        rows = self._rows
        with surveying() as survey:
            chosen = str(rows) if type(rows) is range else survey.indices(rows)
            return digest([super()._fingerprint(), chosen])


class Mix(_Combined):
    """Rows of several sources, evenly spread, in exactly the proportions of ``weights``.

    Each source is read in turn, and starts over when it runs out. By default there are just enough
    rows for every row of every source to appear. With ``length``, an epoch has that many, and each
    goes on in the sources where the last one stopped.

    With ``shuffle``, each source is read in a new order each time that it starts over, and the
    sources take turns in no fixed pattern. ``seed`` chooses these orders.

    >>> import batchkit as bk
    >>> list(bk.sources.Mix([["a", "b", "c", "d"], ["z"]], weights=[2, 1]))
    ['a', 'z', 'b', 'c', 'z', 'd']
    """

    def __init__(
        self,
        sources: Iterable[Any],
        weights: Iterable[float],
        *,
        length: int | None = None,
        shuffle: bool = False,
        seed: int = 0,
    ) -> None:
        super().__init__(sources)
        self._shuffle, self._seed = true_or_false("shuffle", shuffle), whole_number("seed", seed)
        given = mixing_weights(weights, len(self._parts), "sources")
        # 0.1 stands for a tenth and 1 / 3 for a third, not for the floats nearest to them.
        ratios = [Fraction(weight / max(given)).limit_denominator(10**9) for weight in given]
        shares = [ratio / sum(ratios) for ratio in ratios]
        for number, (part, share) in enumerate(zip(self._parts, shares)):
            if share and not len(part):
                raise SourceError(f"source {number} of Mix is empty.\nGive it the weight 0.")
        self._goes_on = length is not None
        if length is None:
            length = max(
                math.ceil(len(p) / share) for p, share in zip(self._parts, shares) if share
            )
            period = math.lcm(*(share.denominator for share in shares))
            length += -length % period if period <= max(length, 1000) else 0
        self._length = whole_number("length", length, 1)
        exact = [share * self._length for share in shares]
        self._counts = [math.floor(count) for count in exact]
        by_remainder = sorted(range(len(exact)), key=lambda part: -(exact[part] % 1))
        for part in by_remainder[: self._length - sum(self._counts)]:
            self._counts[part] += 1
        self._epoch = 0

    def set_epoch(self, epoch: int) -> None:
        """Pass the epoch on to the sources that take one. It also chooses the Mix's own rows."""
        super().set_epoch(epoch)
        self._epoch = epoch

    def __len__(self) -> int:
        return self._length

    def locate(self, indices: ArrayLike, epoch: int | None = None) -> tuple[Rows, Rows]:
        """For each of a batch's ``indices``: the number of its source, and its row there.

        With ``length`` or ``shuffle``, that depends on the batch's ``epoch``; by default, the last
        that was set.
        """
        return self._find_many(row_numbers("indices", indices, len(self)), epoch)

    def _find(self, row: int) -> tuple[int, int]:
        if self._shuffle:
            return super()._find(row)
        # `_mixing.evenly` for one row, where numpy would take many times as long.
        places, epoch = self._length, self._epoch * self._goes_on
        for part, count in enumerate(self._counts):
            before = (row * count + places // 2) // places
            if ((row + 1) * count + places // 2) // places > before:
                return part, (count * epoch + before) % len(self._parts[part])
            row, places = row - before, places - count
        raise AssertionError("the counts add up to the length")

    def _find_many(self, rows: Rows, epoch: int | None = None) -> tuple[Rows, Rows]:
        epoch = self._epoch if epoch is None else int(epoch)
        if self._shuffle:
            parts, turns = _mixing.scattered(rows, self._counts, self._seed, epoch)
        else:
            parts, turns = _mixing.evenly(rows, self._counts)
        # For each source: its length, and the cycle and place at which this epoch starts in it.
        starts = []
        for part, count in zip(self._parts, self._counts):
            length = len(part) if count else 1
            cycle, place = divmod(count * epoch * self._goes_on, length)
            starts.append((length, cycle % 2**62, place))
        lengths, first_cycles, first_places = np.array(starts, np.int64).T[:, parts]
        cycles, places = np.divmod(first_places + turns, lengths)
        if self._shuffle:
            # With no length, every epoch starts each source anew, so that it holds all their rows.
            key = (self._seed,) if self._goes_on else (self._seed, epoch)
            places = _mixing.shuffled(places, lengths, parts, first_cycles + cycles, *key)
        return parts, places

    def _partly_read(self) -> tuple[int, int, int] | None:
        """The first source of which an epoch holds only a stretch of neighbouring rows.

        It gives the rows in that stretch, the source's length and the source's number.
        """
        for number, (part, count) in enumerate(zip(self._parts, self._counts)):
            if self._goes_on and 0 < count < len(part):
                return count, len(part), number
        return None

    def _rotates(self) -> bool:
        return self._goes_on or self._shuffle or super()._rotates()

    def _fingerprint(self) -> str:
        seed = [self._seed] if self._shuffle else []
        return digest([super()._fingerprint(), self._counts, self._goes_on, *seed])


def warn_of_mixes(source: Any, *, shuffled: bool, world_size: int) -> None:
    """Warn where a loader's own order, shuffled or not, undoes the mixing of a ``Mix``."""
    if not isinstance(source, _Combined):
        return
    if shuffled:
        for part in source._parts:
            warn_of_mixes(part, shuffled=True, world_size=world_size)
    if not isinstance(source, Mix) or source._shuffle:
        return
    if shuffled:
        if stretch := source._partly_read():
            log.warning(
                "Each epoch of this Mix holds %d neighbouring rows of the %d in its source %d, "
                "and the loader shuffles only those. If that source is sorted, an epoch sees a "
                "narrow part of it. Pass Mix(shuffle=True) to draw from all of it.",
                *stretch,
            )
    elif world_size > 1:
        rows = np.arange(min(len(source), _LOOKED_AT), dtype=np.int64)
        seen = np.zeros((len(source._parts), world_size), np.int64)
        np.add.at(seen, (_mixing.evenly(rows, source._counts)[0], rows % world_size), 1)
        # A source with fewer rows than there are ranks cannot reach them all in any order.
        missed = np.argwhere((seen == 0) & (seen.sum(1, keepdims=True) >= world_size))
        if len(missed):
            log.warning(
                "This Mix takes its sources in a pattern that is in step with the %d ranks, so "
                "that rank %d gets no row of source %d. Pass Mix(shuffle=True), or give the loader "
                "shuffle=True.",
                world_size,
                missed[0][1],
                missed[0][0],
            )
