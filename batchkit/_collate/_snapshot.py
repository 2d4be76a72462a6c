"""Copies of samples, so that neither a source nor user code can change the other's values."""

from __future__ import annotations

import contextlib
import copy
import sys
from collections import UserDict
from typing import Any

import numpy as np

from batchkit._core._tensors import Array, Framework, _owners, owner
from batchkit._core._tree import ATOMS, children, is_dataclass, is_namedtuple

# User code gets its own copy of arrays up to this size, so that it cannot change the source. Code
# that takes a window from a long recording must not pay for a copy of all of it.
GUARDED_BYTES = 1 << 20


def _plain_snapshot(value: Any, up_to: int | None = None) -> Any:
    """A copy of everything in a sample that can be copied.

    With ``up_to``, only of its containers and of its writable arrays of at most that many bytes.
    """
    kind = type(value)
    if kind is dict:
        return {k: v if type(v) in ATOMS else snapshot(v, up_to) for k, v in value.items()}
    if isinstance(value, np.ndarray):
        if up_to is None:
            return _deep_copy(value) if value.dtype.kind == "O" else value.copy("K")
        return value.copy("K") if value.nbytes <= up_to and value.flags.writeable else value
    if kind in ATOMS:
        return value
    if kind is list and ATOMS.issuperset(map(type, value)):
        return value.copy()
    if kind is list or kind is tuple:
        return kind([snapshot(part, up_to) for part in value])
    if is_namedtuple(value):
        return tuple.__new__(kind, [snapshot(part, up_to) for part in value])
    if isinstance(value, (dict, UserDict)):
        try:
            copied = copy.copy(value)
            for key, part in value.items():
                copied[key] = snapshot(part, up_to)
        except TypeError:  # A frozen dict.
            return snapshot(dict(value), up_to)
        return copied
    framework = owner(value)
    if framework is not None:
        return _copy_tensor(framework, value, up_to)
    if is_dataclass(value):
        copied = copy.copy(value)
        for name, part in (children(value) or {}).items():
            object.__setattr__(copied, name, snapshot(part, up_to))
        return copied
    if isinstance(value, np.void):  # A record is a view on its array.
        return value.copy()
    # By Python's convention, what is hashed by value does not change.
    hashing: Any = kind.__hash__
    constant = hashing not in (None, object.__hash__) and not isinstance(value, tuple)
    return value if constant or up_to is not None else _deep_copy(value)


def _copy_tensor(framework: Framework, tensor: Any, up_to: int | None) -> Any:
    try:
        wanted = up_to is None or tensor.nbytes <= up_to
    except (AttributeError, RuntimeError):  # Sparse torch tensors refuse to say.
        wanted = True
    return framework._unshared(tensor) if wanted else tensor


snapshot = _plain_snapshot
with contextlib.suppress(ImportError):
    from ._copies import Copier

    snapshot = Copier(_plain_snapshot, _copy_tensor, _owners).snapshot


def with_own_items(array: Array) -> Array:
    """A batch's array; if it is of objects, with copies of the containers and arrays among them."""
    if array.dtype.kind == "O":
        items = array.reshape(-1)
        for at, item in enumerate(items):
            items[at] = snapshot(item, sys.maxsize)
    return array


def _deep_copy(value: Any) -> Any:
    try:
        return copy.deepcopy(value)
    except Exception:  # A lock or an open file: a handle, whose identity is its value.
        return value
