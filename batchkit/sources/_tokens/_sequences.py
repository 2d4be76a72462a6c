"""A source's sequences of integers where they are stored, with no Python number for a token."""

from __future__ import annotations

import functools
import itertools
from typing import Any

import numpy as np

from batchkit._collate._columns import Columns, Taken
from batchkit._core._progress_bar import progress_bar
from batchkit._core._tensors import Array
from batchkit._memory._arena import SCRATCH

from .._cached._samples import StoredSamples
from .._combined import Combination
from .._reader import read_columns, reader_of
from .._tables._huggingface import HuggingFace
from .._tables._stored_lists import StoredLists
from ._gather import Chunks, Table

BLOCK = 1024
QUICK_ROWS = 100_000  # The lengths of fewer rows are read without a progress bar.


def runs_user_code(source: Any) -> bool:
    """Whether reading it now would. A Hugging Face dataset may get a transform at any time."""
    if type(source) is list:
        return False
    reader = reader_of(source)
    if isinstance(reader, Combination):
        return any(map(runs_user_code, reader.parts))
    return not reader.gives_columns if isinstance(reader, HuggingFace) else reader.runs_user_code


def plain_columns(source: Any, rows: Array) -> Columns | None:
    if not reader_of(source).gives_columns or runs_user_code(source):
        return None
    return read_columns(source, rows, SCRATCH.empty)


def table_of(source: Any, field: Any) -> Table | None:
    """Where the sequences lie, if they can be read straight from a folder of cached rows."""
    reader = reader_of(source)
    found = reader.sequences(field) if isinstance(reader, StoredSamples) else None
    return found and Table(*found)


def chunks_of(lists: StoredLists) -> Chunks:
    order = lists._order
    if order is not None:
        order = np.ascontiguousarray(order)
        order = order.view(np.int64) if order.dtype == np.uint64 else order

    @functools.cache
    def pair(chunk: int) -> tuple[Array, Array]:
        return lists._chunks[chunk].values.to_numpy(), lists._chunks[chunk].offsets.to_numpy()

    return Chunks(lists._starts, order, pair)


def column_of(source: Any, field: Any, rows: Array) -> Columns | None:
    """The field, or whole rows if they are no mappings. None leaves it to the samples."""
    reader = reader_of(source)
    if lists := reader.lists(field) or reader.lists(None):
        return lists.take(rows)
    columns = plain_columns(source, rows)
    return columns.get(field) if isinstance(columns, dict) else columns


def stored_lengths(source: Any, field: Any) -> Array | None:
    """Those of all rows, if the way that they are stored shows them to be ids that int64 holds."""
    if table := table_of(source, field):
        return table.lengths
    if lists := reader_of(source).lists(field):
        return lists.lengths()
    count = len(source)
    lengths = np.empty(count, np.int64)
    with progress_bar(count > QUICK_ROWS, "Counting tokens", "rows", count) as advance:
        for start in range(0, count, BLOCK):
            rows = np.arange(start, min(start + BLOCK, count), dtype=np.int64)
            columns = plain_columns(source, rows)
            column = columns.get(field) if isinstance(columns, dict) else None
            found = id_lengths(columns if field is None else column)
            if found is None:
                return None
            lengths[start : start + BLOCK] = found
            advance(len(rows))
    return lengths


def id_lengths(column: Columns | None) -> Array | None:
    """The rows' lengths, if they are sure to be ids that int64 holds."""
    if not isinstance(column, Taken) or column.form not in ("numpy", "python"):
        return None
    measured = Taken(column.parts, column.which, column.rows).measure()
    if measured is None:
        return None
    lengths, step_shape, dtype = measured
    are_ids = not step_shape and (dtype.kind == "i" or (dtype.kind == "u" and dtype.itemsize < 8))
    return lengths if are_ids else None


def arrays_of(column: Taken) -> list[Array]:
    """The rows of a column that has been measured. A long one is not copied for a piece of it."""
    which = itertools.repeat(0) if column.which is None else column.which.tolist()
    rows = zip(map(column.parts.__getitem__, which), column.rows.tolist())
    return [
        part[0][part[1].item(row) : part[1].item(row + 1)] if type(part) is tuple else part[row]
        for part, row in rows
    ]
