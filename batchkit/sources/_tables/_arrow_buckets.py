"""The buckets of hashed text, worked out a chunk at a time and stored beside the decoded chunk.

A shuffled string costs three cache misses: its null bit, its offset and its bytes. Its stored
bucket costs one, and hashing a chunk in order is quicker than decoding it.
"""

from __future__ import annotations

import io

import numpy as np

from batchkit._collate._columns import Empty, Made, Taken, distinct
from batchkit._collate._field import Field
from batchkit._collate._hashing import hashed
from batchkit._core._tensors import Array
from batchkit._memory._arena import SCRATCH

from ._arrow_chunks import Chunks
from ._arrow_gather import ArrowColumn

_AT_ONCE = 1 << 14


class StoredBuckets:
    """``wanted`` has the name of each column, the column, and its number of buckets."""

    def __init__(self, chunks: Chunks, wanted: list[tuple[str, ArrowColumn, int]]) -> None:
        self._chunks, self._wanted = chunks, wanted
        self._dtype = np.dtype(np.uint32 if max(one[2] for one in wanted) <= 2**32 else np.int64)
        self._parts: list[list[Array | None]] = [[None] * len(chunks.file_of) for _ in wanted]
        self._ready = np.zeros(len(chunks.file_of), bool)

    def take(self, which: Array, rows: Array, empty: Empty) -> dict[str, Made]:
        for chunk in distinct(which[~self._ready[which]], len(self._ready)):
            for parts, buckets in zip(self._parts, self._stored(chunk)):
                if parts[chunk] is None:  # Another thread may be copying from its own.
                    parts[chunk] = buckets
            self._ready[chunk] = True
        columns = {}
        for (name, _, _), parts in zip(self._wanted, self._parts):
            out = empty(rows.shape, np.dtype(np.int64))
            out[:] = Taken(parts, which, rows).stacked(SCRATCH.empty)
            columns[name] = Made(out)
        return columns

    def _stored(self, chunk: int) -> Array:
        length = self._wanted[0][1].lengths.item(chunk)

        def fill(sink: io.RawIOBase) -> None:
            for name, column, buckets in self._wanted:
                for start in range(0, length, _AT_ONCE):
                    rows = np.arange(start, min(start + _AT_ONCE, length))
                    text = column.take(np.full(len(rows), chunk), rows, to_hash=True)
                    found = hashed(text, buckets, Field(name, None), SCRATCH)
                    sink.write(found.astype(self._dtype).view(np.uint8).data)

        what = f"hashed to {[(name, buckets) for name, _, buckets in self._wanted]!a}"
        size = len(self._wanted) * length * self._dtype.itemsize
        stored = self._chunks.derived(chunk, what, size, fill)
        return stored[:size].view(self._dtype).reshape(-1, length)
