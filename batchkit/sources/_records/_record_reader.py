"""The reader under ``JsonLines``, ``Tar``, ``TFRecord`` and a user's ``Records``.

A format has two halves. Its ``Content`` reads a file once and says where the rows start, which
``_index.py`` keeps. Its reader gets the bytes of a whole batch from here, and parses them at once.
"""

from __future__ import annotations

import functools
import hashlib
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from batchkit._core._errors import SourceError, Unavailable
from batchkit._core._heap import keep_heap
from batchkit._core._offsets import edges_of
from batchkit._core._tensors import Array
from batchkit._files import File, Pieces, Storage

from .._file_rows import FileRows
from ._content import Content
from ._copy import Copy, if_room, rows_that_pay
from ._index import Index, index_of, pieces_of

R = TypeVar("R")


class RecordReader(FileRows):
    """A subclass gives the ``Content`` that finds the rows, and ``_parse``."""

    _without_rows = ""  # Why files may have no rows, for the error.

    def __init__(
        self,
        storage: Storage,
        files: list[File],
        content: type[Content],
        index: Callable[[File], Index] | None = None,
    ) -> None:
        self._files = files
        index = index or functools.partial(index_of, storage, content=content, name=content.what)
        indexes = storage.each(index, files, "Indexing")
        super().__init__([file.path for file in files], [len(one.bounds) - 1 for one in indexes])
        if not self.length:
            raise SourceError(
                f"There are no rows in {self._paths_shown}{self._without_rows}.\n"
                "Check that whatever writes the data has finished."
            )
        self._checksums = [one.checksum for one in indexes]
        self._notes = [one.notes for one in indexes]
        cuts = [list(pieces_of(content, file, one)) for file, one in zip(files, indexes)]
        pieces, lengths = zip(*itertools.chain(*cuts))
        self._hold(Pieces(storage, pieces), lengths)
        self._owners = np.repeat(np.arange(len(files)), list(map(len, cuts)))
        self._offsets = np.array([getattr(piece, "start", 0) for piece in pieces], np.int64)
        self._bounds = np.concatenate([one.bounds for one in indexes])
        # With the offsets that a copy has.
        self._size = sum(piece.size for piece in pieces) + 8 * self.length
        is_local = not self._held.is_remote and self._held.limit is None
        self._before_copy = rows_that_pay(self._size, len(files)) if is_local else math.inf
        self._copy: Copy | None = None
        self._rows_read = 0

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_copy": None, "_rows_read": 0}

    def made_of(self) -> tuple[list[File], Any]:
        return self._files, self._checksums

    def rows(self, rows: Array) -> list[Any]:
        return self._get(rows, self._parse)

    def _get(self, numbers: Array, parse: Callable[[list[bytes], Array], R]) -> R:
        """What ``parse`` makes of the bytes and the numbers of these rows."""
        try:
            return parse(self._records(numbers), numbers)
        except MemoryError:
            pass
        _, starts, stops = self._spans(numbers)
        sizes = stops - starts
        # Whether it fits depends on the machine, so this must not become a skipped row.
        raise Unavailable(
            f"{self.place(numbers.item(sizes.argmax()))}: the row has {sizes.max()} bytes, and "
            "does not fit in the memory that is left.\nSplit it into several rows, or use smaller "
            "batches or fewer workers."
        )

    def _records(self, rows: Array) -> list[bytes]:
        if self._copy is None:
            self._rows_read += len(rows)
            if self._rows_read > self._before_copy:
                self._rows_read = 0  # First, so that other threads do not make a copy each.
                self._copy = if_room(self._size, self._copied) or self._copy
        if (copy := self._copy) is not None:
            keep_heap(self._size * len(rows) // self.length)
            return copy.records(rows)
        pieces, starts, stops = self._spans(rows)
        keep_heap(int((stops - starts).sum()))
        return self._held.gather(pieces, starts, stops)

    def _spans(self, rows: Array) -> tuple[Array, Array, Array]:
        """Each row's piece, and its start and stop there."""
        pieces = self._piece_of(rows)
        at, offsets = rows + self._owners[pieces], self._offsets[pieces]
        return pieces, self._bounds[at] - offsets, self._bounds[at + 1] - offsets

    def _copied(self) -> Copy:
        pieces, starts, stops = self._spans(np.arange(self.length))
        firsts, lasts = self._piece_starts[:-1], self._piece_starts[1:] - 1
        data = b"".join(self._held.gather(pieces[firsts], starts[firsts], stops[lasts]))
        return Copy(data, edges_of(stops - starts), self._files, self._starts)

    def row(self, row: int) -> Any:
        """As ``_get``, without numpy's cost for each call."""
        piece = int(self._piece_starts.searchsorted(row, "right")) - 1
        at, offset = row + self._owners.item(piece), self._offsets.item(piece)
        start, stop = self._bounds.item(at) - offset, self._bounds.item(at + 1) - offset
        try:
            return self._parse(self._held.read(piece, [start], [stop]), [row])[0]
        except MemoryError:
            pass
        return self.rows(np.array([row], np.int64))[0]

    def _parse(self, records: list[bytes], rows: Sequence[int] | Array) -> list[Any]:
        raise NotImplementedError

    def place(self, row: int) -> str:
        """The file of a row and its place there, for an error."""
        file, place = self._part_of(row)
        return f"{self._files[file].path}, row {place}"

    def identity(self) -> str:
        summary = repr(list(zip(np.diff(self._starts).tolist(), self._checksums)))
        return hashlib.blake2b(summary.encode(), digest_size=8).hexdigest()
