"""The rows of a frame by series and time, in a form whose checks need not visit each row.

A frame has few distinct times, and nearly every row follows the row before it by one of those. So
the rows fall into long *runs*, and the pairs of neighbouring rows into few *links*.
"""

from __future__ import annotations

import functools

import numpy as np

from batchkit._core._offsets import first_rows
from batchkit._core._tensors import Array

from ._codes import sort_rows, taken


class Runs:
    """Row ``k`` in sorted order is row ``order[k]`` of the frame, and has the time ``codes[k]``.

    Times are numbered in their order, below ``count``. Series begin at ``heads``, and have ``rows``
    rows. ``weights[i]`` rows follow the time ``before[i]`` with the time ``after[i]``.
    """

    def __init__(self, items: Array, codes: Array, count: int) -> None:
        size, narrow = len(codes), np.min_scalar_type(-count - 1)
        self.order: Array | slice = slice(None)
        if (in_order := _in_order(items, codes)) is None:
            self.order, codes, rows = sort_rows(items, codes, count)
            self.series = np.flatnonzero(rows)
            self.heads = first_rows(rows[self.series])
        else:
            self.heads, self.series = in_order, items[in_order]
        self.rows = np.diff(self.heads, append=size)
        self.codes = codes = codes.astype(narrow)
        begins = np.ones(size, bool)
        np.not_equal(np.diff(codes), 1, out=begins[1:])
        begins[self.heads] = True
        firsts = np.flatnonzero(begins)
        self._is_head = np.zeros(len(firsts), bool)
        self._is_head[firsts.searchsorted(self.heads)] = True
        self._jumps = firsts[~self._is_head]
        self._low, self._high = codes[firsts], codes[np.append(firsts[1:], size) - 1]
        begun, ended = (np.bincount(ends, minlength=count) for ends in (self._low, self._high))
        passing = np.cumsum(begun - ended)
        self._passed, self._count = np.flatnonzero(passing), count
        self.before = np.append(self._passed, codes[self._jumps - 1])
        self.after = np.append(self._passed + 1, codes[self._jumps])
        self.weights = np.append(passing[self._passed], np.ones(len(self._jumps), np.int64))

    @functools.cached_property
    def items(self) -> Array:
        """The series of each row."""
        return self.series.repeat(self.rows)

    def in_frame(self, rows: Array) -> Array:
        return rows if isinstance(self.order, slice) else self.order[rows]

    def gaps(self, positions: Array) -> Array:
        """How long each link is, given a position for each time."""
        gaps: Array = positions[self.after] - positions[self.before]
        return gaps

    def by_row(self, values: Array, at_heads: int) -> Array:
        """For each row, the value of the link that leads to it."""
        rows = taken(self._by_time(values), self.codes)
        rows[self._jumps], rows[self.heads] = values[len(self._passed) :], at_heads
        return rows

    def have(self, links: Array) -> Array:
        """Whether each series has one of the links that are true."""
        counts = np.cumsum(self._by_time(links))
        found = counts[self._high] > counts[self._low]
        found[~self._is_head] |= links[len(self._passed) :]
        have: Array = np.logical_or.reduceat(found, np.flatnonzero(self._is_head))
        return have

    def _by_time(self, values: Array) -> Array:
        table = np.zeros(self._count, values.dtype)
        table[self._passed + 1] = values[: len(self._passed)]
        return table


def _in_order(items: Array, codes: Array) -> Array | None:
    """Where each series begins, if the rows are sorted already."""
    if (items[1:] < items[:-1]).any():
        return None
    is_head = items[1:] != items[:-1]
    if ((codes[1:] < codes[:-1]) > is_head).any():
        return None
    return np.append(0, np.flatnonzero(is_head) + 1)
