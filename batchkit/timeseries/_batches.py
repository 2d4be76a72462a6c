"""The record batches of Arrow and Parquet files, mapped into memory."""

from __future__ import annotations

import functools
import itertools
from typing import Any

import numpy as np

from batchkit._core._errors import SourceError, require
from batchkit._core._tensors import Array
from batchkit._files import Where, default_folder
from batchkit.sources._arrow_chunks import Chunks
from batchkit.sources._arrow_file import ArrowFile

from ._files import is_arrow


class Batches:
    """Rows are numbered through all the files. A pickle holds no data, and maps the files again."""

    def __init__(self, paths: list[str]) -> None:
        for path in itertools.filterfalse(is_arrow, paths):
            raise SourceError(
                f"{path} is not an Arrow or Parquet file, so it cannot be mapped.\nLeave mmap out, "
                "or convert the dataset, as with gluonts.dataset.arrow.ArrowWriter."
            )
        require("pyarrow", "Series.load(mmap=True)", SourceError)
        where = Where(cache_dir=default_folder())
        self._files = [ArrowFile(path, None, where) for path in paths]
        for file in self._files:
            file.index()
        self._chunks = Chunks(where, self._files)
        self._file_starts = np.cumsum([0, *(sum(file.lengths) for file in self._files)])
        self.starts: Array = np.cumsum([0, *(batch.num_rows for batch in self.all)])

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "all"}

    @functools.cached_property
    def all(self) -> list[Any]:
        """Those that have rows."""
        found: list[Any] = []
        for number in range(len(self._chunks.file_of)):
            chunk, _ = self._chunks.table(number)
            found += chunk.to_batches() if hasattr(chunk, "to_batches") else [chunk]
        return [batch for batch in found if batch.num_rows]

    def place(self, row: int) -> str:
        number = int(self._file_starts.searchsorted(row, "right")) - 1
        return f"{self._files[number].file.path}, row {row - self._file_starts[number]}"

    def check(self, rows: Array) -> None:
        """Raise if a file with any of these rows has changed: its mapping would change with it."""
        for after in set(self._file_starts.searchsorted(rows, "right").tolist()):
            self._files[after - 1].file.check()
