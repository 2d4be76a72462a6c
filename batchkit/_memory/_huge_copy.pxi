cdef extern from *:
    """
    /* A copy that goes around the cache, and so does not first read what it overwrites. */
    #if defined(__SSE2__)
    #include <emmintrin.h>
    static void bk_stream(char *target, const char *source, size_t size) {
        size_t at = -(uintptr_t)target % 64;
        memcpy(target, source, at);
        for (; at + 64 <= size; at += 64) {
            for (size_t part = at; part < at + 64; part += 16) {
                __m128i bytes = _mm_loadu_si128((const __m128i *)(source + part));
                _mm_stream_si128((__m128i *)(target + part), bytes);
            }
        }
        memcpy(target + at, source + at, size - at);
        _mm_sfence();
    }
    #else
    #define bk_stream memcpy
    #endif
    """
    void bk_stream(char*, const char*, size_t) nogil

cdef enum:
    # A batch of this size would not stay in a core's share of the last cache until it is read.
    # The system's figure is no guide: a virtual machine reports the cache of the whole socket.
    HUGE_COPY = 1 << 25
