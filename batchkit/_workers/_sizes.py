"""Estimating the memory that a task or a result holds, where it is not sent as bytes."""

from __future__ import annotations

import itertools
from typing import Any

_SAMPLED, _DEPTH = 8, 6


def size_of(value: Any, depth: int = _DEPTH) -> int:
    """The bytes of the arrays and text in ``value``. A list is judged by its first few items."""
    if isinstance(value, (bytes, bytearray, str)):
        return len(value)
    if isinstance(nbytes := getattr(value, "nbytes", None), int):
        return nbytes
    if not depth:
        return 0
    if isinstance(value, list):
        first = value[:_SAMPLED]
        return sum(size_of(item, depth - 1) for item in first) * len(value) // (len(first) or 1)
    if isinstance(value, (dict, tuple)):
        parts = value.values() if isinstance(value, dict) else value
    else:
        slots = [getattr(value, name, None) for name in getattr(value, "__slots__", ())]
        parts = (*slots, *getattr(value, "__dict__", {}).values())
    return 8 + sum(size_of(part, depth - 1) for part in itertools.islice(parts, 256))
