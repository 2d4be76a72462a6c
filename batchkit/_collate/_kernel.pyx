# cython: language_level=3, boundscheck=False, wraparound=False, cdivision=True
"""Collation of the common cases, straight into the output.

A function returns None or False for anything but its own case, and the numpy path takes over; so
every error message and every rule of promotion is there, and not here.

`empty` is Python code, and so may change any sample. Whatever was checked before calling it is
checked again while writing, where no Python code runs. `values` itself is never the user's list.
"""

cimport numpy as cnp
from cpython.bytes cimport PyBytes_FromStringAndSize
from cpython.dict cimport PyDict_Next
from cpython.mem cimport PyMem_Calloc, PyMem_Free, PyMem_Malloc
from cpython.object cimport PyObject, PyTypeObject
from cpython.pycapsule cimport PyCapsule_GetPointer, PyCapsule_IsValid
from cpython.ref cimport Py_INCREF
from cpython.unicode cimport PyUnicode_DecodeUTF8
from libc.stdint cimport int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t
from libc.string cimport memcpy, memset

import numpy as np

cnp.import_array()

include "../_memory/_huge_copy.pxi"

cdef extern from *:
    """
    /* Borrowed references throughout: counting them would dirty pages shared with the parent. */
    #define BK_TYPE(o) Py_TYPE(o)
    #define BK_SIZE(o) Py_SIZE(o)
    #define BK_ITEMS(o) PySequence_Fast_ITEMS(o)
    #define BK_FLOAT(o) PyFloat_AS_DOUBLE(o)
    #define BK_DESCR(o) ((PyObject *)PyArray_DESCR((PyArrayObject *)(o)))
    #define BK_NDIM(o) PyArray_NDIM((PyArrayObject *)(o))
    #define BK_DIMS(o) PyArray_DIMS((PyArrayObject *)(o))
    #define BK_DATA(o) PyArray_BYTES((PyArrayObject *)(o))
    #define BK_CONTIGUOUS(o) PyArray_IS_C_CONTIGUOUS((PyArrayObject *)(o))
    /* Each of numpy's number types keeps its value right after the head of the object. */
    #define BK_SCALAR(o) ((const char *)(o) + sizeof(PyObject))
    #define BK_SAME_DTYPE(a, b) \\
        ((a) == (b) || bk_equal_dtypes((PyArray_Descr *)(a), (PyArray_Descr *)(b)))

    /* No Python code may run here. numpy would call `__eq__` on the names and titles of records,
       and for unlike types may make objects, which can start the garbage collector. */
    static int bk_equal_dtypes(PyArray_Descr *a, PyArray_Descr *b) {
        if (PyDataType_HASFIELDS(a) || PyDataType_HASFIELDS(b) || PyDataType_REFCHK(a)) return 0;
        if (a->type_num != b->type_num && !(PyDataType_ISINTEGER(a) && PyDataType_ISINTEGER(b))) {
            return 0;
        }
        return PyArray_EquivTypes(a, b);
    }

    #if defined(__GNUC__)
    /* Without the asm, GCC takes a function that only prefetches to do nothing, and drops it. */
    #define BK_PREFETCH(p) do { __builtin_prefetch(p); __asm__ volatile(""); } while (0)
    #else
    #define BK_PREFETCH(p)
    #endif

    /* Shuffled rows lie all over memory, and waiting for them one by one is most of the time. */
    static inline void bk_prefetch_span(const void *start, Py_ssize_t size) {
        for (Py_ssize_t at = 0; at < size; at += 64) BK_PREFETCH((const char *)start + at);
    }
    #define BK_DICT_TABLE(o) ((const void *)((PyDictObject *)(o))->ma_keys)

    static inline int bk_int64(PyObject *o, int64_t *to) {
        int overflow;
    #if PY_VERSION_HEX >= 0x030C0000
        if (PyUnstable_Long_IsCompact((PyLongObject *)o)) {
            *to = PyUnstable_Long_CompactValue((PyLongObject *)o);
            return 1;
        }
    #else
        Py_ssize_t size = Py_SIZE(o);
        if (size == 1) {
            *to = ((PyLongObject *)o)->ob_digit[0];
            return 1;
        }
        if (size == 0 || size == -1) {
            *to = size ? -(int64_t)((PyLongObject *)o)->ob_digit[0] : 0;
            return 1;
        }
    #endif
        *to = PyLong_AsLongLongAndOverflow(o, &overflow);
        return !overflow;
    }
    """
    PyTypeObject* BK_TYPE(PyObject*)
    Py_ssize_t BK_SIZE(PyObject*)
    PyObject** BK_ITEMS(PyObject*)
    double BK_FLOAT(PyObject*)
    PyObject* BK_DESCR(PyObject*)
    int BK_NDIM(PyObject*)
    cnp.npy_intp* BK_DIMS(PyObject*)
    char* BK_DATA(PyObject*)
    bint BK_CONTIGUOUS(PyObject*)
    const char* BK_SCALAR(PyObject*)
    bint BK_SAME_DTYPE(PyObject*, PyObject*)
    void BK_PREFETCH(const void*) nogil
    void bk_prefetch_span(const void*, Py_ssize_t) nogil
    const void* BK_DICT_TABLE(PyObject*)
    bint bk_int64(PyObject*, int64_t*)
    PyObject* Py_True
    PyTypeObject PyArray_Type, PyBool_Type, PyDict_Type, PyFloat_Type, PyList_Type, PyLong_Type
    PyTypeObject PyTuple_Type

