# cython: language_level=3, boundscheck=False, wraparound=False
"""Common values to and from their bytes, each way in one walk."""

cimport numpy as cnp
from cpython cimport datetime as dt
from cpython.buffer cimport PyBUF_SIMPLE, PyBuffer_Release, PyObject_GetBuffer
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize, PyBytes_GET_SIZE
from cpython.dict cimport PyDict_Next
from cpython.float cimport PyFloat_AS_DOUBLE
from cpython.list cimport PyList_New, PyList_SET_ITEM
from cpython.long cimport PyLong_AsLongLongAndOverflow
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from cpython.object cimport PyObject
from cpython.ref cimport Py_INCREF
from cpython.sequence cimport PySequence_Fast_GET_ITEM, PySequence_Fast_GET_SIZE
from cpython.unicode cimport PyUnicode_AsUTF8AndSize, PyUnicode_DecodeUTF8
from libc.stdint cimport int8_t, int16_t, int32_t, int64_t, uint64_t
from libc.string cimport memcmp, memcpy

from datetime import datetime, timedelta, timezone

from msgpack import ExtType, packb
from numpy import datetime64, timedelta64

from batchkit._core._subclasses import subclasses
from batchkit._core._tree import join
from batchkit._memory._arena import aligned
from batchkit.serde._dtypes import checked_shape, describe, parse
from batchkit.serde._format import BUILT, EXT_CODE, MAX_AXES, MAX_DEPTH, MAX_EQUAL_HASHES, VERSION
from batchkit.serde._format import Declined, checksum, tag
from batchkit.serde._registry import by_class
from batchkit.serde._values import BUILDERS, splitter, time_zone, zone_parts

cnp.import_array()
dt.import_datetime()

cdef extern from *:
    int PyDateTime_DATE_GET_FOLD(object)
    bint PyUnicode_IS_COMPACT_ASCII(object)
    const unsigned char* PyUnicode_1BYTE_DATA(object)
    Py_ssize_t PyUnicode_GET_LENGTH(object)
    object PyArray_Scalar(void*, cnp.dtype, PyObject*)

cdef int DEEPEST = MAX_DEPTH, MOST_AXES = MAX_AXES, CODE = EXT_CODE, FORMAT = VERSION


cdef inline bint is_number(cnp.dtype dtype) noexcept:
    """Whether an item has at most 16 bytes, all of which belong to its value."""
    cdef int code = dtype.type_num
    return (
        0 <= code <= cnp.NPY_DOUBLE or code == cnp.NPY_CFLOAT or code == cnp.NPY_CDOUBLE
        or code == cnp.NPY_FLOAT16 or code == cnp.NPY_DATETIME or code == cnp.NPY_TIMEDELTA
    )


include "_writer.pxi"
include "_reader.pxi"
