"""Files whose rows are runs of bytes, one after another, and are found by reading them once."""

from __future__ import annotations

import functools
import hashlib
import io
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple, TypeVar

import msgpack
import numpy as np

from batchkit._core._errors import BatchkitError, SourceError, Unavailable
from batchkit._core._tensors import Array
from batchkit._files import (
    SPAN,
    Decoded,
    File,
    Piece,
    Pieces,
    Span,
    Storage,
    compression_of,
    unpacking,
)

from .._file_rows import FileRows
from .._other_formats import HEAD

R = TypeVar("R")

BLOCK = 1 << 20
_LEAST_KEPT, _MOST_KEPT = 1 << 16, 1 << 24


class Content:
    """One look at a file's bytes, unpacked. A subclass finds the rows in them."""

    what: ClassVar[str]  # Names the index in the cache, so a new layout needs a new name.

    def __init__(self, file: File) -> None:
        self.file = file
        self.open = file.opener()
        with self.open() as stream:
            self.magic = stream.read(HEAD)
        self.compression = self._compression()
        self.is_plain = self.compression is None
        self.size = self.checksum = 0
        self.notes: dict[str, Any] = {}

    def blocks(self, size: int = BLOCK) -> Iterator[bytes]:
        with self.open() as raw:
            try:
                stream = unpacking(raw, self.compression) if self.compression else raw
                yield from iter(lambda: stream.read(size), b"")
            except (BatchkitError, MemoryError):
                raise
            except Exception as cause:  # The decompressors' errors have no other base in common.
                self.file.check()
                if isinstance(cause, OSError) and cause.errno:
                    raise Unavailable(f"{self.file.path} cannot be read: {cause}.") from cause
                raise self.damaged(f"reading {self.compression or 'it'}: {cause}") from cause

    def scan(self, blocks: Iterator[bytes]) -> Iterator[Array]:
        """Where the rows start. At its end, ``size``, ``checksum`` and ``notes`` are set."""
        raise NotImplementedError

    def damaged(self, detail: str, place: str = "") -> SourceError:
        return SourceError(
            f"{self.file.path}{place}: the file is damaged or cut short ({detail}).\n"
            "Copy or write it again."
        )

    def _compression(self) -> str | None:
        return compression_of(self.file.path, self.magic)


class Index(NamedTuple):
    """``bounds`` has the start of each row and the end of the last, in the unpacked bytes."""

    bounds: Array
    is_plain: bool
    checksum: int
    notes: dict[str, Any]


class RecordReader(FileRows):
    """A subclass gives the ``Content`` that finds the rows, and ``_parse``."""

    _without_rows: ClassVar[str]  # Why files may have no rows, for the error.

    def __init__(self, where: Storage, files: list[File], content: type[Content]) -> None:
        self._files = files
        indexes = where.each(functools.partial(_index, where, content), files, "Indexing")
        super().__init__([file.path for file in files], [len(one.bounds) - 1 for one in indexes])
        if not self.length:
            raise SourceError(
                f"There are no rows in {self._paths_shown}{self._without_rows}.\n"
                "Check that whatever writes the data has finished."
            )
        self._checksums = [index.checksum for index in indexes]
        self._notes = [index.notes for index in indexes]
        pieces: list[Piece] = []
        lengths, owners = [], []
        for number, (file, index) in enumerate(zip(files, indexes)):
            for first, last in _runs(index):
                start, stop = index.bounds[[first, last]].tolist()
                unpacked = _unpacked(content, file, stop)
                pieces.append(Span(file, start, stop) if index.is_plain else unpacked)
                lengths.append(last - first)
                owners.append(number)
        self._hold(Pieces(where, pieces), lengths)
        self._owners = np.array(owners, np.int64)
        self._offsets = np.array([getattr(piece, "start", 0) for piece in pieces], np.int64)
        self._bounds = np.concatenate([index.bounds for index in indexes])

    def made_of(self) -> tuple[list[File], Any]:
        return self._files, self._checksums

    def rows(self, rows: Array) -> list[Any]:
        return self._get(rows, self._parse)

    def _get(self, numbers: Array, parse: Callable[[list[bytes], Array], R]) -> R:
        """What ``parse`` makes of the bytes and the numbers of these rows."""
        pieces = self._piece_of(numbers)
        at, offsets = numbers + self._owners[pieces], self._offsets[pieces]
        starts, stops = self._bounds[at] - offsets, self._bounds[at + 1] - offsets
        sizes = stops - starts
        try:
            _keep_heap(int(sizes.sum()))
            return parse(self._held.gather(pieces, starts, stops), numbers)
        except MemoryError:
            pass
        # Whether it fits depends on the machine, so this must not become a skipped row.
        raise Unavailable(
            f"{self.place(numbers.item(sizes.argmax()))}: the row has {sizes.max()} bytes, and "
            "does not fit in the memory that is left.\nSplit it into several rows, or use smaller "
            "batches or fewer workers."
        )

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


