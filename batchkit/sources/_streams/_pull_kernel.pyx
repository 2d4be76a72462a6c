# cython: language_level=3, auto_pickle=False
cimport cython

include "_pull.py"
