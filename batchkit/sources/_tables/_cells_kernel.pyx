# cython: language_level=3, auto_pickle=False
"""The readers of `_cells.py`, compiled. Each checks every row, since a parent's may be damaged."""

cimport cython
cimport numpy as cnp
from cpython.bytes cimport PyBytes_FromStringAndSize
from cpython.dict cimport PyDict_Copy
from cpython.list cimport PyList_GET_ITEM
from cpython.object cimport Py_TYPE, PyTypeObject
from cpython.unicode cimport PyUnicode_DecodeUTF8
from libc.stdint cimport (
    int8_t, int16_t, int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t,
)
from libc.string cimport memcpy

import numpy as np

cnp.import_array()

cdef extern from *:
    """
    #if defined(__GNUC__)
    #define BK_PREFETCH(address) __builtin_prefetch((const void *)(address))
    #else
    #define BK_PREFETCH(address) ((void)0)
    #endif
    #define BK_SCALAR(array, at) PyArray_Scalar(at, PyArray_DESCR(array), (PyObject *)(array))
    static PyObject *bk_like(PyArrayObject *model, npy_intp length) {
        npy_intp shape[NPY_MAXDIMS];
        memcpy(shape, PyArray_DIMS(model), PyArray_NDIM(model) * sizeof(npy_intp));
        shape[0] = length;
        Py_INCREF(PyArray_DESCR(model));  /* numpy takes this reference over. */
        return PyArray_Empty(PyArray_NDIM(model), shape, PyArray_DESCR(model), 0);
    }
    """
    void BK_PREFETCH(size_t)
    object BK_SCALAR(cnp.ndarray, char *)
    object bk_like(cnp.ndarray, cnp.npy_intp)

cdef enum:
    AHEAD = 12
    VIEW = 16
    INLINE = 12

cdef struct Line:  # The first axis of an array, which its reader keeps alive.
    char *data
    Py_ssize_t length
    Py_ssize_t stride
    int code  # The size of an item, negative if it is a signed integer.


cdef Line line_of(cnp.ndarray array, bint of_integers, bint contiguous) except *:
    if array is None or not array.ndim or array.dtype.hasobject:
        raise TypeError("cells are read from an array of plain values")
    cdef int size = cnp.PyArray_ITEMSIZE(array)
    if contiguous and not cnp.PyArray_IS_C_CONTIGUOUS(array):
        raise TypeError("these cells are read from a contiguous array")
    if of_integers and not (cnp.PyArray_ISINTEGER(array) and cnp.PyArray_ISNOTSWAPPED(array)):
        raise TypeError("offsets and codes are integers")
    return Line(
        cnp.PyArray_BYTES(array), array.shape[0], cnp.PyArray_STRIDE(array, 0),
        -size if cnp.PyArray_ISSIGNED(array) else size,
    )


cdef Line bytes_of(cnp.ndarray array) except *:
    cdef Line line = line_of(array, False, True)
    return Line(line.data, cnp.PyArray_NBYTES(array), 1, 1)


cdef inline char *entry(Line *line, int64_t row) except NULL:
    if <uint64_t>row >= <uint64_t>line.length:
        raise IndexError(f"there is no row {row} among {line.length}")
    return line.data + row * line.stride


cdef inline void fetch(Line *line, int64_t row) noexcept:
    BK_PREFETCH(<size_t>line.data + <size_t>row * <size_t>line.stride)


cdef inline int64_t integer(const char *at, int code) noexcept:
    """The data of a mapped file need not be aligned."""
    cdef int64_t wide
    cdef int32_t usual
    cdef int16_t narrow
    if code == -4 or code == 4:
        memcpy(&usual, at, 4)
        return <int64_t>usual if code < 0 else <int64_t><uint32_t>usual
    if code == -8 or code == 8:
        memcpy(&wide, at, 8)
        return wide
    if code == -2 or code == 2:
        memcpy(&narrow, at, 2)
        return <int64_t>narrow if code < 0 else <int64_t><uint16_t>narrow
    return <int64_t>(<const int8_t *>at)[0] if code < 0 else <int64_t>(<const uint8_t *>at)[0]


cdef inline int check(int64_t start, int64_t stop, int64_t size) except -1:
    if not 0 <= start <= stop <= size:
        raise ValueError(f"a value is said to lie from {start} to {stop} of {size}")
    return 0


cdef inline object string(const char *at, Py_ssize_t length, bint is_text):
    if is_text:
        return PyUnicode_DecodeUTF8(at, length, NULL)
    return PyBytes_FromStringAndSize(at, length)


cdef class Cells:
    """Shuffled rows wait for the memory, so `near` and then `far` ask for a coming row's."""

    cdef object held  # What the pointers lead into.

    cdef object get(self, int64_t row):
        return self.held(row)

    cdef void near(self, int64_t row) noexcept:
        pass

    cdef void far(self, int64_t row) noexcept:
        pass

    def __call__(self, int64_t row):
        return self.get(row)


