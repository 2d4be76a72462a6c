"""A list of like values as a few columns, which cross to or from a worker in a few calls."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from batchkit._collate._columns import samples_of
from batchkit._core._subclasses import subclasses
from batchkit._core._tensors import Array
from batchkit._core._tree import ATOMS, is_json_like
from batchkit._memory._arena import HEAP

from . import _registry, _values

_NONE = type(None)
_NUMBERS = frozenset(np.dtype(code).type for code in "?bBhHiIlLqQefdFD")
_SMALL = 2048  # Bytes. Larger arrays are worth a place of their own in a slot.
_LAYOUT = operator.attrgetter("dtype", "ndim")


def apart(values: list[Any]) -> tuple[str, Any, Any] | None:
    """A name in ``TOGETHER``, plain data, and the values that are still to be encoded."""
    kinds = set(map(type, values))
    if kinds <= ATOMS or len(kinds - {_NONE}) > 1 or is_json_like(values):
        return None
    if _NONE in kinds:
        gaps = [at for at, value in enumerate(values) if value is None]
        return "gaps", gaps, [value for value in values if value is not None]
    (kind,) = kinds
    if kind in _registry.by_class:
        return None
    if kind in _NUMBERS:
        return "numbers", None, np.array(values, kind)
    if kind is np.ndarray:
        return _arrays_apart(values)
    if kind is dict:
        keys = tuple(values[0])
        # Keys other than text can be equal without being the same, as 1 and True are.
        if set(map(type, itertools.chain(*values))) != {str} or set(map(tuple, values)) != {keys}:
            return None
        return "dicts", None, dict(zip(keys, map(list, zip(*map(dict.values, values)))))
    if kind is not tuple and (found := _values.splitter(kind)):
        return "built", found[0], list(map(found[1], values))
    return None


def _arrays_apart(arrays: list[Array]) -> tuple[str, Any, Any] | None:
    dtype, ndim = layout = _LAYOUT(arrays[0])
    if ndim != 1 or dtype.kind not in "biuf" or subclasses or set(map(_LAYOUT, arrays)) != {layout}:
        return None
    ends = list(itertools.accumulate(map(len, arrays), initial=0))
    if ends[-1] * dtype.itemsize > _SMALL * len(arrays):
        return None
    return "arrays", ends, np.concatenate(arrays, dtype=dtype)


def _with_gaps(gaps: list[int], present: list[Any]) -> list[Any]:
    values: list[Any] = []
    for count, at in enumerate(gaps):
        values += present[len(values) - count : at - count]
        values.append(None)
    return values + present[len(values) - len(gaps) :]


TOGETHER: dict[str, Callable[[Any, Any], list[Any]]] = {
    "gaps": _with_gaps,
    "numbers": lambda _, array: list(array),
    # Each needs aligned memory of its own, to become a tensor.
    "arrays": lambda ends, flat: [HEAP.copy(flat[a:b]) for a, b in itertools.pairwise(ends)],
    "dicts": lambda _, columns: samples_of(columns),
    "built": lambda kind, parts: list(itertools.starmap(_values.BUILDERS[kind], parts)),
}
