"""An array of zarr.

Where its chunks are files, on a disk or behind a URL, batchkit reads them as it reads any file, and
zarr only decodes them. So they have versions, retries and a client for each process, and a file
that goes missing is an error, where zarr would give the fill value.
"""

from __future__ import annotations

import asyncio
import hashlib
import itertools
import os
import pickle
from typing import Any

import numpy as np
import zarr
import zarr.dtype
from zarr.storage import FsspecStore, LocalStore, MemoryStore, StorePath

from batchkit._core._errors import SourceError
from batchkit._core._tensors import Array
from batchkit._files import File, local_named, remote_named, shown

from ._array import ChunkedArray

# With these, a URL names one file, whatever the options are, or its version tells its content.
_SERVED = {"http", "https", "s3", "gs", "abfs"}
_CELLS = {zarr.dtype.VariableLengthUTF8: str, zarr.dtype.VariableLengthBytes: bytes}


def zarr_array(array: Any) -> ChunkedArray:
    store = array.store
    if type(store) is LocalStore:
        return _InFiles(array, os.path.abspath(store.root / array.path))
    if type(store) is MemoryStore:
        return _InMemory(array)
    if type(store) is FsspecStore:
        system = getattr(store.fs, "sync_fs", store.fs)
        protocols, folder = set(np.ravel(system.protocol)), f"{store.path}/{array.path}".rstrip("/")
        if "file" in protocols:
            return _InFiles(array, os.path.abspath(folder))
        if protocols & _SERVED and not system.storage_args:
            options = {**system.storage_options, "asynchronous": False}
            return _InFiles(array, system.unstrip_protocol(folder), options)
    return _InAnyStore(array)


class _Zarr(ChunkedArray):
    def __init__(self, array: Any, path: str) -> None:
        dtype, step = np.dtype(array.dtype), array.chunks and array.chunks[0]
        cell = _CELLS.get(type(array.metadata.dtype))
        super().__init__(path, array.shape, dtype, step, cell)
        self._array, self._metadata = array, array.metadata
        # A shard, or else a chunk, is what a store keeps under one key.
        kept = array.shards or array.chunks
        grid = [range(-(-length // size)) for length, size in zip(array.shape, kept)]
        self._keys = list(map(array.metadata.encode_chunk_key, itertools.product(*grid)))
        self._kept_rows, self._across = kept[0], len(self._keys) // len(grid[0])

    def _keys_of(self, chunks: list[int]) -> list[str]:
        firsts = {chunk * self.step // self._kept_rows * self._across for chunk in chunks}
        return [key for first in firsts for key in self._keys[first : first + self._across]]

    def _read(self, start: int, stop: int) -> Array:
        return np.asarray(self._array[start:stop])

    def _on(self, store: Any, path: str = "") -> Any:
        """An array of our own, which stays as it is if the user resizes theirs."""
        return zarr.Array(zarr.AsyncArray(self._metadata, StorePath(store, path)))


class _InFiles(_Zarr):
    def __init__(self, array: Any, folder: str, options: dict[str, Any] | None = None) -> None:
        super().__init__(array, shown(folder))
        self.is_remote, self.is_watched, self._folder = options is not None, True, folder
        keys = self._keys
        found = remote_named(folder, keys, options) if options else local_named(folder, keys)
        self._files = {key: file for key, file in zip(keys, found) if file}
        self._array = self._on(_Files(self._files))
        if all(file.version for file in self._files.values()):
            hashed = hashlib.blake2b(ascii(self._metadata.to_dict()).encode())
            for key, file in self._files.items():
                hashed.update(file.entry(key).encode())
            self.version = hashed.hexdigest()

    def check_chunks(self, chunks: list[int]) -> None:
        for key in () if self.is_remote else self._keys_of(chunks):
            if file := self._files.get(key):
                file.check()
            elif os.path.lexists(f"{self._folder}/{key}"):
                raise self._rewritten()


class _InMemory(_Zarr):
    def __init__(self, array: Any) -> None:
        super().__init__(array, f"the zarr array {array.name} in memory")
        # A write replaces the buffer in this dict. Nothing public tells of one.
        self._now, self._prefix = array.store._store_dict, f"{array.path}/".lstrip("/")
        self._then = dict(self._now)
        self._array = self._on(array.store, array.path)

    def check_chunks(self, chunks: list[int]) -> None:
        for key in self._keys_of(chunks):
            if self._now.get(self._prefix + key) is not self._then.get(self._prefix + key):
                raise self._rewritten()


class _InAnyStore(_Zarr):
    def __init__(self, array: Any) -> None:
        super().__init__(array, shown(str(array.store_path)))
        if not array.read_only:
            raise SourceError(
                f"{self.path} is open for writing, so its rows could change unnoticed.\n"
                "Open it with mode='r'."
            )
        self._pid = os.getpid()

    def _read(self, start: int, stop: int) -> Array:
        if self._pid != os.getpid():  # A forked store would use its parent's connections.
            self._inherited = self._array  # Collecting it could close them.
            self._array, self._pid = pickle.loads(pickle.dumps(self._array)), os.getpid()
        return super()._read(start, stop)


class _Files(MemoryStore):  # type: ignore[misc]
    """A store that gives the bytes of files. Reading an array needs nothing but ``get``."""

    def __init__(self, files: dict[str, File]) -> None:
        super().__init__(read_only=True)
        self._files = files

    def get_sync(self, key: str, *, prototype: Any = None, byte_range: Any = None) -> Any:
        if (file := self._files.get(key)) is None:
            return None
        start = getattr(byte_range, "start", getattr(byte_range, "offset", 0))
        start = file.size - getattr(byte_range, "suffix", file.size - start)
        stop = getattr(byte_range, "end", file.size)
        if not 0 <= start < stop <= file.size:  # zarr would take an empty shard for an absent one.
            raise EOFError(f"{file.path} has only {file.size} bytes")
        prototype = prototype or zarr.buffer.default_buffer_prototype()
        return prototype.buffer.from_bytes(file.read([(int(start), int(stop))])[0])

    async def get(self, key: str, prototype: Any = None, byte_range: Any = None) -> Any:
        if key in self._files and self._files[key].is_remote:
            asked = {"prototype": prototype, "byte_range": byte_range}
            return await asyncio.to_thread(self.get_sync, key, **asked)
        return self.get_sync(key, prototype=prototype, byte_range=byte_range)
