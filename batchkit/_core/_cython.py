"""Stands in for Cython's own module, in a file that is both a kernel and its twin.

Such a file imports this under the name ``cython``, and a ``.pyx`` file includes it after
``cimport cython``. The compiler then reads these names as its own, and Python ignores them.

In a compiled class, only methods without ``cfunc`` can be seen from outside, and attributes only if
it is a dataclass. Annotations of Python's own types are checked exactly, so a ``list`` must be one.
"""

from typing import TypeVar

_T = TypeVar("_T")

Py_ssize_t = int
longlong = int
bint = bool


def cclass(definition: _T) -> _T:
    return definition


cfunc = ccall = final = cclass
