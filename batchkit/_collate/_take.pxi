# Part of _kernel.pyx: rows of several parts, straight into the batch.
#
# A part is an array with its rows on the first axis, or a pair (values, offsets). Row `i` of the
# result is row `rows[i]` of `parts[which[i]]`. A part is looked at only when a row of it is asked
# for, and every row number and offset is checked, since those of a mapped file may be damaged.

cdef extern from *:
    """
    #define BK_WIDEN(from, to) { \\
        for (Py_ssize_t i = 0; i < n; i++) { \\
            from value; \\
            memcpy(&value, source + i * sizeof(from), sizeof(from)); \\
            ((to *)target)[i] = value; \\
        } \\
        break; \\
    }
    /* `code` is the size of a source item, negative for signed integers, and 0 for float32. */
    static void bk_widen(char *target, const char *source, Py_ssize_t n, int code) {
        switch (code) {
        case -4: BK_WIDEN(int32_t, int64_t)
        case -2: BK_WIDEN(int16_t, int64_t)
        case -1: BK_WIDEN(int8_t, int64_t)
        case 0: BK_WIDEN(float, double)
        case 1: BK_WIDEN(uint8_t, int64_t)
        case 2: BK_WIDEN(uint16_t, int64_t)
        case 4: BK_WIDEN(uint32_t, int64_t)
        }
    }
    """
    void bk_widen(char*, const char*, Py_ssize_t, int) nogil

cdef enum:
    AS_STORED = 16
    UNFIT = 17
    NUMBERS_AT_ONCE = 256
    AHEAD = 48

ctypedef fused number_t:
    uint8_t
    uint16_t
    uint32_t
    uint64_t

cdef struct Part:
    const char* data  # NULL until the part has been looked at.
    Py_ssize_t rows
    Py_ssize_t stride  # From one row to the next, or with offsets, from one step to the next.
    const char* offsets
    Py_ssize_t steps  # Of each row, or with offsets, of all together.
    bint wide  # Whether the offsets have 64 bits.


cdef bint are_row_numbers(PyObject* rows, Py_ssize_t n) noexcept:
    return (
        BK_TYPE(rows) == &PyArray_Type
        and cnp.PyArray_ISCARRAY_RO(<cnp.ndarray>rows)
        and cnp.PyArray_ISSIGNED(<cnp.ndarray>rows)
        and cnp.PyArray_ITEMSIZE(<cnp.ndarray>rows) == 8
        and cnp.PyArray_SIZE(<cnp.ndarray>rows) == n
    )


cdef bint name_rows(which, rows, Py_ssize_t n, const int64_t** number) noexcept:
    """Whether these are `n` numbers of parts and rows. `number` gets the former, or NULL."""
    if which is not None and not are_row_numbers(<PyObject*>which, n):
        return False
    number[0] = <int64_t*>(<char*>NULL if which is None else BK_DATA(<PyObject*>which))
    return are_row_numbers(<PyObject*>rows, n)


cdef bint holds(PyObject* array, int axis, PyObject* dtype, PyObject* out, int out_axis) noexcept:
    """Whether `array` has `dtype`, from `axis` on the shape that `out` has from `out_axis` on, and
    no gaps within an entry of its first axis."""
    cdef int at
    cdef Py_ssize_t size
    if BK_TYPE(array) != &PyArray_Type or BK_NDIM(array) - axis != BK_NDIM(out) - out_axis:
        return False
    for at in range(BK_NDIM(out) - out_axis):
        if BK_DIMS(array)[axis + at] != BK_DIMS(out)[out_axis + at]:
            return False
    size = cnp.PyArray_ITEMSIZE(<cnp.ndarray>array)
    for at in range(BK_NDIM(array) - 1, 0, -1):
        if BK_DIMS(array)[at] > 1 and cnp.PyArray_STRIDE(<cnp.ndarray>array, at) != size:
            return False
        size *= BK_DIMS(array)[at]
    return BK_SAME_DTYPE(BK_DESCR(array), dtype)


