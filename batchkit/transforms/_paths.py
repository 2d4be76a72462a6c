"""Finding and replacing the field of a mapping sample that a path names."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any


def keys_to(sample: Any, path: Any) -> list[Any]:
    """The keys that lead to a field. A key that is the whole path wins over a nested reading."""
    if not isinstance(sample, Mapping):
        raise TypeError(f"it needs a mapping around {path!r}, not a {type(sample).__name__}.")
    if path in sample:
        return [path]
    head, dot, rest = str(path).partition(".")
    if dot and head in sample:
        return [head, *keys_to(sample[head], rest)]
    raise LookupError(f"there is no field {path!r}, only {list(sample)}.")


def field_at(sample: Any, keys: list[Any]) -> Any:
    for key in keys:
        sample = sample[key]
    return sample


def with_field(sample: Any, keys: list[Any], value: Any) -> Any:
    """A copy of the mappings along ``keys``, with ``value`` at their end."""
    if not keys:
        return value
    return {**sample, keys[0]: with_field(sample.get(keys[0], {}), keys[1:], value)}
