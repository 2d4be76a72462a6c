"""A batch's fields in a few lines, without their values."""

from __future__ import annotations

import itertools
import reprlib
from collections.abc import Iterator
from typing import Any

from ._tree import children, join

_MOST_FIELDS = 60
_DEEPEST = 8


def outline(tree: Any) -> list[str]:
    """A line for each field, with its path, and its type, dtype and shape."""
    fields = list(itertools.islice(_fields(tree, "", _DEEPEST), _MOST_FIELDS + 1))
    width = max((len(path) for path, _ in fields), default=0)
    lines = [f"  {path:{width}}  {what}" for path, what in fields]
    return lines if len(lines) <= _MOST_FIELDS else [*lines[:-1], "  ..."]


def _fields(tree: Any, path: str, depth: int) -> Iterator[tuple[str, str]]:
    for key, value in (children(tree) or {}).items():
        inner = join(path, key)
        if depth and not isinstance(value, list) and children(value):
            yield from _fields(value, inner, depth - 1)
        else:
            yield inner, _describe(value)


def _describe(value: Any) -> str:
    if isinstance(value, list):
        first = f", the first {_describe(value[0])}" if value and type(value[0]) is not list else ""
        return f"list of {len(value)}{first}"
    if parts := children(value):
        what = len(parts) if type(value) is tuple else reprlib.repr(list(parts))[1:-1]
        return f"{type(value).__name__} of {what}"
    try:
        shape, dtype = tuple(value.shape), value.dtype
    except Exception:  # No array, or a nested or ragged tensor, which has no one shape.
        return reprlib.repr(value)
    # MXNet gives a scalar type, and torch a dtype that prints with its module.
    name = getattr(dtype, "__name__", None) or getattr(dtype, "name", None) or str(dtype)
    library = type(value).__module__.partition(".")[0].removesuffix("lib")
    device = getattr(value, "device", None)
    elsewhere = device and "cpu" not in str(device).lower()
    return f"{library} {name.removeprefix('torch.')} {shape}" + f" on {device}" * bool(elsewhere)