cdef bint look_at(
    PyObject* given, Part* part, PyObject* dtype, PyObject* out, int out_axis, bint by_step
) noexcept:
    """Fill in `part`, if its rows (or `by_step`, their steps) are what `out` holds from an axis."""
    cdef PyObject* offsets
    part.offsets = NULL
    if by_step and BK_TYPE(given) == &PyTuple_Type and BK_SIZE(given) == 2:
        given, offsets = BK_ITEMS(given)[0], BK_ITEMS(given)[1]
        if not holds(given, 1, dtype, out, out_axis) or not BK_CONTIGUOUS(given):
            return False
        if BK_TYPE(offsets) != &PyArray_Type or BK_NDIM(offsets) != 1:
            return False
        part.wide = cnp.PyArray_ITEMSIZE(<cnp.ndarray>offsets) == 8
        if not (
            cnp.PyArray_ISCARRAY_RO(<cnp.ndarray>offsets)
            and cnp.PyArray_ISSIGNED(<cnp.ndarray>offsets)
            and (part.wide or cnp.PyArray_ITEMSIZE(<cnp.ndarray>offsets) == 4)
        ):
            return False
        part.offsets, part.rows = BK_DATA(offsets), max(BK_DIMS(offsets)[0] - 1, 0)
        part.steps, part.stride = BK_DIMS(given)[0], bytes_from(<cnp.ndarray>given, 1)
    elif holds(given, 2 if by_step else 1, dtype, out, out_axis):
        part.rows, part.stride = BK_DIMS(given)[0], cnp.PyArray_STRIDE(<cnp.ndarray>given, 0)
        part.steps = BK_DIMS(given)[1] if by_step else 1
    else:
        return False
    part.data = BK_DATA(given)
    return True


cdef bint find_rows(
    list parts, which, rows, Py_ssize_t n, PyObject* dtype, PyObject* out, int out_axis,
    const char** starts, int64_t* lengths,
) except -1:
    """Where each of `n` rows starts, and if `lengths` is given, how many steps it has."""
    cdef Py_ssize_t count = len(parts), i
    cdef const int64_t* number = NULL
    cdef int64_t at = 0, start, stop
    cdef Part* part
    if not name_rows(which, rows, n, &number):
        return False
    cdef const int64_t* row = <const int64_t*>BK_DATA(<PyObject*>rows)
    # With more parts than rows, a table of all parts would cost more than it saves.
    cdef bint remember = count <= n
    cdef Part* table = <Part*>PyMem_Calloc(count + 1 if remember else 1, sizeof(Part))
    if table == NULL:
        raise MemoryError
    try:
        for i in range(n):
            if remember and i + AHEAD < n:
                part = table if number == NULL else table + min(<size_t>number[i + AHEAD], <size_t>count)
                if part.offsets != NULL:
                    BK_PREFETCH(part.offsets + (<uint64_t>row[i + AHEAD] << (2 + part.wide)))
            if number != NULL:
                at = number[i]
            if <uint64_t>at >= <uint64_t>count:
                return False
            part = table + at if remember else table
            if (part.data == NULL or not remember) and not look_at(
                BK_ITEMS(<PyObject*>parts)[at], part, dtype, out, out_axis, lengths != NULL
            ):
                return False
            if <uint64_t>row[i] >= <uint64_t>part.rows:
                return False
            if part.offsets == NULL:
                starts[i] = part.data + row[i] * part.stride
                if lengths != NULL:
                    lengths[i] = part.steps
                continue
            if part.wide:
                start = (<const int64_t*>part.offsets)[row[i]]
                stop = (<const int64_t*>part.offsets)[row[i] + 1]
            else:
                start = (<const int32_t*>part.offsets)[row[i]]
                stop = (<const int32_t*>part.offsets)[row[i] + 1]
            if not 0 <= start <= stop <= part.steps:
                return False
            starts[i], lengths[i] = part.data + start * part.stride, stop - start
    finally:
        PyMem_Free(table)
    return True


cdef tuple first_values(list parts, which):
    """The array that holds the first row, and the axis at which its steps' shape starts."""
    cdef int64_t at = 0
    if which is not None:
        if BK_TYPE(<PyObject*>which) != &PyArray_Type or BK_NDIM(<PyObject*>which) != 1:
            return None
        if not len(which) or not are_row_numbers(<PyObject*>which, len(which)):
            return None
        at = (<const int64_t*>BK_DATA(<PyObject*>which))[0]
    if not 0 <= at < len(parts):
        return None
    values, axis = parts[at], 2
    if type(values) is tuple and len(<tuple>values) == 2:
        values, axis = (<tuple>values)[0], 1
    if BK_TYPE(<PyObject*>values) != &PyArray_Type or not plain((<cnp.ndarray>values).descr):
        return None
    return values, axis


