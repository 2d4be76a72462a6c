"""The structure, shapes and dtypes that all of a loader's batches have, from one and its rules."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from batchkit._collate._rules import Drop, Hash, Keep, Pad, Ragged, Rule, Stack
from batchkit._core._dtypes import DType, is_numeric
from batchkit._core._errors import BackendError, CollateError, name_field
from batchkit._core._tensors import Array
from batchkit._core._tree import children, is_namedtuple, join
from batchkit._loader._handle import Handle

# What the first axes are: the batch's rows, of any length, or as in the first batch.
_ROWS, _FREE, _FIXED = "rows", "free", "fixed"
_Axes = tuple[str, ...] | None  # None: user code decides, so no axis is known.
_Route = tuple[tuple[Any, frozenset[Any]], ...]  # At each depth: the key, and all keys there.


@dataclass(frozen=True)
class Place:
    """Where a field is in a batch."""

    route: _Route
    path: str  # What the rules call it.
    axes: _Axes
    rows: int | None

    def array(self, batch: Any) -> Array:
        for depth, (key, keys) in enumerate(self.route):
            parts = children(batch) or {}
            if parts.keys() != keys:
                odd = min(parts.keys() ^ keys, key=str)
                path = ".".join(map(str, [*(key for key, _ in self.route[:depth]), odd]))
                raise CollateError(
                    f"{name_field(path)} is in some batches but not in others.\nGive every sample "
                    "the same keys, or choose them with bk.transforms.Select. A list of arrays "
                    "counts as a field for each: stack or pad it."
                )
            batch = parts[key]
        return _as_array(batch, self.path)

    def column(self, batch: Any) -> Column:
        array = self.array(batch)
        rest = _FREE if self.axes is None or array.dtype == object else _FIXED
        kinds = itertools.chain(self.axes or (), itertools.repeat(rest))
        shape = tuple(
            size if kind == _FIXED else self.rows if kind == _ROWS else None
            for size, kind in zip(array.shape, kinds)
        )
        return Column(self, shape, array.dtype)


@dataclass(frozen=True)
class Column:
    """A field with its shape and dtype. Strings have the dtype ``object``."""

    place: Place
    shape: tuple[int | None, ...]
    dtype: DType

    def take(self, batch: Any) -> Array:
        array, field = self.place.array(batch), name_field(self.place.path)
        if not array.size:
            # Empty lists say nothing of their items' shape or dtype.
            inner = [size or 0 for size in self.shape[array.ndim :]]
            array = np.empty([*array.shape, *inner], self.dtype)
        if array.ndim != len(self.shape) or any(
            wanted not in (None, size) for wanted, size in zip(self.shape, array.shape)
        ):
            raise CollateError(
                f"{field} has shape {array.shape}, but the first batch gave it {self.shape}.\n"
                f"To let its length vary, pass fields={{{self.place.path!r}: bk.Pad()}}; to let "
                "every axis vary, give it the rule np.stack."
            )
        if array.dtype == self.dtype:
            return array
        if is_numeric(array.dtype) and is_numeric(self.dtype):
            with np.errstate(invalid="ignore", over="ignore"):
                cast = array.astype(self.dtype)
                same = (cast == array) & (cast.astype(array.dtype) == array)
                if (same | (np.isnan(cast) & np.isnan(array))).all():
                    return cast
        raise CollateError(
            f"{field} is {array.dtype}, but {self.dtype} in the first batch.\n"
            "Fix its dtype with a rule in fields, such as bk.Stack('float32')."
        )


def each(function: Callable[[Any], Any], tree: Any) -> Any:
    """``function`` of every leaf in dicts, tuples and namedtuples."""
    if isinstance(tree, dict):
        return {key: each(function, part) for key, part in tree.items()}
    if isinstance(tree, tuple):
        return tuple.__new__(type(tree), [each(function, part) for part in tree])
    return function(tree)


def columns_of(found: Any, batch: Any) -> Any:
    return each(lambda place: place.column(batch), found)


def taken(columns: Any, batch: Any) -> Any:
    return each(lambda column: column.take(batch), columns)


def full_rows(handle: Handle, *, filler: bool = True) -> int | None:
    """The rows in a batch, if every batch has the same number."""
    settings = handle.settings
    full = (filler and settings.pad_last) or (settings.drop_last and not settings.max_errors)
    return settings.batch_size if full and settings.batch_sampler is None else None


def places(handle: Handle, batch: Any, rows: int | None) -> Any:
    """The batch as plain dicts, tuples and namedtuples, with a ``Place`` for each field.

    ``rows`` is the size of every batch, if they have one.
    """
    settings, rules = handle.settings, handle.rules if handle.rules_decide else {}

    def walk(value: Any, route: _Route, path: str, axes: _Axes) -> Any:
        rule = rules.get(path)
        if rule is not None and axes is not None:
            axes = _axes_of(rule, getattr(value, "ndim", 0))
        # zip(*samples), and so torch's default_collate, gives a column as a tuple.
        zipped = bool(route) and axes is None and type(value) is tuple
        whole = isinstance(rule, Keep) or _has_an_entry_a_row(list(value) if zipped else value)
        parts = None if whole else children(value)
        if parts is None:
            return Place(route, path, axes, rows)
        indexed = not route and settings.index_field is not None
        in_order = isinstance(value, (tuple, list)) and not is_namedtuple(value)
        names = _positions(rules, path, len(parts) - indexed) if in_order else list(parts)
        added = {
            name: its_axes
            for key in names
            for name, its_axes in _added_by(rules.get(join(path, key))).items()
        }
        if indexed:
            names = [*names, settings.index_field] if in_order else names
            added[str(settings.index_field)] = (_ROWS,)
        keys = frozenset(parts)
        made = {
            key: Place((*route, (key, keys)), join(path, name), added[name], rows)
            if name in added
            else walk(part, (*route, (key, keys)), join(path, name), axes)
            for name, (key, part) in zip(names, parts.items())
            if part is not None
        }
        if is_namedtuple(value) and len(made) == len(value):
            return tuple.__new__(type(value), made.values())
        return tuple(made.values()) if in_order else made

    return walk(batch, (), "", (_ROWS,) if handle.rules_decide else None)


def _axes_of(rule: Rule, ndim: int) -> _Axes:
    if isinstance(rule, Pad):
        padded = {axis % (ndim - 1) if axis < 0 else axis for axis in rule._axes}
        return _padded(rule, [axis in padded for axis in range(max(padded) + 1)])
    if isinstance(rule, Ragged):
        return (_FREE,)
    if isinstance(rule, Hash):
        return _ROWS, *[_FREE] * (ndim - 1)
    return (_ROWS,) if isinstance(rule, (Stack, Drop)) else None


def _padded(rule: Pad, is_padded: list[bool]) -> _Axes:
    """The axes of a padded field or its mask, from which of one sample's axes are padded."""
    steps = _FREE if rule.length is None else _FIXED
    if rule.time_major:
        return steps, _ROWS
    return _ROWS, *(steps if padded else _FIXED for padded in is_padded)


