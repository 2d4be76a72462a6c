"""Checking what a user's ``read`` and ``pieces`` give, and giving the same from our own."""

from __future__ import annotations

import operator
import sys
from collections.abc import Mapping, Set
from typing import Any, NoReturn

import numpy as np

from batchkit._collate._columns import Columns, Empty, Gapped, Taken
from batchkit._collate._snapshot import snapshot
from batchkit._core._dtypes import as_dtype, native
from batchkit._core._errors import BackendError, SourceError, name_type
from batchkit._core._tensors import Array, as_numpy
from batchkit._core._tree import is_namedtuple, join
from batchkit._random import _rng

_FORM = "Return a dict or a tuple of columns, each an array or a list with one entry a row."
_TUPLE = "A tuple stands for several columns. Return the values of one column as a list."


class Misuse(SourceError):
    """A fault of ``read`` itself and of no row, so that reading the rows singly would not help."""


def is_misuse(error: BaseException) -> bool:
    """Whether this is the plain ``SourceError`` that a user gets for a ``Misuse``."""
    return type(error) is SourceError and isinstance(error.__context__, Misuse)


def checked_read(source: Any, rows: Array, empty: Empty, is_collated: bool = False) -> Columns:
    """What a user's ``read`` gives, in a form that its next call cannot change.

    With ``is_collated``, a collation follows at once, and so it is left to copy the arrays.
    """
    reading = _Reading(source, len(rows), empty, is_collated)
    current = _rng.current
    outer, current.provider = current.provider, reading.refuse
    try:
        made = source.read(rows.copy(), reading.lend)
    finally:
        current.provider = outer
        for view in reading.views:
            # If `read` has kept it, a later call would overwrite this batch.
            view.setflags(write=False)
    return reading.column(made, "")


class _Reading:
    """One call of a user's ``read``."""

    __slots__ = ("count", "empty", "is_collated", "lent", "name", "views")

    def __init__(self, source: Any, count: int, empty: Empty, is_collated: bool) -> None:
        self.name, self.count, self.empty = type(source).__name__, count, empty
        self.is_collated = is_collated
        self.views: list[Array] = []
        self.lent: dict[int, Array] = {}  # By the id of the view that the user got.

    def lend(self, shape: Any, dtype: Any) -> Array:
        array = _any_empty(self.empty, shape, dtype)
        self.views.append(view := array.view())
        self.lent[id(view)] = array
        return view

    def refuse(self) -> NoReturn:
        raise Misuse(
            f"{self.name}.read called bk.rng(), but a source is asked for its rows in any "
            "grouping, so the draws would not repeat.\n"
            "Draw in the loader's transform or batch_transform."
        )

    def column(self, given: Any, path: str) -> Columns:
        count = self.count
        if isinstance(given, (dict, Mapping)) and given:
            return {
                key: self._own(part)
                if type(part) is np.ndarray and part.ndim and len(part) == count
                else self.column(part, join(path, key))
                for key, part in given.items()
            }
        what = f"{self.name}.read returned" + (f", as column {path!r}," if path else "")
        if type(given) is tuple and given:
            try:
                return tuple(self.column(part, join(path, at)) for at, part in enumerate(given))
            except Misuse as error:
                if path and len(given) == count:
                    raise Misuse(f"{what} a tuple.\n{_TUPLE}") from error
                raise
        try:
            values = list(given) if isinstance(given, list) else as_numpy(given, path)
        except BackendError as error:
            raise Misuse(f"{self.name}.read: {error}") from None
        if values is None or not path or getattr(values, "ndim", 1) == 0:
            raise Misuse(f"{what} {_describe(given)}.\n{_FORM}")
        if len(values) != count:
            raise Misuse(
                f"{what} {len(values)} entries for {count} rows.\n"
                "Give every column one entry for each of the rows, in their order, repeats too."
            )
        if isinstance(values, list):
            return values if self.is_collated else snapshot(values, sys.maxsize)
        return self._own(values)

    def _own(self, values: Array) -> Array:
        lent, dtype = self.lent, values.dtype
        if (
            lent
            and (array := lent.pop(id(values), None)) is not None
            and _is_unchanged(values, array)
        ):
            return array
        if not dtype.isnative:
            dtype = native(dtype)
        elif self.is_collated:
            return values
        copied = self.empty(values.shape, dtype)
        copied[...] = values
        return copied


def checked_pieces(source: Any) -> Array | None:
    """What a user's ``pieces`` gives. An attribute of that name means something else."""
    given = type(source).pieces(source) if callable(type(source).pieces) else None
    if given is None:
        return None
    try:
        if isinstance(given, (Mapping, Set)):
            raise TypeError
        counts = np.array(list(map(operator.index, given)), np.int64)
    except (TypeError, OverflowError):
        problem = f"{given!r:.80}, which is not a list of whole numbers"
    else:
        if counts.min(initial=0) < 0:
            problem = f"the count {counts.min()}"
        elif counts.sum() != len(source):
            problem = f"counts that add up to {counts.sum()}, but there are {len(source)} rows"
        else:
            return counts
    raise SourceError(
        f"{type(source).__name__}.pieces returned {problem}.\n"
        "Return how many rows each piece has, in the order of the rows, as in [100, 100, 37]."
    )


def _is_unchanged(view: Array, array: Array) -> bool:
    """numpy lets a user assign to an array's ``shape`` and ``dtype``."""
    return view.shape == array.shape and view.dtype == array.dtype


def _any_empty(empty: Empty, shape: Any, dtype: Any) -> Array:
    """``empty``, for the arguments that ``np.empty`` takes."""
    sizes = tuple(map(operator.index, shape if np.iterable(shape) else [shape]))
    if min(sizes, default=0) < 0:
        raise ValueError(f"an array cannot have the shape {sizes}.")
    dtype = as_dtype(dtype)
    return empty(sizes + dtype.shape, dtype.base)


def _describe(value: Any) -> str:
    if value is None:
        return "None"
    if is_namedtuple(value):
        return f"the named tuple {type(value).__name__}"
    if isinstance(value, (Mapping, tuple)):
        return "no columns"
    return "a single value" if getattr(value, "ndim", 1) == 0 else f"a {name_type(type(value))}"


def as_plain_columns(columns: Any, empty: Empty) -> Any:
    """Columns with only arrays and lists for leaves."""
    if isinstance(columns, Taken):
        stacked = columns.stacked(empty)
        return columns.values() if stacked is None else stacked
    if isinstance(columns, Gapped):
        return columns.values()
    if type(columns) is dict:
        return {key: as_plain_columns(part, empty) for key, part in columns.items()}
    if type(columns) is tuple:
        return tuple(as_plain_columns(part, empty) for part in columns)
    return columns


def split(samples: list[Any]) -> Any:
    """Like dicts or tuples as columns of lists. Any other samples are one column."""
    kinds = set(map(type, samples))
    if kinds == {dict} and len(set(map(frozenset, samples))) == 1 and samples[0]:
        return {key: [sample[key] for sample in samples] for key in samples[0]}
    if kinds == {tuple} and len(set(map(len, samples))) == 1 and samples[0]:
        return tuple(map(list, zip(*samples)))
    return samples
