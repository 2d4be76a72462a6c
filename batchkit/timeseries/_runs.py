"""The rows of a frame by series and time, in a form whose checks need not visit each row.

A frame has few distinct times, and nearly every row follows the row before it by one of those. So
the rows fall into long *runs*, and the pairs of neighbouring rows into few *links*.
"""

from __future__ import annotations

import functools

import numpy as np

from batchkit._core._tensors import Array

# A frame that has next to no runs among its first rows is sorted without a look at the rest.
_FIRST_ROWS = 1000


class Runs:
    """Row ``k`` in sorted order is row ``order[k]`` of the frame, and has the time ``codes[k]``.

    Times are numbered in their order, below ``count``. Series begin at ``heads``, and have ``rows``
    rows. ``weights[i]`` rows follow the time ``before[i]`` with the time ``after[i]``.
    """

    def __init__(self, items: Array, codes: Array, count: int) -> None:
        bits, size, narrow = count.bit_length(), len(codes), np.min_scalar_type(-count - 1)
        self.order: Array | slice = slice(None)
        self.codes = codes = codes.astype(narrow)
        ends = (np.diff(codes) != 1) | (items[1:] != items[:-1])
        is_sorted = np.count_nonzero(ends[:_FIRST_ROWS]) < 0.9 * _FIRST_ROWS
        if is_sorted:
            firsts = np.append(0, np.flatnonzero(ends) + 1)
            keys, before = (items[at] << bits | codes[at] for at in (firsts, firsts[1:] - 1))
            is_sorted = bool((keys[1:] >= before).all())
        if not is_sorted:
            keys = items << bits
            keys |= codes
            self.order, keys = _sorted(keys, (int(items.max()) + 1) << bits)
            self.codes = codes = keys.astype(narrow) & (1 << bits) - 1
            firsts = np.append(0, np.flatnonzero(np.diff(keys) != 1) + 1)
            keys = keys[firsts]
        self._is_head = np.diff(keys >> bits, prepend=-1) != 0
        self.heads, self.series = firsts[self._is_head], keys[self._is_head] >> bits
        self.rows = np.diff(self.heads, append=size)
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
        rows: Array = self._by_time(values)[self.codes]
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


def _sorted(keys: Array, limit: int) -> tuple[Array, Array]:
    """A stable ``argsort`` of keys below ``limit``, and the sorted keys. It may overwrite them."""
    bits = len(keys).bit_length()
    if limit <= 4 * len(keys) < 1 << 31:
        rows = np.full(limit, -1, np.int32)
        rows[keys] = np.arange(len(keys), dtype=np.int32)
        if len(taken := np.flatnonzero(rows >= 0)) == len(keys):  # No key came twice.
            return rows.take(taken), taken
    if limit << bits > 1 << 63:
        order = keys.argsort(kind="stable")
        return order, keys[order]
    # numpy sorts numbers many times faster than it finds their order.
    order = np.arange(len(keys))
    keys <<= bits
    keys |= order
    keys.sort()
    np.bitwise_and(keys, (1 << bits) - 1, out=order)
    keys >>= bits
    return order, keys