cdef enum:
    MAX_DEPTH = 16
    NUMBERS_AHEAD = 64
    ROWS_AT_ONCE = 32
    WARMED_FIELDS = 16
    # Below this, handing the GIL over and waiting to get it back costs more than the copy.
    LARGE_COPY = 1 << 18

cdef enum Outcome:
    WRITTEN
    MET_FLOAT
    DECLINED

cdef struct Piece:
    const char* source
    char* target
    Py_ssize_t size

cdef int64_t EXACT_IN_DOUBLE = (<int64_t>1) << 53
cdef object FLOAT64 = np.dtype(np.float64)
cdef dict NUMBER_DTYPES = {bool: np.dtype(bool), int: np.dtype(np.int64), float: FLOAT64}
NUMBER_DTYPES.update({np.dtype(code).type: np.dtype(code) for code in "?bBhHiIlLqQefdFD"})


cdef inline void look_ahead(PyObject** samples, Py_ssize_t n) noexcept:
    """Ask for a later sample, a nearer one's table, and the values of a still nearer one."""
    cdef Py_ssize_t position = 0
    cdef PyObject* item
    if n > 12:
        BK_PREFETCH(samples[12])
    if n > 8 and BK_TYPE(samples[8]) == &PyDict_Type:
        bk_prefetch_span(BK_DICT_TABLE(samples[8]), 256)
    if n > 4 and BK_TYPE(samples[4]) == &PyDict_Type:
        while PyDict_Next(<object>samples[4], &position, NULL, &item):
            bk_prefetch_span(item, 65)


def warm(list samples not None, Py_ssize_t first, Py_ssize_t count):
    """Bring some samples into the cache together, for a loop that takes them one by one."""
    cdef PyObject** sample = BK_ITEMS(<PyObject*>samples)
    cdef Py_ssize_t start = max(first, 0), stop = min(first + count, len(samples)), i
    for i in range(start, stop):
        if BK_TYPE(sample[i]) == &PyDict_Type:
            bk_prefetch_span(BK_DICT_TABLE(sample[i]), 192)
    for i in range(start, stop):
        warm_fields(sample[i], False)
    for i in range(start, stop):
        warm_fields(sample[i], True)


cdef inline void warm_fields(PyObject* sample, bint contents) noexcept:
    cdef Py_ssize_t position = 0, count = 0
    cdef PyObject* item
    while count < WARMED_FIELDS:
        if BK_TYPE(sample) == &PyTuple_Type and count < BK_SIZE(sample):
            item = BK_ITEMS(sample)[count]
        elif BK_TYPE(sample) != &PyDict_Type or not PyDict_Next(<object>sample, &position, NULL, &item):
            return
        count += 1
        if not contents:
            bk_prefetch_span(item, 65)
        elif BK_TYPE(item) == &PyArray_Type:
            BK_PREFETCH(BK_DIMS(item))
            bk_prefetch_span(BK_DATA(item), 320)


