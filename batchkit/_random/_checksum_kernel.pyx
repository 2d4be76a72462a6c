# cython: language_level=3
"""`_row_checksum.py` for Python's own types. Every other value goes to `plain`, its twin."""

from libc.stdint cimport uint32_t, uint64_t

from zlib import crc32

cdef enum:
    VALUES = 1024
    PARTS = 16
    SHORT = 48  # Beyond so many bytes, zlib is worth its call.

cdef uint32_t table[256]
cdef int byte
for byte in range(256):
    table[byte] = crc32(bytes([byte]), 0xFFFFFFFF) ^ 0xFFFFFFFF


def checksum(plain, value, uint32_t crc=0, int depth=4, *, bint pictures=False):
    return walk(plain, value, crc, depth, pictures)


cdef inline uint32_t with_byte(uint32_t state, unsigned char byte) noexcept:
    return table[<unsigned char>state ^ byte] ^ state >> 8


cdef long long of_bytes(bytes data, uint32_t crc) except -1:
    if len(data) > SHORT:
        return crc32(data, crc)
    cdef unsigned char byte
    crc = ~crc
    for byte in data:
        crc = with_byte(crc, byte)
    return <uint32_t>~crc


cdef long long walk(plain, value, uint32_t crc, int depth, bint pictures) except -1:
    cdef uint64_t total = 0
    cdef int at
    kind = type(value)
    if value is None:
        return crc
    if kind is int or kind is bool:
        return of_bytes((<str>hex(value)).encode(), crc)
    if kind is float:
        return of_bytes((<str>value.hex()).encode(), crc)
    if kind is str or kind is bytes:
        if len(value) >= 2 * VALUES:
            value = value[:: len(value) // VALUES | 1]
        return of_bytes((<str>value).encode("utf-8", "replace") if kind is str else value, crc)
    if kind is list or kind is tuple:
        if depth:
            for part in value[:: len(value) // PARTS | 1]:
                crc = walk(plain, part, crc, depth - 1, pictures)
        return crc
    if kind is dict:
        if depth:
            for part in list((<dict>value).values())[:VALUES]:
                total += walk(plain, part, crc, depth - 1, pictures)
        crc = ~crc
        for at in range(8):
            crc = with_byte(crc, <unsigned char>(total >> 8 * at))
        return <uint32_t>~crc
    return plain(value, crc, depth, pictures=pictures)
