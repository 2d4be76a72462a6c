"""``missing=``: the value that stands in where a row holds None or lacks the key."""

from __future__ import annotations

from typing import Any

import numpy as np

from batchkit._core._dtypes import is_numeric
from batchkit._core._errors import BackendError
from batchkit._core._tensors import Array, as_numpy
from batchkit._core._tree import join

from ._casts import cast
from ._columns import Taken
from ._field import Field
from ._rules import IntegerPath, Pad, Ragged, Rules, Stack


def optional_paths(rules: Rules) -> list[str]:
    return [
        path
        for path, rule in rules.items()
        if isinstance(rule, (Stack, Pad, Ragged)) and rule.missing is not None
    ]


def leads_to(path: str, optional: list[str]) -> bool:
    """Whether ``path`` is a mapping around one of the ``optional`` fields."""
    return any(inner.startswith(f"{path}.") for inner in optional)


def absent_keys(path: str, keys: Any, optional: list[str]) -> list[str | int]:
    """The keys that a mapping at ``path`` lacks for the ``optional`` fields in it."""
    there = [join(path, key) for key in keys]
    prefix = f"{path}." if path else ""
    return [
        int(inner) if type(inner) is IntegerPath else inner.removeprefix(prefix).partition(".")[0]
        for inner in optional
        if inner and inner.startswith(prefix)
        if not any(inner == known or inner.startswith(f"{known}.") for known in there)
    ]


def filled(
    values: list[Any] | Taken, rule: Stack | Pad | Ragged, field: Field
) -> list[Any] | Taken:
    """``values``, with the rule's stand-in for each None."""
    if isinstance(values, Taken):
        if not values.may_hold_objects():
            return values
        values = values.values()
    gaps = [at for at, value in enumerate(values) if value is None]
    if not gaps:
        return values
    stand_in = rule.missing
    model = next((at for at, value in enumerate(values) if value is not None), None)
    like = None if model is None else _as_array(values[model])
    if model is not None and like is not None:
        if isinstance(rule, Stack) and like.shape != np.shape(stand_in):
            raise field.error(
                f"has shape {like.shape} in {field.row(model)}, but the value for the missing "
                f"{field.row(gaps[0])} has shape {np.shape(stand_in)}",
                f"Give missing= the shape of a row, as in np.full({like.shape}, ...).",
            )
        if getattr(rule, "dtype", None) is None and hasattr(values[model], "dtype"):
            stand_in = _in_dtype_of(like, stand_in)
    return [stand_in if value is None else value for value in values]


def _as_array(value: Any) -> Array | None:
    """None for a value that the rule itself will refuse, or whose form it alone knows."""
    try:
        array = as_numpy(value, "")
    except BackendError:
        return None
    if array is None and isinstance(value, (np.generic, int, float)):
        return np.asarray(value)
    if array is None and type(value) is list and all(type(x) in (int, float) for x in value):
        return np.empty(len(value))
    return array


def _in_dtype_of(like: Array, stand_in: Any) -> Any:
    """Python's numbers take the rows' dtype if it holds them, so that a gap changes no dtype."""
    given = np.asarray(stand_in)
    if hasattr(stand_in, "dtype") or not (is_numeric(given.dtype) and is_numeric(like.dtype)):
        return stand_in
    if not given.size:
        return np.empty(given.shape, like.dtype)
    result, changed = cast(given, like.dtype, rounding=True)
    return stand_in if changed is not None else result if result.ndim else result[()]