cdef int widening(cnp.dtype stored, cnp.ndarray out) noexcept:
    """The code for `bk_widen`, AS_STORED, or UNFIT if `out` cannot take the stored values."""
    cdef cnp.dtype wanted = out.descr
    if BK_SAME_DTYPE(<PyObject*>stored, <PyObject*>wanted):
        return AS_STORED
    if wanted.itemsize != 8 or stored.itemsize > 4 or not cnp.PyArray_ISCARRAY(out):
        return UNFIT
    if stored.type_num == cnp.NPY_FLOAT and wanted.type_num == cnp.NPY_DOUBLE:
        return 0
    if not cnp.PyTypeNum_ISSIGNED(wanted.type_num) or not cnp.PyTypeNum_ISINTEGER(stored.type_num):
        return UNFIT
    return -stored.itemsize if cnp.PyTypeNum_ISSIGNED(stored.type_num) else stored.itemsize


cdef void* new_memory(Py_ssize_t size) except NULL:
    cdef void* memory = PyMem_Malloc(size + 1)
    if memory == NULL:
        raise MemoryError
    return memory


cdef inline Py_ssize_t copy_numbers(
    number_t* target, const Part* table, uint64_t count, const int64_t* number, const int64_t* row,
    Py_ssize_t first, Py_ssize_t n,
) noexcept nogil:
    """Copy rows from `first` on, up to one that is not in a known part, and give its place."""
    cdef const char* starts[NUMBERS_AT_ONCE]
    cdef Py_ssize_t i, found = NUMBERS_AT_ONCE
    cdef Part only = table[0]
    cdef const Part* part
    # The time goes to cache misses, and the fewer loads lie between them, the more of them overlap.
    if number == NULL:
        for i in range(first, n):
            if <uint64_t>row[i] >= <uint64_t>only.rows:
                return i
            memcpy(target + i, only.data + row[i] * only.stride, sizeof(number_t))
        return n
    while found == NUMBERS_AT_ONCE:
        found = 0
        for i in range(first, min(first + NUMBERS_AT_ONCE, n)):
            if <uint64_t>number[i] >= count:
                break
            part = table + number[i]
            if <uint64_t>row[i] >= <uint64_t>part.rows:
                break
            starts[found] = part.data + row[i] * part.stride
            BK_PREFETCH(starts[found])
            found += 1
        for i in range(found):
            memcpy(target + first + i, starts[i], sizeof(number_t))
        first += found
    return first


cdef bint take_numbers(list parts, which, rows, cnp.ndarray out, Py_ssize_t size) except -1:
    """`take` for rows of 1, 2, 4 or 8 bytes, each of which costs but a few instructions."""
    cdef Py_ssize_t count = len(parts), n = cnp.PyArray_DIM(out, 0), i = 0
    cdef const int64_t* number = NULL
    cdef char* to = cnp.PyArray_BYTES(out)
    cdef int64_t at
    if not name_rows(which, rows, n, &number):
        return False
    cdef const int64_t* row = <const int64_t*>BK_DATA(<PyObject*>rows)
    cdef Part* table = <Part*>PyMem_Calloc(count + 1, sizeof(Part))
    if table == NULL:
        raise MemoryError
    try:
        while i < n:
            at = 0 if number == NULL else number[i]
            if <uint64_t>at >= <uint64_t>count or table[at].data != NULL or not look_at(
                BK_ITEMS(<PyObject*>parts)[at], table + at, BK_DESCR(<PyObject*>out),
                <PyObject*>out, 1, False,
            ):
                return False
            if size == 8:
                i = copy_numbers(<uint64_t*>to, table, count, number, row, i, n)
            elif size == 4:
                i = copy_numbers(<uint32_t*>to, table, count, number, row, i, n)
            elif size == 2:
                i = copy_numbers(<uint16_t*>to, table, count, number, row, i, n)
            else:
                i = copy_numbers(<uint8_t*>to, table, count, number, row, i, n)
    finally:
        PyMem_Free(table)
    return True


