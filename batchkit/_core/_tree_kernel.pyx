# cython: language_level=3, boundscheck=False, wraparound=False
"""Walks over the dicts, lists and tuples that parsed data is made of. Python does the rest."""

from cpython.dict cimport PyDict_Next
from cpython.list cimport PyList_GET_ITEM, PyList_GET_SIZE
from cpython.object cimport PyObject, PyTypeObject

cdef extern from *:
    PyTypeObject PyUnicode_Type, PyLong_Type, PyFloat_Type, PyBool_Type, PyBytes_Type
    PyTypeObject PyDict_Type, PyList_Type
    PyObject* Py_None


cdef inline bint is_atom(PyObject* value) noexcept:
    cdef PyTypeObject* kind = value.ob_type
    return (
        kind == &PyUnicode_Type or kind == &PyLong_Type or kind == &PyFloat_Type
        or value == Py_None or kind == &PyBool_Type or kind == &PyBytes_Type
    )


cdef bint all_plain(PyObject* value, int levels, PyObject* tag) noexcept:
    """`tag` may stand first in a list. No Python code runs here, so nothing changes meanwhile."""
    cdef PyObject* key
    cdef PyObject* part
    cdef Py_ssize_t at = 0
    if levels <= 0:
        return False
    if value.ob_type == &PyDict_Type:
        while PyDict_Next(<object>value, &at, &key, &part):
            if key.ob_type != &PyUnicode_Type:
                return False
            if not is_atom(part) and not all_plain(part, levels - 1, tag):
                return False
        return True
    if value.ob_type != &PyList_Type:
        return False
    for at in range(PyList_GET_SIZE(<object>value)):
        part = PyList_GET_ITEM(<object>value, at)
        if not is_atom(part) and (at or part != tag) and not all_plain(part, levels - 1, tag):
            return False
    return True


def is_json_like(value, int levels=100):
    return all_plain(<PyObject*>value, levels, NULL)


def with_real_tuples(value, tag, int levels):
    """A copy with a tuple for each `[tag, *items]`, or None unless all else `is_json_like`."""
    return swapped(value, tag, levels) if all_plain(<PyObject*>value, levels, <PyObject*>tag) else None


cdef object swapped(value, tag, int levels):
    cdef Py_ssize_t at
    kind = type(value)
    if kind is not dict and kind is not list:
        return value
    if levels <= 0:  # A finalizer, run by an allocation here, has changed the value.
        raise RecursionError
    if kind is dict:
        return {key: swapped(part, tag, levels - 1) for key, part in (<dict>value).items()}
    cdef list items = list(value)
    for at in range(len(items)):
        if not is_atom(PyList_GET_ITEM(items, at)) and items[at] is not tag:
            items[at] = swapped(items[at], tag, levels - 1)
    return tuple(items[1:]) if items and items[0] is tag else items


cdef struct Step:
    # One step of the way from the root. Few values are asked for their path, so it is made late.
    Step* before
    PyObject* key  # NULL in a list or a tuple.
    Py_ssize_t at


cdef class Mapper:
    """`other` maps what is no plain container, `array` or `settled`, or is `deepest` levels down."""

    cdef object other, join, array
    cdef frozenset settled
    cdef int deepest

    def __init__(self, other, join, frozenset settled not None, int deepest, array):
        self.other, self.join, self.settled, self.deepest = other, join, settled, deepest
        self.array = array

    def map_leaves(self, leaf, tree, path="", whole=None, int depth=0):
        if is_atom(<PyObject*>tree):
            return tree
        return self.walk(leaf, tree, path, whole, depth, NULL)

    cdef object path_of(self, root, Step* step):
        if step == NULL:
            return root
        key = step.at if step.key == NULL else <object>step.key
        path = self.path_of(root, step.before)
        return key if type(key) is str and not path else self.join(path, key)

    cdef object walk(self, leaf, value, root, whole, int depth, Step* before):
        cdef Step step = Step(before, NULL, 0)
        cdef PyObject* part
        cdef Py_ssize_t at = 0
        cdef list items
        cdef dict parts
        kind = type(value)
        if kind is self.array:
            return leaf(value, self.path_of(root, before))
        if depth >= self.deepest or (kind is not dict and kind is not list and kind is not tuple):
            if kind in self.settled:
                return value
            return self.other(leaf, value, self.path_of(root, before), whole, depth)
        depth += 1
        # The copy is walked, since `leaf` could change the container itself.
        if kind is dict:
            parts = (<dict>value).copy()
            while PyDict_Next(parts, &at, &step.key, &part):
                if not is_atom(part):
                    mapped = self.walk(leaf, <object>part, root, whole, depth, &step)
                    parts[<object>step.key] = mapped
            return parts
        items = list(value)
        for at in range(len(items)):
            part = PyList_GET_ITEM(items, at)
            if not is_atom(part):
                step.at = at
                items[at] = self.walk(leaf, <object>part, root, whole, depth, &step)
        return items if kind is list else tuple(items)
