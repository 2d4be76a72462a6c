"""Checks of the arguments that users pass."""

from __future__ import annotations

import operator
from typing import Any


def whole_number(name: str, value: Any, least: int = 0) -> int:
    """``value`` as a Python int, or an error that names the argument."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {value!r}.")
    number = operator.index(value)
    if number < least:
        raise ValueError(f"{name} must be at least {least}, not {number}.")
    return number
