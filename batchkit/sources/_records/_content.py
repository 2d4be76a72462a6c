"""The bytes of one file, however it is compressed and wherever it is."""

from __future__ import annotations

import contextlib
import functools
import io
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO, ClassVar

from batchkit._core._errors import BatchkitError, SourceError, Unavailable
from batchkit._core._tensors import Array
from batchkit._files import SMALL_FILE, File, compression_of, unpacking

from .._other_formats import HEAD

BLOCK = 1 << 20

# Gives up to so many bytes from an offset. The offsets never go back.
Read = Callable[[int, int], bytes]


class Content:
    """One look at a file's bytes, unpacked. A subclass finds the rows in them."""

    what: ClassVar[str]  # Names the index in the cache, so a new layout needs a new name.
    most_bytes: ClassVar[int] = 1 << 32

    def __init__(self, file: File) -> None:
        self.file = file
        is_small = file.size <= SMALL_FILE and not file.is_remote
        self._whole = file.read([(0, file.size)])[0] if is_small else None
        if self._whole is None:
            self.open = file.opener()
            with self.open() as stream:
                self.magic = stream.read(HEAD)
        else:
            self.open, self.magic = functools.partial(io.BytesIO, self._whole), self._whole[:HEAD]
        self.compression = self._compression()
        self.is_plain = self.compression is None
        self.size = self.checksum = 0
        self.notes: dict[str, Any] = {}

    def blocks(self, size: int = BLOCK) -> Iterator[bytes]:
        if self._whole and self.compression is None and len(self._whole) <= size:
            return iter((self._whole,))
        return self._blocks(size)

    def _blocks(self, size: int) -> Iterator[bytes]:
        with self.open() as raw:
            try:
                yield from self._unpacked(raw, size)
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

    @contextlib.contextmanager
    def reading(self, blocks: Iterator[bytes]) -> Iterator[Read]:
        """For a ``scan`` that skips most bytes, which a local file then need not give."""
        if self.is_plain and not self.file.is_remote:
            with self.open() as stream:
                yield _seeking(stream, self.file.size)
            self.size = self.file.size
        else:
            forward = _Forward(blocks)
            yield forward.read
            self.size = forward.end

    def damaged(self, detail: str, place: str = "") -> SourceError:
        return SourceError(
            f"{self.file.path}{place}: the file is damaged or cut short ({detail}).\n"
            "Copy or write it again."
        )

    def refuse_large(self, size: int, what: str) -> None:
        """A row is read into memory whole, and a small file may unpack to any size."""
        if size > self.most_bytes:
            raise SourceError(
                f"{self.file.path}: {what} is larger than the limit of {self.most_bytes >> 20} MiB."
                "\nSplit it into several rows, and check that the file has the right format."
            )

    def _compression(self) -> str | None:
        return compression_of(self.file.path, self.magic)

    def _unpacked(self, raw: BinaryIO, size: int) -> Iterator[bytes]:
        stream = unpacking(raw, self.compression) if self.compression else raw
        return iter(lambda: stream.read(size), b"")


def _seeking(stream: BinaryIO, end: int) -> Read:
    def read(at: int, size: int) -> bytes:
        stream.seek(min(at, end))
        return stream.read(size)

    return read


class _Forward:
    def __init__(self, blocks: Iterator[bytes]) -> None:
        self.end = 0
        self._blocks = blocks
        self._held = b""

    def read(self, at: int, size: int) -> bytes:
        while at + size > self.end and (block := next(self._blocks, b"")):
            self._held = (self._held[at - self.end :] if at < self.end else b"") + block
            self.end += len(block)
        first = at - self.end + len(self._held)
        return self._held[first : first + size]
