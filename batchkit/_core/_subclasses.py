"""Remembers which arrays were made from a subclass of a framework's tensor.

Batches are plain numpy arrays until a backend wraps them, and collation does not know which
backend that will be. So the class and the attributes are kept beside the array, for as long as it
lives, and only the backend that they belong to asks for them.
"""

from __future__ import annotations

import weakref
from typing import Any, NamedTuple

from ._tensors import Array, owner


class Subclass(NamedTuple):
    cls: type
    attributes: dict[str, Any]


# By the id of the array. While this is empty, as it nearly always is, nobody need look further.
subclasses: dict[int, Subclass] = {}


def subclass_of(tensor: Any) -> Subclass | None:
    framework = owner(tensor)
    found: Subclass | None = None if framework is None else framework._subclass(tensor)
    return found


def remember(array: Array, subclass: Subclass | None) -> Array:
    if subclass is not None:
        subclasses[id(array)] = subclass
        weakref.finalize(array, subclasses.pop, id(array), None)
    return array
