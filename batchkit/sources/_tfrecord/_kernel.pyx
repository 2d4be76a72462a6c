# cython: language_level=3, boundscheck=False, wraparound=False, cdivision=True
"""Parses a batch of framed Examples straight into columns.

It takes Examples as TensorFlow writes them, if all have the same features with the same types.
Anything else goes to protobuf, which also gives every error.
"""

import sys

import numpy as np

cimport numpy as cnp
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize, PyBytes_GET_SIZE
from libc.stdint cimport int64_t, uint64_t
from libc.stdlib cimport calloc, free
from libc.string cimport memcmp, memcpy

cnp.import_array()

ctypedef const unsigned char *Text

cdef struct Span:
    Text at
    Text end

cdef enum:
    HEADER = 12
    FOOTER = 4
    # The tags of the fields 1, 2 and 3, when they have a length. They are also a Feature's kinds.
    FIRST = 0x0A
    SECOND = 0x12
    THIRD = 0x1A

cdef object FLOAT32 = np.dtype(np.float32), INT64 = np.dtype(np.int64)
cdef bint IS_LITTLE_ENDIAN = sys.byteorder == "little"


cdef inline bint take(Span *outer, unsigned char tag, Span *inner) noexcept:
    """Moves ``outer`` past its first field, if that has this tag. ``inner`` is then its content."""
    cdef Text at = outer.at
    cdef uint64_t size = 0
    cdef int shift = 0
    if at == outer.end or at[0] != tag:
        return False
    while True:
        at += 1
        if at == outer.end or shift > 28:
            return False
        size |= <uint64_t>(at[0] & 0x7F) << shift
        shift += 7
        if at[0] < 0x80:
            break
    if size >= <uint64_t>(outer.end - at):
        return False
    inner.at = at + 1
    inner.end = outer.at = inner.at + size
    return True


cdef inline bint enter(Span *span, unsigned char tag) noexcept:
    """Narrows a span to the content of its field, if it has that one alone."""
    cdef Span outer = span[0]
    return take(&outer, tag, span) and outer.at == outer.end


cdef inline bint features_of(bytes record, Span *features) noexcept:
    if record is None or PyBytes_GET_SIZE(record) < HEADER + FOOTER:
        return False
    features.at = <Text>PyBytes_AS_STRING(record) + HEADER
    features.end = features.at + PyBytes_GET_SIZE(record) - HEADER - FOOTER
    return enter(features, FIRST)


cdef inline int next_feature(Span *features, Span *name, Span *values) noexcept:
    """The kind of the next feature, or 0. For numbers, ``values`` are the packed ones."""
    cdef int kind
    if not (take(features, FIRST, values) and take(values, FIRST, name) and enter(values, SECOND)):
        return 0
    kind = values.at[0] if values.at < values.end else 0
    if kind not in (FIRST, SECOND, THIRD) or not enter(values, kind):
        return 0
    return kind if kind == FIRST or values.at == values.end or enter(values, FIRST) else 0


cdef inline bint is_same(Span one, Span other) noexcept:
    cdef Py_ssize_t size = one.end - one.at
    return size == other.end - other.at and not memcmp(one.at, other.at, size)


cdef bint find(list records, Py_ssize_t width, Span *names, int *kinds, Span *cells) except -1:
    """Fills in the first row's names and kinds, and the values of each feature in each row."""
    cdef Py_ssize_t count = len(records), row, place, column, tried
    cdef Span features, name, values
    cdef int kind
    for row in range(count):
        if not features_of(records[row], &features):
            return False
        column = -1
        for place in range(width):
            kind = next_feature(&features, &name, &values)
            if not kind:
                return False
            if row == 0:
                names[place], kinds[place] = name, kind
            for tried in range(width):  # Mostly the next one, so it is tried first.
                column = column + 1 if column + 1 < width else 0
                if is_same(name, names[column]):
                    break
            else:
                return False
            if kind != kinds[column] or cells[column * count + row].at:
                return False
            cells[column * count + row] = values
        if features.at != features.end:
            return False
    return True


cdef list strings(Span *cells, Py_ssize_t count):
    cdef Span value
    cdef list column = [], row
    for at in range(count):
        row = []
        while take(&cells[at], FIRST, &value):
            row.append(PyBytes_FromStringAndSize(<const char *>value.at, value.end - value.at))
        if cells[at].at != cells[at].end:
            return None
        column.append(row)
    return column


cdef inline Py_ssize_t length_of(Span cell, int kind) noexcept:
    """The number of packed values, or -1 if the last is cut."""
    cdef Py_ssize_t size = cell.end - cell.at, length = 0, at
    if kind == SECOND:
        return -1 if size & 3 else size >> 2
    for at in range(size):
        length += cell.at[at] < 0x80
    return -1 if size and cell.at[size - 1] >= 0x80 else length


cdef inline bint read_integers(Span cell, int64_t *into) noexcept:
    """``length_of`` has seen that the last byte ends a number, which stops the inner loop."""
    cdef Text at = cell.at
    cdef uint64_t value
    cdef int shift
    while at < cell.end:
        value, shift = at[0] & 0x7F, 7
        while at[0] >= 0x80:
            at += 1
            if shift == 63 and at[0] > 1:
                return False
            value |= <uint64_t>(at[0] & 0x7F) << shift
            shift += 7
        into[0] = <int64_t>value
        at += 1
        into += 1
    return True


cdef object numbers(Span *cells, Py_ssize_t count, int kind, object empty):
    """An array with a row for each cell if they have one length, and else values and offsets."""
    cdef cnp.npy_intp size = count + 1
    cdef cnp.ndarray values, offsets = cnp.PyArray_ZEROS(1, &size, cnp.NPY_INT64, 0)
    cdef int64_t *bounds = <int64_t *>cnp.PyArray_DATA(offsets)
    cdef Py_ssize_t row, length = 0
    cdef bint is_even = True
    for row in range(count):
        length = length_of(cells[row], kind)
        if length < 0:
            return None
        bounds[row + 1] = bounds[row] + length
        is_even &= length == bounds[1]
    dtype = FLOAT32 if kind == SECOND else INT64
    values = empty((count, length), dtype) if is_even else np.empty(bounds[count], dtype)
    cdef char *into = <char *>cnp.PyArray_DATA(values)
    for row in range(count):
        if kind == SECOND:
            memcpy(into + 4 * bounds[row], cells[row].at, cells[row].end - cells[row].at)
        elif not read_integers(cells[row], <int64_t *>into + bounds[row]):
            return None
    return values if is_even else (values, offsets)


def columns(list records not None, empty):
    cdef Py_ssize_t count = len(records), width = 0, at
    cdef Span features, entry
    cdef dict made = {}
    if not (IS_LITTLE_ENDIAN and count and features_of(records[0], &features)):
        return None
    while take(&features, FIRST, &entry):
        width += 1
    if not width:
        return None
    cdef Span *names = <Span *>calloc(width * (count + 1), sizeof(Span))
    cdef int *kinds = <int *>calloc(width, sizeof(int))
    try:
        if not (names and kinds):
            raise MemoryError
        if not find(records, width, names, kinds, names + width):
            return None
        for at in range(width):
            if kinds[at] == FIRST:
                column = strings(names + width + at * count, count)
            else:
                column = numbers(names + width + at * count, count, kinds[at], empty)
            if column is None:
                return None
            made[names[at].at[: names[at].end - names[at].at].decode()] = column
    except UnicodeDecodeError:
        return None
    finally:
        free(names)
        free(kinds)
    return made if len(made) == width else None