def split(list values):
    """Dicts with the same keys, or tuples of one length, as a dict of lists."""
    cdef Py_ssize_t n = len(values), i, j, width, position
    cdef PyObject* sample
    cdef PyObject* key
    cdef PyObject* item
    if n == 0:
        return None
    cdef PyTypeObject* kind = BK_TYPE(<PyObject*>values[0])
    if kind != &PyDict_Type and kind != &PyTuple_Type:
        return None
    cdef list keys = list(values[0]) if kind == &PyDict_Type else list(range(len(values[0])))
    width = len(keys)
    cdef list columns = [[None] * n for _ in keys]
    for i in range(n):
        sample = <PyObject*>values[i]
        look_ahead(BK_ITEMS(<PyObject*>values) + i, n - i)
        if BK_TYPE(sample) != kind or len(<object>sample) != width:
            return None
        position = 0
        for j in range(width):
            if kind == &PyTuple_Type:
                item = BK_ITEMS(sample)[j]
            elif not PyDict_Next(<object>sample, &position, &key, &item) or (
                key != <PyObject*>keys[j]
            ):
                # Keys in another order, or equal strings that are not one object.
                try:
                    (<list>columns[j])[i] = (<dict>sample)[keys[j]]
                except KeyError:
                    return None
                continue
            (<list>columns[j])[i] = <object>item
    return dict(zip(keys, columns))


cdef inline bint is_number(value) except -1:
    # A metaclass could make any class equal to a key.
    return type(type(value)) is type and type(value) in NUMBER_DTYPES


cdef bint plain(cnp.dtype dtype):
    if cnp.PyTypeNum_ISNUMBER(dtype.type_num):
        return cnp.PyArray_ISNBO(dtype.byteorder)
    return dtype.isnative and not dtype.hasobject and dtype.itemsize


cdef tuple shape_of(Py_ssize_t n, cnp.ndarray rows):
    """That of `n` such rows."""
    return (n,) if cnp.PyArray_NDIM(rows) == 1 else (n,) + (<object>rows).shape[1:]


cdef bint like(PyObject* array, PyObject* model, int from_axis):
    """Whether `array` has `model`'s dtype and, from an axis on, its shape."""
    cdef int axis
    if BK_TYPE(array) != &PyArray_Type or BK_NDIM(array) != BK_NDIM(model):
        return False
    for axis in range(from_axis, BK_NDIM(model)):
        if BK_DIMS(array)[axis] != BK_DIMS(model)[axis]:
            return False
    return BK_SAME_DTYPE(BK_DESCR(array), BK_DESCR(model))


cdef inline bint fits(PyObject* array, PyObject* out, int from_axis, int out_axis) noexcept:
    """Whether `array`'s values from an axis on are what `out` holds from `out_axis` on."""
    cdef int axis
    if BK_TYPE(array) != &PyArray_Type or BK_NDIM(array) - from_axis != BK_NDIM(out) - out_axis:
        return False
    for axis in range(BK_NDIM(out) - out_axis):
        if BK_DIMS(array)[from_axis + axis] != BK_DIMS(out)[out_axis + axis]:
            return False
    return BK_SAME_DTYPE(BK_DESCR(array), BK_DESCR(out))


cdef Py_ssize_t bytes_from(cnp.ndarray array, int axis) noexcept:
    cdef Py_ssize_t size = cnp.PyArray_ITEMSIZE(array)
    for axis in range(axis, cnp.PyArray_NDIM(array)):
        size *= cnp.PyArray_DIM(array, axis)
    return size


cdef Piece* new_pieces(Py_ssize_t n) except NULL:
    cdef Piece* pieces = <Piece*>PyMem_Malloc((n + 1) * sizeof(Piece))
    if pieces == NULL:
        raise MemoryError
    return pieces


cdef void copy_each(const Piece* pieces, Py_ssize_t n, bint huge) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(n):
        if i + 12 < n:
            bk_prefetch_span(pieces[i + 12].source, min(pieces[i + 12].size + 63, 512))
        if huge and pieces[i].size >= 4096:
            bk_stream(pieces[i].target, pieces[i].source, pieces[i].size)
        elif pieces[i].size == 8:
            memcpy(pieces[i].target, pieces[i].source, 8)
        elif pieces[i].size == 4:
            memcpy(pieces[i].target, pieces[i].source, 4)
        else:
            memcpy(pieces[i].target, pieces[i].source, pieces[i].size)


