"""Tokens that are one field of a source's rows."""

from __future__ import annotations

import functools
import zlib
from collections.abc import Mapping
from typing import Any, cast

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
from ._gather import Parts, Table
from ._ids import token_ids
from ._positions import Bounds, by_bounds
from ._sequences import (
    BLOCK,
    QUICK_ROWS,
    arrays_of,
    column_of,
    id_lengths,
    stored_lengths,
    table_of,
)
from ._tape import RowShape, Tape


class DocumentTape(Tape):
    """Each row of the source is a part."""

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
        return {name: value for name, value in vars(self).items() if name != "_table"}

    def __repr__(self) -> str:
        return f"{len(self.source)} documents"

    def _read_lengths(self) -> Array:
        count = len(self.source)
        lengths = np.empty(count, np.int64)
        with progress_bar(count > QUICK_ROWS, "Counting tokens", "rows", count) as advance:
            for start in range(0, count, BLOCK):
                rows = range(start, min(start + BLOCK, count))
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

    def parts(self, rows: Array) -> Parts:
        if self._table is not None:
            return cast(Parts, self._table)
        wanted = np.unique(self._documents(rows))
        numbers, planned = wanted.tolist(), self.begins[wanted + 1] - self.begins[wanted]
        documents = self._from_columns(wanted)
        if documents is None:
            documents = list(map(self._ids, numbers, read_rows(self.source, numbers)))
        for number, ids, length in zip(numbers, documents, (planned - self._ends).tolist()):
            if len(ids) != length:
                raise SourceError(
                    f"row {number} of the source has {len(ids)} tokens, but had {length} when "
                    "Tokens counted them.\nGive a source whose rows stay the same, such as "
                    "bk.sources.Cached(source)."
                )
        return dict(zip(numbers, documents)).__getitem__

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


def _as_part(ids: Array) -> Array:
    return np.ascontiguousarray(ids, native(ids.dtype))
