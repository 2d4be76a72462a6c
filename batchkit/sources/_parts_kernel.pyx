# cython: language_level=3
"""The functions of `_parts.py`, compiled."""

cimport numpy as cnp
from cpython.long cimport PyLong_AsLongLongAndOverflow
from libc.stdint cimport int64_t, uint64_t

import numpy as np

cnp.import_array()

cdef object INT64 = np.dtype(np.int64)


cdef cnp.ndarray numbers(given):
    return cnp.PyArray_FROMANY(given, cnp.NPY_INT64, 1, 1, cnp.NPY_ARRAY_IN_ARRAY)


cdef cnp.ndarray new_numbers(cnp.npy_intp n):
    return cnp.PyArray_EMPTY(1, &n, cnp.NPY_INT64, 0)


cdef inline int64_t *data(cnp.ndarray array) noexcept:
    return <int64_t *>cnp.PyArray_DATA(array)


def locate(starts, rows):
    cdef cnp.ndarray firsts = numbers(starts), given = numbers(rows)
    cdef Py_ssize_t n = given.shape[0], count = firsts.shape[0], left = count, half, i
    cdef cnp.ndarray parts = cnp.PyArray_ZEROS(1, cnp.PyArray_DIMS(given), cnp.NPY_INT64, 0)
    cdef cnp.ndarray places = new_numbers(n)
    cdef const int64_t *first = data(firsts)
    cdef const int64_t *row = data(given)
    cdef int64_t *which = data(parts)
    cdef int64_t *place = data(places)
    if not count:
        raise IndexError("there are no parts")
    # All rows take each step of the search together, with no branch to mispredict.
    while left > 1:
        half = left >> 1
        for i in range(n):
            which[i] += half & -<int64_t>(first[which[i] + half] <= row[i])
        left -= half
    for i in range(n):
        place[i] = row[i] - first[which[i]]
        if row[i] < first[0]:
            which[i], place[i] = -1, row[i] - first[count - 1]
    return parts, places


def pick(list parts not None, which, rows):
    cdef cnp.ndarray given = numbers(rows), holders = given if which is None else numbers(which)
    cdef Py_ssize_t n = min(given.shape[0], holders.shape[0]), i
    cdef list picked = [None] * n
    for i in range(n):
        part = parts[0 if which is None else <Py_ssize_t>data(holders)[i]]
        if type(part) is not list and type(part) is not tuple and type(part) is not range:
            return None
        picked[i] = part[<Py_ssize_t>data(given)[i]]
    return picked


def existing(rows, uint64_t length):
    cdef cnp.ndarray found
    cdef Py_ssize_t i
    cdef int overflow = 0
    cdef bint outside = False
    if type(rows) is list:
        found = new_numbers(len(<list>rows))
        for i in range(found.shape[0]):
            row = (<list>rows)[i]
            if type(row) is not int:
                return existing(np.asarray(rows), length)
            data(found)[i] = PyLong_AsLongLongAndOverflow(row, &overflow)  # -1 if it overflows.
    else:
        found = np.asarray(rows)
        if found.ndim != 1 or found.dtype != INT64:
            return None
        found = numbers(found)
    for i in range(found.shape[0]):
        outside |= <uint64_t>data(found)[i] >= length
    return None if outside or not found.shape[0] else found
