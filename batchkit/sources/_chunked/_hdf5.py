"""A dataset of h5py."""

from __future__ import annotations

import importlib
import itertools
import os
import sys
from typing import Any

import h5py
import numpy as np

from batchkit._core._errors import SourceError, Unavailable
from batchkit._core._tensors import Array
from batchkit._files import LocalFile, Piece, Span

from ._array import ChunkedArray


class Hdf5Array(ChunkedArray):
    """h5py's objects do not pickle, so a fresh worker opens the file by its path."""

    def __init__(self, dataset: Any) -> None:
        file, cell = dataset.file, h5py.check_vlen_dtype(dataset.dtype)
        step = dataset.chunks and dataset.chunks[0]
        path = f"{dataset.name} in {file.filename}"
        super().__init__(path, dataset.shape, dataset.dtype, step, bytes if cell is str else cell)
        if file.mode != "r":
            raise SourceError(
                f"{path} is open for writing, so its rows could change unnoticed.\n"
                "Close the file, and open it with h5py.File(path, 'r')."
            )
        self._dataset, self._name, self._pid = dataset, dataset.name, os.getpid()
        self._file, self._has_plugins = _on_disk(file), "hdf5plugin" in sys.modules
        self._offset: int | None = None
        # The rows of a virtual or an external dataset lie in further files.
        if self._file and not dataset.is_virtual and not dataset.external:
            self.path = f"{dataset.name} in {self._file.path}"
            self.version, self.is_watched = self._file.entry(dataset.name), True
            self._offset = _plain_offset(dataset)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_dataset": None}

    def pieces(self) -> list[Piece]:
        if self._file is None or self._offset is None:
            return super().pieces()
        edges = self._offset + np.cumsum([0, *self.counts]) * self.row_size
        return [Span(self._file, *span) for span in itertools.pairwise(edges.tolist())]

    def check_chunks(self, chunks: list[int]) -> None:
        if self._file:
            self._file.check()

    def _read(self, start: int, stop: int) -> Array:
        # A closed dataset is false. A Python file object may hold its process's connection.
        if self._dataset and (self._file or self._pid == os.getpid()):
            return np.asarray(self._dataset[start:stop])
        if self._file is None:
            raise Unavailable(
                f"{self.path} has no path by which to open it again.\nKeep the file open, and give "
                "the loader pool=bk.Threads() or no workers. Or open a local file by its path."
            )
        with self._reopened(self._file.path) as file:
            return np.asarray(file[self._name][start:stop])

    def _reopened(self, path: str) -> Any:
        if self._has_plugins:
            importlib.import_module("hdf5plugin")  # That registers its filters.
        try:
            return h5py.File(path, "r")
        except OSError as cause:
            raise Unavailable(
                f"{self.path} cannot be opened ({cause}).\n"
                "It must stay readable, with no writer, while the source is in use."
            ) from cause


def _on_disk(file: Any) -> LocalFile | None:
    """The file, if its name still leads to the one that is open."""
    if file.driver != "sec2" or not os.path.exists(file.filename):
        return None
    is_same = os.path.samestat(os.stat(file.filename), os.fstat(file.id.get_vfd_handle()))
    return LocalFile(os.path.abspath(file.filename)) if is_same else None


def _plain_offset(dataset: Any) -> int | None:
    """Where the rows start, if the file holds them end to end, just as numpy would."""
    dtype, stored = dataset.dtype, dataset.id
    if dtype.kind not in "iuf" or not dtype.isnative or not stored.get_storage_size():
        return None
    offset: int | None = stored.get_offset()  # A dataset in chunks has none.
    is_plain = stored.get_type() == h5py.h5t.py_create(dtype)
    return offset if is_plain and offset and offset % dtype.itemsize == 0 else None
