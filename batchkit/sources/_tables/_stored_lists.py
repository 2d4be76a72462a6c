"""An Arrow column of lists of integers, read where it lies and without the columns beside it."""

from __future__ import annotations

import copy
from typing import Any

import numpy as np

from batchkit._collate._columns import Taken
from batchkit._core._dtypes import DType
from batchkit._core._tensors import Array

from .._parts import locate


class StoredLists:
    """Row ``i`` is row ``order[i]`` of ``column``. A chunk is looked into when it is first read."""

    def __init__(self, column: Any, order: Array | None) -> None:
        self._column, self._order = column, order
        self._chunks = column.chunks
        self._starts = np.cumsum([0, *map(len, self._chunks)], dtype=np.int64)
        self._pairs: list[Any] = [None] * len(self._chunks)
        self._ready = np.zeros(len(self._chunks), bool)
        # That of the source's own rows once they are collated, or None if only they can tell.
        self.dtype: DType | None = np.dtype(column.type.value_type.to_pandas_dtype())

    def only(self, rows: Array) -> StoredLists:
        chosen = copy.copy(self)
        chosen._order = rows if self._order is None else self._order[rows]
        return chosen

    def lengths(self) -> Array | None:
        """Of all rows; None if one is damaged, which reading it will then report."""
        import pyarrow.compute as pc

        found = pc.list_value_length(self._column)
        lengths: Array = (found.fill_null(0) if found.null_count else found).to_numpy()
        lengths = lengths if self._order is None else lengths.take(self._order)
        return None if lengths.min(initial=0) < 0 else lengths

    def take(self, rows: Array) -> Taken:
        if self._order is not None:
            rows = self._order[rows].astype(np.int64)
        which, places = locate(self._starts, rows)
        for number in set(which[~self._ready[which]].tolist()):
            chunk = self._chunks[number]
            # Another thread may be copying from the pair that it put there first.
            pair = chunk.values.to_numpy(), chunk.offsets.to_numpy()
            self._pairs[number] = self._pairs[number] or pair
            self._ready[number] = True
        return Taken(self._pairs, which, places)


def stored_lists(column: Any, order: Array | None = None) -> StoredLists | None:
    """Of a ``ChunkedArray``, if int64 holds all that its lists can, and nothing is missing."""
    import pyarrow as pa

    if not (pa.types.is_list(column.type) or pa.types.is_large_list(column.type)):
        return None
    items = column.type.value_type
    if not pa.types.is_integer(items) or items == pa.uint64():
        return None
    if column.null_count and (order is None or column.is_null().to_numpy()[order].any()):
        return None
    lists = StoredLists(column, order)
    return None if any(chunk.values.null_count for chunk in lists._chunks) else lists
