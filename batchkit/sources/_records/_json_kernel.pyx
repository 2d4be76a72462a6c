# cython: language_level=3, boundscheck=False, wraparound=False, cdivision=True
"""Takes the lists of integers out of JSON objects, so that no Python int is made for a token.

It judges nothing but those lists. What is left is valid exactly if the whole was, and goes to a
real parser.
"""

import numpy as np

from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize, PyBytes_GET_SIZE
from libc.stdint cimport int64_t, uint64_t

ctypedef const unsigned char *Text

cdef enum:
    MOST_FIELDS = 64
    MOST_DIGITS = 18  # Any such number fits in int64.


cdef inline Text after_blanks(Text at) noexcept:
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
