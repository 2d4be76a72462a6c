"""The columns of DataFrames and Arrow tables, with no value changed or narrowed."""

from __future__ import annotations

import collections
import functools
import itertools
import re
from collections.abc import Collection
from typing import Any, Protocol, TypeAlias

import numpy as np

from batchkit._collate._columns import Columns, Gapped, Kept, Taken, samples_of
from batchkit._collate._rules import Drop, Rules
from batchkit._core._errors import SourceError
from batchkit._core._nulls import null_of
from batchkit._core._tensors import Array

from .._parts import locate
from ._arrow_rules import for_rules, rule_of
from ._arrow_values import dense, is_dense
from ._chunked_column import ChunkedColumn, ChunkedObjects

_UNNAMED_INDEX = re.compile(r"__index_level_\d+__")


class ValueColumn(Protocol):
    """A column that numpy cannot hold as it is. ``rows`` are from 0 to ``len(self) - 1``."""

    def __len__(self) -> int: ...

    def take(self, rows: Array) -> list[Any]: ...

    def run(self, start: int, stop: int) -> Any:
        """Neighbouring rows, in a form that is quick to hash."""


Column: TypeAlias = Array | ValueColumn


def dataframe_columns(frame: Any) -> dict[Any, Column]:
    _refuse_duplicates(frame.columns, "The DataFrame")
    return {name: series_column(series) for name, series in frame.items()}


def series_column(series: Any) -> Column:
    import pandas as pd

    dtype = series.dtype
    if isinstance(dtype, np.dtype):
        values: Array = series.to_numpy()
        return _Values(values) if dtype.hasobject else values
    if isinstance(dtype, pd.CategoricalDtype):
        return _decode(series_column(pd.Series(dtype.categories)), series.array.codes)
    if isinstance(dtype, pd.SparseDtype):
        return series_column(series.sparse.to_dense())
    if str(getattr(dtype, "storage", "")).startswith("pyarrow"):
        return arrow_column(series.array.__arrow_array__())
    missing = series.isna().to_numpy()
    plain = getattr(dtype, "numpy_dtype", None)
    if plain is None or plain.kind not in "biuf":
        return _Values(series.array, missing)
    values = series.to_numpy(plain, na_value=null_of(plain) if plain.kind == "f" else plain.type(0))
    return _Values(values, missing) if plain.kind != "f" and missing.any() else values


def arrow_columns(table: Any) -> dict[str, Column]:
    names = column_names(table.schema, "The Arrow table")
    return {name: arrow_column(table.column(name)) for name in names}


def column_names(schema: Any, owner: str, wanted: list[str] | None = None) -> list[str]:
    """The names in an Arrow schema, less those under which pandas stores an unnamed index."""
    if wanted is not None:
        present = [name for name in schema.names if name in wanted]
        _refuse_duplicates(present, owner)
        return [name for name in wanted if name in present]
    _refuse_duplicates(names := schema.names, owner)
    return list(itertools.filterfalse(_UNNAMED_INDEX.fullmatch, names))


def _refuse_duplicates(names: Collection[Any], owner: str) -> None:
    if len(set(names)) == len(names):
        return
    for name, count in collections.Counter(names).items():
        if count > 1:
            raise SourceError(
                f"{owner} has {count} columns named {name!r}, but a row holds one value a name.\n"
                "Rename them, or drop all but one."
            )


def _decode(categories: Column, codes: Array) -> Column:
    """The values of a categorical, in which the code -1 stands for a missing value."""
    if isinstance(categories, np.ndarray):
        kind = categories.dtype.kind
        gap = np.array([null_of(categories.dtype) if kind in "fcmM" else 0], categories.dtype)
        values: Array = np.concatenate([categories, gap])[codes]
        missing = codes < 0
        return _Values(values, missing) if kind in "biu" and missing.any() else values
    entries = [*categories.take(np.arange(len(categories))), None]
    return _Values(np.fromiter(entries, object, len(entries))[codes])


def arrow_column(column: Any) -> Column:
    part = arrow_part(column)
    if isinstance(part, (np.ndarray, ChunkedColumn)):
        return part
    return ChunkedColumn([part] if len(part) else [], part.type)


def arrow_part(column: Any) -> Any:
    """A column as one part of an ``ArrowColumn``: a numpy array if possible."""
    chunks = [chunk for chunk in getattr(column, "chunks", [column]) if len(chunk)]
    if not chunks:
        import pyarrow as pa

        chunks = [pa.nulls(0, column.type)]
    parts = []
    for chunk in chunks:
        part = dense(chunk)
        if part is None:
            return chunks[0] if len(chunks) == 1 else ChunkedColumn(chunks, column.type)
        parts.append(part)
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


