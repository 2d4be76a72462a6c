"""Which sequences share a row.

Saved loader states count positions among these rows, so the plan must never change.
"""

from __future__ import annotations

import bisect
from typing import NamedTuple

import numpy as np

from batchkit._core._offsets import edges_of, ranges
from batchkit._core._tensors import Array
from batchkit._random._permutation import Permutation


class Packing(NamedTuple):
    """Packed row ``i`` has the segments ``edges[i]:edges[i + 1]``.

    Segment ``j`` is ``starts[j]:stops[j]`` of the source's row ``rows[j]``.
    """

    edges: Array
    rows: Array
    starts: Array
    stops: Array

    def of(self, rows: Array) -> Packing:
        """The plan of these packed rows alone."""
        firsts = self.edges[rows]
        counts = self.edges[1:][rows] - firsts
        edges = np.zeros(len(rows) + 1, np.int64)
        counts.cumsum(out=edges[1:])
        own = (firsts - edges[:-1]).repeat(counts) + np.arange(edges.item(-1))
        return Packing(edges, self.rows[own], self.starts[own], self.stops[own])


def pack(lengths: Array, capacity: int) -> Packing:
    """First fit decreasing. What is longer than ``capacity`` is cut into full rows and a rest."""
    pieces = -(-lengths // capacity)
    rows = np.repeat(np.arange(len(lengths)), pieces)
    if not len(rows):
        return Packing(np.zeros(1, np.int64), rows, rows, rows)
    starts = ranges(0, pieces) * capacity
    sizes = np.minimum(lengths[rows] - starts, capacity)
    # Among equal sizes the order is mixed, or in sorted data each row would hold one kind.
    order = Permutation(len(rows), "packed")(np.arange(len(rows)))
    order = order[_stable_order(sizes[order])]
    bins = _bins(*np.unique(sizes, return_counts=True), capacity)
    order = order[::-1][_stable_order(bins[::-1])]
    edges = edges_of(np.bincount(bins))
    starts = starts[order]
    return Packing(edges, rows[order], starts, starts + sizes[order])


def _bins(sizes: Array, counts: Array, capacity: int) -> Array:
    """The row of each sequence, in order of rising size.

    A row is filled with the largest that still fit, and that pattern is repeated while its sizes
    last. So the loop's turns depend on how many sizes there are, not on how many sequences.
    """
    available: list[int] = sizes.tolist()
    left = dict(zip(available, counts.tolist()))
    runs, first = [], 0
    while available:
        pattern, room, below = [], capacity, len(available)
        while below := bisect.bisect_right(available, room, 0, below):
            below -= 1
            size = available[below]
            each = min(room // size, left[size])
            pattern.append((below, size, each))
            room -= size * each
        repeats = min(left[size] // each for _, size, each in pattern)
        for at, size, each in pattern:
            runs.append((size, first, each, each * repeats))
            left[size] -= each * repeats
            if not left[size]:
                del available[at]
        first += repeats
    _, firsts, eaches, totals = np.array(sorted(runs), np.int64).T
    bins: Array = np.repeat(firsts, totals) + ranges(0, totals) // np.repeat(eaches, totals)
    return bins


def _stable_order(values: Array) -> Array:
    # numpy sorts 16 bits or fewer by radix, several times as fast.
    return np.argsort(values.astype(np.min_scalar_type(values.max())), kind="stable")
