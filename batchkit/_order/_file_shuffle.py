"""The rows at any positions of one pass in ``ByFile``'s order, before they are dealt to ranks.

Saved loader states count positions in this order, so it must never change.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from batchkit._core._offsets import edges_of, ranges
from batchkit._core._tensors import Array
from batchkit._random import _mixing
from batchkit._random._permutation import Permutation
from batchkit._random._rng import derive_key
from batchkit.sources._mix._leg import FileOrders, RowOrder
from batchkit.sources._mix._mixture import Mixture, mixture_of
from batchkit.sources._piece_map import PieceMap
from batchkit.sources._reader import family, reader_of

_TICKS = 1024  # A window may end at this many places in a piece.
_FEW_ROWS = 128  # A source of a Mix with fewer rows starts over too often to be laid out each time.


class Shuffle(Protocol):
    def __call__(self, positions: Array, /, *, backwards: bool = False) -> Array:
        """The rows at these positions, or ``backwards`` the positions of these rows."""


def _in_turn(positions: Array, /, *, backwards: bool = False) -> Array:
    return positions.copy()


def shuffle_of(pieces: PieceMap, at_once: int, lanes: int, *key: int) -> Shuffle:
    if pieces.counts.max(initial=0) <= 1:
        # Once single rows are permuted, lanes and windows have nothing to add.
        return Permutation(pieces.starts.item(-1), *key, "rows")
    return _Lanes(pieces, at_once, lanes, key)


class _Lanes:
    """The permuted pieces lie end to end on a line, which is cut into lanes and those into windows.

    The tables have an entry for each piece or window, and none for a row.
    """

    def __init__(self, pieces: PieceMap, at_once: int, lanes: int, key: tuple[int, ...]) -> None:
        self._pieces, self._key = pieces, key
        used = np.flatnonzero(pieces.counts)
        laid = used[Permutation(len(used), *key, "pieces")(np.arange(len(used)))]
        self._counts = pieces.counts[laid]
        self._numbers = np.zeros(len(pieces.counts), np.int64)  # Where each piece is on the line.
        self._numbers[laid] = np.arange(len(laid))
        self._starts = edges_of(self._counts)
        self._shifts = pieces.starts[laid] - self._starts[:-1]
        length = self._starts.item(-1)
        self._lanes = min(lanes, length)
        each, longer = divmod(length, self._lanes)
        numbers = np.arange(self._lanes + 1, dtype=np.int64)
        self._lane_starts = numbers * each + np.minimum(numbers, longer)
        self._edges = self._window_edges(min(max(at_once, lanes) * _TICKS // lanes, 1 << 40))
        self._sizes = np.diff(self._edges)

    def _window_edges(self, width: int) -> Array:
        """Windows are measured in pieces, not rows, so that small pieces do not crowd into one."""
        lanes, bounds = self._lanes, self._lane_starts
        piece = self._starts[:-1].searchsorted(bounds, "right") - 1
        ticks = piece * _TICKS + (bounds - self._starts[piece]) * _TICKS // self._counts[piece]
        # The first windows end evenly apart, so that the lanes take turns to need new pieces.
        turns = Permutation(lanes, *self._key, "lanes")(np.arange(lanes))
        shortened = (derive_key(*self._key, "stagger") % width + turns * (width // lanes)) % width
        firsts = ticks[:-1] + width - shortened
        cuts = np.maximum(-((firsts - ticks[1:]) // width), 0)
        piece, tick = np.divmod(np.repeat(firsts, cuts) + ranges(0, cuts) * width, _TICKS)
        return np.union1d(bounds, self._starts[piece] + self._counts[piece] * tick // _TICKS)

    def __call__(self, positions: Array, /, *, backwards: bool = False) -> Array:
        if backwards:
            return self._positions(positions)
        offsets, lanes = np.divmod(positions, self._lanes)
        ats = self._lane_starts[lanes] + offsets
        windows = self._edges.searchsorted(ats, "right") - 1
        firsts, sizes = self._edges[windows], self._sizes[windows]
        ats = firsts + _mixing.shuffled(ats - firsts, sizes, lanes, windows, *self._key)
        return self._pieces.rows(ats + self._shifts[self._starts.searchsorted(ats, "right") - 1])

    def _positions(self, rows: Array) -> Array:
        pieces = self._pieces.piece_of(rows)
        ats = self._pieces.places(rows) - self._shifts[self._numbers[pieces]]
        windows = self._edges.searchsorted(ats, "right") - 1
        lanes = self._lane_starts.searchsorted(ats, "right") - 1
        firsts, sizes = self._edges[windows], self._sizes[windows]
        ats = _mixing.shuffled(ats - firsts, sizes, lanes, windows, *self._key, backwards=True)
        positions: Array = (firsts + ats - self._lane_starts[lanes]) * self._lanes + lanes
        return positions


def file_orders(at_once: int, lanes: int, mix: Mixture) -> FileOrders:
    """For the sources of a ``Mix`` whose pieces are worth keeping together."""
    return {
        number: functools.partial(_cycle_by_file, part, at_once, lanes)
        for number, part in enumerate(mix.parts)
        if len(part) >= _FEW_ROWS
        and (pieces := reader_of(part).piece_map())
        and pieces.counts.max() > 1
    }


def _cycle_by_file(part: Any, at_once: int, lanes: int, floor: int, key: int) -> RowOrder:
    pieces = reader_of(part).piece_map()
    assert pieces is not None
    return _Lanes(pieces.only(range(floor, len(part))) if floor else pieces, at_once, lanes, (key,))


class MixShuffle:
    """For an epoch whose sources lie in turn, and which the loader must therefore permute itself.

    Each position keeps its source, and each source's rows are shuffled among its positions.

    ``firsts`` has the row at which this epoch starts in each source.
    """

    def __init__(
        self,
        sources: Sequence[tuple[int, PieceMap | None]],
        counts: Sequence[int],
        firsts: Sequence[int],
        at_once: int,
        lanes: int,
        *key: int,
    ) -> None:
        self._sources, self._counts, self._firsts = sources, counts, firsts
        self._shape, self._key = (at_once, lanes), key
        self._cycle = functools.lru_cache(2 * len(counts))(self._lay_out)

    def __call__(self, positions: Array, /, *, backwards: bool = False) -> Array:
        parts, turns = _mixing.evenly(positions, self._counts)
        for part in np.unique(parts).tolist():
            own = parts == part
            turns[own] = self._shuffled(part, turns[own], backwards)
        return _mixing.places_in_evenly(parts, turns, self._counts)

    def _shuffled(self, part: int, turns: Array, backwards: bool) -> Array:
        """A source that starts over has a new order for each cycle, whole or not."""
        (length, pieces), first = self._sources[part], self._firsts[part]
        cycles = (first + turns) // length
        begins = np.maximum(cycles * length - first, 0)
        ats = turns - begins
        if pieces is None or length < _FEW_ROWS:
            sizes = np.minimum((cycles + 1) * length - first, self._counts[part]) - begins
            parts = np.full_like(ats, part)
            ats = _mixing.shuffled(ats, sizes, parts, cycles, *self._key, backwards=backwards)
        else:
            for cycle in np.unique(cycles).tolist():
                own = cycles == cycle
                ats[own] = self._cycle(part, cycle)(ats[own], backwards=backwards)
        shuffled: Array = begins + ats
        return shuffled

    def _lay_out(self, part: int, cycle: int) -> Shuffle:
        length, pieces = self._sources[part]
        assert pieces is not None
        first = self._firsts[part] - cycle * length
        rows = range(max(first, 0), min(first + self._counts[part], length))
        pieces = pieces if len(rows) == length else pieces.only(rows)
        return shuffle_of(pieces, *self._shape, *self._key, part, cycle)


def shuffle_of_mix(
    mix: Mixture, maps: Sequence[PieceMap | None], at_once: int, lanes: int, seed: int, epoch: int
) -> Shuffle:
    """Most epochs need none, since the ``Mix`` reads each source by file itself."""
    if not mix.run.is_in_turn(epoch):
        return _in_turn
    lengths, counts = list(map(len, mix.parts)), mix.counts
    firsts = [c * epoch * mix.recipe.goes_on % (n or 1) for c, n in zip(counts, lengths)]
    return MixShuffle(list(zip(lengths, maps)), counts, firsts, at_once, lanes, seed, epoch)


def lanes_in_mix(places: Array, mix: Mixture, epoch: int | None, lanes: int) -> Array:
    """Values that sort the places of a ``Mix`` by lane, and within a lane by chance.

    A row's lane follows from its turn in its own source, so that every lane has all sources.
    The places lie in ``epoch``, or with None in the endless stream of cycles.
    """
    cycles, positions = np.divmod(places, mix.length)
    own = _lanes_of(mix, positions, cycles + (epoch or 0), cycles) % lanes
    values: Array = own << 32 | (_mixing.hashed(places.view(np.uint64)) >> np.uint64(32)).view("i8")
    return values


def _lanes_of(mix: Mixture, rows: Array, epochs: Array, laps: Array) -> Array:
    parts, turns, cycles, places = mix.deal(rows, epochs, only_turns=True)
    read = np.array([bool(count) for count in mix.counts] + [True] * len(mix.parts))
    in_turn = [epoch for epoch in np.unique(epochs).tolist() if mix.run.is_in_turn(epoch)]
    earlier = np.isin(epochs, in_turn)
    turns[earlier] += laps[earlier] * np.array(mix.counts, np.int64)[parts[earlier]]
    # Two sources go through the lanes in opposite directions, and so fill them equally: the lanes
    # that one has reached in a step are those that the other has not. Each pair starts elsewhere.
    pairs, backwards = np.divmod(np.cumsum(read) - 1, 2)
    lanes: Array = np.where(backwards[parts], ~turns, turns) + 3 * pairs[parts]
    for part in mix.run.inner:
        if (inner := mixture_of(mix.parts[part])) and (own := parts == part).any():
            lanes[own] = _lanes_of(inner, places[own], cycles[own], cycles[own]) + 3 * part
    return lanes


class Mixed(NamedTuple):
    source: Any
    is_first: bool  # Whether it is there from the start of the run.
    is_read: bool


def mixed_sources(source: Any, *, nested: bool = False) -> Iterator[Mixed]:
    """The sources within any mixtures, or else the source itself."""
    mix = mixture_of(source)
    if mix is None:
        if any(map(mixture_of, family(source))):
            raise ValueError(
                f"ByFile cannot be used with a Mix inside a {type(source).__name__}, since it "
                "could not keep the Mix's pattern.\nGive the loader one Mix of all the sources, "
                "with any Concat, Subset or Tokens inside it."
            )
        yield Mixed(source, True, True)
        return
    if nested and not mix.shuffle:
        raise ValueError(
            "ByFile cannot shuffle the sources of a Mix with shuffle=False inside another Mix.\n"
            "Leave that argument out."
        )
    for number, part in enumerate(mix.parts):
        for own, is_first, is_read in mixed_sources(part, nested=True):
            yield Mixed(own, is_first and number < len(mix.counts), is_read and mix.is_read(number))
