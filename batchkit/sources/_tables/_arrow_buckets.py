"""The buckets of hashed text, worked out a chunk at a time and stored beside the decoded chunk.

A shuffled string costs three cache misses: its null bit, its offset and its bytes. A row's stored
buckets lie side by side and share theirs, and hashing a chunk in order is quicker than decoding it.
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
        self._parts: list[Array | None] = [None] * len(chunks.file_of)
        self._ready = np.zeros(len(chunks.file_of), bool)

    def take(self, which: Array, rows: Array, empty: Empty) -> dict[str, Made]:
        for chunk in distinct(which[~self._ready[which]], len(self._ready)):
            stored = self._stored(chunk)
            if self._parts[chunk] is None:  # Another thread may be copying from its own.
                self._parts[chunk] = stored
            self._ready[chunk] = True
        taken = Taken(self._parts, which, rows).stacked(SCRATCH.empty)
        assert taken is not None
        columns = {}
        for (name, _, _), buckets in zip(self._wanted, taken.T):
            columns[name] = Made(out := empty(rows.shape, np.dtype(np.int64)))
            out[:] = buckets
        return columns

    def _stored(self, chunk: int) -> Array:
        length, count = self._wanted[0][1].lengths.item(chunk), len(self._wanted)

        def fill(sink: io.RawIOBase) -> None:
            for start in range(0, length, _AT_ONCE):
                rows = np.arange(start, min(start + _AT_ONCE, length))
                which, block = np.full(len(rows), chunk), np.empty((len(rows), count), self._dtype)
                for (name, column, buckets), out in zip(self._wanted, block.T):
                    text = column.take(which, rows, to_hash=True)
                    out[:] = hashed(text, buckets, Field(name, None), SCRATCH)
                sink.write(block.ravel().view(np.uint8).data)

        what = f"hashed to {[(name, buckets) for name, _, buckets in self._wanted]!a}"
        size = length * count * self._dtype.itemsize
        stored = self._chunks.derived(chunk, what, size, fill)
        return stored[:size].view(self._dtype).reshape(length, count)
