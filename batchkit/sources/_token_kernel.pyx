# cython: language_level=3, boundscheck=False, wraparound=False, cdivision=True
"""`_tokens._gather.with_numpy`, compiled. Every index is checked before its use."""

cimport numpy as cnp
from libc.stdint cimport int64_t

cnp.import_array()

cdef extern from *:
    """
    #include <stdint.h>
    #include <string.h>

    /* By memcpy, since a file's tokens need not be aligned. */
    #define WIDEN(type) \
        for (int64_t at = 0; at < count; at++) { \
            type token; \
            memcpy(&token, from + at * sizeof(type), sizeof(type)); \
            to[at] = token; \
        } \
        break;

    static void widen(int64_t *to, const char *from, int64_t count, int64_t kind) {
        switch (kind) {  /* In the order of KINDS. */
            case 0: WIDEN(uint8_t)
            case 1: WIDEN(int8_t)
            case 2: WIDEN(uint16_t)
            case 3: WIDEN(int16_t)
            case 4: WIDEN(uint32_t)
            case 5: WIDEN(int32_t)
            default: WIDEN(int64_t)
        }
    }

    #ifdef __GNUC__
    #define fetch(address) __builtin_prefetch(address)
    #else
    #define fetch(address)
    #endif
    """
    void fetch(const char *address) noexcept nogil
    void widen(int64_t *to, const char *source, int64_t count, int64_t kind) noexcept nogil

cdef int64_t[7] SIZES = [1, 1, 2, 2, 4, 4, 8]

cdef struct Part:
    const char *tokens
    int64_t count
    int64_t kind


cdef int64_t *_matrix(cnp.ndarray out, int64_t rows, int64_t length) except? NULL:
    if not (
        cnp.PyArray_ISCARRAY(out) and cnp.PyArray_ISSIGNED(out) and cnp.PyArray_ITEMSIZE(out) == 8
        and out.ndim == 2 and out.shape[0] == rows and out.shape[1] == length
    ):
        raise ValueError("the output must be a contiguous int64 matrix of rows by length")
    return <int64_t *>cnp.PyArray_DATA(out)


cdef Part _of_array(cnp.ndarray array) except *:
    cdef int64_t size = cnp.PyArray_ITEMSIZE(array), kind
    if not (
        array.ndim == 1 and cnp.PyArray_IS_C_CONTIGUOUS(array) and cnp.PyArray_ISINTEGER(array)
        and cnp.PyArray_ISNOTSWAPPED(array) and (size < 8 or cnp.PyArray_ISSIGNED(array))
    ):
        raise ValueError("a part must be a contiguous array of one of the KINDS")
    kind = 6 if size == 8 else size // 2 * 2 + (1 if cnp.PyArray_ISSIGNED(array) else 0)
    return Part(<const char *>cnp.PyArray_DATA(array), array.shape[0], kind)


cdef int64_t _part_at(const int64_t[::1] begins, int64_t position) noexcept:
    """The last part that begins at or before ``position``."""
    cdef int64_t low = 0, high = begins.shape[0], middle
    while high - low > 1:
        middle = (low + high) // 2
        if begins[middle] <= position:
            low = middle
        else:
            high = middle
    return low


cdef void _fetch_ahead(Part part, int64_t local, int64_t width) noexcept:
    """Shuffled rows lie far apart, so the next is on its way while this one is written."""
    cdef int64_t at, size = SIZES[part.kind]
    if 0 <= local <= part.count - width:
        for at in range(0, min(width * size, 4096), 64):
            fetch(part.tokens + local * size + at)


def gather(
    const int64_t[::1] begins not None,
    parts,
    int64_t eos,
    const int64_t[::1] rows not None,
    cnp.ndarray inputs not None,
    cnp.ndarray targets,
):
    if inputs.ndim != 2 or not inputs.shape[1] or begins.shape[0] < 2:
        raise ValueError("there is nothing to gather")
    cdef int64_t length = inputs.shape[1], count = begins.shape[0] - 1
    cdef int64_t width = length + (targets is not None)
    cdef int64_t *first = _matrix(inputs, rows.shape[0], length)
    cdef int64_t *second = NULL if targets is None else _matrix(targets, rows.shape[0], length)
    cdef const unsigned char[::1] data
    cdef const int64_t[:] offsets, lengths, kinds
    cdef bint in_table = isinstance(parts, tuple)
    cdef dict opened = {}
    cdef Part part
    cdef const char *part_tokens
    cdef int64_t at, number, position, done, local, taken, offset, skip, known = -1
    if in_table:
        data, offsets, lengths, kinds = parts
        if not offsets.shape[0] == lengths.shape[0] == kinds.shape[0] == count:
            raise ValueError("the table must have a line for each part")

    for at in range(rows.shape[0]):
        if rows[at] < 0 or begins[count] < width or rows[at] > (begins[count] - width) // length:
            raise IndexError(f"there is no row {rows[at]}")
        position, done = rows[at] * length, 0
        number = _part_at(begins, position)
        while done < width:
            if number >= count or begins[number] < 0:
                raise IndexError("the parts end within a row")
            if in_table:
                offset, part.count, part.kind = offsets[number], lengths[number], kinds[number]
                if not (
                    0 <= part.kind < 7 and 0 <= offset < data.shape[0] + 1
                    and 0 <= part.count <= (data.shape[0] - offset) // SIZES[part.kind]
                ):
                    raise IndexError(f"part {number} lies outside the data")
                part.tokens = <const char *>&data[0] + offset
            elif number != known:
                array = opened.get(number)
                if array is None:
                    array = opened[number] = parts(number)
                if not isinstance(array, cnp.ndarray):
                    raise ValueError("a part must be an array")
                part, known = _of_array(array), number
            local = position + done - begins[number]
            if not 0 <= local <= part.count:
                raise IndexError(f"part {number} does not have the length that it was given")
            taken = min(width - done, part.count - local)
            if not done and at + 1 < rows.shape[0] and 0 <= rows[at + 1] <= begins[count] // length:
                _fetch_ahead(part, rows[at + 1] * length - begins[number], width)
            if taken:
                part_tokens = part.tokens + local * SIZES[part.kind]
                widen(first + done, part_tokens, min(taken, length - done), part.kind)
                if second:
                    skip = done == 0
                    part_tokens += skip * SIZES[part.kind]
                    widen(second + done + skip - 1, part_tokens, taken - skip, part.kind)
                done += taken
            if eos >= 0 and done < width:
                if done < length:
                    first[done] = eos
                if second and done:
                    second[done - 1] = eos
                done += 1
            number += 1
        first += length
        if second:
            second += length
