# cython: language_level=3, boundscheck=False, wraparound=False, cdivision=True
"""Finds lines, and takes the lists of integers out of JSON objects.

So no Python int is made for a token. It judges nothing but those lists. What is left is valid
exactly if the whole was, and goes to a real parser.
"""

import numpy as np

cimport numpy as cnp
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize, PyBytes_GET_SIZE
from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memchr

cnp.import_array()

ctypedef const unsigned char *Text

cdef enum:
    MOST_FIELDS = 64
    MOST_DIGITS = 18  # Any such number fits in int64.


cdef inline Text after_blanks(Text at) noexcept nogil:
    while at[0] == 32 or at[0] == 9:
        at += 1
    return at


cdef inline Text read_list(Text at, int64_t *values, int64_t *count) noexcept:
    """From after a "[" to after its "]", or NULL if anything but integers lies between.

    The zero byte that ends every bytes object stops each of these loops.
    """
    cdef int64_t found = count[0]
    cdef uint64_t value
    cdef unsigned char digit
    cdef bint is_negative
    cdef Text first
    at = after_blanks(at)
    if at[0] == c']':
        return at + 1
    while True:
        is_negative = at[0] == c'-'
        at += is_negative
        first = at
        value = 0
        digit = at[0] - c'0'
        while digit < 10:
            value = value * 10 + digit
            at += 1
            digit = at[0] - c'0'
        if at == first or at - first > MOST_DIGITS or (first[0] == c'0' and at - first > 1):
            return NULL
        values[found] = -<int64_t>value if is_negative else <int64_t>value
        found += 1
        at = after_blanks(at)
        if at[0] == c']':
            count[0] = found
            return at + 1
        if at[0] != c',':
            return NULL
        at = after_blanks(at + 1)


cdef inline Text found_or_end(Text at, Text end, int byte) noexcept nogil:
    at = <Text>memchr(at, byte, end - at)
    return at if at else end


cdef Py_ssize_t find_lines(Text text, Text end, int64_t *into, int64_t first, int64_t shift) noexcept nogil:
    """With NULL for `into`, it only counts."""
    cdef Text line = text, at, feed = found_or_end(text, end, 10), back = found_or_end(text, end, 13)
    cdef Py_ssize_t count = 0
    while line < end:
        if feed < line:
            feed = found_or_end(line, end, 10)
        if back < line:
            back = found_or_end(line, end, 13)
        at = after_blanks(line)
        while end - at >= 3 and at[0] == 0xEF and at[1] == 0xBB and at[2] == 0xBF:
            at = after_blanks(at + 3)
        if at < min(feed, back):
            if into:
                into[count] = first if line == text else line - text + shift
            count += 1
        line = min(feed, back) + 1
    return count


def line_starts(bytes block not None, int64_t first, int64_t shift):
    cdef Text text = <Text>PyBytes_AS_STRING(block), end = text + PyBytes_GET_SIZE(block)
    cdef cnp.npy_intp count
    with nogil:
        count = find_lines(text, end, NULL, first, shift)
    cdef cnp.ndarray starts = cnp.PyArray_EMPTY(1, &count, cnp.NPY_INT64, 0)
    cdef int64_t *into = <int64_t *>cnp.PyArray_DATA(starts)
    with nogil:
        find_lines(text, end, into, first, shift)
    return starts


def lift_integer_lists(list texts):
    cdef Py_ssize_t total = 0, longest = 0, size, depth, field, fields = -1, lists = 0
    cdef uint64_t mask, lifted = 0
    cdef int64_t count = 0
    cdef Text at, end, after
    cdef unsigned char byte
    cdef char *rest
    for text in texts:
        if type(text) is not bytes:
            raise TypeError("the texts must be bytes")
        total += PyBytes_GET_SIZE(text)
        longest = max(longest, PyBytes_GET_SIZE(text))
    # A number takes two bytes with what follows it, unless it is the last thing in its text.
    values = np.empty(total // 2 + len(texts) + 1, np.int64)
    offsets = np.empty(min(total // 2, MOST_FIELDS * len(texts)) + 1, np.int64)
    cdef int64_t[::1] into = values, bounds = offsets
    cdef bytearray scratch = bytearray(longest + 1)
    rest = scratch
    bounds[0] = 0
    rests = []
    for text in texts:
        at = <Text>PyBytes_AS_STRING(text)
        end = at + PyBytes_GET_SIZE(text)
        size = depth = field = 0
        mask = 0
        while at < end:
            byte = at[0]
            rest[size] = byte
            size += 1
            at += 1
            if byte == c'"':
                while at < end:
                    byte = at[0]
                    rest[size] = byte
                    size += 1
                    at += 1
                    if byte == c'"':
                        break
                    if byte == c'\\' and at < end:
                        rest[size] = at[0]
                        size += 1
                        at += 1
            elif byte == c'{' or byte == c'[':
                depth += 1
            elif byte == c'}' or byte == c']':
                depth -= 1
            elif byte == c':' and depth == 1:
                if field == MOST_FIELDS:
                    return None
                at = after_blanks(at)
                after = read_list(at + 1, &into[0], &count) if at[0] == c'[' else NULL
                if after != NULL:
                    rest[size] = c'['
                    rest[size + 1] = c']'
                    size += 2
                    at = after
                    mask |= <uint64_t>1 << field
                    lists += 1
                    bounds[lists] = count
                field += 1
        if not mask or (fields >= 0 and (field != fields or mask != lifted)):
            return None
        fields, lifted = field, mask
        rests.append(PyBytes_FromStringAndSize(rest, size))
    return rests, values[:count], offsets[: lists + 1], [bool(lifted >> n & 1) for n in range(fields)]