def _keep_heap(size: int) -> None:
    """Have glibc keep the memory of a batch's bytes and values for the next batch.

    It gives memory back to the system once more is free than twice the largest block that was ever
    freed. Taking those pages again would be half the time of reading rows of some kilobytes. So a
    large enough block is allocated and freed here, and none of its pages is touched.
    """
    if size >= _LEAST_KEPT:
        np.empty(min(2 << size.bit_length(), _MOST_KEPT), np.uint8)


def _runs(index: Index) -> Iterable[tuple[int, int]]:
    """The first row of each piece, and the row after its last."""
    starts = index.bounds[:-1]
    if not len(starts):
        return []
    spans = np.arange(0, starts.item(-1) + 1 if index.is_plain else 1, SPAN, dtype=starts.dtype)
    edges = [*dict.fromkeys(starts.searchsorted(spans).tolist()), len(starts)]
    return itertools.pairwise(edges)


def _unpacked(content: type[Content], file: File, size: int) -> Decoded:
    return Decoded(file, f"{content.what} unpacked", size, functools.partial(_copy, content, file))


def _copy(content: type[Content], file: File, sink: io.RawIOBase) -> None:
    for block in content(file).blocks():
        sink.write(block)
    file.check()


def _index(where: Storage, content: type[Content], file: File) -> Index:
    stored = where.index(file, f"{content.what} index", lambda: _scan(where, content(file)))
    bounds, dtype, *rest = msgpack.unpackb(stored)
    return Index(np.frombuffer(b"".join(bounds), dtype), *rest)


def _scan(where: Storage, content: Content) -> bytes:
    """Reads a file for its index, and keeps what would otherwise be fetched or unpacked again."""

    def scan(
        write: Callable[[bytes], object] | None, found: Callable[[Array], object] | None = None
    ) -> list[Array]:
        def blocks() -> Iterator[bytes]:
            for block in content.blocks():
                if write:
                    write(block)
                yield block

        starts = []
        for some in content.scan(blocks()):
            starts.append(some)
            if found:
                found(some)
        content.file.check()
        return starts

    if not content.is_plain:
        starts = where.keep(_unpacked(type(content), content.file, 0), scan)
    elif content.file.is_remote:
        spans = _SpanKeeper(where, content.file)
        starts = scan(spans.add, spans.cut)
        spans.finish()
    else:
        starts = scan(None)
    dtype = "<u4" if content.size < 2**32 else "<i8"
    bounds = [some.astype(dtype).tobytes() for some in [*starts, np.array([content.size])]]
    packed: bytes = msgpack.packb(
        [bounds, dtype, content.is_plain, content.checksum, content.notes]
    )
    return packed


class _SpanKeeper:
    """Cuts a download into the pieces that its rows will be read from, as the rows are found."""

    def __init__(self, where: Storage, file: File) -> None:
        self._where = where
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
            self._where.keep(Span(self._file, self._start, stop), lambda write: write(data))
        del self._held[: max(stop - first, 0)]
        self._start = stop
