"""Estimating the memory that a task or a result holds, where it is not sent as bytes."""

from __future__ import annotations

import contextlib
import itertools
import operator
from collections.abc import Iterable
from typing import Any

_SAMPLED, _DEPTH = 8, 6


def size_of(value: Any, depth: int = _DEPTH) -> int:
    """The bytes of the arrays and text in ``value``. A list is judged by its first few items."""
    if isinstance(value, (bytes, bytearray, str)):
        return len(value)
    # The class is asked, since a sample's own __getattr__ may raise anything, or add a field.
    if hasattr(type(value), "nbytes"):
        with contextlib.suppress(Exception):  # Sparse torch tensors refuse to say.
            return operator.index(value.nbytes)
    if not depth:
        return 0
    if isinstance(value, list):
        first = value[:_SAMPLED]
        return sum(size_of(item, depth - 1) for item in first) * len(value) // (len(first) or 1)
    parts: Iterable[Any]
    if isinstance(value, (dict, tuple)):
        parts = value.values() if isinstance(value, dict) else value
    else:
        parts = _attributes(value)
    return 8 + sum(size_of(part, depth - 1) for part in itertools.islice(parts, 256))


def _attributes(value: Any) -> list[Any]:
    found = list(vars(value).values()) if type(value).__dictoffset__ else []
    for name in getattr(type(value), "__slots__", ()):
        with contextlib.suppress(AttributeError):
            found.append(object.__getattribute__(value, name))
    return found