def _added_by(rule: Rule | None) -> dict[str, _Axes]:
    fields: list[tuple[str | None, _Axes]] = []
    if isinstance(rule, Pad):
        fields = [(rule.mask, _padded(rule, [True] * len(rule._axes))), (rule.lengths, (_ROWS,))]
    elif isinstance(rule, Ragged):
        fields = [(rule.offsets, (_FREE,))]
    return {name: axes for name, axes in fields if name is not None}


def _positions(rules: Mapping[str, Rule], path: str, length: int) -> list[Any]:
    """What the rules call a tuple's items: dropped ones are gone, and added ones come last."""
    kept: list[int] = []
    added: list[str] = []
    position = 0
    while len(kept) + len(added) < length:
        rule = rules.get(join(path, position))
        if not isinstance(rule, Drop):
            kept.append(position)
            added += _added_by(rule)
        position += 1
    return [*kept, *added]


def _has_an_entry_a_row(value: Any) -> bool:
    def is_part(item: Any) -> bool:
        if type(item) is list:
            return any(map(is_part, item))
        return isinstance(item, np.ndarray) or children(item) is not None

    return type(value) is list and not is_part(value)


def _as_array(value: Any, path: str) -> Array:
    if type(value) is np.ndarray and is_numeric(value.dtype):
        return value
    found = getattr(value, "dtype", None)
    if found is not None and not isinstance(found, np.dtype):
        found = f"a {type(value).__name__}"
    elif found is None or found.kind not in "mMV":
        try:
            # As objects, because numpy's own strings lose trailing zero bytes.
            items = np.array(value, object)
            if all(isinstance(item, (str, bytes)) for item in items.flat):
                return items
            if not any(isinstance(item, list) or np.ndim(item) for item in items.flat):
                numbers = np.asarray(value)
                if is_numeric(numbers.dtype):
                    return numbers
                odd = next(item for item in items.flat if not isinstance(item, (str, bytes)))
                found = type(odd).__name__
        except ValueError:
            pass
    raise BackendError(
        f"{name_field(path)} holds {found or 'rows of unequal length'}, which no dense tensor can."
        "\nTransform it to numbers or strings of one shape, or leave it out with bk.Drop()."
    )
