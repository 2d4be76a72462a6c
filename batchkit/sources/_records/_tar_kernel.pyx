# cython: language_level=3, boundscheck=False, wraparound=False, cdivision=True
"""Cuts the bytes of a tar row into its members, if their headers are of the usual kinds.

A row with a long name, a folder or a member that is left out goes to the reader in Python, which
also gives every error.
"""

from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize, PyBytes_GET_SIZE
from cpython.unicode cimport PyUnicode_DecodeUTF8
from libc.string cimport memcmp

cdef enum:
    HEADER = 512
    NAME = 100
    SIZE = 124
    KIND = 156
    PREFIX = 345

cdef char[HEADER] ZEROS


cdef inline long long size_in(const char *header) noexcept:
    """-1 unless the size is written as eleven octal digits."""
    cdef long long size = 0
    cdef int at
    for at in range(SIZE, SIZE + 11):
        if not c'0' <= header[at] <= c'7':
            return -1
        size = size * 8 + header[at] - c'0'
    return size if header[SIZE + 11] == 0 or header[SIZE + 11] == c' ' else -1


cdef bint changes_member(const char *text, long long size) noexcept:
    """Whether a pax header may say more than the times and owners that most hold."""
    cdef long long at
    for at in range(size - 5):
        if text[at] == c' ' and not (
            memcmp(text + at, b" path=", 6)
            and memcmp(text + at, b" size=", 6)
            and memcmp(text + at, b" GNU.s", 6)
        ):
            return True
    return False


cdef dict sample_of(bytes record, object decoder_of, dict fields):
    cdef const char *header = PyBytes_AS_STRING(record)
    cdef const char *data
    cdef long long size, taken, left = PyBytes_GET_SIZE(record)
    cdef int length, start, dot
    cdef dict sample = {}
    while left >= HEADER:
        data, left = header + HEADER, left - HEADER
        if not header[0]:
            if memcmp(header, ZEROS, HEADER):
                return None
            header = data
            continue
        size = size_in(header)
        taken = size + (-size & (HEADER - 1))
        if size < 0 or taken > left:
            return None
        if header[KIND] == c'x':
            if changes_member(data, size):
                return None
        elif header[KIND] != c'0' or header[PREFIX] or not memcmp(header, b"__", 2):
            return None
        else:
            length, start, dot = 0, 0, -1
            while length < NAME and header[length]:
                if header[length] == c'/':
                    start, dot = length + 1, -1
                elif header[length] == c'.' and dot < 0:
                    dot = length
                length += 1
            if dot <= start:
                return None
            ending = header[dot + 1 : length]
            if ending not in fields:
                field = ending.decode("utf-8", "surrogateescape").lower()
                fields[ending] = field, decoder_of(field)
            field, decode = fields[ending]
            value = PyBytes_FromStringAndSize(data, size)
            sample["__key__"] = PyUnicode_DecodeUTF8(header, dot, "surrogateescape")
            sample[field] = value if decode is None else decode(value)
        header, left = data + taken, left - taken
    return sample or None


def samples(list records, decoder_of):
    cdef dict fields = {}
    return [sample_of(record, decoder_of, fields) for record in records]
