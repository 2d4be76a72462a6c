"""The columns of DataFrames and Arrow tables, with no value changed or narrowed."""

from __future__ import annotations

import bisect
import collections
import functools
import itertools
import re
from collections.abc import Iterable
from typing import Any, Protocol, TypeAlias

import numpy as np

from batchkit._collate import _compiled
from batchkit._collate._columns import Form, Kept, Taken
from batchkit._core._errors import SourceError
from batchkit._core._nulls import null_of
from batchkit._core._tensors import Array

from ._arrow_values import Reader, as_pair, dense, form_of, object_lists, reader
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
    import pyarrow as pa

    chunks = [chunk for chunk in getattr(column, "chunks", [column]) if len(chunk)]
    parts = []
    for chunk in chunks or [pa.nulls(0, column.type)]:
        part = dense(chunk)
        if part is None:
            return _Chunks(chunks)
        parts.append(part)
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


def take_column(column: Column, rows: Array, collated: bool) -> Any:
    """Rows of a column, lazily if possible. ``collated`` says that they go to collation next."""
    if isinstance(column, np.ndarray):
        return Taken([column], None, rows)
    if not isinstance(column, _Chunks):
        return column.take(rows)
    taken = column.from_offsets(rows)
    if taken is not None:
        return taken
    return for_collation(column.take(rows), collated and column.object_lists)


def from_offsets(pairs: list[Any], which: Array | None, rows: Array, form: Form) -> Any:
    """Rows of ``(values, offsets)`` pairs. None if one is in no pair, or is damaged."""
    if form == "numpy":
        taken = Taken(pairs, which, rows)
        return None if taken.measure() is None else taken
    try:
        return _compiled.kernel.take_strings(pairs, which, rows, form == "str")
    except UnicodeDecodeError:
        return None


def pair_of(column: Column) -> tuple[Array, Array] | None:
    """All of a column as ``(values, offsets)``, if that is how it is stored."""
    return column.pairs[0] if isinstance(column, _Chunks) and len(column.pairs) == 1 else None


def for_collation(values: list[Any], lists: bool | dict[str, Any]) -> Any:
    """Marks the ``object_lists``, since empty lists alone would be taken for lists of numbers."""
    if lists is True:
        return Kept(values)
    if not lists or any(value is None for value in values):
        return values
    return {key: for_collation([row[key] for row in values], part) for key, part in lists.items()}


class _Values:
    """A numpy or pandas array, read as None wherever ``missing`` is true."""

    def __init__(self, values: Any, missing: Array | None = None) -> None:
        self._values = values
        self._missing = missing

    def __len__(self) -> int:
        return len(self._values)

    def take(self, rows: Array) -> list[Any]:
        values = list(self._values[rows])
        if self._missing is not None:
            for position in np.flatnonzero(self._missing[rows]).tolist():
                values[position] = None
        return values

    def run(self, start: int, stop: int) -> Any:
        values = self._values[start:stop]
        if isinstance(values, np.ndarray):
            return [values, None if self._missing is None else self._missing[start:stop]]
        if hasattr(values, "asi8"):  # Periods, and times with a zone.
            return [str(values.dtype), values.asi8]
        return self.take(np.arange(start, stop))


class _Chunks:
    """Arrow arrays end to end. pyarrow's own ``take`` would join them all at every call."""

    def __init__(self, chunks: list[Any]) -> None:
        self._chunks = chunks
        self.object_lists = bool(chunks) and object_lists(chunks[0].type)
        self._starts = [0, *itertools.accumulate(map(len, chunks))]
        self._first_rows = np.array(self._starts, np.int64)
        self._form: Form = (form_of(chunks[0].type) if chunks else None) or "numpy"

    def __reduce__(self) -> tuple[Any, ...]:
        return _Chunks, (self._chunks,)

    @functools.cached_property
    def _readers(self) -> list[Reader]:
        return list(map(reader, self._chunks))

    @functools.cached_property
    def pairs(self) -> list[tuple[Array, Array] | None]:
        return list(map(as_pair, self._chunks))

    @functools.cached_property
    def lists(self) -> StoredLists | None:
        import pyarrow as pa

        return stored_lists(pa.chunked_array(self._chunks)) if self._chunks else None

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, row: int) -> Any:
        chunk = bisect.bisect_right(self._starts, row) - 1
        return self._readers[chunk](row - self._starts[chunk])

    def run(self, start: int, stop: int) -> Any:
        import pyarrow as pa

        first = bisect.bisect_right(self._starts, start) - 1
        chunks = self._chunks[first : bisect.bisect_left(self._starts, stop)]
        return pa.chunked_array(chunks).slice(start - self._starts[first], stop - start)

    def from_offsets(self, rows: Array) -> Any:
        if len(self.pairs) == 1:
            return from_offsets(self.pairs, None, rows, self._form)
        which = self._first_rows.searchsorted(rows, "right") - 1
        return from_offsets(self.pairs, which, rows - self._first_rows[which], self._form)

    def take(self, rows: Array) -> list[Any]:
        read = self._readers[0] if len(self._readers) == 1 else self.__getitem__
        return [read(row) for row in rows.tolist()]
