"""Which piece holds each of a source's rows. A piece is a run that is cheap to read together."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from batchkit._core._tensors import Array

if TYPE_CHECKING:
    from batchkit._files import Pieces

# Of each ``Pieces`` that some rows are read from: numbers of pieces, and the place that needs each.
Needs: TypeAlias = "Iterable[tuple[Pieces, Array, Array]]"


class PieceMap:
    """``counts`` has a source's rows in each piece. ``rows`` lists them piece after piece.

    ``stores`` has the sets of stored pieces, each with the number here of its first one.
    """

    in_turn = True  # Whether the rows' own order is piece after piece.

    def __init__(self, counts: Array, stores: Sequence[tuple[int, Pieces]] = ()) -> None:
        self.counts = counts
        self.stores = stores
        self.starts = np.concatenate([[0], np.cumsum(counts)]).astype(np.int64, copy=False)

    def rows(self, ats: Array) -> Array:
        """The rows at these places of the list."""
        return ats

    def places(self, rows: Array) -> Array:
        """The places of these rows in the list."""
        return rows

    def piece_of(self, rows: Array) -> Array:
        pieces: Array = self.starts.searchsorted(rows, "right") - 1
        return pieces

    def only(self, chosen: range | Array) -> PieceMap:
        """The map of a source whose rows are these."""
        if isinstance(chosen, range):
            if self.in_turn and chosen.step > 0:
                before = np.clip(-((chosen.start - self.starts) // chosen.step), 0, len(chosen))
                return PieceMap(np.diff(before), self.stores)
            chosen = np.arange(chosen.start, chosen.stop, chosen.step, dtype=np.int64)
        if self.in_turn and (chosen[1:] >= chosen[:-1]).all():
            return PieceMap(np.diff(chosen.searchsorted(self.starts)), self.stores)
        return _Scattered(self.piece_of(chosen), self)


class _Scattered(PieceMap):
    in_turn = False

    def __init__(self, pieces: Array, whole: PieceMap) -> None:
        super().__init__(np.bincount(pieces, minlength=len(whole.counts)), whole.stores)
        self._pieces = pieces
        self._rows = pieces.argsort(kind="stable")

    def rows(self, ats: Array) -> Array:
        rows: Array = self._rows[ats]
        return rows

    def places(self, rows: Array) -> Array:
        places: Array = self._places[rows]
        return places

    @functools.cached_property
    def _places(self) -> Array:
        return self._rows.argsort()

    def piece_of(self, rows: Array) -> Array:
        pieces: Array = self._pieces[rows]
        return pieces


class _Joined(PieceMap):
    def __init__(self, parts: Sequence[PieceMap]) -> None:
        firsts = np.cumsum([0, *(len(part.counts) for part in parts)]).tolist()
        stores = [(first + at, held) for first, p in zip(firsts, parts) for at, held in p.stores]
        super().__init__(np.concatenate([part.counts for part in parts]), stores)
        self._scattered = [(first, part) for first, part in zip(firsts, parts) if not part.in_turn]
        self.in_turn = not self._scattered

    def rows(self, ats: Array) -> Array:
        rows = ats.copy()
        for first, part, inside, own in self._split(ats):
            rows[inside] = self.starts[first] + part.rows(own)
        return rows

    def places(self, rows: Array) -> Array:
        places = rows.copy()
        for first, part, inside, own in self._split(rows):
            places[inside] = self.starts[first] + part.places(own)
        return places

    def piece_of(self, rows: Array) -> Array:
        pieces = super().piece_of(rows)
        for first, part, inside, own in self._split(rows):
            pieces[inside] = first + part.piece_of(own)
        return pieces

    def _split(self, numbers: Array) -> Iterator[tuple[int, PieceMap, Array, Array]]:
        for first, part in self._scattered:
            own = numbers - self.starts[first]
            inside = (own >= 0) & (own < part.starts[-1])
            yield first, part, inside, own[inside]


def joined(maps: Sequence[PieceMap | None], lengths: Sequence[int]) -> PieceMap | None:
    """The map of sources end to end. Those without pieces are cut into pieces like the others'."""
    if not any(maps):
        return None
    counts = np.concatenate([own.counts for own in maps if own])
    usual = max(int(counts.sum() // max(np.count_nonzero(counts), 1)), 1)
    return _Joined([own or _cut(length, usual) for own, length in zip(maps, lengths)])


def _cut(length: int, size: int) -> PieceMap:
    return PieceMap(np.diff(np.arange(0, length, size, dtype=np.int64), append=length))
