# cython: language_level=3, auto_pickle=False
cimport cython

include "_row_loops.py"