cdef void copy_pieces(const Piece* pieces, Py_ssize_t n, Py_ssize_t total) noexcept:
    if total < LARGE_COPY:
        copy_each(pieces, n, False)
    else:
        with nogil:
            copy_each(pieces, n, total >= HUGE_COPY)


cdef Outcome write_numbers(
    PyObject** items, Py_ssize_t n, PyTypeObject* kind, char* target, Py_ssize_t itemsize
) noexcept:
    cdef Py_ssize_t i
    cdef PyObject* item
    cdef int64_t whole
    if kind == &PyLong_Type:
        for i in range(n):
            item = items[i]
            if i + NUMBERS_AHEAD < n:
                BK_PREFETCH(items[i + NUMBERS_AHEAD])
            if BK_TYPE(item) != kind:
                return MET_FLOAT if BK_TYPE(item) == &PyFloat_Type else DECLINED
            if not bk_int64(item, <int64_t*>target + i):
                return DECLINED
    elif kind == &PyFloat_Type:
        for i in range(n):
            item = items[i]
            if BK_TYPE(item) == kind:
                (<double*>target)[i] = BK_FLOAT(item)
            elif (
                BK_TYPE(item) == &PyLong_Type
                and bk_int64(item, &whole)
                and -EXACT_IN_DOUBLE <= whole <= EXACT_IN_DOUBLE
            ):
                (<double*>target)[i] = <double>whole
            else:
                return DECLINED
    else:
        for i in range(n):
            if BK_TYPE(items[i]) != kind:
                return DECLINED
            if kind == &PyBool_Type:
                target[i] = items[i] == Py_True
            elif itemsize == 8:
                memcpy(target + i * 8, BK_SCALAR(items[i]), 8)
            elif itemsize == 4:
                memcpy(target + i * 4, BK_SCALAR(items[i]), 4)
            else:
                memcpy(target + i * itemsize, BK_SCALAR(items[i]), itemsize)
    return WRITTEN


cdef Outcome write_nested(
    PyObject** items, Py_ssize_t n, PyTypeObject* kind, char* target, Py_ssize_t item_bytes,
    const cnp.npy_intp* inner, int depth,
) noexcept:
    """Write `n` items, each a number or lists of the `depth` sizes in `inner`, none of them 0."""
    cdef Py_ssize_t i
    cdef Outcome outcome
    if depth == 0:
        return write_numbers(items, n, kind, target, item_bytes)
    for i in range(n):
        if BK_TYPE(items[i]) != &PyList_Type or BK_SIZE(items[i]) != inner[0]:
            return DECLINED
        outcome = write_nested(
            BK_ITEMS(items[i]), inner[0], kind, target + i * item_bytes, item_bytes // inner[0],
            inner + 1, depth - 1,
        )
        if outcome != WRITTEN:
            return outcome
    return WRITTEN


cdef tuple first_number(item):
    """The shape of nested lists, and the type of their numbers, going by the first of each."""
    cdef list shape = []
    while type(item) is list and len(<list>item) and len(shape) < MAX_DEPTH:
        shape.append(len(<list>item))
        item = (<list>item)[0]
    return (tuple(shape), type(item)) if is_number(item) else None


def stack(list values, empty):
    """Like arrays, numbers or lists of numbers, on a new first axis."""
    cdef Py_ssize_t n = len(values), i, size, copies = 0
    cdef cnp.ndarray out
    cdef Piece* pieces
    cdef Outcome outcome
    cdef PyObject* row
    if n == 0:
        return None
    first = values[0]
    if BK_TYPE(<PyObject*>first) != &PyArray_Type:
        found = first_number(first)
        if found is None:
            return None
        shape, kind = found
        if shape:
            # One long row among short ones must not set aside room for n long ones.
            for i in range(n):
                row = <PyObject*>values[i]
                if BK_TYPE(row) != &PyList_Type or BK_SIZE(row) != BK_SIZE(<PyObject*>first):
                    return None
        while True:
            out = empty((n,) + shape, NUMBER_DTYPES[kind])
            outcome = write_nested(
                BK_ITEMS(<PyObject*>values), n, <PyTypeObject*>kind, cnp.PyArray_BYTES(out),
                bytes_from(out, 1), cnp.PyArray_DIMS(out) + 1, len(shape),
            )
            if outcome != MET_FLOAT:
                return out if outcome == WRITTEN else None
            kind = float

    for i in range(n):
        if not like(<PyObject*>values[i], <PyObject*>first, 0):
            return None
    dtype = first.dtype
    if not plain(dtype):
        return None
    out = empty((n,) + first.shape, dtype)
    size = bytes_from(out, 1)
    pieces = new_pieces(n)
    try:
        for i in range(n):
            if not fits(<PyObject*>values[i], <PyObject*>out, 0, 1):
                return None
            copies += copy_or_note(
                pieces + copies, cnp.PyArray_BYTES(out) + i * size, <PyObject*>values[i], size, False
            )
        copy_pieces(pieces, copies, copies * size)
    finally:
        PyMem_Free(pieces)
    return out


