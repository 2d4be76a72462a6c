"""Batches as values that can be compared, whatever their order and their padding."""

from collections.abc import Iterable, Mapping
from itertools import pairwise
from typing import Any

import numpy as np

PADDING = -1
OFFSETS = "_starts"


def bare(value: Any) -> Any:
    """Python's own values, so that a numpy scalar equals a number and an array a list."""
    if type(value) in (str, int, bytes) or value is None:
        return value
    if isinstance(value, Mapping):
        return {key: bare(each) for key, each in value.items()}
    if isinstance(value, (list, tuple)):
        return list(map(bare, value))
    if hasattr(value, "tolist"):
        value = value.tolist()
    return None if value != value else value


def arrays(batches: Iterable[Mapping[str, Any]]) -> list[Any]:
    """For batches of arrays that come in the same order on both sides."""
    found = [(name, np.asarray(batch[name])) for batch in batches for name in sorted(batch)]
    return [(name, array.dtype, array.shape, array.tobytes()) for name, array in found]


def by_id(batches: Iterable[Mapping[str, Any]]) -> list[Any]:
    """The kind of each field, and its values in the order of the field `id`."""
    columns: dict[str, list[Any]] = {}
    kinds = set()
    for batch in map(_flat, batches):
        for name, column in batch.items():
            kinds.add((name, getattr(column, "dtype", np.dtype(object)).str))
            if not name.endswith(OFFSETS):
                columns.setdefault(name, []).extend(_rows(column, batch.get(name + OFFSETS)))
    order = np.argsort(columns["id"]).tolist()
    return [sorted(kinds), *([columns[name][row] for row in order] for name in sorted(columns))]


def _flat(batch: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat = {}
    for name, column in batch.items():
        if isinstance(column, Mapping):
            flat |= _flat(column, f"{prefix}{name}.")
        else:
            flat[prefix + name] = column if isinstance(column, list) else np.asarray(column)
    return flat


def _rows(column: Any, offsets: Any) -> list[Any]:
    if isinstance(column, list):
        return bare(column)
    if offsets is not None:
        return [column[start:end].tobytes() for start, end in pairwise(offsets.tolist())]
    if column.ndim == 1:
        return column.tolist()
    return [row[row != PADDING].tobytes() for row in column]
