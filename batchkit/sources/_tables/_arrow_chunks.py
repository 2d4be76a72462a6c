"""The row groups and record batches of a source's files, and what a process keeps of them."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from batchkit._core._tensors import Array
from batchkit._files import Decoded, Pieces, Rechecks, Storage
from batchkit._memory._arena import round_up

from ._arrow_file import ArrowFile
from ._arrow_gather import ArrowColumn


class Chunks:
    """Chunks are numbered through all the files, which must have been indexed."""

    def __init__(self, storage: Storage, files: list[ArrowFile]) -> None:
        self._files = files
        counts = [len(file.lengths) for file in files]
        self.first = np.cumsum([0, *counts])
        self.file_of = np.repeat(np.arange(len(files), dtype=np.int64), counts)
        owned = [file.pieces() for file in files]
        self.pieces = Pieces(storage, [piece for own in owned for piece, _ in own])
        runs = [(file, run) for file, own in zip(files, owned) for _, run in own]
        self.piece_lengths = [sum(file.lengths[run.start : run.stop]) for file, run in runs]
        self.piece_of = np.repeat(
            np.arange(len(runs)), np.array([len(run) for _, run in runs], int)
        )
        for file in files:
            storage.store_for(
                file.file
            )  # Now, so that workers share the columns that they convert.

    def table(self, chunk: int) -> tuple[Any, Array]:
        """A table or record batch, and the memory that it is in."""
        number: int = self.file_of.item(chunk)
        file, piece = self._files[number], self.piece_of.item(chunk)
        return file.chunk(chunk - self.first[number], lambda: self.pieces.view(piece))

    def derived(self, chunk: int, what: str, size: int, fill: Callable[[Any], None]) -> Array:
        """Bytes that ``fill`` makes of a chunk, once for all processes."""
        number = self.file_of[chunk]
        what = f"chunk {chunk - self.first[number]} {what}"
        made = Decoded(self._files[number].file, what, size, fill)
        return self.pieces.derived(self.piece_of.item(chunk), made)

    def shared(self, chunk: int, columns: dict[str, Any], memory: Array) -> list[Any]:
        """Move the columns that had to be converted to disk, or every worker would hold them."""
        moved = {
            name: column
            for name, column in columns.items()
            if isinstance(column, np.ndarray)
            and column.size
            and not (column.flags.c_contiguous and np.may_share_memory(column, memory))
        }
        if not moved:
            return list(columns.values())
        sizes = [round_up(column.nbytes) for column in moved.values()]

        def fill(sink: Any) -> None:
            for column, size in zip(moved.values(), sizes):
                sink.write(column.ravel().view(np.uint8).data)
                sink.write(bytes(size - column.nbytes))

        layout = [(name, column.dtype.str, column.shape) for name, column in moved.items()]
        stored = self.derived(chunk, f"converted to {layout!a}", sum(sizes), fill)
        for (name, column), start in zip(moved.items(), itertools.accumulate(sizes, initial=0)):
            place = stored[start : start + column.nbytes]
            moved[name] = place.view(column.dtype).reshape(column.shape)
        return list((columns | moved).values())


class Loaded:
    """The chunks that a process has looked into: each column of each.

    To let go of some, the source takes a new one, so a batch that is being made keeps its own.
    """

    def __init__(self, columns: int, chunks: int) -> None:
        self.ready = np.zeros(chunks, bool)
        self.is_whole = False
        self.columns = [ArrowColumn(chunks) for _ in range(columns)]
        self.buckets: dict[Any, Any] = {}  # By the columns that are hashed, and their rules.
        self.mapped: set[ArrowFile] = set()
        self.rechecks = Rechecks()

    def put(self, chunk: int, columns: list[Any]) -> None:
        for column, part in zip(self.columns, columns):
            column.put(chunk, part)
        self.ready[chunk] = True
        self.is_whole = bool(self.ready[self.ready.argmin()])

    def without(self, chunks: list[int]) -> Loaded:
        # `ready` is copied first, so that a chunk that another thread is putting counts as absent.
        rest = copy.copy(self)
        rest.ready = self.ready.copy()
        rest.ready[chunks] = False
        rest.buckets, rest.is_whole = {}, False
        rest.columns = [column.without(chunks) for column in self.columns]
        return rest