def take(list parts, which, cnp.ndarray rows, empty, wanted=None):
    """Rows of arrays, stacked. `wanted` maps a dtype to int64 or float64, to widen it on the way."""
    return taken(parts, which, rows, empty, wanted)


cdef object taken(list parts, which, cnp.ndarray rows, empty, wanted):
    cdef Py_ssize_t n = cnp.PyArray_SIZE(rows), i, size
    cdef Piece* pieces = NULL
    found = first_values(parts, which)
    if found is None or found[1] != 2 or not are_row_numbers(<PyObject*>rows, n):
        return None
    cdef cnp.ndarray first = found[0]
    if not cnp.PyArray_NDIM(first):
        return None
    dtype = first.descr
    cdef cnp.ndarray out = empty(shape_of(n, first), dtype if wanted is None else wanted(dtype))
    cdef int code = widening(dtype, out)
    cdef char* target = cnp.PyArray_BYTES(out)
    size = bytes_from(out, 1)
    if code == AS_STORED and size in (1, 2, 4, 8) and len(parts) <= n:
        return out if take_numbers(parts, which, rows, out, size) else None
    cdef const char** starts = <const char**>new_memory(n * sizeof(char*))
    try:
        if code == UNFIT or not find_rows(
            parts, which, rows, n, <PyObject*>dtype, <PyObject*>out, 1, starts, NULL
        ):
            return None
        if code != AS_STORED:
            for i in range(n):
                if i + 16 < n:
                    BK_PREFETCH(starts[i + 16])
                bk_widen(target + i * size, starts[i], size // 8, code)
        else:
            pieces = new_pieces(n)
            for i in range(n):
                pieces[i] = Piece(starts[i], target + i * size, size)
            copy_pieces(pieces, n, n * size)
    finally:
        PyMem_Free(starts)
        PyMem_Free(pieces)
    return out


def measure_taken(list parts, which, cnp.ndarray rows):
    """As `measure`, for rows of parts."""
    cdef Py_ssize_t n = cnp.PyArray_SIZE(rows)
    found = first_values(parts, which)
    if found is None or found[0].ndim < found[1]:
        return None
    values, axis = found
    cdef cnp.ndarray lengths = np.empty(n, np.int64)
    cdef const char** starts = <const char**>new_memory(n * sizeof(char*))
    try:
        if not find_rows(
            parts, which, rows, n, BK_DESCR(<PyObject*>values), <PyObject*>values, axis, starts,
            <int64_t*>cnp.PyArray_DATA(lengths),
        ):
            return None
    finally:
        PyMem_Free(starts)
    return lengths, values.shape[axis:], values.dtype


def lay_taken(list parts, which, cnp.ndarray rows, cnp.ndarray out, bytes padding, bint left):
    """As `lay`, for rows of parts. `out` may be int64 or float64 for narrower values."""
    cdef Py_ssize_t n = cnp.PyArray_SIZE(rows), i, count, width = 0, skip = 0, gap = 0, total = 0
    cdef int step_axis = 1 if padding is None else 2
    found = first_values(parts, which)
    if found is None or cnp.PyArray_NDIM(out) < step_axis:
        return False
    cdef cnp.dtype dtype = found[0].dtype
    cdef int code = widening(dtype, out)
    cdef Py_ssize_t step = bytes_from(out, step_axis)
    cdef Py_ssize_t stored_step = step if code == AS_STORED else step // 8 * dtype.itemsize
    cdef char* target = cnp.PyArray_BYTES(out)
    cdef char* start
    cdef const char** starts = <const char**>new_memory(n * (sizeof(char*) + 8 + sizeof(Piece)) + 8)
    cdef Piece* pieces = <Piece*>(starts + n)
    cdef int64_t* length = <int64_t*>(pieces + n)
    try:
        if code == UNFIT or not find_rows(
            parts, which, rows, n, <PyObject*>dtype, <PyObject*>out, step_axis, starts, length
        ):
            return False
        for i in range(n):
            total += length[i]
        if cnp.PyArray_DIM(out, 0) != (total if padding is None else n):
            return False
        if padding is not None:
            width = cnp.PyArray_DIM(out, 1)
        for i in range(n):
            count, start = length[i], target
            if i + 4 < n:
                bk_prefetch_span(starts[i + 4], min(length[i + 4] * stored_step + 63, 1024))
            if padding is not None:
                count = min(count, width)
                gap = (width - count) * step
                skip = length[i] - count if left else 0
                start = target + gap if left else target
                fill(target if left else target + count * step, gap, padding, len(padding))
            pieces[i] = Piece(starts[i] + skip * stored_step, start, count * step)
            if code != AS_STORED:
                bk_widen(start, pieces[i].source, count * step // 8, code)
            target += count * step + gap
        if code == AS_STORED:
            copy_pieces(pieces, n, cnp.PyArray_NBYTES(out))
    finally:
        PyMem_Free(starts)
    return True


cdef bint find_spans(
    list parts, which, cnp.ndarray rows, const char** starts, int64_t* lengths
) except -1:
    """`find_rows` for (bytes, offsets) parts."""
    found = first_values(parts, which)
    if found is None or found[0].ndim != 1 or found[0].itemsize != 1:
        return False
    cdef PyObject* values = <PyObject*>found[0]
    return find_rows(
        parts, which, rows, cnp.PyArray_SIZE(rows), BK_DESCR(values), values, 1, starts, lengths
    )


cdef object take_strings(list parts, which, cnp.ndarray rows, bint decode):
    """Rows of (bytes, offsets) parts, as bytes or decoded from UTF-8."""
    cdef Py_ssize_t n = cnp.PyArray_SIZE(rows), i
    cdef list strings = [None] * n
    cdef const char** starts = <const char**>new_memory(n * (sizeof(char*) + 8) + 8)
    cdef int64_t* length = <int64_t*>(starts + n + n % 2)
    try:
        if not find_spans(parts, which, rows, starts, length):
            return None
        # Making a str or bytes starts no garbage collection, so no Python code runs here.
        for i in range(n):
            if i + 16 < n:
                bk_prefetch_span(starts[i + 16], min(length[i + 16] + 63, 256))
            if decode:
                strings[i] = PyUnicode_DecodeUTF8(starts[i], length[i], NULL)
            else:
                strings[i] = PyBytes_FromStringAndSize(starts[i], length[i])
    finally:
        PyMem_Free(starts)
    return strings


def with_bit(list bitmaps, which, cnp.ndarray rows):
    """Of the rows whose bit is set: their places among `rows`, their parts and their rows.

    A bitmap is `(bytes, the first row's bit)`, or None if all bits are set.
    """
    cdef Py_ssize_t n = cnp.PyArray_SIZE(rows), count = len(bitmaps), i, found = 0
    cdef const int64_t* number = NULL
    cdef cnp.ndarray out = np.empty((3, n), np.int64), packed
    cdef int64_t* place = <int64_t*>cnp.PyArray_DATA(out)
    cdef uint64_t at = 0, bit
    cdef const Part* later
    if not name_rows(which, rows, n, &number):
        return None
    cdef const int64_t* row = <const int64_t*>BK_DATA(<PyObject*>rows)
    cdef Part* table = <Part*>PyMem_Calloc(count + 1, sizeof(Part))
    if table == NULL:
        raise MemoryError
    try:
        for i in range(count):
            if bitmaps[i] is not None:
                packed, table[i].steps = <tuple?>bitmaps[i]
                if packed is None or not cnp.PyArray_IS_C_CONTIGUOUS(packed):
                    return None
                table[i].data, table[i].rows = cnp.PyArray_BYTES(packed), cnp.PyArray_NBYTES(packed)
        # The bits come first, so that no store waits for one to learn its address.
        for i in range(n):
            if i + AHEAD < n:
                later = table if number == NULL else table + min(<size_t>number[i + AHEAD], <size_t>count)
                BK_PREFETCH(<void*>(<size_t>later.data + (<size_t>(row[i + AHEAD] + later.steps) >> 3)))
            if number != NULL:
                at = number[i]
            bit = row[i] + table[min(at, <uint64_t>count)].steps
            if at >= <uint64_t>count or (table[at].data and bit >> 3 >= <uint64_t>table[at].rows):
                return None
            place[i] = table[at].data[bit >> 3] >> (bit & 7) & 1 if table[at].data else 1
    finally:
        PyMem_Free(table)
    for i in range(n):
        bit = place[i]
        place[found], place[n + found] = i, row[i]
        if number != NULL:
            place[2 * n + found] = number[i]
        found += bit
    return out[0, :found], None if which is None else out[2, :found], out[1, :found]