cdef struct Column:
    PyObject* key
    PyObject* out  # An array, or the list that takes the values as they are.
    PyTypeObject* kind  # NULL for such a list.
    char* target
    Py_ssize_t size


def stack_fields(list samples, empty):
    """As `split`, for small dicts or tuples; fields of like arrays or numbers come back stacked.

    It follows one level of pointers for many rows before the next, so that their cache misses
    overlap. It holds the GIL throughout, and so needs no reference to the values that it copies.
    """
    cdef Py_ssize_t n = len(samples), j, first = 0, count, width, total = 0
    cdef PyObject** rows = BK_ITEMS(<PyObject*>samples)
    if n == 0 or (BK_TYPE(rows[0]) != &PyDict_Type and BK_TYPE(rows[0]) != &PyTuple_Type):
        return None
    cdef bint tuples = BK_TYPE(rows[0]) == &PyTuple_Type
    cdef dict model = dict(enumerate(samples[0])) if tuples else dict(<dict>samples[0]), fields = {}
    for value in model.values():
        if BK_TYPE(<PyObject*>value) == &PyArray_Type:
            total += cnp.PyArray_NBYTES(<cnp.ndarray>value)
    if total * n >= LARGE_COPY:
        return None
    for name, value in model.items():
        if BK_TYPE(<PyObject*>value) == &PyArray_Type and plain(value.dtype):
            fields[name] = empty((n,) + value.shape, value.dtype)
        elif is_number(value):
            fields[name] = empty((n,), NUMBER_DTYPES[type(value)])
        else:
            fields[name] = [None] * n
    width = len(fields)
    if width != len(model):  # Keys have become equal. From here on none is compared.
        return None
    cdef list firsts = list(model.values())
    cdef Column* columns = <Column*>PyMem_Malloc((width + 1) * sizeof(Column))
    cdef PyObject** items = <PyObject**>PyMem_Malloc((ROWS_AT_ONCE * width + 1) * sizeof(PyObject*))
    cdef Piece* pieces = <Piece*>PyMem_Malloc((ROWS_AT_ONCE * width + 1) * sizeof(Piece))
    try:
        if columns == NULL or items == NULL or pieces == NULL:
            raise MemoryError
        for j, (name, out) in enumerate(fields.items()):
            columns[j] = Column(<PyObject*>name, <PyObject*>out, NULL, NULL, 0)
            if type(out) is not list:
                columns[j].kind = BK_TYPE(<PyObject*>firsts[j])
                columns[j].target, columns[j].size = BK_DATA(<PyObject*>out), bytes_from(out, 1)
        while first < n:
            count = min(<Py_ssize_t>ROWS_AT_ONCE, n - first)
            if tuples:
                if not find_parts(rows + first, count, width, items):
                    return None
            elif not find_items(rows + first, count, columns, width, items):
                return None
            if not write_items(items, first, count, columns, width, pieces):
                return None
            first += count
    finally:
        PyMem_Free(columns)
        PyMem_Free(items)
        PyMem_Free(pieces)
    return fields


cdef bint find_items(
    PyObject** rows, Py_ssize_t n, const Column* columns, Py_ssize_t width, PyObject** items
) except -1:
    """The values of dicts that have the columns' keys in their order, row after row."""
    cdef Py_ssize_t i, j, position
    cdef PyObject* key
    for i in range(n):
        if BK_TYPE(rows[i]) != &PyDict_Type or len(<dict>rows[i]) != width:
            return False
        bk_prefetch_span(BK_DICT_TABLE(rows[i]), 112 + 16 * width)
    for i in range(n):
        position = 0
        for j in range(width):
            PyDict_Next(<object>rows[i], &position, &key, items)
            if key != columns[j].key and not same_text(key, columns[j].key):
                return False
            bk_prefetch_span(items[0], 65)
            items += 1
    return True


