# cython: language_level=3, boundscheck=False, wraparound=False, cdivision=True
"""Arrays over given memory, without the cost of parsing `np.ndarray`'s arguments."""

cimport numpy as cnp
from cpython.object cimport PyObject, PyTypeObject
from cpython.pyport cimport PY_SSIZE_T_MAX
from cpython.ref cimport Py_INCREF

cnp.import_array()

cdef extern from *:
    PyTypeObject PyArray_Type
    Py_ssize_t PyNumber_AsSsize_t(object, PyObject*) except? -1
    bint PyDataType_REFCHK(cnp.dtype)
    object PyArray_NewFromDescr(
        PyTypeObject*, cnp.dtype, int, cnp.npy_intp*, cnp.npy_intp*, void*, int, PyObject*
    )

cdef enum:
    ALIGNMENT = 64
    MAX_DIMS = 64


cdef Py_ssize_t read_shape(tuple shape, cnp.dtype dtype, cnp.npy_intp* dims) except -1:
    """Fill in `dims`, and give the size in bytes. Only a tuple is sure to keep its length."""
    cdef Py_ssize_t axis, length, size = dtype.itemsize
    if PyDataType_REFCHK(dtype):
        raise TypeError("bytes cannot be taken for objects")
    for axis in range(len(shape)):
        length = PyNumber_AsSsize_t(shape[axis], NULL)  # Clipped if it is too large.
        if axis == MAX_DIMS or length < 0 or length > (PY_SSIZE_T_MAX - ALIGNMENT) // max(size, 1):
            raise ValueError(f"an array cannot have the shape {shape}")
        dims[axis] = length
        size *= length
    return size


cdef object over(cnp.ndarray base, Py_ssize_t offset, int ndim, cnp.npy_intp* dims, cnp.dtype dtype):
    cdef int flags = cnp.PyArray_FLAGS(base) & cnp.NPY_ARRAY_WRITEABLE
    Py_INCREF(dtype)  # numpy takes this reference over.
    array = PyArray_NewFromDescr(
        &PyArray_Type, dtype, ndim, dims, NULL, cnp.PyArray_BYTES(base) + offset, flags, NULL
    )
    cnp.set_array_base(array, base)
    return array


def view(shape, cnp.dtype dtype not None, cnp.ndarray base not None, Py_ssize_t offset):
    cdef cnp.npy_intp dims[MAX_DIMS]
    cdef tuple lengths = tuple(shape)
    cdef Py_ssize_t size = read_shape(lengths, dtype, dims)
    if not cnp.PyArray_IS_C_CONTIGUOUS(base) or PyDataType_REFCHK(base.descr):
        raise TypeError("buffer is not contiguous bytes")
    if offset < 0 or size > cnp.PyArray_NBYTES(base) - offset:
        raise TypeError("buffer is too small for requested array")
    return over(base, offset, len(lengths), dims, dtype)


def aligned(shape, cnp.dtype dtype not None):
    cdef cnp.npy_intp dims[MAX_DIMS]
    cdef tuple lengths = tuple(shape)
    cdef cnp.npy_intp size = read_shape(lengths, dtype, dims) + ALIGNMENT
    cdef cnp.ndarray raw = cnp.PyArray_EMPTY(1, &size, cnp.NPY_UINT8, 0)
    return over(raw, -<size_t>cnp.PyArray_BYTES(raw) % ALIGNMENT, len(lengths), dims, dtype)


def address(cnp.ndarray array not None):
    return <size_t>cnp.PyArray_BYTES(array)
