# cython: language_level=3, auto_pickle=False
"""What the routes do for every task and every step. These files do not import each other."""

cimport cython

include "_cutter.py"
include "_entries.py"
include "_pace.py"
