"""Copies of samples, so that neither a source nor user code can change the other's values."""

from __future__ import annotations

import contextlib
import copy
import functools
import sys
from collections import UserDict, deque
from collections.abc import Callable, Iterable, Mapping
from types import SimpleNamespace
from typing import Any, TypeAlias

import numpy as np

from batchkit._core._kernels import has_kernel
from batchkit._core._own_code import is_own_module
from batchkit._core._tensors import Array, Framework, _owners, owner
from batchkit._core._tree import ATOMS, children, is_dataclass, is_namedtuple

Large: TypeAlias = Callable[[Any], Any] | None

_BUFFERS = (bytearray, set, deque)
_COPIED = ("PIL", "pandas", "scipy")


def _plain_snapshot(value: Any, up_to: int | None = None, large: Large = None) -> Any:
    """A copy of everything in a sample that can be copied.

    With ``up_to``, what may be a handle stays as it is, and an array of more than that many bytes
    is replaced by ``large(array)``.
    """
    kind = type(value)
    if kind is dict:
        return {k: v if type(v) in ATOMS else snapshot(v, up_to, large) for k, v in value.items()}
    if isinstance(value, np.ndarray):
        if up_to is not None and large is not None and value.nbytes > up_to:
            return large(value)
        if value.dtype.kind != "O":
            return value.copy("K")
        return _deep_copy(value) if up_to is None else with_own_items(value.copy("C"))
    if kind in ATOMS:
        return value
    if kind is list and ATOMS.issuperset(map(type, value)):
        return value.copy()
    if kind is list or kind is tuple:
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
        return value
    if up_to is None:
        return _deep_copy(value)
    if _is_record(kind):
        # The objects that it refers to, such as its dataset, are no part of the sample.
        parts = {name: x for name, x in vars(value).items() if not _is_record(type(x))}
        with contextlib.suppress(RecursionError, TypeError):
            return _with_parts(value, parts, up_to, large)
    # A picture that is not decoded yet has no pixels to share, and its file may still be drafted.
    is_data = kind in _BUFFERS or (_library(kind) in _COPIED and not getattr(value, "tile", None))
    return value.copy() if is_data and hasattr(kind, "copy") else value


def _library(kind: type) -> str:
    return str(kind.__module__).partition(".")[0]


def _holds_values(kind: type) -> bool:
    """Whether objects of this class are plain holders of values, and close nothing as they go."""
    if kind is SimpleNamespace:
        return True
    plain = all(base is object or is_own_module(base.__module__) for base in kind.__mro__)
    return plain and kind.__dictoffset__ != 0 and not hasattr(kind, "__del__")


_is_record: Callable[[Any], bool] = functools.lru_cache(maxsize=256)(_holds_values)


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
    if kind in ATOMS or isinstance(value, np.generic):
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
    elif is_dataclass(value) or _is_record(kind):
        held = children(value) or vars(value)
        parts = [part for part in held.values() if not _is_record(type(part))]
    else:
        return [id(value)] if kind in _BUFFERS or _library(kind) == "PIL" else []
    own = [] if isinstance(value, tuple) else [id(value)]
    return own + [at for part in parts for at in _addresses(part)]


snapshot, shares_memory = _plain_snapshot, _plain_shares_memory
if has_kernel("_collate._copies"):
    from ._copies import Copier

    _copier = Copier(_plain_snapshot, _copy_tensor, _owners, _addresses)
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
