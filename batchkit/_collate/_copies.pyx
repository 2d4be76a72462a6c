# cython: language_level=3, boundscheck=False, wraparound=False
"""`snapshot` for what most samples are made of. Everything else goes to its Python form."""

from collections import UserDict

cimport numpy as cnp
from cpython.object cimport Py_TPFLAGS_HEAPTYPE, Py_TYPE, PyObject, PyTypeObject
from cpython.ref cimport Py_INCREF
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

cdef enum:
    SMALL = 16384  # numpy copies larger arrays, since it lets other threads run meanwhile.


cdef inline bint is_atom(value) noexcept:
    kind = type(value)
    return (
        kind is int or kind is str or kind is float or value is None or kind is bool or kind is bytes
    )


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


cdef class Copier:
    """`other` is the Python form, `tensor` copies a tensor, and `owners` has the tensor types."""

    cdef object other, tensor
    cdef dict owners

    def __init__(self, other, tensor, dict owners not None):
        self.other, self.tensor, self.owners = other, tensor, owners

    def snapshot(self, value, up_to=None):
        return value if is_atom(value) else self.copy(value, up_to)

    cdef object copy(self, value, up_to):
        cdef PyTypeObject* kind = Py_TYPE(value)
        cdef cnp.ndarray array
        if kind == &PyArray_Type:
            array = <cnp.ndarray>value
            if up_to is None:
                if cnp.PyArray_TYPE(array) == cnp.NPY_OBJECT:
                    return self.other(value, up_to)
            elif not cnp.PyArray_ISWRITEABLE(array):
                return value
            elif cnp.PyArray_NBYTES(array) > PyNumber_AsSsize_t(up_to, NULL):
                return value
            return copy_array(array)
        if type(value) is dict or type(value) is tuple or type(value) is list:
            Py_EnterRecursiveCall(" while copying a sample")
            try:
                return self.copy_container(value, up_to)
            finally:
                Py_LeaveRecursiveCall()
        if PyType_IsSubtype(kind, &PyGenericArrType_Type):
            if kind != &PyVoidArrType_Type and not kind.tp_flags & Py_TPFLAGS_HEAPTYPE:
                return value
        elif not isinstance(value, (cnp.ndarray, tuple, dict)):
            framework = self.owners.get(type(value))
            if framework is not None and not PyType_IsSubtype(kind, user_dict):
                return self.tensor(framework, value, up_to)
        return self.other(value, up_to)

    cdef object copy_container(self, value, up_to):
        cdef Py_ssize_t at = 0
        if type(value) is dict:
            parts = (<dict>value).copy()
            for key, part in (<dict>value).items():
                if not is_atom(part):
                    parts[key] = self.copy(part, up_to)
            return parts
        # The copy is walked, since code that a part runs could shorten the list itself.
        cdef list items = list(value)
        for part in items:
            if not is_atom(part):
                items[at] = self.copy(part, up_to)
            at += 1
        return items if type(value) is list else tuple(items)
