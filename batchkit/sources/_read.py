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


def checked_read(source: Any, rows: Array, empty: Empty, *, collated: bool) -> Columns:
    """What a user's ``read`` gives, in a form that its next call cannot change.

    ``collated`` says that collation follows at once, and so will copy the arrays in lists.
    """
    name = type(source).__name__
    views: list[Array] = []
    lent: dict[int, Array] = {}  # By the id of the view that the user got.

    def lend(shape: Any, dtype: Any) -> Array:
        array = _any_empty(empty, shape, dtype)
        views.append(array.view())
        lent[id(views[-1])] = array
        return views[-1]

    def refuse() -> NoReturn:
        raise Misuse(
            f"{name}.read called bk.rng(), but a source is asked for its rows in any grouping, so "
            "the draws would not repeat.\nDraw in the loader's transform or batch_transform."
        )

    def column(given: Any, path: str) -> Columns:
        if path and type(given) is np.ndarray and given.shape[:1] == rows.shape:
            return own(given)
        what = f"{name}.read returned" + (f", as column {path!r}," if path else "")
        if isinstance(given, Mapping) and given:
            return {key: column(part, join(path, key)) for key, part in given.items()}
        if type(given) is tuple and given:
            try:
                return tuple(column(part, join(path, at)) for at, part in enumerate(given))
            except Misuse as error:
                if path and len(given) == len(rows):
                    raise Misuse(f"{what} a tuple.\n{_TUPLE}") from error
                raise
        try:
            values = list(given) if isinstance(given, list) else as_numpy(given, path)
        except BackendError as error:
            raise Misuse(f"{name}.read: {error}") from None
        if values is None or not path or getattr(values, "ndim", 1) == 0:
            raise Misuse(f"{what} {_describe(given)}.\n{_FORM}")
        if len(values) != len(rows):
            raise Misuse(
                f"{what} {len(values)} entries for {len(rows)} rows.\n"
                "Give every column one entry for each of the rows, in their order, repeats too."
            )
        if isinstance(values, list):
            return values if collated else snapshot(values, sys.maxsize)
        return own(values)

    def own(values: Array) -> Array:
        if (array := lent.pop(id(values), None)) is not None and _is_unchanged(values, array):
            return array
        copied = empty(values.shape, native(values.dtype))
        copied[...] = values
        return copied

    outer, _rng.current.provider = _rng.current.provider, refuse
    try:
        made = source.read(rows.copy(), lend)
    finally:
        _rng.current.provider = outer
        for view in views:
            # If `read` has kept it, a later call would overwrite this batch.
            view.setflags(write=False)
    return column(made, "")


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
