# cython: language_level=3, boundscheck=False, wraparound=False
"""`snapshot` and `shares_memory` for what most samples are made of. Python does the rest."""

from collections import UserDict

cimport numpy as cnp
from cpython.object cimport Py_TPFLAGS_HEAPTYPE, Py_TYPE, PyObject, PyTypeObject
from cpython.ref cimport Py_INCREF
from libc.stdlib cimport calloc, free
from libc.string cimport memcpy

cnp.import_array()

cdef extern from *:
    PyTypeObject PyArray_Type, PyGenericArrType_Type, PyVoidArrType_Type
    int Py_EnterRecursiveCall(const char*) except *
    void Py_LeaveRecursiveCall()
    bint PyType_IsSubtype(PyTypeObject*, PyTypeObject*)
    Py_ssize_t PyNumber_AsSsize_t(object, PyObject*) except? -1
    object PyArray_NewFromDescr(
        PyTypeObject*, cnp.dtype, int, cnp.npy_intp*, cnp.npy_intp*, void*, int, PyObject*
    )

cdef PyTypeObject* user_dict = <PyTypeObject*>UserDict
cdef object new_tuple = tuple.__new__

cdef enum:
    SMALL = 16384  # numpy copies larger arrays, since it lets other threads run meanwhile.


cdef inline bint is_atom(value) noexcept:
    kind = type(value)
    return (
        kind is int or kind is str or kind is float or value is None or kind is bool or kind is bytes
    )


cdef inline bint is_tuple(value) except -1:
    """A plain or a named one."""
    return type(value) is tuple or (isinstance(value, tuple) and hasattr(value, "_fields"))


cdef object copy_array(cnp.ndarray array):
    cdef Py_ssize_t size = cnp.PyArray_NBYTES(array)
    if size > SMALL or not (cnp.PyArray_IS_C_CONTIGUOUS(array) and cnp.PyArray_ISNUMBER(array)):
        return cnp.PyArray_NewCopy(array, cnp.NPY_KEEPORDER)
    cdef cnp.dtype dtype = array.descr
    Py_INCREF(dtype)  # numpy takes this reference over.
    copied = PyArray_NewFromDescr(
        &PyArray_Type, dtype, cnp.PyArray_NDIM(array), cnp.PyArray_DIMS(array), NULL, NULL, 0, NULL
    )
    memcpy(cnp.PyArray_DATA(<cnp.ndarray>copied), cnp.PyArray_DATA(array), size)
    return copied


cdef class Owners:
    """Which sample was first seen at each address. A dict would cost more than reading the row."""

    cdef size_t* pairs  # An address and a sample's number, or zeros.
    cdef size_t room, count, number

    def __dealloc__(self):
        free(self.pairs)

    cdef bint is_taken(self, size_t address) except -1:
        if 2 * self.count >= self.room:
            self.grow()
        cdef size_t* pair = self.find(address)
        if not pair[1]:
            pair[0], pair[1] = address, self.number
            self.count += 1
        return pair[1] != self.number

    cdef size_t* find(self, size_t address) noexcept:
        cdef size_t at = (address * 0x9E3779B97F4A7C15ULL) >> 32 & (self.room - 1)
        while self.pairs[2 * at + 1] and self.pairs[2 * at] != address:
            at = (at + 1) & (self.room - 1)
        return self.pairs + 2 * at

    cdef int grow(self) except -1:
        cdef size_t* old = self.pairs
        cdef size_t at, before = self.room, room = 4 * before or 512
        cdef size_t* pairs = <size_t*>calloc(2 * room, sizeof(size_t))
        if pairs == NULL:
            raise MemoryError
        self.pairs, self.room = pairs, room
        for at in range(before):
            if old[2 * at + 1]:
                memcpy(self.find(old[2 * at]), old + 2 * at, 2 * sizeof(size_t))
        free(old)
        return 0


