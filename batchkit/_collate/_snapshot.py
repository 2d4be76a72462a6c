"""Copies of samples, so that neither a source nor user code can change the other's values."""

from __future__ import annotations

import contextlib
import copy
import sys
import threading
from collections import UserDict, deque
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np

from batchkit._core._entries import Entries
from batchkit._core._kernels import has_kernel
from batchkit._core._own_code import attributes_of
from batchkit._core._tensors import Array, Framework, _owners, _unchanging, owner
from batchkit._core._tree import ATOMS, children, is_dataclass, is_namedtuple

Large: TypeAlias = Callable[[Any], Any] | None

_BUFFERS = (bytearray, set, deque)
_COPIED = ("PIL", "pandas", "scipy")
_NESTED_RECORDS = 2


class _Nesting(threading.local):
    depth = 0


_nesting = _Nesting()


def _plain_snapshot(value: Any, up_to: int | None = None, large: Large = None) -> Any:
    """A copy of everything in a sample that can be copied.

    With ``up_to``, what may be a handle stays as it is, and an array of more than that many bytes
    is replaced by ``large(array)``.
    """
    kind = type(value)
    if kind in _unchanging:
        return value
    if kind is dict:
        return {k: v if type(v) in ATOMS else snapshot(v, up_to, large) for k, v in value.items()}
    if isinstance(value, np.ndarray):
        if up_to is not None and large is not None and value.nbytes > up_to:
            return large(value)
        if value.dtype.kind != "O":
            return value.copy("K")
        return _deep_copy(value) if up_to is None else with_own_items(value.copy("C"))
    if kind is list and ATOMS.issuperset(map(type, value)):
        return value.copy()
    if kind is list or kind is tuple or kind is Entries:
        return kind([snapshot(part, up_to, large) for part in value])
    if is_namedtuple(value):
        return tuple.__new__(kind, [snapshot(part, up_to, large) for part in value])
    if isinstance(value, (dict, UserDict)):
        try:
            copied = copy.copy(value)
            for key, part in value.items():
                copied[key] = snapshot(part, up_to, large)
        except TypeError:  # A frozen dict.
            return snapshot(dict(value), up_to, large)
        return copied
    framework = owner(value)
    if framework is not None:
        return _copy_tensor(framework, value, up_to, large)
    if is_dataclass(value):
        return _with_parts(value, children(value) or {}, up_to, large)
    if isinstance(value, np.void):  # A record is a view on its array.
        return value.copy()
    # By Python's convention, what is hashed by value does not change.
    hashing: Any = kind.__hash__
    if hashing not in (None, object.__hash__) and not isinstance(value, tuple):
        _unchanging.add(kind)
        return value
    if up_to is None:
        return _deep_copy(value)
    if (attributes := attributes_of(value)) is not None:
        return _record(value, attributes, up_to, large)
    if _library(kind) == "PIL" and getattr(value, "tile", None):
        # A copy would decode the picture, whose file a transform may want to draft.
        return value if large is None else large(value)
    is_data = kind in _BUFFERS or _library(kind) in _COPIED
    return value.copy() if is_data and hasattr(kind, "copy") else value


def _record(value: Any, attributes: dict[str, Any], up_to: int, large: Large) -> Any:
    """What a sample refers to, such as its dataset or its neighbours' neighbours, stays shared."""
    depth = _nesting.depth
    if depth >= _NESTED_RECORDS or (depth and hasattr(type(value), "__getitem__")):
        return value
    _nesting.depth = depth + 1
    try:
        return _with_parts(value, attributes, up_to, large)
    except (AttributeError, TypeError):
        return value
    finally:
        _nesting.depth = depth


def _library(kind: type) -> str:
    return str(kind.__module__).partition(".")[0]


def _with_parts(value: Any, parts: Mapping[str, Any], up_to: int | None, large: Large) -> Any:
    copied = copy.copy(value)
    for name, part in parts.items():
        object.__setattr__(copied, name, snapshot(part, up_to, large))
    return copied


def _copy_tensor(framework: Framework, tensor: Any, up_to: int | None, large: Large) -> Any:
    if up_to is not None and large is not None:
        try:
            is_large = tensor.nbytes > up_to
        except (AttributeError, RuntimeError):  # Sparse torch tensors refuse to say.
            is_large = False
        if is_large:
            return large(tensor)
    return framework._unshared(tensor)


def _plain_shares_memory(samples: list[Any]) -> bool:
    """Whether two samples have a part at one address that could have been refilled."""
    owners: dict[int, int] = {}
    for number, sample in enumerate(samples):
        with contextlib.suppress(RecursionError):
            if any(owners.setdefault(at, number) != number for at in _addresses(sample)):
                return True
    return False


def _addresses(value: Any) -> list[int]:
    kind = type(value)
    if kind in _unchanging or isinstance(value, np.generic):
        return []
    if isinstance(value, np.ndarray):
        return [value.ctypes.data] if value.size else []
    if hasattr(kind, "data_ptr"):
        with contextlib.suppress(RuntimeError):  # A sparse tensor has none.
            return [value.data_ptr()] if value.numel() else []
    parts: Iterable[Any]
    if isinstance(value, (dict, UserDict)):
        parts = dict.values(value) if isinstance(value, dict) else value.data.values()
    elif isinstance(value, (list, tuple)):
        parts = () if kind is list and value and type(value[0]) in ATOMS else value
    elif (held := children(value) if is_dataclass(value) else attributes_of(value)) is not None:
        parts = [part for part in held.values() if owner(part) is not None]
    else:
        return [id(value)] if kind in _BUFFERS or _library(kind) == "PIL" else []
    own = [] if isinstance(value, tuple) else [id(value)]
    return own + [at for part in parts for at in _addresses(part)]


snapshot, shares_memory = _plain_snapshot, _plain_shares_memory
if has_kernel("_collate._copies"):
    from ._copies import Copier

    _copier = Copier(_plain_snapshot, _copy_tensor, _owners, _addresses, _unchanging)
    snapshot, shares_memory = _copier.snapshot, _copier.shares_memory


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
