"""Sources by row number that are made of others."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Iterable, Sequence
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from batchkit._collate._columns import Columns, Empty
from batchkit._collate._rules import Rules
from batchkit._core._checks import row_numbers, whole_number
from batchkit._core._errors import SourceError
from batchkit._core._tensors import Array

from ._epochs import pass_epoch
from ._fingerprint import digest, fingerprint
from ._recognise import by_number
from ._source import Source, gives_columns, reads_many, rotates, runs_user_code

Rows = NDArray[np.int64]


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
        wanted: dict[int, dict[int, int]] = {}
        for at, row in enumerate(rows):
            part, place = self._find(self._position(row))
            wanted.setdefault(part, {})[at] = place
        samples: list[Any] = [None] * len(rows)
        for number, places in wanted.items():
            source = self._parts[number]
            if reads_many(source):
                found = source.__getitems__(list(places.values()))
            else:
                found = [source[place] for place in places.values()]
            for at, sample in zip(places, found, strict=True):
                samples[at] = sample
        return samples

    def _find(self, row: int) -> tuple[int, int]:
        """Which source holds a row, and under which number."""
        raise NotImplementedError

    def _find_all(self, indices: ArrayLike, *more: Any) -> tuple[Rows, Rows]:
        rows = row_numbers("indices", indices, len(self)).tolist()
        found = np.array([self._find(row, *more) for row in rows], np.int64).reshape(-1, 2)
        return found[:, 0].copy(), found[:, 1].copy()

    def _rotates(self) -> bool:
        return any(map(rotates, self._parts))

    def _runs_user_code(self) -> bool:
        return any(map(runs_user_code, self._parts))

    def _fingerprint(self) -> str:
        return digest([[fingerprint(part), len(part)] for part in self._parts])


class Concat(_Combined):
    """The rows of several sources, one source after another."""

    def __init__(self, sources: Iterable[Any]) -> None:
        super().__init__(sources)
        self._count()

    def set_epoch(self, epoch: int) -> None:
        """Pass the epoch on to the sources that take one, and count their rows again."""
        super().set_epoch(epoch)
        self._count()

    def _count(self) -> None:
        self._starts = [0, *itertools.accumulate(map(len, self._parts))]

    def __len__(self) -> int:
        return self._starts[-1]

    def locate(self, indices: ArrayLike) -> tuple[Rows, Rows]:
        """For each of a batch's ``indices``: the number of its source, and its row there."""
        return self._find_all(indices)

    def _find(self, row: int) -> tuple[int, int]:
        part = bisect.bisect_right(self._starts, row) - 1
        return part, row - self._starts[part]


class Subset(_Combined):
    """The given rows of a source, in the given order: row numbers, a range, or a bool mask."""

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

    def _gives_columns(self) -> bool:
        return gives_columns(self._parts[0])

    def _lazy_columns(self, rows: Array, empty: Empty, rules: Rules | None) -> Columns:
        columns: Columns = self._parts[0]._lazy_columns(self._outer(rows), empty, rules)
        return columns

    def _fingerprint(self) -> str:
        rows = self._rows
        return digest([super()._fingerprint(), str(rows) if type(rows) is range else rows])


class Mix(_Combined):
    """Rows of several sources, evenly spread, in exactly the proportions of ``weights``.

    Each source is read in turn, and starts over when it runs out. By default there are just enough
    rows for every row of every source to appear. With ``length``, an epoch has that many, and each
    goes on in the sources where the last one stopped.
    """

    def __init__(
        self, sources: Iterable[Any], weights: Iterable[float], *, length: int | None = None
    ) -> None:
        super().__init__(sources)
        given = [float(weight) for weight in weights]
        if len(given) != len(self._parts):
            raise ValueError(f"there are {len(self._parts)} sources but {len(given)} weights.")
        if not all(0 <= weight < math.inf for weight in given) or not any(given):
            raise ValueError(f"weights must be finite, not negative and not all 0: {given}.")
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
        """Pass the epoch on to the sources that take one. With ``length``, it chooses the rows."""
        super().set_epoch(epoch)
        self._epoch = epoch

    def __len__(self) -> int:
        return self._length

    def locate(self, indices: ArrayLike, epoch: int | None = None) -> tuple[Rows, Rows]:
        """For each of a batch's ``indices``: the number of its source, and its row there.

        With ``length``, that depends on the batch's ``epoch``; by default, the last that was set.
        """
        return self._find_all(indices, epoch)

    def _find(self, row: int, epoch: int | None = None) -> tuple[int, int]:
        # Each source takes evenly spaced places among those that the earlier ones left.
        places = self._length
        epoch = (self._epoch if epoch is None else epoch) * self._goes_on
        for part, count in enumerate(self._counts):
            before = (row * count + places // 2) // places
            if ((row + 1) * count + places // 2) // places > before:
                return part, (count * epoch + before) % len(self._parts[part])
            row, places = row - before, places - count
        raise AssertionError("the counts add up to the length")

    def _rotates(self) -> bool:
        return self._goes_on or super()._rotates()

    def _fingerprint(self) -> str:
        return digest([super()._fingerprint(), self._counts, self._goes_on])
