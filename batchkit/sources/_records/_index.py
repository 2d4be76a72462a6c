"""Where the rows of a file start, and the pieces that they are read from.

A file is read once, for its index. What that reading downloads or unpacks is kept as it goes by, so
the first epoch does not pay for it again. A plain file is cut into pieces at the first row of each
``SPAN`` bytes. Any other is one piece, its unpacked copy, since it cannot be read from the middle.
"""

from __future__ import annotations

import functools
import io
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import msgpack
import numpy as np

from batchkit._core._errors import SourceError
from batchkit._core._tensors import Array
from batchkit._files import SPAN, Decoded, File, Piece, Span, Storage

from ._content import Content

_MOST_ROWS = 1 << 24


class Index(NamedTuple):
    """``bounds`` has the start of each row and the end of the last, in the unpacked bytes."""

    bounds: Array
    is_plain: bool
    checksum: int
    notes: dict[str, Any]


def index_of(
    storage: Storage, file: File, content: Callable[[File], Content], name: str | None
) -> Index:
    """A file's index. A cache keeps it under ``name``, which must stand for one way to scan."""

    if name is None or storage.cache_for(file) is None:
        return _scan(storage, content(file))

    def make() -> bytes:
        bounds, *rest = _scan(storage, content(file))
        # msgpack holds less than 4 GiB in one value.
        parts = [bounds[at : at + _MOST_ROWS].tobytes() for at in range(0, len(bounds), _MOST_ROWS)]
        packed: bytes = msgpack.packb([parts, bounds.dtype.str, *rest])
        return packed

    stored = storage.index(file, f"{name} index", make)
    bounds, dtype, *rest = msgpack.unpackb(stored)
    return Index(np.frombuffer(b"".join(bounds), dtype), *rest)


def pieces_of(content: type[Content], file: File, index: Index) -> Iterator[tuple[Piece, int]]:
    """Each piece of a file, with the number of its rows."""
    starts = index.bounds[:-1]
    if not index.is_plain and len(starts):
        yield _unpacked(content, file, index.bounds.item(-1)), len(starts)
    elif len(starts) and starts.item(-1) < SPAN:
        yield Span(file, starts.item(0), index.bounds.item(-1)), len(starts)
    elif len(starts):
        spans = np.arange(0, starts.item(-1) + 1, SPAN, dtype=starts.dtype)
        edges = [*dict.fromkeys(starts.searchsorted(spans).tolist()), len(starts)]
        for first, last in itertools.pairwise(edges):
            yield Span(file, index.bounds.item(first), index.bounds.item(last)), last - first


def _unpacked(content: type[Content], file: File, size: int) -> Decoded:
    return Decoded(file, f"{content.what} unpacked", size, functools.partial(_copy, content, file))


def _copy(content: type[Content], file: File, sink: io.RawIOBase) -> None:
    for block in content(file).blocks():
        sink.write(block)
    file.check()


def _scan(storage: Storage, content: Content) -> Index:
    """Reads a file for its index, and keeps what would otherwise be fetched or unpacked again."""

    def blocks(write: Callable[[bytes], object]) -> Iterator[bytes]:
        for block in content.blocks():
            write(block)
            yield block

    def scan(
        write: Callable[[bytes], object] | None, found: Callable[[Array], object] | None = None
    ) -> list[Array]:
        starts, rows = [], 0
        for some in content.scan(blocks(write) if write else content.blocks()):
            starts.append(some)
            if (rows := rows + len(some)) > max(_MOST_ROWS, content.file.size):
                raise SourceError(
                    f"{content.file.path} unpacks to more than {_MOST_ROWS} rows, and to more rows "
                    "than it has bytes, so its index may fill the memory.\nUnpack the file first."
                )
            if found:
                found(some)
        content.file.check()
        return starts

    if not content.is_plain:
        starts = storage.keep(_unpacked(type(content), content.file, 0), scan)
    elif content.file.is_remote:
        spans = _SpanKeeper(storage, content.file)
        starts = scan(spans.add, spans.cut)
        spans.finish()
    else:
        starts = scan(None)
    dtype = "<u4" if content.size < 2**32 else "<i8"
    bounds = np.concatenate([*starts, (content.size,)], dtype=dtype, casting="unsafe")
    return Index(bounds, content.is_plain, content.checksum, content.notes)


class _SpanKeeper:
    """Cuts a download into the pieces that its rows will be read from, as the rows are found."""

    def __init__(self, storage: Storage, file: File) -> None:
        self._storage = storage
        self._file = file
        self._held = bytearray()
        self._end = 0
        self._start: int | None = None

    def add(self, block: bytes) -> None:
        if len(self._held) > 4 * SPAN:
            self._held.clear()  # A row as large as this is not worth the memory.
        self._held += block
        self._end += len(block)

    def cut(self, starts: Array) -> None:
        for start in starts[np.unique(starts // SPAN, return_index=True)[1]].tolist():
            if self._start is None:
                self._start = start
            elif start // SPAN > self._start // SPAN:
                self._keep(start, is_checked=False)

    def finish(self) -> None:
        self._keep(self._end, is_checked=True)

    def _keep(self, stop: int, is_checked: bool) -> None:
        first = self._end - len(self._held)
        if self._start is not None and self._start >= first:
            if not is_checked:
                self._file.check()
            data = bytes(memoryview(self._held)[self._start - first : stop - first])
            self._storage.keep(Span(self._file, self._start, stop), lambda write: write(data))
        del self._held[: max(stop - first, 0)]
        self._start = stop
