"""``Leg``: a stretch of a ``Mix``'s run with one pattern and one set of excluded rows.

A source is read in cycles, each of which is an order of all its rows. Its cursor counts places in
that order, those of excluded rows too, so that leaving rows out moves no other.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple, Protocol, TypeAlias

import numpy as np

from batchkit._core._tensors import Array
from batchkit._random._mixing import hashed
from batchkit._random._turns import Cursors, Pattern, dealer, permute

Dealt: TypeAlias = tuple[Array, Array, Array, Array]  # Sources, turns, cycles and rows.
_NONE = np.empty(0, np.int64)


class RowOrder(Protocol):
    def __call__(self, places: Array, /, *, backwards: bool = False) -> Array: ...


# For sources that are read by file: from a floor and a key, the order of the rows from there on.
FileOrders: TypeAlias = Mapping[int, Callable[[int, int], RowOrder]]


class _Cycle(NamedTuple):
    order: RowOrder  # Of the rows from the floor on.
    floor: int
    gaps: Array  # The sorted places of the excluded rows among those.
    steps: Array  # For each gap, how many places before it are no gaps.


class Leg:
    """``start`` is the row of the run at which the pattern starts and the cursors stand."""

    def __init__(
        self,
        start: int,
        pattern: Pattern,
        cursors: Cursors,
        excluded: Mapping[int, Array],
        by_file: FileOrders,
    ) -> None:
        self.start, self.pattern, self.cursors = start, pattern, cursors
        self._excluded, self._by_file = excluded, by_file
        self._dealer = dealer(pattern, cursors)
        self._special = {*excluded, *by_file}
        self._cycle = functools.lru_cache(3 * len(self._special) + 1)(self._lay_out)

    def deal(self, rows: Array, first: int, only_turns: bool = False) -> Dealt:
        """For the rows of the run that lie so far after ``first``."""
        dealt = self._dealer(rows, first - self.start)
        if self._special and not only_turns:
            parts, turns, cycles, found = dealt
            for part in self._special.intersection(parts.tolist()):
                own = (parts == part).nonzero()[0]
                cycles[own], found[own] = self._rows(part, turns[own])
        return dealt

    def _lay_out(self, part: int, cycle: int) -> _Cycle:
        at, floor = self.cursors, 0
        key = hashed(at.bases[part : part + 1] + np.uint64(cycle)).item()
        if cycle == at.cycles[part]:
            floor, key = at.floors.item(part), at.keys.item(part)
        order: RowOrder = _in_turn
        if part in self._by_file:
            order = self._by_file[part](floor, key)
        elif at.shuffles[part]:
            order = functools.partial(permute, length=at.lengths.item(part) - floor, key=key)
        rows = self._excluded.get(part, _NONE)
        gaps = np.sort(floor + order(rows[rows >= floor] - floor, backwards=True))
        return _Cycle(order, floor, gaps, gaps - np.arange(len(gaps)))

    def _kept(self, part: int) -> tuple[int, int]:
        """How many rows a cycle gives, and how many of those lie before the cursor."""
        at, gone = self.cursors, len(self._excluded.get(part, _NONE))
        gaps, place = self._cycle(part, at.cycles.item(part)).gaps, at.places.item(part)
        return at.lengths.item(part) - gone, place - gone + len(gaps) - int(
            gaps.searchsorted(place)
        )

    def _places(self, part: int, turns: Array) -> Iterator[tuple[int, Array, Array]]:
        """Each cycle that holds some of these turns, which ones, and their places in it."""
        each, passed = self._kept(part)
        later, ranks = np.divmod(turns + passed, each)
        for number in set(later.tolist()):
            cycle, own = self.cursors.cycles.item(part) + number, later == number
            _, _, gaps, steps = self._cycle(part, cycle)
            # Rows that are excluded below the floor come before all that is left of the cycle.
            places = ranks[own] + (self.cursors.lengths.item(part) - each - len(gaps))
            yield cycle, own, places + steps.searchsorted(places, "right")

    def _rows(self, part: int, turns: Array) -> tuple[Array, Array]:
        cycles, rows = np.empty_like(turns), np.empty_like(turns)
        for cycle, own, places in self._places(part, turns):
            order, floor, _, _ = self._cycle(part, cycle)
            cycles[own], rows[own] = cycle, floor + order(places - floor)
        return cycles, rows

    def cursors_at(self, row: int) -> Cursors:
        """Where the sources stand before a row of the run."""
        at, turns = self.cursors, self.pattern.before(row - self.start)
        later, places = np.divmod(at.places + turns, at.lengths)
        cycles = at.cycles + later
        for part in self._excluded:
            if turns[part]:
                ((cycle, _, last),) = self._places(part, turns[part : part + 1] - 1)
                cycles[part], places[part] = divmod(last.item() + 1, at.lengths.item(part))
                cycles[part] += cycle
        same = cycles == at.cycles
        keys = np.where(same, at.keys, hashed(at.bases + cycles.view(np.uint64)))
        return at._replace(cycles=cycles, places=places, floors=at.floors * same, keys=keys)

    def find(self, part: int, rows: Array, start: int, stop: int, *, of_run: bool) -> Array:
        """Where a source's rows are from ``start`` to ``stop``, counted from the leg's start.

        ``of_run`` says that its rows are counted through all its cycles.
        """
        low, high = (self.pattern.before(row - self.start).item(part) for row in (start, stop))
        if low == high:
            return _NONE
        length, (each, passed) = self.cursors.lengths.item(part), self._kept(part)
        rows, found = np.setdiff1d(rows, self._excluded.get(part, _NONE)), []
        for later in range((low + passed) // each, (high - 1 + passed) // each + 1):
            cycle = self.cursors.cycles.item(part) + later
            order, floor, gaps, _ = self._cycle(part, cycle)
            own = rows - cycle * length * of_run
            places = floor + order(own[(own >= floor) & (own < length)] - floor, backwards=True)
            ranks = places - gaps.searchsorted(places) - (length - each - len(gaps))
            turns = ranks + (later * each - passed)
            found.append(turns[(turns >= low) & (turns < high)])
        return self.pattern.places(part, np.concatenate(found))


def _in_turn(places: Array, /, *, backwards: bool = False) -> Array:
    return places