cdef Cells as_cells(read):
    if isinstance(read, Cells):
        return <Cells>read
    cdef Cells called = Cells.__new__(Cells)
    called.held = read
    return called


def read_cells(list readers not None, which, rows):
    cdef cnp.ndarray parts, given
    parts = cnp.PyArray_FROMANY(which, cnp.NPY_INT64, 1, 1, cnp.NPY_ARRAY_IN_ARRAY)
    given = cnp.PyArray_FROMANY(rows, cnp.NPY_INT64, 1, 1, cnp.NPY_ARRAY_IN_ARRAY)
    cdef const int64_t *part = <const int64_t *>cnp.PyArray_DATA(parts)
    cdef const int64_t *row = <const int64_t *>cnp.PyArray_DATA(given)
    cdef Py_ssize_t n = min(parts.shape[0], given.shape[0]), i
    cdef list values = [None] * n  # Each holds its reader until it has been read.
    cdef PyTypeObject *known = NULL
    for i in range(n):
        read = readers[<Py_ssize_t>part[i]]
        if Py_TYPE(read) != known:
            if read is None:
                return None
            read = as_cells(read)
            known = Py_TYPE(read)
        values[i] = read
    for i in range(-2 * AHEAD, n):
        if i + 2 * AHEAD < n:
            (<Cells>PyList_GET_ITEM(values, i + 2 * AHEAD)).near(row[i + 2 * AHEAD])
        if 0 <= i + AHEAD < n:
            (<Cells>PyList_GET_ITEM(values, i + AHEAD)).far(row[i + AHEAD])
        if i >= 0:
            values[i] = (<Cells>PyList_GET_ITEM(values, i)).get(row[i])
    return values


@cython.final
cdef class numbers(Cells):
    cdef Line values
    cdef bint as_python

    def __cinit__(self, cnp.ndarray values not None, bint as_python):
        if values.ndim != 1:
            raise TypeError("numbers have one axis")
        # A view of its own, whose dtype no one can change.
        self.held, self.as_python = values.view(), as_python
        self.values = line_of(self.held, False, False)

    cdef object get(self, int64_t row):
        if self.as_python:
            return cnp.PyArray_GETITEM(<cnp.ndarray>self.held, entry(&self.values, row))
        return BK_SCALAR(<cnp.ndarray>self.held, entry(&self.values, row))

    cdef void near(self, int64_t row) noexcept:
        fetch(&self.values, row)


cdef class Bits(Cells):
    cdef Line packed
    cdef int64_t first

    def __cinit__(self, tuple bitmap not None, *others):
        self.held, self.first = bitmap
        self.packed = bytes_of(self.held)

    @cython.final
    cdef inline int bit(self, int64_t row) except -1:
        row += self.first
        return entry(&self.packed, row >> 3)[0] >> (row & 7) & 1

    cdef void near(self, int64_t row) noexcept:
        fetch(&self.packed, (row + self.first) >> 3)


@cython.final
cdef class flags(Bits):
    cdef tuple both

    def __cinit__(self, bitmap, bint as_python):
        self.both = (False, True) if as_python else (np.False_, np.True_)

    cdef object get(self, int64_t row):
        return self.both[self.bit(row)]


@cython.final
cdef class or_missing(Bits):
    cdef Cells inner
    cdef object missing

    def __cinit__(self, bitmap, read, missing):
        self.inner, self.missing = as_cells(read), missing

    cdef object get(self, int64_t row):
        return self.inner.get(row) if self.bit(row) else self.missing

    cdef void near(self, int64_t row) noexcept:
        Bits.near(self, row)
        self.inner.near(row)

    cdef void far(self, int64_t row) noexcept:
        self.inner.far(row)


cdef class Spans(Cells):
    cdef object bounds
    cdef Line starts, stops, items  # Those of `lists` have only a length.
    cdef int64_t width  # Of all rows, or -1.

    cdef int bound(self, bounds) except -1:
        self.bounds, self.width = bounds, -1
        if not isinstance(bounds, int):
            self.bounds = starts, stops = tuple(bounds)
            self.starts, self.stops = line_of(starts, True, False), line_of(stops, True, False)
        elif bounds >= 0:
            self.width = bounds
        return 0

    @cython.final
    cdef inline int span(self, int64_t row, int64_t *start, int64_t *stop) except -1:
        if self.width < 0:
            start[0] = integer(entry(&self.starts, row), self.starts.code)
            stop[0] = integer(entry(&self.stops, row), self.stops.code)
        else:
            start[0] = <int64_t>(<uint64_t>row * <uint64_t>self.width)
            stop[0] = <int64_t>(<uint64_t>start[0] + <uint64_t>self.width)
        return check(start[0], stop[0], self.items.length)

    cdef void near(self, int64_t row) noexcept:
        fetch(&self.starts, row)

    @cython.final
    cdef inline int64_t start_of(self, int64_t row) noexcept:
        """A guess, for what is only prefetched."""
        if <uint64_t>row < <uint64_t>self.starts.length:
            return integer(self.starts.data + row * self.starts.stride, self.starts.code)
        return <int64_t>(<uint64_t>row * <uint64_t>self.width)

    cdef void far(self, int64_t row) noexcept:
        fetch(&self.items, self.start_of(row))


