"""Knowing that the program has no way to change a source's rows."""

from __future__ import annotations

from typing import Any


def is_fixed(part: Any) -> bool:
    """Whether a source or an op holds none of the user's code, and no data that can be changed.

    Only batchkit's own classes can say so. A subclass may have added anything.
    """
    if part is None or type(part) is range:
        return True
    declares = type(part).__module__.startswith("batchkit.") and hasattr(type(part), "_is_fixed")
    return declares and bool(part._is_fixed())