cdef class Copier:
    """`other` and `addresses` are the Python forms, and `tensor` copies one of the `owners`."""

    cdef object other, tensor, addresses
    cdef dict owners
    cdef set unchanging

    def __init__(self, other, tensor, dict owners not None, addresses, set unchanging not None):
        self.unchanging = unchanging
        self.other, self.tensor, self.owners, self.addresses = other, tensor, owners, addresses

    def shares_memory(self, list samples not None):
        cdef Owners seen = Owners()
        for sample in samples:
            seen.number += 1
            try:
                if not is_atom(sample) and self.is_shared(sample, seen):
                    return True
            except RecursionError:
                pass
        return False

    cdef bint is_shared(self, value, Owners seen) except -1:
        cdef PyTypeObject* kind = Py_TYPE(value)
        if kind == &PyArray_Type:
            if not cnp.PyArray_SIZE(<cnp.ndarray>value):
                return False
            return seen.is_taken(<size_t>cnp.PyArray_DATA(<cnp.ndarray>value))
        if isinstance(value, (dict, tuple)) or type(value) is list:
            if not isinstance(value, tuple) and seen.is_taken(<size_t><PyObject*>value):
                return True
            if type(value) is list and value and is_atom((<list>value)[0]):
                return False
            Py_EnterRecursiveCall(" while comparing samples")
            try:
                if isinstance(value, dict):
                    for part in (<dict>value).values():
                        if not is_atom(part) and self.is_shared(part, seen):
                            return True
                    return False
                for part in value:
                    if not is_atom(part) and self.is_shared(part, seen):
                        return True
                return False
            finally:
                Py_LeaveRecursiveCall()
        if type(value) in self.unchanging or PyType_IsSubtype(kind, &PyGenericArrType_Type):
            return False
        if self.owners.get(type(value)) is not None:
            try:
                address = value.data_ptr()
            except (AttributeError, RuntimeError):
                pass
            else:
                return seen.is_taken(address) and value.numel() > 0
        for address in self.addresses(value):
            if seen.is_taken(address):
                return True
        return False

    def snapshot(self, value, up_to=None, large=None):
        return value if is_atom(value) else self.copy(value, up_to, large)

    cdef object copy(self, value, up_to, large):
        cdef PyTypeObject* kind = Py_TYPE(value)
        cdef cnp.ndarray array
        if kind == &PyArray_Type:
            array = <cnp.ndarray>value
            if cnp.PyArray_TYPE(array) == cnp.NPY_OBJECT:
                return self.other(value, up_to, large)
            if up_to is not None and large is not None:
                if cnp.PyArray_NBYTES(array) > PyNumber_AsSsize_t(up_to, NULL):
                    return large(value)
            return copy_array(array)
        if type(value) is dict or type(value) is list or is_tuple(value):
            Py_EnterRecursiveCall(" while copying a sample")
            try:
                return self.copy_container(value, up_to, large)
            finally:
                Py_LeaveRecursiveCall()
        if type(value) in self.unchanging:
            return value
        if PyType_IsSubtype(kind, &PyGenericArrType_Type):
            if kind != &PyVoidArrType_Type and not kind.tp_flags & Py_TPFLAGS_HEAPTYPE:
                return value
        elif not isinstance(value, (cnp.ndarray, tuple, dict)):
            framework = self.owners.get(type(value))
            if framework is not None and not PyType_IsSubtype(kind, user_dict):
                return self.tensor(framework, value, up_to, large)
        return self.other(value, up_to, large)

    cdef object copy_container(self, value, up_to, large):
        cdef Py_ssize_t at = 0
        if type(value) is dict:
            parts = (<dict>value).copy()
            for key, part in (<dict>value).items():
                if not is_atom(part):
                    parts[key] = self.copy(part, up_to, large)
            return parts
        # The copy is walked, since code that a part runs could shorten the list itself.
        cdef list items = list(value)
        for part in items:
            if not is_atom(part):
                items[at] = self.copy(part, up_to, large)
            at += 1
        if type(value) is list:
            return items
        return tuple(items) if type(value) is tuple else new_tuple(type(value), items)
