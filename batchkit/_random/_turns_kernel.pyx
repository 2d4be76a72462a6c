# cython: language_level=3, boundscheck=False, wraparound=False, cdivision=True
"""`deal_with_numpy` and `permute_with_numpy` of `_turns.py`, compiled."""

cimport numpy as cnp
from libc.math cimport ceil, sqrt
from libc.stdint cimport int64_t, uint64_t

cnp.import_array()

cdef struct Cursor:  # A line of `Cursors`.
    int64_t length
    int64_t cycle
    int64_t place
    int64_t shuffles
    int64_t floor
    uint64_t key
    uint64_t base


cdef inline uint64_t hashed(uint64_t value) noexcept:
    value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9ULL
    value = (value ^ value >> 27) * 0x94D049BB133111EBULL
    return value ^ value >> 31


cdef inline int64_t divided(
    int64_t value, int64_t times, int64_t plus, int64_t by, int64_t *rest
) noexcept:
    cdef int64_t near = <int64_t>(value * (<double>times / by)), more = 0
    cdef int64_t left = <int64_t>(<uint64_t>value * times + plus - <uint64_t>near * by)
    if 0 <= left - by < by:
        more = 1
    elif not 0 <= left < by:
        more = left // by - (left % by < 0)
    rest[0] = left - more * by
    return near + more


cdef int64_t permuted(uint64_t place, uint64_t length, uint64_t key) except -1:
    if place >= length:
        raise IndexError(f"there is no place {place}")
    cdef uint64_t wide = <uint64_t>ceil(sqrt(<double>length))
    cdef uint64_t high = (length + wide - 1) // wide, row, column, own, number
    while True:
        row, column, own = place // wide, place % wide, key
        for number in range(1, 5):
            own = hashed(own + number)
            row = (row + (hashed(column + own) >> 1)) % high
            column = (column + (hashed(row - own) >> 1)) % wide
        place = row * wide + column
        if place < length:
            return place


cdef cnp.ndarray numbers(given):
    return cnp.PyArray_FROMANY(given, cnp.NPY_INT64, 1, 1, cnp.NPY_ARRAY_IN_ARRAY)


cdef cnp.ndarray like(cnp.ndarray array):
    return cnp.PyArray_EMPTY(1, cnp.PyArray_DIMS(array), cnp.NPY_INT64, 0)


cdef inline int64_t *data(cnp.ndarray array) noexcept:
    return <int64_t *>cnp.PyArray_DATA(array)


def permute(given, int64_t length, uint64_t key):
    cdef cnp.ndarray places = numbers(given), rows = like(places)
    cdef Py_ssize_t at
    for at in range(places.shape[0]):
        data(rows)[at] = permuted(data(places)[at], length, key)
    return rows


cdef class Dealer:
    cdef const int64_t[:, ::1] nodes, table
    cdef const uint64_t[::1] keys
    cdef int64_t root
    cdef bint scatters

    def __init__(self, nodes, keys, root, scatters, table):
        self.nodes, self.keys, self.table = nodes, keys, table
        self.root, self.scatters = root, scatters

    def deal(self, given, int64_t offset):
        cdef cnp.ndarray places = numbers(given), sources = like(places), turns = like(places)
        cdef cnp.ndarray cycles = like(places), rows = like(places)
        cdef int64_t node, place, count, total, before, rest, chosen, later, row
        cdef const Cursor *own
        cdef bint taken
        cdef Py_ssize_t at
        for at in range(places.shape[0]):
            node, place = self.root, data(places)[at] + offset
            while node >= 0:
                count, total = self.nodes[node, 0], self.nodes[node, 1]
                if self.scatters:
                    before = divided(place, count, count - 1, total, &rest)
                    chosen = divided(before, total, 0, count, &rest)
                    chosen += (hashed(before + self.keys[node]) >> 1) % ((rest + total) // count)
                    taken = place == chosen
                    before += place > chosen
                else:
                    before = divided(place, count, total // 2, total, &rest)
                    taken = rest >= total - count
                place = before if taken else place - before
                node = self.nodes[node, 3 - taken]
            own = <const Cursor *>&self.table[~node, 0]
            later, row = (own.place + place) // own.length, (own.place + place) % own.length
            if own.shuffles and later:
                row = permuted(row, own.length, hashed(own.base + own.cycle + later))
            elif own.shuffles:
                row = own.floor + permuted(row - own.floor, own.length - own.floor, own.key)
            data(sources)[at], data(turns)[at] = ~node, place
            data(cycles)[at], data(rows)[at] = own.cycle + later, row
        return sources, turns, cycles, rows
