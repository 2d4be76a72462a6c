"""Cutting windows out of tables: by the kernel where it was compiled, and else by numpy."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from batchkit._core._kernels import has_kernel
from batchkit._core._tensors import Array

from ._carry import carry_in_windows

# The forms in which stored values are read: a missing one as NaN, as 0, or only whether it is.
AS_STORED, ZEROED, OBSERVED = range(3)


class Track(NamedTuple):
    """Step ``t`` of series ``i`` is ``table[firsts[i] + t]``, for ``0 <= t < lengths[i]``."""

    table: Array
    firsts: Array
    lengths: Array


class Piece(NamedTuple):
    """The values of a column in one record batch. Value ``i`` is null if bit ``bit + i`` is 0."""

    values: Array
    valid: Array | None
    bit: int


class StoredTrack(NamedTuple):
    """A field as Arrow files hold it: the steps of a series' first column, then of its second.

    ``places`` has a row for each series: the number of its piece, the place of its first value
    there, how many steps are stored, and how many of them may be seen. With ``carries``, a
    missing value is read as the last one before it.
    """

    pieces: Callable[[], tuple[Piece, ...]]  # A damaged one is mapped anew between two calls.
    places: Array
    width: int
    form: int
    carries: bool = False

    def fill(self, items: Array, points: Array, offset: int, out: Array) -> None:
        """Fill the last ``width`` columns of ``out``."""
        own = out[:, :, -self.width :]
        self._read(items, points, offset, own)
        # All columns together are contiguous, and so faster to search than a few.
        if self.carries and out.size and np.isnan(out.min()):
            carry_in_windows(
                own, lambda at, back, into: self._read(items[at], points[at], offset + back, into)
            )

    def _read(self, items: Array, points: Array, offset: int, out: Array) -> None:
        arguments = self.pieces(), self.places, items, points, offset, self.form, out
        if not cut_stored(*arguments):
            stored_with_numpy(*arguments)


def with_numpy(
    tracks: tuple[tuple[Array, Array, Array], ...],
    items: Array,
    points: Array,
    offset: int,
    out: Array,
) -> None:
    """Fill ``out[w]`` with series ``items[w]`` from step ``points[w] + offset`` on.

    The tracks lie side by side on the last axis. Steps that a track lacks are zero.
    """
    steps = (points + offset)[:, None] + np.arange(out.shape[1])
    column = 0
    for table, firsts, lengths in tracks:
        part = out[:, :, column : column + table.shape[1]]
        if len(table):
            part[...] = table.take(steps + firsts[items, None], axis=0, mode="clip")
        part[(steps < 0) | (steps >= lengths[items, None])] = 0
        column += table.shape[1]


def stored_with_numpy(
    pieces: tuple[Piece, ...],
    places: Array,
    items: Array,
    points: Array,
    offset: int,
    form: int,
    out: Array,
) -> bool:
    """As ``with_numpy``, for the ``pieces``, ``places`` and ``form`` of a ``StoredTrack``."""
    steps = ((points + offset)[:, None] + np.arange(out.shape[1]))[:, :, None]
    numbers, firsts, sizes, lengths = places[items].T[:, :, None, None]
    at = firsts + steps + sizes * np.arange(out.shape[2])
    for number in np.unique(numbers):
        values, valid, bit = pieces[number]
        if not len(values):
            continue
        windows = numbers.ravel() == number
        wanted = at[windows].clip(0, len(values) - 1)
        with np.errstate(all="ignore"):  # The slot of a null may hold anything.
            found = values[wanted].astype(out.dtype)
        if valid is not None:
            found[(valid[(wanted + bit) >> 3] >> ((wanted + bit) & 7)) & 1 == 0] = np.nan
        if form == ZEROED:
            found[np.isnan(found)] = 0
        out[windows] = ~np.isnan(found) if form == OBSERVED else found
    out[((steps < 0) | (steps >= lengths))[:, :, 0]] = 0
    return True


if has_kernel("timeseries._kernel"):
    from ._kernel import cut, cut_stored
else:
    cut, cut_stored = with_numpy, stored_with_numpy

__all__ = ["Piece", "StoredTrack", "Track", "cut", "cut_stored", "with_numpy"]