@cython.final
cdef class strings(Spans):
    cdef bint is_text

    def __cinit__(self, data, bounds, bint is_text):
        self.held, self.items, self.is_text = data, bytes_of(data), is_text
        self.bound(bounds)

    cdef object get(self, int64_t row):
        cdef int64_t start, stop
        self.span(row, &start, &stop)
        return string(self.items.data + start, stop - start, self.is_text)


@cython.final
cdef class arrays(Spans):
    def __cinit__(self, cnp.ndarray values not None, bounds):
        self.held = values.view()
        self.items = line_of(self.held, False, True)
        self.items.stride = values.nbytes // max(self.items.length, 1)
        self.bound(bounds)

    cdef object get(self, int64_t row):
        cdef int64_t start, stop
        self.span(row, &start, &stop)
        cdef cnp.ndarray array = bk_like(<cnp.ndarray>self.held, stop - start)
        memcpy(
            cnp.PyArray_DATA(array), self.items.data + start * self.items.stride,
            (stop - start) * self.items.stride,
        )
        return array


@cython.final
cdef class lists(Spans):
    cdef Cells item

    def __cinit__(self, item, Py_ssize_t count, bounds):
        self.item, self.items.length = as_cells(item), count
        self.bound(bounds)

    cdef object get(self, int64_t row):
        cdef int64_t start, stop
        cdef Py_ssize_t i
        self.span(row, &start, &stop)
        cdef list values = [None] * (stop - start)
        for i in range(stop - start):
            values[i] = self.item.get(start + i)
        return values

    cdef void far(self, int64_t row) noexcept:
        self.item.near(self.start_of(row))


@cython.final
cdef class string_views(Cells):
    cdef Line views
    cdef tuple buffers
    cdef bint is_text

    def __cinit__(self, views, buffers, bint is_text):
        self.held, self.views, self.is_text = views, bytes_of(views), is_text
        self.views.length, self.views.stride = self.views.length // VIEW, VIEW
        self.buffers = tuple(buffers)
        for buffer in self.buffers:
            bytes_of(buffer)

    cdef object get(self, int64_t row):
        cdef const char *view = entry(&self.views, row)
        cdef int64_t length = integer(view, -4), number, start
        if length <= INLINE:
            check(4, 4 + length, VIEW)
            return string(view + 4, length, self.is_text)
        number, start = integer(view + 8, -4), integer(view + 12, -4)
        if not 0 <= number < len(self.buffers):
            raise ValueError("a value is said to lie in a buffer that is not there")
        cdef cnp.ndarray buffer = <cnp.ndarray>self.buffers[number]
        check(start, start + length, cnp.PyArray_NBYTES(buffer))
        if integer(view + 4, -4) != integer(cnp.PyArray_BYTES(buffer) + start, -4):
            raise ValueError("a value does not start as its view says")
        return string(cnp.PyArray_BYTES(buffer) + start, length, self.is_text)

    cdef void near(self, int64_t row) noexcept:
        fetch(&self.views, row)


@cython.final
cdef class coded(Cells):
    cdef Cells entries
    cdef Line codes
    cdef int64_t count

    def __cinit__(self, read, int64_t count, codes):
        self.entries, self.count, self.held = as_cells(read), count, codes
        self.codes = line_of(codes, True, False)

    cdef object get(self, int64_t row):
        cdef int64_t code = integer(entry(&self.codes, row), self.codes.code)
        check(code, <int64_t>(<uint64_t>code + 1), self.count)
        return self.entries.get(code)

    cdef void near(self, int64_t row) noexcept:
        fetch(&self.codes, row)


@cython.final
cdef class remembered(Cells):
    cdef Cells inner
    cdef list known

    def __cinit__(self, read, Py_ssize_t count):
        self.inner, self.known = as_cells(read), [None] * count

    @cython.wraparound(False)
    cdef object get(self, int64_t row):
        value = self.known[row]
        if value is None:
            value = self.known[row] = self.inner.get(row)
        return value


@cython.final
cdef class records(Cells):
    cdef tuple keys, fields
    cdef dict model  # Copying it is quicker than letting a dict grow.

    def __cinit__(self, keys, fields):
        self.fields = tuple([as_cells(field) for field in fields])
        if keys is not None:
            self.keys = tuple(keys)
            self.model = dict.fromkeys(self.keys)

    cdef object get(self, int64_t row):
        cdef Py_ssize_t i
        if self.keys is None:
            return tuple([(<Cells>field).get(row) for field in self.fields])
        cdef dict record = PyDict_Copy(self.model)
        for i in range(len(self.keys)):
            record[self.keys[i]] = (<Cells>self.fields[i]).get(row)
        return record

    cdef void near(self, int64_t row) noexcept:
        for field in self.fields:
            (<Cells>field).near(row)

    cdef void far(self, int64_t row) noexcept:
        for field in self.fields:
            (<Cells>field).far(row)
