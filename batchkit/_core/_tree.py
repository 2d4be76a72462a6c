"""Walking nested samples and batches."""

from __future__ import annotations

import dataclasses
import datetime as dt
import functools
import sys
from collections import UserDict
from collections.abc import Callable, Iterable, Mapping
from decimal import Decimal
from typing import Any

import numpy as np

from ._kernels import has_kernel

ATOMS = frozenset({type(None), bool, int, float, str, bytes})
# These never change, hold no array and have no device.
_SETTLED = ATOMS | {dt.date, dt.time, dt.datetime, dt.timedelta, Decimal}
# With numpy's scalars, which a backend may want to wrap, but which nobody needs to copy.
UNCHANGING = _SETTLED | {np.dtype(code).type for code in "?bBhHiIlLqQefdFDmM"}
_PLAIN_CONTAINERS = (dict, list, tuple)
_TEXT = frozenset({str})
# Under a raised recursion limit, a value that contains itself would overflow the kernel's stack.
_DEEPEST_COMPILED = 50


def join(path: str, key: object) -> str:
    try:
        return f"{path}.{key}" if path else str(key)
    except ValueError:  # Python refuses to print an integer of thousands of digits.
        return join(path, "?")


def is_namedtuple(value: Any) -> bool:
    return isinstance(value, tuple) and hasattr(value, "_fields")


def is_dataclass(value: Any) -> bool:
    return hasattr(type(value), "__dataclass_fields__")


def children(value: Any) -> Mapping[Any, Any] | None:
    """A container's parts by key, name or position; None for anything else."""
    if isinstance(value, Mapping):
        return value
    if is_namedtuple(value):
        return dict(zip(value._fields, value))
    if isinstance(value, (list, tuple)):
        return dict(enumerate(value))
    if is_dataclass(value):
        kind: Any = type(value)
        names = _field_names(kind)
        return {name: getattr(value, name) for name in names if hasattr(value, name)}
    return None


@functools.lru_cache(64)
def _field_names(cls: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(cls)]


def make_dataclass(cls: type, parts: Iterable[tuple[str, Any]]) -> Any:
    # __init__ and __post_init__ are written for one sample, and have already run on each.
    made: Any = object.__new__(cls)
    for name, part in parts:
        object.__setattr__(made, name, part)
    return made


def rebuild(like: Any, parts: dict[Any, Any]) -> Any:
    """A container of ``like``'s kind around ``parts``. Any mapping becomes a dict."""
    if hasattr(type(like), "_with_parts"):
        return like._with_parts(parts)
    if isinstance(like, Mapping):
        return parts
    if is_namedtuple(like):
        return tuple.__new__(type(like), parts.values())
    if isinstance(like, (list, tuple)):
        return list(parts.values()) if isinstance(like, list) else tuple(parts.values())
    return make_dataclass(type(like), {**getattr(like, "__dict__", {}), **parts}.items())


def _plain_map_leaves(
    leaf: Callable[[Any, str], Any],
    tree: Any,
    path: str = "",
    whole: Callable[[Any], bool] | None = None,
    depth: int = 0,
) -> Any:
    """A new tree with ``leaf(value, path)`` in place of each value but ``ATOMS`` and times.

    A container of a class of its own counts as one value if ``whole`` is true for it.
    """
    kind = type(tree)
    if kind in _SETTLED:
        return tree
    if kind is list and ATOMS.issuperset(map(type, tree)):
        return tree.copy()
    parts = None if hasattr(kind, "__array__") else children(tree)
    if parts is None or (whole is not None and kind not in _PLAIN_CONTAINERS and whole(tree)):
        return leaf(tree, path)
    walk = map_leaves if depth < _DEEPEST_COMPILED else _plain_map_leaves
    mapped = {
        key: walk(leaf, part, join(path, key), whole, depth + 1) for key, part in parts.items()
    }
    return rebuild(tree, mapped)


def _plain_is_json_like(value: Any, levels: int = 100) -> bool:
    """Whether it is ``ATOMS`` in at most ``levels`` levels of lists and of dicts with text keys."""
    is_dict = type(value) is dict and _TEXT.issuperset(map(type, value))
    if levels <= 0 or not (is_dict or type(value) is list):
        return False
    parts = value.values() if is_dict else value
    return ATOMS.issuperset(map(type, parts)) or all(
        type(part) in ATOMS or _plain_is_json_like(part, levels - 1) for part in parts
    )


def _leave_to_serde(*args: Any) -> Any:
    """Without the kernel, serde's own walk takes the values that hold tuples."""


# map_changing need not give its function what is UNCHANGING.
map_leaves = map_changing = _plain_map_leaves
is_json_like = _plain_is_json_like
with_real_tuples: Callable[[Any, object, int], Any] = _leave_to_serde
if has_kernel("_core._tree_kernel"):
    from . import _tree_kernel

    map_leaves = _tree_kernel.Mapper(
        _plain_map_leaves, join, _SETTLED, _DEEPEST_COMPILED, np.ndarray
    ).map_leaves
    map_changing = _tree_kernel.Mapper(
        _plain_map_leaves, join, UNCHANGING, _DEEPEST_COMPILED, np.ndarray
    ).map_leaves
    is_json_like = _tree_kernel.is_json_like
    with_real_tuples = _tree_kernel.with_real_tuples


def map_leaves_traceably(
    leaf: Callable[[Any, str], Any], tree: Any, whole: Callable[[Any], bool] | None = None
) -> Any:
    """``map_leaves`` for code that torch.compile may trace, which cannot follow a kernel."""
    if "torch._dynamo" in sys.modules and sys.modules["torch"].compiler.is_compiling():
        return _plain_map_leaves(leaf, tree, "", whole, _DEEPEST_COMPILED)
    return map_leaves(leaf, tree, "", whole)


def class_names(value: Any) -> frozenset[str]:
    """Such as 'pandas.DataFrame', so that no library is imported to ask about it."""
    kind: Any = type(value)
    return _class_names(kind)


@functools.lru_cache(64)
def _class_names(kind: Any) -> frozenset[str]:
    return frozenset(f"{cls.__module__.partition('.')[0]}.{cls.__name__}" for cls in kind.__mro__)


def held_values(sample: Mapping[Any, Any]) -> list[Any]:
    return list(held_fields(sample).values())


def held_fields(sample: Mapping[Any, Any]) -> dict[Any, Any]:
    """Asked for its values, a mapping may load, draw or fail for a field that nobody reads."""
    held = sample.data if isinstance(sample, UserDict) else sample
    return held if type(held) is dict else dict(dict.items(held) if isinstance(held, dict) else ())
