# cython: language_level=3, boundscheck=False, wraparound=False
"""Finding the samples that nothing else refers to, and that therefore need no copy."""

cimport numpy as cnp
from cpython.dict cimport PyDict_Next
from cpython.object cimport PyObject, PyTypeObject

from batchkit._core._tree import UNCHANGING

cnp.import_array()

cdef extern from *:
    """
    static int has_weak_references(PyObject *value) {
        Py_ssize_t offset = Py_TYPE(value)->tp_weaklistoffset;
        return offset <= 0 || *(PyObject **)((char *)value + offset) != NULL;
    }
    """
    bint has_weak_references(PyObject*)
    PyTypeObject PyArray_Type, PyDict_Type, PyList_Type, PyTuple_Type, PyType_Type
    PyTypeObject PyFloat_Type, PyLong_Type, PyUnicode_Type
    Py_ssize_t Py_REFCNT(PyObject*)
    Py_ssize_t PySequence_Fast_GET_SIZE(PyObject*)
    PyObject** PySequence_Fast_ITEMS(PyObject*)

cdef frozenset unchanging = frozenset(UNCHANGING)
cdef int AS_A_COPY = cnp.NPY_ARRAY_OWNDATA | cnp.NPY_ARRAY_CARRAY

cdef enum:
    DEEPEST = 16


def is_private(list values not None, Py_ssize_t at):
    """Whether all that can change in `values[at]` is reached through that list alone."""
    if not 0 <= at < len(values):
        raise IndexError(at)
    return walk(PySequence_Fast_ITEMS(<PyObject*>values)[at], DEEPEST)


cdef inline bint is_plain(PyObject* value) noexcept:
    cdef PyTypeObject* kind = value.ob_type
    return kind == &PyLong_Type or kind == &PyUnicode_Type or kind == &PyFloat_Type


cdef bint walk(PyObject* value, int depth) except -1:
    """It runs no Python code, so borrowed references stay good and leave the counts as they are."""
    cdef PyTypeObject* kind = value.ob_type
    cdef Py_ssize_t at = 0
    cdef PyObject* part
    if kind == &PyDict_Type or kind == &PyList_Type or kind == &PyTuple_Type:
        if Py_REFCNT(value) != 1 or not depth:
            return False
        if kind == &PyDict_Type:
            while PyDict_Next(<object>value, &at, NULL, &part):
                if not (is_plain(part) or walk(part, depth - 1)):
                    return False
            return True
        for at in range(PySequence_Fast_GET_SIZE(value)):
            part = PySequence_Fast_ITEMS(value)[at]
            if not (is_plain(part) or walk(part, depth - 1)):
                return False
        return True
    if kind == &PyArray_Type:
        return (
            Py_REFCNT(value) == 1
            and not has_weak_references(value)
            and cnp.PyArray_ISNUMBER(<cnp.ndarray>value)
            and cnp.PyArray_CHKFLAGS(<cnp.ndarray>value, AS_A_COPY)
        )
    return (<PyObject*>kind).ob_type == &PyType_Type and <object>kind in unchanging
