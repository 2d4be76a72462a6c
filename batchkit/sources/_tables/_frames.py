"""The columns of DataFrames and Arrow tables, with no value changed or narrowed."""

from __future__ import annotations

import bisect
import collections
import functools
import itertools
import re
from collections.abc import Callable, Iterable
from typing import Any, Protocol, TypeAlias

import numpy as np

from batchkit._collate._columns import Columns, Gapped, Kept, Taken, distinct, samples_of
from batchkit._collate._rules import Drop, Hash, Keep, Rule, Rules
from batchkit._core._errors import SourceError
from batchkit._core._nulls import null_of
from batchkit._core._tensors import Array

from ._arrow_gather import ArrowColumn
from ._arrow_values import Traits, dense, is_dense, traits_of
from ._stored_lists import StoredLists, stored_lists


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
    _refuse_duplicates(schema.names, owner)
    return [name for name in schema.names if not re.fullmatch(r"__index_level_\d+__", name)]


def _refuse_duplicates(names: Iterable[Any], owner: str) -> None:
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
    return part if isinstance(part, (np.ndarray, _Chunks)) else _Chunks([part] if len(part) else [])


def arrow_part(column: Any) -> Any:
    """A column as one part of an ``ArrowColumn``: a numpy array if possible."""
    import pyarrow as pa

    chunks = [chunk for chunk in getattr(column, "chunks", [column]) if len(chunk)]
    parts = []
    for chunk in chunks or [pa.nulls(0, column.type)]:
        part = dense(chunk)
        if part is None:
            return chunks[0] if len(chunks) == 1 else _Chunks(chunks)
        parts.append(part)
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


def joined_column(columns: list[Any]) -> Column | None:
    """Columns end to end with no copy, if they are all numpy's or Arrow's, and of one type."""
    arrays = [column for column in columns if type(column) is np.ndarray]
    others = [column for column in columns if type(column) is _Chunks]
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
    return _Chunks(list(itertools.chain.from_iterable(parts)))


def take_column(
    column: Column, rows: Array, rules: Rules | None, name: str | None, located: dict[bytes, Any]
) -> Columns:
    """Rows of a column, lazily if possible. The columns of one batch share ``located``."""
    if isinstance(column, np.ndarray):
        return Taken([column], None, rows)
    if isinstance(column, _Values):
        taken = column.gather(rows)
        return Kept(samples_of(taken)) if rules is not None and column.are_word_lists else taken
    if not isinstance(column, _Chunks):
        return column.take(rows)
    if column.cuts not in located:
        located[column.cuts] = column.locate(rows)
    which, places = located[column.cuts]
    if column.kind is None:
        return Taken(column.chunks, which, places)
    return for_rules(column.located, which, places, column.traits, rules, name)


def for_rules(
    take: Callable[[Array, Array, bool], Columns],
    which: Array,
    rows: Array,
    traits: Traits,
    rules: Rules | None,
    name: str | None,
) -> Columns:
    """Rows of an Arrow column, in the form that suits its rule. ``name`` is its key in a sample."""
    if rules is None:
        column = take(which, rows, False)
        return samples_of(column) if type(column) is dict else column
    rule: Rule | None = rules.get(name) if rules and name and "" not in rules else None
    if isinstance(rule, Drop) and (traits.are_objects or traits.object_lists):
        return [None] * len(rows)
    column = take(which, rows, isinstance(rule, Hash))
    if isinstance(rule, Keep) or (traits.are_objects and rule is None):
        return Kept(samples_of(column), not traits.hold_arrays)
    if traits.are_words and rule is None:
        column = samples_of(column)
        if any(column):
            return Kept(column, True)
    return _marked(column, traits.object_lists, not traits.hold_arrays)


def _marked(column: Columns, lists: bool | dict[str, Any], own: bool) -> Columns:
    """Marks the ``object_lists``, since empty lists alone would be taken for lists of numbers."""
    if not isinstance(lists, dict):
        return Kept(samples_of(column), own) if lists else column
    if type(column) is not dict:
        values = samples_of(column)
        if any(value is None for value in values):
            return values
        column = {key: [row[key] for row in values] for key in lists}
    return {key: _marked(column[key], part, own) for key, part in lists.items()}


class _Values:
    """A numpy or pandas array, read as None wherever ``missing`` is true."""

    def __init__(self, values: Any, missing: Array | None = None) -> None:
        self._values = values
        self._missing = missing

    def __len__(self) -> int:
        return len(self._values)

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


class _Chunks:
    """Arrow arrays end to end. Those of ``joined_column`` may be numpy's, and are only taken."""

    def __init__(self, chunks: list[Any]) -> None:
        self.chunks = chunks
        self._starts = [0, *itertools.accumulate(map(len, chunks))]
        self._first_rows = np.array(self._starts, np.int64)
        self.cuts = self._first_rows.tobytes()
        self.kind = next((one.type for one in chunks if type(one) is not np.ndarray), None)
        self.traits = Traits(False, False, True) if self.kind is None else traits_of(self.kind)
        self._column = ArrowColumn(len(chunks))
        self._unread = set(range(len(chunks)))

    def __reduce__(self) -> tuple[Any, ...]:
        return _Chunks, (self.chunks,)

    @functools.cached_property
    def lists(self) -> StoredLists | None:
        import pyarrow as pa

        return stored_lists(pa.chunked_array(self.chunks)) if self.chunks else None

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, row: int) -> Any:
        chunk = bisect.bisect_right(self._starts, row) - 1
        self._look_into([chunk])
        return self._column.value(chunk, row - self._starts[chunk])

    def _look_into(self, chunks: list[int]) -> None:
        for chunk in self._unread.intersection(chunks):
            self._column.put(chunk, self.chunks[chunk])
            self._unread.discard(chunk)

    def run(self, start: int, stop: int) -> Any:
        import pyarrow as pa

        first = bisect.bisect_right(self._starts, start) - 1
        chunks = self.chunks[first : bisect.bisect_left(self._starts, stop)]
        return pa.chunked_array(chunks).slice(start - self._starts[first], stop - start)

    def locate(self, rows: Array) -> tuple[Array, Array]:
        if len(self.chunks) == 1:
            return np.zeros(len(rows), np.int64), rows
        which = self._first_rows.searchsorted(rows, "right") - 1
        return which, rows - self._first_rows[which]

    def located(self, which: Array, rows: Array, to_hash: bool) -> Columns:
        if self._unread:
            self._look_into(distinct(which, len(self.chunks)))
        return self._column.take(which, rows, to_hash)

    def gather(self, rows: Array, to_hash: bool) -> Columns:
        return self.located(*self.locate(rows), to_hash)

    def take(self, rows: Array) -> list[Any]:
        return samples_of(self.gather(rows, False)) if len(rows) else []
