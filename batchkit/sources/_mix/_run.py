"""``Run``: the rows of a ``Mix`` through all its epochs, as one loader reads it.

A run is a first phase and its changes. Each is one ``Leg``, whose sources go on where the leg
before left them. Where the first phase has the same whole counts in every epoch, each of its epochs
is a leg of its own, which is the order that the first release had.
"""

from __future__ import annotations

import bisect
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from batchkit._core._errors import SourceError
from batchkit._core._tensors import Array
from batchkit._random._mixing import hashed, source_keys
from batchkit._random._turns import Cursors, Pattern, Tree

from ._leg import Dealt, FileOrders, Leg
from ._shares import in_a_period

LONGEST_RUN = 1 << 62
_LONGEST_CHAIN = 16
_AHEAD = 1 << 14  # Rows by file are worked out this many at a time, as numpy is slow with few.


class Phase(NamedTuple):
    start: int
    weights: list[float]  # As they were given, for the sources that it knows.
    shares: list[int]
    excluded: Mapping[int, Array]  # The sorted rows of each source, with those of earlier phases.


class Recipe(NamedTuple):
    """What the user has said."""

    phases: Sequence[Phase]
    length: int
    counts: list[int]  # Each source's rows in an epoch of the first phase, rounded.
    goes_on: bool  # Whether a length was given.
    shuffle: bool | None  # None if it was left out.
    seed: int | None
    still: bool = False  # Whether every epoch is epoch 0, whatever the loader's seed.


