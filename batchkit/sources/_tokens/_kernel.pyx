# cython: language_level=3, boundscheck=False, wraparound=False, cdivision=True
"""The numpy code of `_gather`, `_positions` and `_segments`, compiled. Every index is checked.

Shuffled rows lie far apart, so most of the time would go to waiting for their tokens. The copies
are therefore listed first, and each one's tokens are fetched while the one before it is written.
A short copy is written too soon to hide that wait, so the opening of each is fetched earlier.
"""

cimport numpy as cnp
from libc.stdint cimport INT64_MAX, int32_t, int64_t
from libc.string cimport memcpy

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

    /* glibc chooses between the two versions when the module is loaded. */
    #if defined(__x86_64__) && defined(__GLIBC__) && defined(__has_attribute)
    #if __has_attribute(target_clones)
    #define CLONED __attribute__((target_clones("avx2", "default")))
    #endif
    #endif
    #ifndef CLONED
    #define CLONED
    #endif

    CLONED
    static void widen(int64_t *__restrict to, const char *from, int64_t count, int64_t kind) {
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

    CLONED
    static void count_up(int64_t *to, int64_t count) {
        for (int64_t at = 0; at < count; at++) to[at] = at;
    }

    CLONED
    static void repeat(int64_t *to, int64_t count, int64_t value) {
        for (int64_t at = 0; at < count; at++) to[at] = value;
    }

    /* Most blocks hold no eos, and for those the loop can be vectorised. */
    CLONED
    static void count_to_eos(int64_t *__restrict to, const int64_t *from, int64_t count, int64_t eos) {
        for (int64_t start = 0, next = 0; start < count; start += 64) {
            int64_t stop = count - start < 64 ? count : start + 64, ends = 0;
            for (int64_t at = start; at < stop; at++) {
                to[at] = next + (at - start);
                ends += from[at] == eos;
            }
            if (!ends) next += stop - start;
            else for (int64_t at = start; at < stop; at++) {
                to[at] = next;
                next = from[at] == eos ? 0 : next + 1;
            }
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
    void count_up(int64_t *to, int64_t count) noexcept nogil
    void repeat(int64_t *to, int64_t count, int64_t value) noexcept nogil
    void count_to_eos(int64_t *to, const int64_t *source, int64_t count, int64_t eos) noexcept nogil

cdef int64_t[7] SIZES = [1, 1, 2, 2, 4, 4, 8]

cdef enum:
    MOST_COPIES = 256  # A longer list is written out, and started again.
    TOKENS_AT_ONCE = 128
    CACHE_LINE = 64
    OPENING = 5 * 64  # The bytes of a copy that are fetched as soon as it is listed.

cdef struct Part:
    const char *tokens
    int64_t count
    int64_t kind

cdef struct Copy:
    Part source
    int64_t *inputs  # The start of the row.
    int64_t *targets  # Likewise, or NULL.
    int64_t column  # Where in the row's inputs the first token goes.


cdef int64_t *_matrix(cnp.ndarray out, int64_t rows, int64_t length) except? NULL:
    if not (
        cnp.PyArray_ISCARRAY(out) and cnp.PyArray_ISSIGNED(out) and cnp.PyArray_ITEMSIZE(out) == 8
        and out.ndim == 2 and out.shape[0] == rows and out.shape[1] == length
    ):
        raise ValueError("the output must be a contiguous int64 matrix of rows by length")
    return <int64_t *>cnp.PyArray_DATA(out)


cdef inline Part _if_ids(cnp.ndarray array) noexcept:
    """The kind is -1 unless this is a contiguous array of one of the KINDS."""
    cdef int64_t size = cnp.PyArray_ITEMSIZE(array), kind
    if not (
        array.ndim == 1 and cnp.PyArray_IS_C_CONTIGUOUS(array) and cnp.PyArray_ISINTEGER(array)
        and cnp.PyArray_ISNOTSWAPPED(array) and (size < 8 or cnp.PyArray_ISSIGNED(array))
    ):
        return Part(NULL, 0, -1)
    kind = 6 if size == 8 else size // 2 * 2 + (1 if cnp.PyArray_ISSIGNED(array) else 0)
    return Part(<const char *>cnp.PyArray_DATA(array), array.shape[0], kind)


cdef Part _of_array(array) except *:
    if not isinstance(array, cnp.ndarray):
        raise ValueError("a part must be an array")
    cdef Part part = _if_ids(<cnp.ndarray>array)
    if part.kind < 0:
        raise ValueError("a part must be a contiguous array of one of the KINDS")
    return part


cdef Part _of_numbers(array) except *:
    """As a memoryview of int64, which would take a microsecond to make."""
    if array is None:
        raise TypeError("numbers are needed")
    cdef Part part = _of_array(array)
    if part.kind != 6 or not cnp.PyArray_ISALIGNED(<cnp.ndarray>array):
        raise ValueError("the numbers must be aligned int64")
    return part


cdef inline int64_t _item(Part part, int64_t at) noexcept:
    cdef int64_t value
    cdef int32_t narrow
    if part.kind == 6:
        memcpy(&value, part.tokens + 8 * at, 8)
    elif part.kind == 5:
        memcpy(&narrow, part.tokens + 4 * at, 4)
        value = narrow
    else:
        widen(&value, part.tokens + SIZES[part.kind] * at, 1, part.kind)
    return value


cdef int64_t _part_at(const int64_t *begins, int64_t remaining, int64_t position) noexcept:
    """The last part that begins at or before ``position``."""
    cdef int64_t found = 0, half
    while remaining > 1:
        half = remaining // 2
        found += half * (begins[found + half] <= position)  # A branch would be mispredicted.
        remaining -= half
    return found


cdef void _write(const Copy *copies, int64_t count, int64_t length) noexcept nogil:
    cdef Copy copy
    cdef Part ahead
    cdef const char *tokens
    cdef int64_t at, start, fetched, size, taken, count_in, column
    for at in range(count):
        copy, ahead = copies[at], copies[min(at + 1, count - 1)].source
        size, start, fetched = SIZES[copy.source.kind], 0, 0
        count_in = min(copy.source.count, length - copy.column)
        if copy.targets and copy.column and copy.source.count:
            widen(copy.targets + copy.column - 1, copy.source.tokens, 1, copy.source.kind)
        while start < count_in:
            # A few lines at a time, since asking for many at once stalls the processor.
            while fetched < min(start + TOKENS_AT_ONCE, ahead.count) * SIZES[ahead.kind]:
                fetch(ahead.tokens + fetched)
                fetched += CACHE_LINE
            tokens, column = copy.source.tokens + start * size, copy.column + start
            taken = min(TOKENS_AT_ONCE, count_in - start)
            widen(copy.inputs + column, tokens, taken, copy.source.kind)
            if copy.targets:
                # To the same columns, so that these stores are as well aligned as the inputs'.
                widen(
                    copy.targets + column, tokens + size,
                    min(taken, copy.source.count - start - 1), copy.source.kind,
                )
            start += taken


cdef class Finder:
    """Of any function that gives parts. Its arrays are kept alive while copies point into them."""

    cdef object give
    cdef dict opened
    cdef list held  # Those that only the copies which are listed need.

    cdef object get(self, int64_t number):
        if self.opened is None:
            self.opened = {}
        found = self.opened.get(number)
        if found is None:
            found = self.opened[number] = self.give(number)
        return found

    cdef int find(self, int64_t number, int64_t planned, Part *part) except -1:
        part[0] = _of_array(self.get(number))
        return 0


cdef class InTable(Finder):
    cdef const unsigned char[::1] data
    cdef const int64_t[:] offsets, lengths, kinds

    cdef int find(self, int64_t number, int64_t planned, Part *part) except -1:
        cdef int64_t offset = self.offsets[number], size = self.data.shape[0]
        part.count, part.kind = self.lengths[number], self.kinds[number]
        if not (
            0 <= part.kind < 7 and 0 <= offset <= size
            and 0 <= part.count <= (size - offset) // SIZES[part.kind]
        ):
            raise IndexError(f"part {number} lies outside the data")
        part.tokens = <const char *>&self.data[0] + offset
        return 0


cdef class InChunks(Finder):
    cdef Part starts, order, values, offsets
    cdef int64_t first, stop  # The rows of the chunk at hand.

    cdef int find(self, int64_t number, int64_t planned, Part *part) except -1:
        cdef int64_t row = _item(self.order, number) if self.order.tokens else number
        cdef int64_t chunk, start, stop
        if not self.first <= row < self.stop:
            chunk = _part_at(<const int64_t *>self.starts.tokens, self.starts.count, row)
            if chunk + 1 >= self.starts.count or not 0 <= _item(self.starts, chunk) <= row:
                raise IndexError(f"part {number} lies outside the data")
            values, offsets = <tuple?>self.get(chunk)
            self.values, self.offsets = _of_array(values), _of_array(offsets)
            self.first = _item(self.starts, chunk)
            self.stop = _item(self.starts, chunk + 1)
        if row - self.first >= self.offsets.count - 1:
            raise IndexError(f"part {number} lies outside the data")
        start = _item(self.offsets, row - self.first)
        stop = _item(self.offsets, row - self.first + 1)
        if not 0 <= start <= stop <= self.values.count or stop - start != planned:
            raise IndexError(f"part {number} lies outside the data")
        part.tokens = self.values.tokens + start * SIZES[self.values.kind]
        part.count, part.kind = stop - start, self.values.kind
        return 0


cdef class InList(Finder):
    cdef list samples
    cdef object field

    cdef int find(self, int64_t number, int64_t planned, Part *part) except -1:
        ids = self.samples[number] if number < len(self.samples) else None
        if type(ids) is dict:
            ids = (<dict>ids).get(self.field)
        if cnp.PyArray_CheckExact(ids):
            part[0] = _if_ids(<cnp.ndarray>ids)
            if part.kind >= 0 and part.count == planned:
                self.held.append(ids)
                return 0
        return Finder.find(self, number, planned, part)


cdef Finder _finder(parts, int64_t count):
    cdef InTable table
    cdef InChunks chunks
    cdef InList listed
    cdef Finder finder
    kind = type(parts).__name__ if isinstance(parts, tuple) else None
    if kind is None:
        finder = Finder.__new__(Finder)
        finder.give = parts
        return finder
    if kind == "Chunks":
        chunks = InChunks.__new__(InChunks)
        starts, order, chunks.give = parts
        chunks.starts = _of_numbers(starts)
        if order is not None:
            chunks.order = _of_array(order)
        if not chunks.starts.count or (order is not None and chunks.order.count != count):
            raise ValueError("the order must have a row for each part")
        return chunks
    if kind == "Listed":
        listed = InList.__new__(InList)
        samples, listed.field, listed.give = parts
        listed.samples, listed.held = <list?>samples, []
        return listed
    table = InTable.__new__(InTable)
    table.data, table.offsets, table.lengths, table.kinds = parts
    if not table.offsets.shape[0] == table.lengths.shape[0] == table.kinds.shape[0] == count:
        raise ValueError("the table must have a line for each part")
    return table


def gather(starts, parts, int64_t eos, numbers, cnp.ndarray inputs not None, cnp.ndarray targets):
    cdef Part of_begins = _of_numbers(starts), of_rows = _of_numbers(numbers)
    if inputs.ndim != 2 or not inputs.shape[1] or of_begins.count < 2:
        raise ValueError("there is nothing to gather")
    cdef const int64_t *begins = <const int64_t *>of_begins.tokens
    cdef const int64_t *rows = <const int64_t *>of_rows.tokens
    cdef int64_t length = inputs.shape[1], count = of_begins.count - 1
    cdef int64_t width = length + (targets is not None)
    cdef int64_t *input_row = _matrix(inputs, of_rows.count, length)
    cdef int64_t *target_row = NULL if targets is None else _matrix(targets, of_rows.count, length)
    cdef int64_t last = (begins[count] - width) // length if begins[count] >= width else -1
    cdef Finder finder = _finder(parts, count)
    cdef Part part = Part(NULL, 0, 0)
    cdef Copy copies[MOST_COPIES]
    cdef Copy *copy = copies
    cdef const char *tokens
    cdef int64_t at, number, position, done, local, offset, taken, listed = 0, known = -1

    for at in range(of_rows.count):
        if not 0 <= rows[at] <= last:
            raise IndexError(f"there is no row {rows[at]}")
        position, done, number = rows[at] * length, 0, known
        if known < 0 or not begins[known] <= position < begins[known + 1]:
            number = _part_at(begins, count + 1, position)
        while done < width:
            if number >= count or begins[number] < 0:
                raise IndexError("the parts end within a row")
            if listed == MOST_COPIES:
                _write(copies, listed, length)
                listed, known, finder.held = 0, -1, []
            if number != known:
                finder.find(number, begins[number + 1] - begins[number] - (eos >= 0), &part)
                known = number
            local = position + done - begins[number]
            if not 0 <= local <= part.count:
                raise IndexError(f"part {number} does not have the length that it was given")
            tokens = part.tokens + local * SIZES[part.kind]
            taken = min(width - done, part.count - local)
            if (
                done and listed and eos < 0 and copy.source.kind == part.kind
                and copy.source.tokens + copy.source.count * SIZES[part.kind] == tokens
            ):
                copy.source.count += taken  # The lists of a table lie end to end already.
            else:
                copy = &copies[listed]
                copy[0] = Copy(Part(tokens, taken, part.kind), input_row, target_row, done)
                listed += 1
                offset = 0
                while offset < taken * SIZES[part.kind] and offset < OPENING:
                    fetch(tokens + offset)
                    offset += CACHE_LINE
            done += taken
            if eos >= 0 and done < width:
                if done < length:
                    input_row[done] = eos
                if target_row and done:
                    target_row[done - 1] = eos
                done += 1
            number += 1
        input_row += length
        if target_row:
            target_row += length
    _write(copies, listed, length)


cdef struct Bounds:
    const char *offsets
    const char *picks  # Or NULL.
    int64_t offset_count
    int64_t count
    int64_t shift  # The unit is a power of two, and a division would take longer than the search.


cdef Bounds _of_bounds(tuple bounds) except *:
    offsets, picks, unit = bounds
    cdef Part whole = _of_array(<cnp.ndarray?>offsets)
    cdef Part picked = whole if picks is None else _of_array(<cnp.ndarray?>picks)
    cdef Bounds found = Bounds(whole.tokens, NULL, whole.count, picked.count, 0)
    if whole.kind != 6 or picked.kind != 6:
        raise ValueError("bounds must be int64")
    if picks is not None:
        found.picks = picked.tokens
    found.shift = (1, 2, 4, 8).index(unit)
    return found


cdef inline int64_t _bound(const Bounds *bounds, int64_t number) noexcept nogil:
    cdef int64_t offset
    if bounds.picks:
        memcpy(&number, bounds.picks + 8 * number, 8)
    if not 0 <= number < bounds.offset_count:
        return INT64_MAX
    memcpy(&offset, bounds.offsets + 8 * number, 8)
    return offset >> bounds.shift


def by_bounds(
    const int64_t[::1] firsts not None,
    bounds,
    const int64_t[::1] rows not None,
    cnp.ndarray out not None,
):
    if out.ndim != 2 or not out.shape[1] or firsts.shape[0] < 2:
        raise ValueError("there is nothing to count")
    cdef int64_t length = out.shape[1], count = firsts.shape[0] - 1
    cdef int64_t *to = _matrix(out, rows.shape[0], length)
    cdef dict opened = {}  # It keeps alive the arrays that `file` points into.
    cdef Bounds file = Bounds(NULL, NULL, 0, 0, 0)
    cdef int64_t at, position, end, number, local, stop, bound, low, high, middle, known = -1
    for at in range(rows.shape[0]):
        if not 0 <= rows[at] < firsts[count] // length:
            raise IndexError(f"there is no row {rows[at]}")
        position, end = rows[at] * length, (rows[at] + 1) * length
        while position < end:
            number = _part_at(&firsts[0], count + 1, position)
            if number >= count or not 0 <= firsts[number] <= position < firsts[number + 1]:
                raise IndexError("the files are out of order")
            if number != known:
                found = opened.get(number)
                if found is None:
                    found = opened[number] = tuple(bounds(number))
                file, known = _of_bounds(found), number
            local, stop = position - firsts[number], min(end, firsts[number + 1]) - firsts[number]
            position += stop - local
            low, high = 0, file.count
            while low < high:
                middle = (low + high) // 2
                if _bound(&file, middle) <= local:
                    low = middle + 1
                else:
                    high = middle
            while local < stop:
                bound = min(_bound(&file, low), stop) if low < file.count else stop
                if bound < local:
                    raise IndexError("the documents' bounds are out of order")
                count_up(to, bound - local)
                to, local, low = to + (bound - local), bound, low + 1


def by_eos(cnp.ndarray inputs not None, int64_t eos, cnp.ndarray out not None):
    if out.ndim != 2:
        raise ValueError("the output must be a matrix")
    cdef int64_t at, rows = out.shape[0], length = out.shape[1]
    cdef const int64_t *tokens = _matrix(inputs, rows, length)
    cdef int64_t *to = _matrix(out, rows, length)
    with nogil:
        for at in range(rows):
            count_to_eos(to + at * length, tokens + at * length, length, eos)


def number_segments(
    const int64_t[::1] edges not None,
    const int64_t[::1] sizes not None,
    cnp.ndarray numbers,
    cnp.ndarray positions,
):
    cdef cnp.ndarray out = positions if numbers is None else numbers
    if out is None:
        return
    if out.ndim != 2:
        raise ValueError("the output must be a matrix")
    cdef int64_t row, at, used, rows = edges.shape[0] - 1, length = out.shape[1]
    cdef int64_t *number = NULL if numbers is None else _matrix(numbers, rows, length)
    cdef int64_t *position = NULL if positions is None else _matrix(positions, rows, length)
    for row in range(rows):
        if not 0 <= edges[row] <= edges[row + 1] <= sizes.shape[0]:
            raise IndexError(f"row {row} has segments that do not exist")
        used = 0
        for at in range(edges[row], edges[row + 1]):
            if not 0 <= sizes[at] <= length - used:
                raise IndexError(f"the segments of row {row} do not fit into it")
            if number:
                repeat(number + row * length + used, sizes[at], at - edges[row] + 1)
            if position:
                count_up(position + row * length + used, sizes[at])
            used += sizes[at]
        if number:
            repeat(number + row * length + used, length - used, 0)
        if position:
            repeat(position + row * length + used, length - used, 0)