cdef bint find_parts(PyObject** rows, Py_ssize_t n, Py_ssize_t width, PyObject** items) noexcept:
    """As `find_items`, for tuples."""
    cdef Py_ssize_t i, j
    for i in range(n):
        if BK_TYPE(rows[i]) != &PyTuple_Type or BK_SIZE(rows[i]) != width:
            return False
        for j in range(width):
            items[i * width + j] = BK_ITEMS(rows[i])[j]
            bk_prefetch_span(items[i * width + j], 65)
    return True


cdef bint write_items(
    PyObject** items, Py_ssize_t first, Py_ssize_t n, const Column* columns, Py_ssize_t width,
    Piece* pieces,
) except -1:
    cdef Py_ssize_t i, j, copies = 0
    cdef const Column* column
    cdef char* target
    for i in range(n * width):
        if BK_TYPE(items[i]) == &PyArray_Type:
            BK_PREFETCH(BK_DIMS(items[i]))
    for i in range(first, first + n):
        for j in range(width):
            column = columns + j
            if column.kind == NULL:
                (<list>column.out)[i] = <object>items[j]
                continue
            target = column.target + i * column.size
            if column.kind != &PyArray_Type:
                if write_numbers(items + j, 1, column.kind, target, column.size) != WRITTEN:
                    return False
            elif fits(items[j], column.out, 0, 1):
                copies += copy_or_note(pieces + copies, target, items[j], column.size, True)
            else:
                return False
        items += width
    copy_each(pieces, copies, False)
    return True


cdef inline bint same_text(PyObject* one, PyObject* other):
    return type(<object>one) is str and type(<object>other) is str and <str>one == <str>other


def measure(list values):
    """Of rows that differ in length alone: their lengths, the shape of a step, and the dtype.

    For lists the last two are a guess from the first number, which `lay` checks.
    """
    cdef Py_ssize_t n = len(values), i
    cdef cnp.ndarray lengths = np.empty(n, np.int64)
    cdef int64_t* length = <int64_t*>cnp.PyArray_DATA(lengths)
    cdef PyObject* row
    if n == 0:
        return None
    first = values[0]
    if BK_TYPE(<PyObject*>first) == &PyArray_Type:
        if BK_NDIM(<PyObject*>first) == 0 or not plain(first.dtype):
            return None
        for i in range(n):
            row = <PyObject*>values[i]
            if not like(row, <PyObject*>first, 1):
                return None
            length[i] = BK_DIMS(row)[0]
        return lengths, first.shape[1:], first.dtype
    for i in range(n):
        row = <PyObject*>values[i]
        if BK_TYPE(row) != &PyList_Type:
            return None
        length[i] = BK_SIZE(row)
        if length[i] and not len(<list>first):
            first = <object>row
    found = first_number(first)
    return found and (lengths, found[0][1:], NUMBER_DTYPES[found[1]])


cdef void fill(char* target, Py_ssize_t size, const char* item, Py_ssize_t itemsize) noexcept:
    cdef Py_ssize_t done = itemsize, i
    if size == 0:
        return
    for i in range(1, itemsize):
        if item[i] != item[0]:
            break
    else:
        memset(target, item[0], size)
        return
    memcpy(target, item, itemsize)
    while done < size:
        memcpy(target + done, target, min(done, size - done))
        done *= 2


cdef inline void look_ahead_in_lists(PyObject** rows, Py_ssize_t n) noexcept:
    cdef Py_ssize_t i
    if n > 4 and BK_TYPE(rows[4]) == &PyList_Type:
        bk_prefetch_span(BK_ITEMS(rows[4]), min(BK_SIZE(rows[4]), 256) * sizeof(PyObject*))
    if n > 1 and BK_TYPE(rows[1]) == &PyList_Type:
        for i in range(0, min(BK_SIZE(rows[1]), <Py_ssize_t>NUMBERS_AHEAD), 2):
            BK_PREFETCH(BK_ITEMS(rows[1])[i])


