# cython: language_level=3
include "_row_loops.py"
