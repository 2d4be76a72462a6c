# cython: language_level=3, boundscheck=False, wraparound=False
"""Numbering and sorting the rows of a frame, of which there are fewer than 2**31.

Most of the time goes to the first touch of fresh memory, so all results are int32.
"""

import numpy as np

from libc.stdint cimport int32_t, int64_t, uint64_t

ctypedef fused Item:
    int32_t
    int64_t

ctypedef fused Code:
    int32_t
    int64_t


cdef inline int64_t* find(int64_t* table, int bits, int64_t value) noexcept nogil:
    """A slot is a value and its code, or a code of -1."""
    # One multiplication would leave some evenly spaced times in long chains.
    cdef uint64_t at = <uint64_t>value * 0x9E3779B97F4A7C15ULL
    at = (at ^ at >> 32) * 0xD6E8FEB86659FD93ULL >> 64 - bits
    while table[2 * at + 1] >= 0 and table[2 * at] != value:
        at = at + 1 & (1ULL << bits) - 1
    return table + 2 * at


def factorize(const int64_t[:] values):
    """As pandas', with a table that stays in the cache while the distinct values are few."""
    cdef Py_ssize_t row = 0, size = values.shape[0], count = 0, room, code
    cdef int bits = 12
    cdef int64_t* slot
    codes, distinct = np.empty(size, np.int32), np.empty(size, np.int64)
    cdef int32_t[::1] into = codes
    cdef int64_t[::1] found = distinct, table
    while row < size:
        bits += 2 if bits < 22 else 1
        table = np.full(2ULL << bits, -1, np.int64)
        room = 1ULL << bits - (4 if bits < 20 else 1)
        with nogil:
            for code in range(count):
                slot = find(&table[0], bits, found[code])
                slot[0], slot[1] = found[code], code
            while row < size and count < room:
                slot = find(&table[0], bits, values[row])
                if slot[1] < 0:
                    slot[0] = found[count] = values[row]
                    slot[1] = count
                    count += 1
                into[row] = <int32_t>slot[1]
                row += 1
    return codes, distinct[:count].copy()


def sort_in_grid(const Item[::1] items, const Code[::1] codes, Py_ssize_t height, Py_ssize_t width):
    """The order of the rows by item and code, their codes in that order, and each item's rows.

    None if two rows have one cell, or one has none.
    """
    cdef Py_ssize_t row, item, code, size = min(items.shape[0], codes.shape[0]), taken = 0
    cdef int32_t found
    order, sorted_codes = np.zeros(height * width, np.int32), np.empty(size + 1, np.int32)
    ends = np.empty(height, np.int64)
    cdef int32_t[::1] grid = order, into = sorted_codes
    cdef int64_t[::1] until = ends
    with nogil:
        for row in range(size):
            if 0 <= items[row] < height and 0 <= codes[row] < width:
                grid[items[row] * width + codes[row]] = <int32_t>(row + 1)
        for item in range(height):
            for code in range(width):
                found = grid[item * width + code]
                grid[taken], into[taken] = found - 1, <int32_t>code
                taken += found > 0
            until[item] = taken
    return (order[:size], sorted_codes[:size], np.diff(ends, prepend=0)) if taken == size else None
