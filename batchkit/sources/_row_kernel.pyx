# cython: language_level=3, annotation_typing=False
include "_row_loops.py"
