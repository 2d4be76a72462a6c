"""The record batches of Arrow and Parquet files, mapped into memory."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from batchkit._core._errors import SourceError, require
from batchkit._core._tensors import Array
from batchkit._files import Decoded, Storage
from batchkit.sources._tables._arrow_chunks import Chunks
from batchkit.sources._tables._arrow_file import ArrowFile

from ._chronos import HEAD, TIMES, gluonts_names
from ._cut import Piece
from ._files import is_arrow
from ._lists import is_list, piece


class Batches:
    """Rows are numbered through all the files. A pickle holds no data, and maps the files again."""

    def __init__(self, paths: list[str], id_fields: tuple[str, ...] | None) -> None:
        self._id_fields = id_fields
        for path in itertools.filterfalse(is_arrow, paths):
            raise SourceError(
                f"{path} is not an Arrow or Parquet file, so it cannot be mapped.\nLeave mmap out, "
                "or convert the dataset, as with gluonts.dataset.arrow.ArrowWriter."
            )
        pa = require("pyarrow", "Series.load(mmap=True)", SourceError)
        storage = Storage.by_default()
        self._files = [ArrowFile(path, None, storage, in_parts=True) for path in paths]
        for file in self._files:
            file.index()
        self._chunks = Chunks(_with_room(storage, self._files), self._files)
        self._chunks.pieces.keep_all()
        self._piece_ends = np.cumsum(self._chunks.piece_lengths)
        self._pieces: dict[str, tuple[Piece, ...]] = {}
        self._file_starts = np.cumsum([0, *(sum(file.lengths) for file in self._files)])
        self.starts: Array = np.cumsum([0, *(batch.num_rows for batch in self.all)])
        if not self.all:
            raise SourceError(f"{paths[0]} has no series.\nGive at least one record.")
        # Otherwise pyarrow keeps the memory in which it decoded the files.
        pa.default_memory_pool().release_unused()

    def __getstate__(self) -> dict[str, Any]:
        state = {**vars(self), "_pieces": {}}
        state.pop("all", None)
        return state

    @functools.cached_property
    def all(self) -> list[Any]:
        """The batches that have rows, with gluonts' names for their columns."""
        found: list[Any] = []
        for number in range(len(self._chunks.file_of)):
            chunk, _ = self._chunks.table(number)
            found += chunk.to_batches() if hasattr(chunk, "to_batches") else [chunk]
        return [_renamed(batch, self._id_fields) for batch in found if batch.num_rows]

    def pieces(self, name: str) -> tuple[Piece, ...]:
        """The values of a column in each batch."""
        if (found := (known := self._pieces).get(name)) is None:
            found = known[name] = tuple(piece(batch[name]) for batch in self.all)
        return found

    def first_times(self) -> Iterator[Any]:
        for batch in itertools.takewhile(has_times, self.all):
            for row in batch[TIMES]:
                yield row.values[:HEAD].to_pylist() if row.is_valid else []

    def place(self, row: int) -> str:
        number = int(self._file_starts.searchsorted(row, "right")) - 1
        return f"{self._files[number].file.path}, row {row - self._file_starts[number]}"

    def check(self, rows: Array) -> None:
        """Raise if a file with any of these rows has changed: its mapping would change with it."""
        for after in set(self._file_starts.searchsorted(rows, "right").tolist()):
            self._files[after - 1].file.check()
        self.check_pieces(rows)

    def check_pieces(self, rows: Array | None = None) -> None:
        """Decode again what is damaged in the cache, of these rows or of all."""
        ends = self._piece_ends
        numbers = np.arange(len(ends)) if rows is None else ends.searchsorted(rows, "right")
        self._chunks.pieces.use(numbers, self._forget)

    def _forget(self, pieces: list[int]) -> None:
        for file in self._files:
            file.close()
        vars(self).pop("all", None)
        self._pieces = {}


def has(batch: Any, name: str) -> bool:
    return name in batch.schema.names and batch[name].null_count < batch.num_rows


def has_times(batch: Any) -> bool:
    """Whether the batch has the layout of Chronos' datasets."""
    return not has(batch, "start") and has(batch, TIMES) and is_list(batch[TIMES])


def _renamed(batch: Any, id_fields: tuple[str, ...] | None) -> Any:
    names = batch.schema.names
    if has_times(batch):
        names = gluonts_names(names, [field.name for field in batch.schema if is_list(field)])
    elif id_fields is None:
        return batch
    columns = dict(zip(names, batch.columns))
    if id_fields is not None:
        columns.pop("item_id", None)
        if id_fields and id_fields[0] in batch.schema.names:
            columns["item_id"] = batch[id_fields[0]]
    return batch.from_pydict(columns)


def _with_room(storage: Storage, files: list[ArrowFile]) -> Storage:
    """A cache with room for all the decoded files.

    They are all mapped at once, so evicting one would free no disk, and each worker would have to
    decode a copy of its own.
    """
    pieces = [piece for file in files for piece, _ in file.pieces() if isinstance(piece, Decoded)]
    needed = 2 * sum(piece.size for piece in pieces)  # The sizes are estimates.
    cache = storage.cache_for(files[0].file)
    return Storage.by_default(needed) if cache and needed > cache.limit else storage
