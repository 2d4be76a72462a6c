"""A callback that writes records to a folder of Parquet files."""

from __future__ import annotations

import math
import os
import time
import uuid
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from batchkit._core._errors import require

from ._record import Record

_FILE_BYTES = 32 << 20
# A small table costs far more memory than its values do.
_FILE_RECORDS = 2048


class ToParquet:
    """A callback for ``track_rows`` that writes its records to Parquet files in ``folder``.

    There is a table row for each row of each record, and ``pyarrow.parquet.read_table(folder)``
    reads them all. Every file is complete once it appears, and none is ever overwritten.

    The columns are the record's fields, with ``row`` for ``indices``. A resumed run writes the
    steps after its checkpoint again. A file lacks the fields that were None, and pyarrow takes a
    folder's columns from its first file, so give a prediction without labels a folder of its own.
    If you call this from a callback of your own, pass ``flush()`` on too.
    """

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        require("pyarrow.parquet", "bk.integrations.transformers.ToParquet")
        self._folder = Path(os.path.expanduser(folder)).absolute()
        self._folder.mkdir(parents=True, exist_ok=True)
        self._tables: list[Any] = []
        self._bytes = 0

    def __call__(self, record: Record) -> None:
        table = _table(record)
        if self._tables and table.schema != self._tables[0].schema:
            self.flush()
        self._tables.append(table)
        self._bytes += table.nbytes
        if self._bytes >= _FILE_BYTES or len(self._tables) >= _FILE_RECORDS:
            self.flush()

    def flush(self) -> None:
        """Write what is held. ``track_rows`` calls this on its callback."""
        import pyarrow as pa
        import pyarrow.parquet as pq

        if not self._tables:
            return
        # Readers sort by name, and processes on several machines may share the folder.
        name = f"{time.time_ns()}-{uuid.uuid4().hex[:8]}.parquet"
        unfinished = self._folder / f".{name}"  # Readers pass over names with a leading dot.
        pq.write_table(pa.concat_tables(self._tables), unfinished)
        unfinished.rename(self._folder / name)
        self._tables, self._bytes = [], 0


def _table(record: Record) -> Any:
    import pyarrow as pa

    count = len(record.indices)
    columns = {
        "phase": pa.array([record.phase] * count, pa.string()),
        "split": pa.array([record.split] * count, pa.string()),
        "step": pa.array([record.step] * count, pa.int64()),
        "rank": pa.array([record.rank] * count, pa.int64()),
        "row": _column(record.indices),
        "valid": _column(record.valid),
        "loss": pa.array([record.loss] * count, pa.float64()),
    }
    for name in ("logits", "labels", "embeddings"):
        # Readers fill a missing column with nulls, but cannot join one of type null to others.
        if (array := getattr(record, name)) is not None:
            columns[name] = _column(array)
    return pa.table(columns)


def _column(array: NDArray[Any]) -> Any:
    """Lists of no fixed size, since padding differs from batch to batch."""
    import pyarrow as pa

    column = pa.array(array.flatten())
    for axis in reversed(range(1, array.ndim)):
        offsets = np.arange(math.prod(array.shape[:axis]) + 1) * array.shape[axis]
        column = pa.LargeListArray.from_arrays(offsets, column)
    return column