def joined_column(columns: list[Any], lengths: list[int]) -> ChunkedColumn | ChunkedObjects | None:
    """Columns end to end with no copy, if all hold objects, or numpy's or Arrow's of one type."""
    objects = [getattr(column, "objects", None) for column in columns]
    if all(part is not None for part in objects):
        return ChunkedObjects(objects, lengths)
    arrays = [column for column in columns if type(column) is np.ndarray]
    others = [column for column in columns if type(column) is ChunkedColumn]
    if len(arrays) + len(others) < len(columns) or any(
        one.kind != others[0].kind for one in others
    ):
        return None
    if any(array.dtype.kind not in "biufmM" for array in arrays):
        return None
    # A table holds numbers in an array unless some of them are null.
    if arrays and others and not is_dense(others[0].kind):
        return None
    parts = ([one] if type(one) is np.ndarray else one.chunks for one in columns)
    return ChunkedColumn(list(itertools.chain(*parts)), others[0].kind if others else None)


def take_columns(
    columns: dict[Any, Any], rows: Array, rules: Rules | None, *, are_keys: bool = True
) -> dict[Any, Columns]:
    """Rows of a tree of columns, lazily if possible. With ``are_keys``, it is the whole sample."""
    taken: dict[Any, Columns] = {}
    cuts, which, places = b"", rows, rows
    for name, column in columns.items():
        kind = type(column)
        if kind is ChunkedColumn:
            if column.cuts != cuts:
                cuts, (which, places) = column.cuts, locate(column.starts, rows)
            if column.kind is None:
                taken[name] = Taken(column.chunks, which, places)
                continue
            key = name if are_keys else None
            taken[name] = for_rules(column.having(which), which, places, column.traits, rules, key)
        elif isinstance(column, np.ndarray):
            taken[name] = Taken([column], None, rows)
        elif are_keys and isinstance(rule_of(name, rules), Drop):
            taken[name] = [None] * len(rows)
        elif kind is dict:
            taken[name] = take_columns(column, rows, rules, are_keys=False)
        elif kind is not _Values:
            taken[name] = column.take(rows)
        elif rules is not None and column.are_word_lists:
            taken[name] = Kept(column.take(rows))
        else:
            taken[name] = column.gather(rows)
    return taken


def take_samples(columns: dict[Any, Any], rows: Array) -> list[Any]:
    """``samples_of`` what ``take_columns`` gives."""
    taken: dict[Any, Columns] = {}
    cuts, which, places = b"", rows, rows
    for name, column in columns.items():
        if type(column) is ChunkedColumn:
            if column.cuts != cuts:
                cuts, (which, places) = column.cuts, locate(column.starts, rows)
            taken[name] = column.having(which).values(which, places)
        elif isinstance(column, np.ndarray):
            taken[name] = Taken([column], None, rows)
        else:
            taken[name] = take_samples(column, rows) if type(column) is dict else column.take(rows)
    return samples_of(taken)


class _Values:
    """A numpy or pandas array, read as None wherever ``missing`` is true."""

    def __init__(self, values: Any, missing: Array | None = None) -> None:
        self._values = values
        self._missing = missing

    def __len__(self) -> int:
        return len(self._values)

    @property
    def objects(self) -> Array | None:
        """The array, if the rows are no more than the objects that it holds."""
        values = self._values
        is_plain = type(values) is np.ndarray and values.dtype == object and self._missing is None
        return values if is_plain and not self.are_word_lists else None

    @functools.cached_property
    def are_word_lists(self) -> bool:
        """Whether the cells are arrays of objects and differ in length: pandas' lists of text."""
        values, lengths = self._values, set()
        for cell in values if type(values) is np.ndarray and values.dtype == object else ():
            if type(cell) is np.ndarray and cell.ndim == 1 and cell.dtype.kind == "O":
                lengths.add(len(cell))
            elif cell is not None:
                return False
        return len(lengths) > 1

    def take(self, rows: Array) -> list[Any]:
        return samples_of(self.gather(rows))

    def gather(self, rows: Array) -> Columns:
        if self._missing is None:
            return self._present(rows)
        places = (~self._missing[rows]).nonzero()[0]
        if len(places) in (0, len(rows)):
            return self._present(rows) if len(places) else [None] * len(rows)
        return Gapped(self._present(rows[places]), places, len(rows))

    def _present(self, rows: Array) -> Columns:
        values = self._values
        if type(values) is not np.ndarray:
            return list(values[rows])
        return values[rows].tolist() if values.dtype == object else Taken([values], None, rows)

    def run(self, start: int, stop: int) -> Any:
        values = self._values[start:stop]
        if isinstance(values, np.ndarray):
            return [values, None if self._missing is None else self._missing[start:stop]]
        if hasattr(values, "asi8"):  # Periods, and times with a zone.
            return [str(values.dtype), values.asi8]
        return self.take(np.arange(start, stop))
