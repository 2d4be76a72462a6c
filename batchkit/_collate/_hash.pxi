# Part of _kernel.pyx: the buckets of `Hash`. `_hashing.py` has the same XXH64 in Python.

cdef extern from *:
    """
    #define BK_P1 0x9E3779B185EBCA87ULL
    #define BK_P2 0xC2B2AE3D27D4EB4FULL
    #define BK_P3 0x165667B19E3779F9ULL
    #define BK_P4 0x85EBCA77C2B2AE63ULL
    #define BK_P5 0x27D4EB2F165667C5ULL
    #define BK_TURN(x, by) ((x) << (by) | (x) >> (64 - (by)))

    /* Compilers make one load of this where the machine is little-endian. */
    static inline uint64_t bk_four(const unsigned char *p) {
        return (uint32_t)p[0] | (uint32_t)p[1] << 8 | (uint32_t)p[2] << 16 | (uint32_t)p[3] << 24;
    }
    static inline uint64_t bk_round(uint64_t state, uint64_t word) {
        state += word * BK_P2;
        return BK_TURN(state, 31) * BK_P1;
    }
    static inline int64_t bk_bucket(const char *text, Py_ssize_t size, uint64_t buckets) {
        const unsigned char *p = (const unsigned char *)text, *end = p + size;
        uint64_t h = BK_P5;
        if (size >= 32) {
            uint64_t v[4] = {BK_P1 + BK_P2, BK_P2, 0, 0 - BK_P1};
            while (end - p >= 32) {
                for (int i = 0; i < 4; i++, p += 8) {
                    v[i] = bk_round(v[i], bk_four(p) | bk_four(p + 4) << 32);
                }
            }
            h = BK_TURN(v[0], 1) + BK_TURN(v[1], 7) + BK_TURN(v[2], 12) + BK_TURN(v[3], 18);
            for (int i = 0; i < 4; i++) h = (h ^ bk_round(0, v[i])) * BK_P1 + BK_P4;
        }
        for (h += size; end - p >= 8; p += 8) {
            h ^= bk_round(0, bk_four(p) | bk_four(p + 4) << 32);
            h = BK_TURN(h, 27) * BK_P1 + BK_P4;
        }
        if (end - p >= 4) {
            h ^= bk_four(p) * BK_P1;
            h = BK_TURN(h, 23) * BK_P2 + BK_P3;
            p += 4;
        }
        for (; p < end; p++) {
            h ^= *p * BK_P5;
            h = BK_TURN(h, 11) * BK_P1;
        }
        h = (h ^ h >> 33) * BK_P2;
        h = (h ^ h >> 29) * BK_P3;
        return 1 + (h ^ h >> 32) % (buckets - 1);
    }
    static inline int64_t bk_integer_bucket(int64_t number, int is_signed, uint64_t buckets) {
        char digits[21], *start = digits + 21;
        int negative = is_signed && number < 0;
        uint64_t left = negative ? 0 - (uint64_t)number : (uint64_t)number;
        do *--start = '0' + left % 10; while (left /= 10);
        if (negative) *--start = '-';
        return bk_bucket(start, digits + 21 - start, buckets);
    }
    static inline int bk_is_ascii(const char *text, Py_ssize_t size) {
        uint64_t all = 0, word;
        for (; size >= 8; text += 8, size -= 8) {
            memcpy(&word, text, 8);
            all |= word;
        }
        while (size--) all |= (unsigned char)*text++;
        return !(all & 0x8080808080808080ULL);
    }
    """
    bint bk_is_ascii(const char*, Py_ssize_t) nogil
    int64_t bk_bucket(const char*, Py_ssize_t, uint64_t) nogil
    int64_t bk_integer_bucket(int64_t, bint, uint64_t) nogil
    bint PyUnicode_IS_COMPACT_ASCII(PyObject*)
    const char* PyUnicode_DATA(PyObject*)
    Py_ssize_t PyUnicode_GET_LENGTH(PyObject*)


def hash_spans(list parts, which, cnp.ndarray rows, bint is_text, uint64_t buckets, empty):
    """Of the rows of (bytes, offsets) parts. Text that is not UTF-8 raises, as it would elsewhere."""
    cdef Py_ssize_t n = cnp.PyArray_SIZE(rows), i
    cdef cnp.ndarray out = empty((n,), NUMBER_DTYPES[int])
    cdef int64_t* bucket = <int64_t*>cnp.PyArray_DATA(out)
    cdef const char** starts = <const char**>new_memory(n * sizeof(char*))
    try:
        if not find_spans(parts, which, rows, starts, bucket):
            return None
        for i in range(n):
            if i + AHEAD < n:
                BK_PREFETCH(starts[i + AHEAD])
            if is_text and not bk_is_ascii(starts[i], bucket[i]):
                PyUnicode_DecodeUTF8(starts[i], bucket[i], NULL)
            bucket[i] = bk_bucket(starts[i], bucket[i], buckets)
    finally:
        PyMem_Free(starts)
    return out


def hash_integers(cnp.ndarray numbers, bint is_signed, uint64_t buckets, empty):
    """`numbers` are int64, which may stand for uint64."""
    cdef Py_ssize_t n = cnp.PyArray_SIZE(numbers), i
    cdef cnp.ndarray out = empty((n,), NUMBER_DTYPES[int])
    if not are_row_numbers(<PyObject*>numbers, n):
        return None
    cdef const int64_t* number = <const int64_t*>cnp.PyArray_DATA(numbers)
    cdef int64_t* bucket = <int64_t*>cnp.PyArray_DATA(out)
    for i in range(n):
        bucket[i] = bk_integer_bucket(number[i], is_signed, buckets)
    return out


def hash_values(list values, uint64_t buckets, empty, as_bytes):
    """`as_bytes(value)` gives what to hash of an unusual value, None for 0, or False to decline."""
    cdef Py_ssize_t n = len(values), i
    cdef cnp.ndarray out = empty((n,), NUMBER_DTYPES[int])
    cdef int64_t* bucket = <int64_t*>cnp.PyArray_DATA(out)
    cdef int64_t whole = 0
    cdef PyObject* item
    for i in range(n):
        if len(values) != n:
            return None
        if i + 16 < n:
            BK_PREFETCH(BK_ITEMS(<PyObject*>values)[i + 16])
        item = BK_ITEMS(<PyObject*>values)[i]
        if type(<object>item) is str and PyUnicode_IS_COMPACT_ASCII(item):
            bucket[i] = bk_bucket(PyUnicode_DATA(item), PyUnicode_GET_LENGTH(item), buckets)
            continue
        if BK_TYPE(item) == &PyLong_Type and bk_int64(item, &whole):
            bucket[i] = bk_integer_bucket(whole, True, buckets)
            continue
        value = <object>item
        if is_number(value) and isinstance(value, SIGNED):
            bucket[i] = bk_integer_bucket(value.__index__(), True, buckets)
            continue
        if type(value) is str:
            value = (<str>value).encode("utf-8", "surrogatepass")
        elif value is not None and type(value) is not bytes:
            value = as_bytes(value)
        if value is False:
            return None
        bucket[i] = 0 if value is None else bk_bucket(<bytes?>value, len(value), buckets)
    return out


cdef object SIGNED = np.signedinteger
