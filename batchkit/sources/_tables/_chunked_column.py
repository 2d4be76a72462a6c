"""A column in memory that is made of Arrow arrays, or of lists, end to end."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from batchkit._collate._columns import Columns, distinct
from batchkit._core._tensors import Array

from .._parts import locate, pick
from ._arrow_gather import ArrowColumn
from ._arrow_values import Traits, traits_of
from ._stored_lists import StoredLists, stored_lists


def cuts_of(chunks: Sequence[Any]) -> bytes:
    """The first row of each chunk, and the end, in a form that is quick to compare."""
    return np.fromiter(itertools.accumulate(map(len, chunks), initial=0), np.int64).tobytes()


class ChunkedColumn:
    """A chunk is looked into when a row of it is first read.

    ``kind`` is the type of Arrow's chunks. A column that joins several tables may have numpy's too.
    """

    def __init__(
        self, chunks: Sequence[Any], kind: Any, cuts: bytes | None = None, as_python: bool = False
    ) -> None:
        self.chunks, self.kind, self.cuts = chunks, kind, cuts or cuts_of(chunks)
        self.starts = np.frombuffer(self.cuts, np.int64)
        self._column = ArrowColumn(len(chunks), as_python)
        self._unread = set(range(len(chunks)))

    def __reduce__(self) -> tuple[Any, ...]:
        return ChunkedColumn, (self.chunks, self.kind, None, self._column.as_python)

    @functools.cached_property
    def traits(self) -> Traits:
        return traits_of(self.kind, self._column.as_python)

    @functools.cached_property
    def lists(self) -> StoredLists | None:
        import pyarrow as pa

        return stored_lists(pa.chunked_array(self.chunks)) if self.chunks else None

    def __len__(self) -> int:
        return int(self.starts.item(-1))

    def __getitem__(self, row: int) -> Any:
        return self.take(np.array([row], np.int64))[0]

    def run(self, start: int, stop: int) -> Any:
        import pyarrow as pa

        first = int(self.starts.searchsorted(start, "right")) - 1
        chunks = self.chunks[first : int(self.starts.searchsorted(stop))]
        return pa.chunked_array(chunks).slice(start - self.starts.item(first), stop - start)

    def having(self, which: Array) -> ArrowColumn:
        """The column, once it has these chunks."""
        if self._unread:
            for chunk in self._unread.intersection(distinct(which, len(self.chunks))):
                self._column.put(chunk, self.chunks[chunk])
                self._unread.discard(chunk)
        return self._column

    def gather(self, rows: Array, to_hash: bool = False) -> Columns:
        which, places = locate(self.starts, rows)
        return self.having(which).take(which, places, to_hash)

    def take(self, rows: Array) -> list[Any]:
        which, places = locate(self.starts, rows)
        return self.having(which).values(which, places)


class ChunkedObjects:
    """Lists, or arrays of objects, end to end, each with its table's length: a list may grow."""

    def __init__(self, parts: list[Any], lengths: list[int]) -> None:
        self._parts, self._starts = parts, np.cumsum([0, *lengths], dtype=np.int64)

    def take(self, rows: Array) -> list[Any]:
        parts, (which, places) = self._parts, locate(self._starts, rows)
        return pick(parts, which, places) or [
            parts[part][place] for part, place in zip(which.tolist(), places.tolist())
        ]
