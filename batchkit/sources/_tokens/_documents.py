"""Tokens that are one field of a source's rows."""

from __future__ import annotations

import functools
import itertools
import operator
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from batchkit._collate._columns import Taken, views_of
from batchkit._core._dtypes import native
from batchkit._core._errors import SourceError
from batchkit._core._offsets import ranges
from batchkit._core._progress_bar import progress_bar
from batchkit._core._tensors import Array

from .._identity._fingerprint import fingerprint
from .._piece_map import Needs, PieceMap
from .._reader import reader_of
from .._rows._wrapped import each_row, read_rows
from .._tables._stored_lists import StoredLists
from ._gather import Chunks, Listed, Parts, Table
from ._ids import KINDS, token_ids
from ._positions import Bounds, by_bounds
from ._sequences import (
    BLOCK,
    QUICK_ROWS,
    arrays_of,
    chunks_of,
    column_of,
    id_lengths,
    stored_lengths,
    table_of,
)
from ._tape import RowShape, Tape

_axes_of, _dtype_of = operator.attrgetter("ndim"), operator.attrgetter("dtype")


class DocumentTape(Tape):
    """Each row of the source is a part."""

    _chunks: tuple[StoredLists, Chunks] | None = None

    def __init__(self, source: Any, field: str, ends: bool, shape: RowShape) -> None:
        """With ``ends``, one more token follows each row."""
        self.source, self._field, self._ends, self._shape = source, field, ends, shape
        lengths = stored_lengths(source, field)
        lengths = stored_lengths(source, None) if lengths is None else lengths
        lengths = self._read_lengths() if lengths is None else lengths
        self.begins = np.zeros(len(lengths) + 1, np.int64)
        np.add(lengths, int(ends), out=self.begins[1:], dtype=np.int64)
        np.cumsum(self.begins, out=self.begins)

    @functools.cached_property
    def _table(self) -> Table | None:
        return table_of(self.source, self._field)

    def __getstate__(self) -> dict[str, Any]:
        return {n: value for n, value in vars(self).items() if n not in ("_table", "_chunks")}

    def __repr__(self) -> str:
        return f"{len(self.source)} documents"

    def _read_lengths(self) -> Array:
        count = len(self.source)
        lengths = np.empty(count, np.int64)
        with progress_bar(count > QUICK_ROWS, "Counting tokens", "rows", count) as advance:
            for start in range(0, count, BLOCK):
                rows = range(start, min(start + BLOCK, count))
                if type(self.source) is list:
                    documents = _if_arrays(self.source[start : rows.stop], self._field)
                else:
                    documents = self._from_columns(np.array(rows, np.int64))
                if documents is None:
                    documents = [self._ids(*read) for read in each_row(self.source, rows, "tokens")]
                lengths[start : rows.stop] = list(map(len, documents))
                advance(len(rows))
        return lengths

    def _from_columns(self, rows: Array) -> list[Array] | None:
        """The rows' tokens without a Python number for each, where the source can give them so."""
        column = column_of(self.source, self._field, rows)
        if column is None:
            return None
        if isinstance(column, Taken) and id_lengths(column) is not None:
            return arrays_of(column)
        if isinstance(column, Taken) and column.form == "python":
            column = Taken(column.parts, column.which, column.rows)
        return list(map(self._ids, rows.tolist(), views_of(column)))

    def _ids(self, row: int, sample: Any) -> Array:
        """A sample that is no mapping is itself the tokens."""
        if not isinstance(sample, Mapping):
            return _as_part(token_ids(sample, f"row {row} of the source"))
        if self._field not in sample:
            raise SourceError(
                f"row {row} of the source has no field {self._field!r}, only {list(sample)!r:.200}."
                "\nName the field that holds the token ids with field=."
            )
        what = f"field {self._field!r} in row {row} of the source"
        return _as_part(token_ids(sample[self._field], what))

    def _spans(self, rows: Array) -> tuple[Array, Array]:
        """For each row, its first document, and how many it reaches into."""
        positions = rows * self._shape.length
        firsts = self.begins.searchsorted(positions, "right") - 1
        return firsts, self.begins.searchsorted(positions + self._shape.width) - firsts

    def _documents(self, rows: Array) -> Array:
        """The documents of each row, one row after another."""
        return ranges(*self._spans(rows))

    def in_place(self) -> Parts | None:
        """All parts, if they can be found where they lie."""
        source, field = self.source, self._field
        if type(source) is list:
            return Listed(source, field, self._listed)
        if self._table is not None:
            return self._table
        reader = reader_of(source)
        if (lists := reader.lists(field) or reader.lists(None)) is None:
            return None
        if (known := self._chunks) is None or known[0] is not lists:
            known = self._chunks = lists, chunks_of(lists)
        return known[1]

    def _listed(self, row: int) -> Array:
        return self._as_counted(row, self._ids(row, self.source[row]))

    def parts(self, rows: Array) -> Parts:
        if (parts := self.in_place()) is not None:
            return parts
        wanted = np.unique(self._documents(rows))
        numbers, planned = wanted.tolist(), self.begins[wanted + 1] - self.begins[wanted]
        documents = self._from_columns(wanted)
        if documents is None:
            documents = list(map(self._ids, numbers, read_rows(self.source, numbers)))
        if list(map(len, documents)) != (planned - self._ends).tolist():
            documents = list(map(self._as_counted, numbers, documents))
        return dict(zip(numbers, documents)).__getitem__

    def _as_counted(self, row: int, ids: Array) -> Array:
        length = self.begins.item(row + 1) - self.begins.item(row) - self._ends
        if len(ids) != length:
            raise SourceError(
                f"row {row} of the source has {len(ids)} tokens, but had {length} when "
                "Tokens counted them.\nGive a source whose rows stay the same, such as "
                "bk.sources.Cached(source)."
            )
        return ids

    def count_positions(self, rows: Array, out: Array) -> None:
        whole = np.array([0, self.begins.item(-1)], np.int64)
        by_bounds(whole, lambda number: Bounds(self.begins), rows, out)

    def locate(self, rows: Array) -> list[Array]:
        spans = zip(*(part.tolist() for part in self._spans(rows)))
        reached = (np.arange(first, first + count, dtype=np.int64) for first, count in spans)
        return [found[self.begins[found + 1] > self.begins[found]] for found in reached]

    def fingerprint(self) -> Any:
        return [fingerprint(self.source), self._field, zlib.crc32(self.begins.data)]

    def piece_map(self) -> PieceMap | None:
        inner = reader_of(self.source).piece_map()
        if inner is None or not inner.in_turn:
            return None  # A row that joins documents from many pieces lies in none.
        firsts = self._shape.rows_before(self.begins[inner.starts], self.begins.item(-1))
        return PieceMap(np.diff(firsts), inner.stores)

    def needs(self, rows: Array, places: Array) -> Needs:
        places = places.repeat(self._spans(rows)[1])
        return reader_of(self.source).needs(self._documents(rows), places)


def _if_arrays(samples: list[Any], field: str) -> list[Array] | None:
    """The samples' tokens, if all are arrays that ``token_ids`` would give as they are."""
    if set(map(type, samples)) == {dict}:
        samples = list(map(dict.get, samples, itertools.repeat(field)))
    if set(map(type, samples)) != {np.ndarray} or set(map(_axes_of, samples)) != {1}:
        return None
    return samples if all(dtype.str in KINDS for dtype in set(map(_dtype_of, samples))) else None


def _as_part(ids: Array) -> Array:
    return np.ascontiguousarray(ids, native(ids.dtype))