@dataclass(eq=False)
class Run:
    recipe: Recipe
    lengths: Array
    # The sources whose rows change with the epoch. Each is told its cycle in place of the epoch.
    inner: Mapping[int, Recipe | None]  # With the recipe of one that is itself a Mix.
    loaders_seed: int
    former: bool  # Whether the first phase is as the first release had it, right or not.
    by_file: FileOrders | None

    def __post_init__(self) -> None:
        recipe, first = self.recipe, self.recipe.phases[0]
        self.starts = [phase.start for phase in recipe.phases]
        takes_seed = not (self.former or recipe.still)
        self.seed = self.loaders_seed * takes_seed if recipe.seed is None else recipe.seed
        self.shuffles = bool(recipe.shuffle) if self.former else recipe.shuffle is not False
        exact = not recipe.length % sum(first.shares)
        self.by_epoch = self.former or exact or not recipe.goes_on
        in_step = all(recipe.counts[p : p + 1] in ([], [0], [self.lengths[p]]) for p in self.inner)
        is_short = len(first.shares) <= _LONGEST_CHAIN
        in_step &= not (self.inner and self.by_file is not None)
        is_given = recipe.shuffle is not None and self.by_epoch and in_step
        # Whether the first phase is, to the byte, that of the first release.
        self.as_released = (
            self.former or is_given or (is_short and self.by_epoch and not self.inner)
        )
        self._tree = functools.cache(self._plant)
        self._phase = functools.cache(self._begin_phase)
        self._epoch = functools.lru_cache(4)(self._begin_epoch)
        self._ahead = functools.lru_cache(2)(self._work_ahead)

    def __reduce__(self) -> tuple[Callable[..., Run], tuple[Any, ...]]:
        own = self.recipe, self.lengths, self.inner, self.loaders_seed, self.former, self.by_file
        return Run, own

    def is_in_turn(self, epoch: int) -> bool:
        """Whether an epoch is ``evenly`` of the counts, with each source's rows as they lie."""
        is_first = bisect.bisect_right(self.starts, epoch * self.recipe.length) == 1
        return is_first and self.as_released and not self.shuffles

    def is_read_in_turn(self, part: int) -> bool:
        """Whether a source is a Mix that is never permuted, so that it can change at any row."""
        inner = self.inner.get(part)
        is_mixed = not self.shuffles or (inner is not None and inner.shuffle is not False)
        return inner is not None and is_mixed and not self.as_released

    def _plant(self, number: int) -> Tree:
        shares = self.recipe.phases[number].shares
        counts = self.recipe.counts if self.by_epoch and not number else in_a_period(shares)
        counts = counts + [0] * (len(self.lengths) - len(counts))
        scatters = self.recipe.shuffle is not False if number else self.shuffles
        return Tree(counts, scatters=scatters, chain=self.as_released and not number)

    def _leg(self, number: int, start: int, key: tuple[int | str, ...], at: Cursors) -> Leg:
        tree = self._tree(number)
        # Rows that lie in turn, as in the first release, are permuted by the loader's ByFile.
        by_file = self.by_file if number or self.shuffles or not self.as_released else None
        permutes = tree.scatters or by_file is not None
        shuffles = np.full(len(self.lengths), permutes, np.int64)
        shuffles[[part for part in self.inner if self.is_read_in_turn(part)]] = 0
        if self.by_file is not None:
            shuffles[list(self.inner)] = 0
        floors = np.where(shuffles > at.shuffles, at.places, at.floors)
        at = at._replace(shuffles=shuffles, floors=floors)
        excluded = self.recipe.phases[number].excluded
        return Leg(start, Pattern(tree, *key), at, excluded, by_file or {})

    def _begin_epoch(self, epoch: int) -> Leg:
        recipe, lengths = self.recipe, np.maximum(self.lengths, 1)
        if not self.by_epoch and epoch:
            return self._epoch(0)
        counts = recipe.counts + [0] * (len(lengths) - len(recipe.counts))
        # Without a length, every epoch starts each source anew, so that it holds all their rows.
        taken = [
            count * epoch if self._goes_on(part) else -(-count // length) * length * epoch
            for part, (count, length) in enumerate(zip(counts, lengths.tolist()))
        ]
        pairs = [divmod(rows, length) for rows, length in zip(taken, lengths.tolist())]
        cycles = np.array([cycle % LONGEST_RUN for cycle, _ in pairs], np.int64)
        places, parts = np.array([place for _, place in pairs], np.int64), np.arange(len(lengths))
        bases = source_keys(parts, self.seed)
        if not recipe.goes_on:
            bases = source_keys(parts, self.seed, epoch) - cycles.view(np.uint64)
        keys = hashed(bases + cycles.view(np.uint64))
        at = Cursors(
            lengths, cycles, places, np.ones_like(parts), np.zeros_like(parts), keys, bases
        )
        return self._leg(0, epoch * recipe.length, (self.seed, epoch), at)

    def _goes_on(self, part: int) -> bool:
        inner = None if self.as_released else self.inner.get(part)
        return self.recipe.goes_on or (inner is not None and inner.goes_on)

    def _begin_phase(self, number: int) -> Leg:
        for earlier in range(1, number):  # In order, so that a long history needs no deep stack.
            self._phase(earlier)
        start = self.starts[number]
        before = self._phase(number - 1) if number > 1 else self._epoch(self._epoch_before(start))
        bases = source_keys(np.arange(len(self.lengths)), self.seed)
        at = before.cursors_at(start)._replace(bases=bases)
        return self._leg(number, start, (self.seed, "then", start), at)

    def _epoch_before(self, row: int) -> int:
        return max(row - 1, 0) // self.recipe.length

    def legs(self, start: int, stop: int) -> Iterator[tuple[Leg, int, int]]:
        """The legs of these rows of the run, each with its share of them."""
        length = self.recipe.length
        while start < stop:
            number = bisect.bisect_right(self.starts, start) - 1
            end = min([stop, *self.starts[number + 1 : number + 2]])
            if self.by_epoch and not number:
                end = min(end, start - start % length + length)
            elif end > LONGEST_RUN:
                raise SourceError(
                    f"epoch {start // length} lies beyond the {LONGEST_RUN} rows that a Mix can "
                    "count.\nChoose an earlier epoch."
                )
            yield self._phase(number) if number else self._epoch(start // length), start, end
            start = end

    def dealer(self, epoch: int, *, only_turns: bool) -> Callable[[Array, int], Dealt]:
        """What gives the source, turn, cycle and row of indices, from the epoch's first row.

        ``only_turns`` saves the work of ``ByFile``'s orders, and so gives wrong rows for those.
        """
        first = epoch * self.recipe.length
        legs = list(self.legs(first, first + self.recipe.length))
        if only_turns:
            return functools.partial(_deal, legs, only_turns=True)
        if self.by_file and not self.is_in_turn(epoch):
            return self._deal_by_file
        return legs[0][0].deal if len(legs) == 1 else functools.partial(_deal, legs)

    def _deal_by_file(self, rows: Array, first: int) -> Dealt:
        length, low = self.recipe.length, rows.min(initial=self.recipe.length).item()
        low -= low % _AHEAD
        if not len(rows) or rows.max() >= low + 2 * _AHEAD:
            return _deal(list(self.legs(first, first + length)), rows, first)
        parts, turns, cycles, found = self._ahead(first, low)[:, rows - low]
        return parts, turns, cycles, found

    def _work_ahead(self, first: int, low: int) -> Array:
        high = min(low + 2 * _AHEAD, self.recipe.length)
        legs = list(self.legs(first + low, first + high))
        return np.stack(_deal(legs, np.arange(low, high, dtype=np.int64), first))

    def cursors_at(self, row: int) -> Cursors:
        ((leg, _, _),) = self.legs(max(row, 1) - 1, max(row, 1))
        return leg.cursors_at(row)

    def used(self, row: int) -> list[float]:
        at, counts = self.cursors_at(row), self.recipe.counts
        passes: list[float] = (at.cycles + at.places / at.lengths).tolist()
        # A cycle that was cut short by the end of an epoch counts for what it gave.
        epochs = self._epoch_before(min([row, *self.starts[1:2]]))
        for part, (count, length) in enumerate(zip(counts, at.lengths.tolist())):
            if not self._goes_on(part):
                passes[part] -= epochs * (-count % length) / length
        return passes


def _deal(
    legs: Sequence[tuple[Leg, int, int]], rows: Array, first: int, only_turns: bool = False
) -> Dealt:
    if len(rows):
        low, high = first + rows.item(rows.argmin()), first + rows.item(rows.argmax())
        legs = [entry for entry in legs if entry[1] <= high and low < entry[2]]
    if len(legs) == 1:
        return legs[0][0].deal(rows, first, only_turns)
    dealt = np.empty((4, len(rows)), np.int64)
    for leg, start, stop in legs:
        own = (rows >= start - first) & (rows < stop - first)
        dealt[:, own] = leg.deal(rows[own], first, only_turns)
    return dealt[0], dealt[1], dealt[2], dealt[3]
