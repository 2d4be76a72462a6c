# cython: language_level=3, boundscheck=False, wraparound=False
"""Splitting ASCII text into words, and looking them up. `_lookup.py` has the same in Python."""

cimport numpy as cnp
from libc.stdint cimport int64_t
from libc.string cimport memcpy

cnp.import_array()

cdef extern from "Python.h":
    bint PyUnicode_IS_ASCII(object)
    Py_ssize_t PyUnicode_GET_LENGTH(object)
    unsigned char *PyUnicode_1BYTE_DATA(object)
    object PyUnicode_New(Py_ssize_t, Py_UCS4)

cdef bint[128] IN_WORD = [chr(code).isalnum() or code == c'_' for code in range(128)]
cdef bint[128] IS_BLANK = [chr(code).isspace() for code in range(128)]


def ascii_words(text):
    if not isinstance(text, str) or not PyUnicode_IS_ASCII(text):
        raise TypeError("the text must be ASCII")
    # A zero follows the text, and ends any word.
    cdef const unsigned char *at = PyUnicode_1BYTE_DATA(text)
    cdef const unsigned char *end = at + PyUnicode_GET_LENGTH(text)
    cdef const unsigned char *start
    cdef list words = []
    while at < end:
        start, at = at, at + 1
        if IN_WORD[start[0]]:
            while IN_WORD[at[0]] or (at[0] == c"'" and IN_WORD[at[1]]):
                at += 1
        elif IS_BLANK[start[0]]:
            continue
        word = PyUnicode_New(at - start, 127)
        memcpy(PyUnicode_1BYTE_DATA(word), start, at - start)
        words.append(word)
    return words


def look_up(dict ids not None, list pieces not None, unknown):
    cdef cnp.npy_intp at, count = len(pieces)
    cdef cnp.ndarray found = cnp.PyArray_EMPTY(1, &count, cnp.NPY_INT64, 0)
    cdef int64_t *into = <int64_t *>cnp.PyArray_DATA(found)
    for at in range(count):
        if at >= len(pieces):
            raise RuntimeError("the pieces have changed")
        into[at] = ids.get(pieces[at], unknown)
    return found
