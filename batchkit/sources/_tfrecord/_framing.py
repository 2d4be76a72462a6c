"""A record is its length in 8 bytes, a checksum of those, its data, and a checksum of that."""

from __future__ import annotations

import functools
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, BinaryIO

import numpy as np

from batchkit._core._errors import SourceError, require
from batchkit._core._tensors import Array

from .._other_formats import refuse_other_format
from .._records._content import BLOCK, Content

HEADER, FOOTER = 12, 4


@functools.cache
def crc32c() -> Callable[[Any], int]:
    value: Callable[[Any], int] = require("google_crc32c", "TFRecord", SourceError).value
    return value


def masked(crc: Any) -> Any:
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def are_whole(records: list[bytes]) -> bool:
    """Whether the data of all these records has its checksum."""
    crc = crc32c()
    # A short record is copied in less time than a view is made.
    views: Iterable[Any] = (
        records if max(map(len, records), default=0) < 4096 else [memoryview(r) for r in records]
    )
    found = np.array([crc(view[HEADER:-FOOTER]) for view in views], np.int64)
    return bool(masked(found).astype("<u4").tobytes() == b"".join([r[-FOOTER:] for r in records]))


@functools.lru_cache(4096)
def _length(header: bytes) -> int | None:
    is_valid = header[8:] == masked(crc32c()(header[:8])).to_bytes(4, "little")
    return int.from_bytes(header[:8], "little") if is_valid else None


class RecordFile(Content):
    """The records' own checksums make the file's, so its data need not be read."""

    what = "TFRecord 1"

    def scan(self, blocks: Iterator[bytes]) -> Iterator[Array]:
        starts, at, given = list[int](), 0, 0
        with self.reading(blocks) as read:
            header = read(0, HEADER)
            while header:
                if (length := _length(header)) is None:
                    raise self._no_header(at)
                self.refuse_large(length, f"the record at byte {at}")
                starts.append(at)
                at += HEADER + length + FOOTER
                between = read(at - FOOTER, FOOTER + HEADER)
                if len(between) < FOOTER:
                    raise self.damaged(f"it ends within the record at byte {starts[-1]}")
                header, self.checksum = between[FOOTER:], zlib.crc32(between, self.checksum)
                if at - given > BLOCK:  # A download keeps its bytes until it hears of rows.
                    yield np.array(starts)
                    starts, given = [], at
        yield np.array(starts, np.int64)

    def _no_header(self, at: int) -> SourceError:
        self.file.check()
        if at:
            return self.damaged(f"no valid record starts at byte {at}")
        refuse_other_format(self.file.path, self.magic)
        return SourceError(
            f"{self.file.path} is not a TFRecord file: it starts with {self.magic[:24]!r}.\n"
            "Copy or write it again, or leave it out of the path."
        )

    def _compression(self) -> str | None:
        if _length(self.magic[:HEADER]) is not None:  # A length may look like any mark.
            return None
        mark = int.from_bytes(self.magic[:2], "big")
        return "zlib" if mark & 0x8F20 == 0x0800 and not mark % 31 else super()._compression()

    def _unpacked(self, raw: BinaryIO, size: int) -> Iterator[bytes]:
        return _inflated(raw, size) if self.compression == "zlib" else super()._unpacked(raw, size)


def _inflated(raw: BinaryIO, size: int) -> Iterator[bytes]:
    """Python has no file class for zlib's own format. Streams may be joined, as gzip's are."""
    data = raw.read(size)
    while data:
        stream = zlib.decompressobj()
        while not stream.eof:
            if block := stream.decompress(data, size):
                yield block
            elif not data:
                raise EOFError("the stream has no end")
            data = stream.unused_data or stream.unconsumed_tail or raw.read(size)
