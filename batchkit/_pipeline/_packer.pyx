# cython: language_level=3, boundscheck=False, wraparound=False, cdivision=True
"""Writing samples into columns one at a time, so that a stream may then refill its buffer."""

cimport numpy as cnp
from cpython.dict cimport PyDict_Next
from cpython.long cimport PyLong_AsLongLongAndOverflow
from cpython.object cimport PyObject
from cpython.ref cimport Py_INCREF
from cpython.tuple cimport PyTuple_New, PyTuple_SET_ITEM
from libc.stdint cimport int64_t, uintptr_t
from libc.string cimport memcpy

import numpy as np

cnp.import_array()

include "../_memory/_huge_copy.pxi"

cdef extern from *:
    """
    static inline void bk_expect(uintptr_t start, Py_ssize_t size) {
    #if defined(__GNUC__)
        for (Py_ssize_t at = 0; at < size && at < 2048; at += 64) {
            __builtin_prefetch((const void *)(start + at));
            __asm__ volatile("");
        }
    #endif
    }
    """
    void bk_expect(uintptr_t, Py_ssize_t) noexcept

cdef dict DTYPES = {bool: np.dtype(bool), int: np.dtype(np.int64), float: np.dtype(np.float64)}
DTYPES.update({np.dtype(code).type: np.dtype(code) for code in "?bBhHiIlLqQefdFD"})
cdef object NDARRAY = np.ndarray

cdef int64_t MOST_BYTES = (<int64_t>1) << 32  # To set aside for a column, going by one sample.


cdef inline bint is_atom(value) noexcept:
    kind = type(value)
    return kind is str or value is None or kind is int or kind is float or kind is bytes


cdef class Column:
    """One field: an array while its values are alike, and from the first other one a list."""

    cdef object kind  # The type of the values in the array.
    cdef cnp.ndarray array
    cdef Py_ssize_t size
    cdef list values
    cdef bint is_number, is_dropped
    cdef uintptr_t before  # Where the last array lay.

    cdef bint write(self, value, Py_ssize_t at, to_array) except -1:
        cdef char* target = cnp.PyArray_BYTES(self.array) + at * self.size
        cdef int overflow = 0
        cdef int axis
        cdef cnp.ndarray given
        cdef uintptr_t start
        kind = type(value)
        if kind is not self.kind:
            return False
        if kind is int:
            (<int64_t*>target)[0] = PyLong_AsLongLongAndOverflow(value, &overflow)
            return not overflow
        if kind is float:
            (<double*>target)[0] = <double>value
        elif kind is bool:
            target[0] = value is True
        elif self.is_number:
            cnp.PyArray_ScalarAsCtype(value, target)
        else:
            if kind is not NDARRAY:
                value = to_array(value)
                if type(value) is not NDARRAY:
                    return False
            given = <cnp.ndarray>value
            if (
                cnp.PyArray_TYPE(given) != cnp.PyArray_TYPE(self.array)
                or not cnp.PyArray_ISNOTSWAPPED(given)
                or cnp.PyArray_NDIM(given) + 1 != cnp.PyArray_NDIM(self.array)
            ):
                return False
            for axis in range(cnp.PyArray_NDIM(given)):
                if cnp.PyArray_DIM(given, axis) != cnp.PyArray_DIM(self.array, axis + 1):
                    return False
            if not cnp.PyArray_IS_C_CONTIGUOUS(given):
                if to_array is None:
                    return False
                (<object>self.array)[at] = given
            else:
                copy_row(target, cnp.PyArray_BYTES(given), self.size, cnp.PyArray_NBYTES(self.array))
                # Rows are often evenly spaced in one array. The next can load while it is made.
                start = <uintptr_t>cnp.PyArray_BYTES(given)
                if at and start != self.before:
                    bk_expect(2 * start - self.before, self.size)
                self.before = start
        return True

    cdef list entries(self, Py_ssize_t count):
        if self.values is not None:
            return self.values
        written = (<object>self.array)[:count]
        return written.tolist() if self.is_python() else list(written.copy())

    cdef bint is_python(self):
        return self.values is None and (self.kind is int or self.kind is float or self.kind is bool)


cdef void copy_row(char* target, const char* source, Py_ssize_t size, Py_ssize_t total) noexcept:
    # A stream's batch is read next by this very thread, so the cache is of use for longer.
    if size >= 4096 and total >= 2 * HUGE_COPY:
        bk_stream(target, source, size)
    else:
        memcpy(target, source, size)


