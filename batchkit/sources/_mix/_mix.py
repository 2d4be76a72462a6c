"""``Mix``. Its arithmetic is in ``_random/_mixing.py``."""

from __future__ import annotations

import math
from collections.abc import Iterable
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from batchkit._core._checks import mixing_weights, row_numbers, true_or_false, whole_number
from batchkit._core._errors import SourceError, log
from batchkit._random import _mixing

from .._combined import Combination, Combined, Rows
from .._identity._fingerprint import digest

_LOOKED_AT = 1 << 14  # The rows of a Mix by which its pattern is judged.


class Mix(Combined):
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

    __reader__: _Mixture

    def __init__(
        self,
        sources: Iterable[Any],
        weights: Iterable[float],
        *,
        length: int | None = None,
        shuffle: bool = False,
        seed: int = 0,
    ) -> None:
        self.__reader__ = _Mixture(sources, weights, length, shuffle, seed)

    def locate(self, indices: ArrayLike, epoch: int | None = None) -> tuple[Rows, Rows]:
        """For each of a batch's ``indices``: the number of its source, and its row there.

        With ``length`` or ``shuffle``, that depends on the batch's ``epoch``; by default, the last
        that was set.
        """
        return self.__reader__.find_many(row_numbers("indices", indices, len(self)), epoch)


class _Mixture(Combination):
    """``counts`` has each part's rows in an epoch. ``goes_on`` says that a length was given."""

    def __init__(
        self, sources: Iterable[Any], weights: Any, length: int | None, shuffle: bool, seed: int
    ) -> None:
        super().__init__("Mix", sources)
        self.shuffle, self._seed = true_or_false("shuffle", shuffle), whole_number("seed", seed)
        given = mixing_weights(weights, len(self._parts), "sources")
        # 0.1 stands for a tenth and 1 / 3 for a third, not for the floats nearest to them.
        ratios = [Fraction(weight / max(given)).limit_denominator(10**9) for weight in given]
        shares = [ratio / sum(ratios) for ratio in ratios]
        for number, (part, share) in enumerate(zip(self._parts, shares)):
            if share and not len(part):
                raise SourceError(f"source {number} of Mix is empty.\nGive it the weight 0.")
        self.goes_on = length is not None
        if length is None:
            length = max(
                math.ceil(len(p) / share) for p, share in zip(self._parts, shares) if share
            )
            period = math.lcm(*(share.denominator for share in shares))
            length += -length % period if period <= max(length, 1000) else 0
        self.length = whole_number("length", length, 1)
        exact = [share * self.length for share in shares]
        self.counts = [math.floor(count) for count in exact]
        by_remainder = sorted(range(len(exact)), key=lambda part: -(exact[part] % 1))
        for part in by_remainder[: self.length - sum(self.counts)]:
            self.counts[part] += 1
        self._epoch = 0

    def set_epoch(self, epoch: int) -> None:
        super().set_epoch(epoch)
        self._epoch = epoch

    def find(self, row: int) -> tuple[int, int]:
        if self.shuffle:
            return super().find(row)
        # `_mixing.evenly` for one row, where numpy would take many times as long.
        places, epoch = self.length, self._epoch * self.goes_on
        for part, count in enumerate(self.counts):
            before = (row * count + places // 2) // places
            if ((row + 1) * count + places // 2) // places > before:
                return part, (count * epoch + before) % len(self._parts[part])
            row, places = row - before, places - count
        raise AssertionError("the counts add up to the length")

    def find_many(self, rows: Rows, epoch: int | None = None) -> tuple[Rows, Rows]:
        epoch = self._epoch if epoch is None else int(epoch)
        if self.shuffle:
            parts, turns = _mixing.scattered(rows, self.counts, self._seed, epoch)
        else:
            parts, turns = _mixing.evenly(rows, self.counts)
        # For each source: its length, and the cycle and place at which this epoch starts in it.
        starts = []
        for part, count in zip(self._parts, self.counts):
            length = len(part) if count else 1
            cycle, place = divmod(count * epoch * self.goes_on, length)
            starts.append((length, cycle % 2**62, place))
        lengths, first_cycles, first_places = np.array(starts, np.int64).T[:, parts]
        cycles, places = np.divmod(first_places + turns, lengths)
        if self.shuffle:
            # With no length, every epoch starts each source anew, so that it holds all their rows.
            key = (self._seed,) if self.goes_on else (self._seed, epoch)
            places = _mixing.shuffled(places, lengths, parts, first_cycles + cycles, *key)
        return parts, places

    def partly_read(self) -> tuple[int, int, int] | None:
        """The first source of which an epoch holds only a stretch of neighbouring rows.

        It gives the rows in that stretch, the source's length and the source's number.
        """
        for number, (part, count) in enumerate(zip(self._parts, self.counts)):
            if self.goes_on and 0 < count < len(part):
                return count, len(part), number
        return None

    @property
    def rotates(self) -> bool:
        return self.goes_on or self.shuffle or super().rotates

    def identity(self) -> str:
        seed = [self._seed] if self.shuffle else []
        return digest([super().identity(), self.counts, self.goes_on, *seed])


def warn_of_mixes(source: Any, *, shuffled: bool, world_size: int) -> None:
    """Warn where a loader's own order, shuffled or not, undoes the mixing of a ``Mix``."""
    if not isinstance(source, Combined):
        return
    if shuffled:
        for part in source.__reader__.parts:
            warn_of_mixes(part, shuffled=True, world_size=world_size)
    if not isinstance(source, Mix) or (mix := source.__reader__).shuffle:
        return
    if shuffled:
        if stretch := mix.partly_read():
            log.warning(
                "Each epoch of this Mix holds %d neighbouring rows of the %d in its source %d, "
                "and the loader shuffles only those. If that source is sorted, an epoch sees a "
                "narrow part of it. Pass Mix(shuffle=True) to draw from all of it.",
                *stretch,
            )
    elif world_size > 1:
        rows = np.arange(min(len(source), _LOOKED_AT), dtype=np.int64)
        seen = np.zeros((len(mix.parts), world_size), np.int64)
        np.add.at(seen, (_mixing.evenly(rows, mix.counts)[0], rows % world_size), 1)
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
