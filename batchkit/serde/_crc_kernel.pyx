# cython: language_level=3, boundscheck=False, wraparound=False
"""`zlib.crc32` by carry-less multiplication, which keeps up with a copy of the bytes.

A CRC is the remainder of a polynomial. Multiplying a block by x^n modulo that polynomial moves it
n bits along the message, where it is added to the block that is there. So all whole blocks fold
into one with the same remainder, and zlib finishes that.
"""

import zlib

from cpython.buffer cimport PyBUF_SIMPLE, PyBuffer_Release, PyObject_GetBuffer
from libc.stdint cimport uint32_t, uint64_t

cdef extern from *:
    """
    #include <stdint.h>
    #include <string.h>
    #define BLOCK 256
    typedef void (*Fold)(char *, const char *, size_t, uint64_t, uint64_t);
    #if defined(__x86_64__) && defined(__GNUC__)
    #include <immintrin.h>
    #define FOLD(name, instructions, Vector, multiply, spread)                                   \\
        __attribute__((target(instructions)))                                                    \\
        static void name(char *sum, const char *next, size_t count, uint64_t low, uint64_t high) { \\
            Vector lanes[BLOCK / sizeof(Vector)], more, by = spread(_mm_set_epi64x(high, low));  \\
            memcpy(lanes, sum, BLOCK);                                                           \\
            while (count--) {                                                                    \\
                _Pragma("GCC unroll 16")                                                         \\
                for (size_t at = 0; at < BLOCK / sizeof(Vector); at++, next += sizeof more) {    \\
                    memcpy(&more, next, sizeof more);                                            \\
                    lanes[at] = multiply(lanes[at], by, 0) ^ multiply(lanes[at], by, 17) ^ more; \\
                }                                                                                \\
            }                                                                                    \\
            memcpy(sum, lanes, BLOCK);                                                           \\
        }
    FOLD(fold_narrow, "pclmul", __m128i, _mm_clmulepi64_si128, )
    FOLD(fold_wide, "avx512f,vpclmulqdq", __m512i, _mm512_clmulepi64_epi128, _mm512_broadcast_i32x4)
    static Fold best_fold(int wide) {
        if (wide && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("vpclmulqdq"))
            return fold_wide;
        return __builtin_cpu_supports("pclmul") ? fold_narrow : NULL;
    }
    #else
    static Fold best_fold(int wide) { return NULL; }
    #endif
    """
    enum: BLOCK
    ctypedef void (*Fold)(char*, const char*, size_t, uint64_t, uint64_t) noexcept nogil
    Fold best_fold(bint wide)


cdef uint64_t power_of_x(int exponent) noexcept:
    """With its bits reversed as zlib has them, and moved by one, as a reversed product is."""
    cdef uint32_t remainder = 1U << 31
    for _ in range(exponent):
        remainder = remainder >> 1 ^ (0xEDB88320U if remainder & 1 else 0)
    return <uint64_t>remainder << 1


cdef uint64_t LOW = power_of_x(8 * BLOCK + 32), HIGH = power_of_x(8 * BLOCK - 32)
cdef object plain = zlib.crc32


def crc32(data, uint32_t start=0, bint wide=True):
    """`wide=False` takes the instructions of older processors."""
    cdef Fold fold = best_fold(wide)
    cdef Py_buffer view
    cdef char total[BLOCK]
    cdef const char* first
    cdef Py_ssize_t blocks, at
    PyObject_GetBuffer(data, &view, PyBUF_SIMPLE)
    try:
        first, blocks = <const char*>view.buf, view.len // BLOCK
        if fold == NULL or blocks < 4:
            return plain(data, start)
        for at in range(BLOCK):
            total[at] = first[at] ^ (<char>(~start >> 8 * at) if at < 4 else 0)
        with nogil:
            fold(total, first + BLOCK, blocks - 1, LOW, HIGH)
        return plain(first[blocks * BLOCK : view.len], plain(total[:BLOCK], 0xFFFFFFFF))
    finally:
        PyBuffer_Release(&view)