cdef class Packer:
    """Packs up to `room` flat dicts, tuples or single values.

    `form_of` says by its name whether a field is to be "packed", "listed" or "dropped", which
    leaves None in its place. `copy` copies what is kept as it is. `to_array` gives the array of a
    tensor, or None; without it, only what can be restored exactly is packed.
    """

    cdef readonly Py_ssize_t count
    cdef Py_ssize_t room
    cdef object empty, form_of, copy, to_array
    cdef object keys  # A list for dicts, the length for tuples, None for single values.
    cdef list columns

    def __init__(self, Py_ssize_t room, empty, form_of, copy, to_array):
        self.room, self.empty, self.form_of = room, empty, form_of
        self.copy, self.to_array = copy, to_array

    def extend(self, list samples not None):
        for sample in samples:
            self.put(sample)

    def add(self, sample):
        self.put(sample)

    @property
    def sink(self):
        """What a stream's reader gives the samples to."""
        return self.add

    def finish(self):
        """The keys, the columns, and for each whether it must be restored to Python's numbers."""
        cdef Column column
        cdef list parts = [], forms = []
        if not self.count:
            return None, [[]], [False]
        for column in self.columns:
            part = column.array if column.values is None else column.values
            parts.append(part if len(part) == self.count else part[: self.count])
            # Collation treats them as it does numpy's.
            forms.append(self.to_array is None and column.is_python())
        return self.keys, parts, forms

    cdef int put(self, sample) except -1:
        cdef Py_ssize_t j
        cdef Column column
        if self.count >= self.room:
            raise IndexError("the packer is full")
        if self.columns is None:
            self.begin(sample)
        cdef tuple values = self.values_of(sample)
        if values is None:
            self.unpack()
            values = (sample,)
        for j in range(len(values)):
            column = <Column>self.columns[j]
            value = None if column.is_dropped else values[j]
            if column.values is None:
                if column.write(value, self.count, self.to_array):
                    continue
                column.values, column.array = column.entries(self.count), None
            column.values.append(value if self.copy is None or is_atom(value) else self.copy(value))
        self.count += 1
        return 0

    cdef tuple values_of(self, sample):
        """A sample's fields, or None if it has other ones than the first."""
        cdef Py_ssize_t position = 0, j = 0
        cdef PyObject* key
        cdef PyObject* value
        keys = self.keys
        if keys is None:
            return (sample,)
        if type(keys) is int:
            return <tuple>sample if type(sample) is tuple and len(<tuple>sample) == keys else None
        if type(sample) is not dict or len(<dict>sample) != len(<list>keys):
            return None
        cdef tuple values = PyTuple_New(len(<list>keys))
        if len(<dict>sample) != len(values):  # Making it may have started the garbage collector.
            return None
        while PyDict_Next(sample, &position, &key, &value):
            known = (<list>keys)[j]
            if <object>key is not known and not (type(<object>key) is str and <str>key == known):
                return None
            Py_INCREF(<object>value)
            PyTuple_SET_ITEM(values, j, <object>value)
            j += 1
        return values

    cdef int begin(self, sample) except -1:
        if type(sample) is dict and sample and all([type(key) is str for key in sample]):
            keys, fields = list(sample), list((<dict>sample).items())
        elif type(sample) is tuple and sample:
            keys, fields = len(sample), list(enumerate(sample))
        else:
            keys, fields = None, [("", sample)]
        self.columns = [self.column_for(str(key), value) for key, value in fields]
        self.keys = keys
        return 0

    cdef Column column_for(self, str name, value):
        cdef Column column = Column()
        column.values, column.kind = [], type(value)
        form = self.form_of(name)
        if form != "packed":
            column.is_dropped = form == "dropped"
            return column
        # A metaclass could make any class equal to a key.
        column.is_number = type(column.kind) is type and column.kind in DTYPES
        if column.is_number:
            shape, dtype = (), DTYPES[column.kind]
        else:
            if column.kind is not NDARRAY and self.to_array is not None and not is_atom(value):
                value = self.to_array(value)
            if type(value) is not NDARRAY or not cnp.PyArray_ISNUMBER(<cnp.ndarray>value):
                return column
            shape, dtype = value.shape, value.dtype
            exact = self.to_array is None
            if not dtype.isnative or dtype.metadata or len(shape) > 30 or (exact and not shape):
                return column
            if value.nbytes > MOST_BYTES // self.room:
                return column
        array = self.empty((self.room,) + shape, dtype)
        if (
            type(array) is NDARRAY
            and cnp.PyArray_ISCARRAY(<cnp.ndarray>array)
            and (array.shape, array.dtype) == ((self.room,) + shape, dtype)
        ):
            column.array, column.values = array, None
            column.size = cnp.PyArray_NBYTES(column.array) // self.room
        return column

    cdef int unpack(self) except -1:
        """From here on, there is one list of whole samples."""
        cdef Column whole = Column()
        rows = zip(*[(<Column>column).entries(self.count) for column in self.columns])
        keys = self.keys
        whole.values = list(rows) if type(keys) is int else [dict(zip(keys, row)) for row in rows]
        self.keys, self.columns = None, [whole]
        return 0
