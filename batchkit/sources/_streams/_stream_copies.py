"""Copies of stream objects, so that lanes in one process do not disturb each other."""

from __future__ import annotations

import collections
import copy
from collections.abc import Iterator
from typing import Any

import numpy as np

from batchkit._core._tree import class_names
from batchkit._random._held_search import is_generator

from ._dataset_shards import is_dataset, whole_copy

_OPENED = 1000  # The items of a longer container are shared.
_COPIED_BYTES = 1 << 20


def own_copy(stream: Any) -> tuple[Any, list[Any]]:
    """The stream, or a copy if reading it or telling it the epoch may change it.

    With it come the Hugging Face datasets that it is made of.
    """
    if not (
        isinstance(stream, Iterator) or hasattr(stream, "set_epoch") or is_iterable_dataset(stream)
    ):
        return stream, []
    made: dict[int, Any] = {}
    twin = made[id(stream)] = _object(stream, made)
    kinds = {type(part): part for part in made.values()}
    datasets = {kind for kind, part in kinds.items() if is_dataset(part)}
    return twin, [part for part in made.values() if type(part) in datasets]


def is_iterable_dataset(value: Any) -> bool:
    return not class_names(value).isdisjoint({"torch.IterableDataset", "datasets.IterableDataset"})


def _object(stream: Any, made: dict[int, Any]) -> Any:
    if is_dataset(stream):
        return whole_copy(stream)
    if not hasattr(stream, "__dict__"):
        return copy.copy(stream)
    # As in a forked worker, no __getstate__ has a say.
    twin = made[id(stream)] = (
        object.__new__(type(stream)) if _is_plain(stream) else copy.copy(stream)
    )
    vars(twin).update({name: _part(value, made) for name, value in vars(stream).items()})
    return twin


def _is_plain(stream: Any) -> bool:
    """Whether all that an object holds is in its ``__dict__``."""
    return all(
        cls is object or ("__new__" not in vars(cls) and not vars(cls).get("__slots__"))
        for cls in type(stream).__mro__
    )


def _part(value: Any, made: dict[int, Any]) -> Any:
    """An attribute, copied if ``__iter__`` may well shuffle it, use it up or draw from it."""
    kind = type(value)
    if id(value) in made:
        return made[id(value)]
    twin = value
    if kind in (list, dict, set, collections.deque):
        twin = made[id(value)] = value.copy()
        if kind in (list, dict) and len(value) <= _OPENED:
            for key in range(len(value)) if kind is list else value:
                twin[key] = _part(value[key], made)
    elif kind is tuple and len(value) <= _OPENED:
        twin = tuple(_part(item, made) for item in value)
    elif kind is np.ndarray:
        is_order = value.ndim == 1 and value.dtype.kind in "iuOU" and value.base is None
        if value.flags.writeable and (value.nbytes <= _COPIED_BYTES or is_order):
            twin = value.copy("K")
    elif kind.__module__ != "builtins":
        if is_generator(value):
            twin = copy.deepcopy(value)
        elif is_iterable_dataset(value):
            twin = _object(value, made)
    made[id(value)] = twin
    return twin
