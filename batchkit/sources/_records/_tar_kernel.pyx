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


cdef class Fields:
    """What the endings of names stand for. Most rows have those of the row before, in order."""

    cdef object decoders_of
    cdef dict known
    cdef list in_turn

    cdef tuple find(self, const char *text, Py_ssize_t length, Py_ssize_t member):
        cdef tuple found
        cdef bytes ending
        if member < len(self.in_turn):
            found = self.in_turn[member]
            ending = found[0]
            if len(ending) == length and not memcmp(PyBytes_AS_STRING(ending), text, length):
                return found
        ending = text[:length]
        if ending not in self.known:
            field = ending.decode("utf-8", "surrogateescape").lower()
            quick, decode = self.decoders_of(field)
            self.known[ending] = ending, field, quick, decode
        found = self.known[ending]
        self.in_turn[member : member + 1] = [found]
        return found


cdef object decoded(bytes data, quick, decode):
    if quick is not None:
        try:
            return quick(data)
        except Exception:
            pass
    return data if decode is None else decode(data)


cdef dict sample_of(bytes record, Fields fields, long long few):
    cdef const char *header = PyBytes_AS_STRING(record)
    cdef const char *data
    cdef long long size, taken, left = PyBytes_GET_SIZE(record)
    cdef int length, start, dot
    cdef Py_ssize_t member = 0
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
            _, field, quick, decode = fields.find(header + dot + 1, length - dot - 1, member)
            member += 1
            value = PyBytes_FromStringAndSize(data, size)
            sample["__key__"] = PyUnicode_DecodeUTF8(header, dot, "surrogateescape")
            sample[field] = decoded(value, quick if size < few else None, decode)
        header, left = data + taken, left - taken
    return sample or None


def samples(list records, decoders_of, long long few):
    cdef Fields fields = Fields()
    fields.decoders_of, fields.known, fields.in_turn = decoders_of, {}, []
    return [sample_of(record, fields, few) for record in records]