def lay(list values, cnp.ndarray lengths, cnp.ndarray out, bytes padding, bint left):
    """Write measured rows into `out`: padded or cut to its second axis, or else end to end."""
    cdef Py_ssize_t n = len(values), i, count, width = 0, skip = 0, gap = 0
    cdef int step_axis = 1 if padding is None else 2
    cdef Py_ssize_t step = bytes_from(out, step_axis), copies = 0
    cdef const int64_t* length = <const int64_t*>cnp.PyArray_DATA(lengths)
    cdef char* target = cnp.PyArray_BYTES(out)
    cdef char* start
    cdef PyObject* row
    cdef Piece* pieces
    kind = None
    for value in values:
        if type(value) is list and len(<list>value):
            found = first_number(value)
            if found is None or NUMBER_DTYPES[found[1]] != out.dtype:
                return False
            kind = found[1]
            break
    if padding is not None:
        width = cnp.PyArray_DIM(out, 1)
    pieces = new_pieces(n)
    try:
        for i in range(n):
            row = <PyObject*>values[i]
            count, start = length[i], target
            if padding is not None:
                count = min(count, width)
                gap = (width - count) * step
                skip = length[i] - count if left else 0
                start = target + gap if left else target
                fill(target if left else target + count * step, gap, padding, len(padding))
            if BK_TYPE(row) == &PyList_Type:
                look_ahead_in_lists(BK_ITEMS(<PyObject*>values) + i, n - i)
                # What is cut off still has a say in the dtype.
                if BK_SIZE(row) != length[i] or (count and kind is None):
                    return False
                if count < length[i] and not same_numbers(row, kind, out, step_axis):
                    return False
                if count and WRITTEN != write_nested(
                    BK_ITEMS(row) + skip, count, <PyTypeObject*>kind, start, step,
                    cnp.PyArray_DIMS(out) + step_axis, cnp.PyArray_NDIM(out) - step_axis,
                ):
                    return False
            elif fits(row, <PyObject*>out, 1, step_axis) and BK_DIMS(row)[0] == length[i]:
                if BK_CONTIGUOUS(row):
                    pieces[copies] = Piece(BK_DATA(row) + skip * step, start, count * step)
                    copies += 1
                else:
                    copy_strided(start, row, skip, count, False)
            else:
                return False
            target += count * step + gap
        copy_pieces(pieces, copies, cnp.PyArray_NBYTES(out))
    finally:
        PyMem_Free(pieces)
    return True


cdef bint same_numbers(PyObject* row, kind, cnp.ndarray out, int step_axis) except -1:
    """Whether all of a list could be written to `out`, were there room."""
    cdef Py_ssize_t step = bytes_from(out, step_axis)
    cdef char* spare
    if kind is None:
        return False
    spare = <char*>PyMem_Malloc(BK_SIZE(row) * step)
    if spare == NULL:
        raise MemoryError
    cdef Outcome outcome = write_nested(
        BK_ITEMS(row), BK_SIZE(row), <PyTypeObject*>kind, spare, step,
        cnp.PyArray_DIMS(out) + step_axis, cnp.PyArray_NDIM(out) - step_axis,
    )
    PyMem_Free(spare)
    return outcome == WRITTEN


def pick(list items, rows):
    """`[items[row] for row in rows]`, without waiting for each item in turn."""
    cdef list numbers = list(rows), picked = [None] * len(numbers)
    cdef PyObject** number = BK_ITEMS(<PyObject*>numbers)
    cdef PyObject** item = BK_ITEMS(<PyObject*>items)
    cdef Py_ssize_t n = len(numbers), i
    cdef int64_t row = 0
    for i in range(n):
        if BK_TYPE(number[i]) != &PyLong_Type or not bk_int64(number[i], &row):
            return None
        if not 0 <= row < len(items):
            return None
        BK_PREFETCH(item + row)
    for i in range(n + 16):
        if i < n:
            bk_int64(number[i], &row)
            BK_PREFETCH(item[row])
        if i >= 16:
            bk_int64(number[i - 16], &row)
            picked[i - 16] = <object>item[row]
    return picked


include "_take.pxi"
include "_lists.pxi"
include "_fields.pxi"
include "_hash.pxi"
include "_views.pxi"
