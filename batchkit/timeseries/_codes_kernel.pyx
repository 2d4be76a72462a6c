# cython: language_level=3, boundscheck=False, wraparound=False
"""`pandas.factorize` for integers, with a table that stays in the cache while they are few."""

import numpy as np

from libc.stdint cimport int64_t, uint64_t


cdef inline int64_t* find(int64_t* table, int bits, int64_t value) noexcept nogil:
    """A slot is a value and its code, or a code of -1."""
    # One multiplication would leave some evenly spaced times in long chains.
    cdef uint64_t at = <uint64_t>value * 0x9E3779B97F4A7C15ULL
    at = (at ^ at >> 32) * 0xD6E8FEB86659FD93ULL >> 64 - bits
    while table[2 * at + 1] >= 0 and table[2 * at] != value:
        at = at + 1 & (1ULL << bits) - 1
    return table + 2 * at


def factorize(const int64_t[:] values):
    cdef Py_ssize_t row = 0, size = values.shape[0], count = 0, room, code
    cdef int bits = 12
    cdef int64_t* slot
    codes, distinct = np.empty(size, np.int64), np.empty(size, np.int64)
    cdef int64_t[::1] into = codes, found = distinct, table
    while row < size:
        bits += 2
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
                into[row] = slot[1]
                row += 1
    return codes, distinct[:count].copy()
