"""The lines of a text file by number, however it is compressed or encoded."""

from __future__ import annotations

import codecs
import importlib
import io
import json
import re
import zlib
from collections.abc import Iterable, Iterator

import numpy as np

from batchkit._core._errors import SourceError
from batchkit._core._tensors import Array

from ._file import File
from ._spool import Spool

# Joining files with cat leaves byte-order marks at the starts of lines.
PADDING = " \t\r\n\ufeff"
_BLANK_LINE = re.compile(rb"(?:[ \t]|\xef\xbb\xbf)*(?:[\r\n]|\Z)")
_BLOCK = 1 << 20
_COMPRESSIONS = {b"\x1f\x8b": "gzip", b"BZh": "bz2", b"\xfd7zXZ\0": "lzma"}
_FOREIGN = {
    b"\x28\xb5\x2f\xfd": "is compressed with Zstandard.\nUnpack it, or compress it with gzip",
    b"PK\3\4": "is a zip archive.\nUnpack it",
    b"PAR1": "is a Parquet file.\nRead it with bk.sources.Arrow",
    b"ARROW1": "is an Arrow file.\nRead it with bk.sources.Arrow",
    b"\xff\xff\xff\xff": "is an Arrow file.\nRead it with bk.sources.Arrow",
    b"version https://git-lfs": "is a Git LFS pointer.\nTo fetch the data: git lfs pull",
}


class TextFile:
    """Lines end at LF, CRLF or CR, and those that are blank have no number.

    Offsets count bytes of uncompressed UTF-8. A file that is anything else is read from a spool.
    """

    def __init__(self, path: str) -> None:
        self.file = File(path)
        self.checksum = 0
        self._bounds: Array = np.zeros(1, np.uint32)
        self._spool: tuple[Spool, int] | None = None
        with self.file.open() as stream:
            magic = stream.read(32)
        for mark, problem in _FOREIGN.items():
            if magic.startswith(mark):
                raise SourceError(f"{path} {problem}.")
        self._compression = next((v for k, v in _COMPRESSIONS.items() if magic.startswith(k)), None)
        self._encoding = json.detect_encoding(next(self._unpacked(4), b""))
        self.is_plain = self._compression is None and self._encoding.startswith("utf-8")

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def index(self, spool: Spool | None, key: int) -> None:
        if self.is_plain or spool is None:
            self._scan(None)
        else:
            self._spool = spool, key
            spool.fetch(key, self._scan)

    def lines(self, numbers: Iterable[int]) -> list[bytes]:
        """These lines, each with its ending and any blank lines after it."""
        bound = self._bounds.item
        spans = [(bound(number), bound(number + 1)) for number in numbers]
        if self._spool is None:
            return self.file.read(spans)
        self.file.check()
        spool, key = self._spool
        text = spool.view(key, self._copy)
        return [text[start:stop].tobytes() for start, stop in spans]

    def head(self, size: int) -> bytes:
        """About the first ``size`` bytes."""
        return next(self._blocks(size), b"")

    def line_number(self, number: int) -> int:
        """The number that an editor shows for a line. Only errors need it, so it is not kept."""
        counter, left = _LineCounter(), self._bounds.item(number)
        blocks: Iterable[bytes] = self._blocks()
        if self._spool is not None:
            text = self._spool[0].view(self._spool[1], self._copy)
            blocks = (text[at : at + _BLOCK].tobytes() for at in range(0, len(text), _BLOCK))
        for block in blocks:
            counter.add(block[:left])
            left -= len(block)
            if left <= 0:
                break
        return counter.line

    def _scan(self, copy: io.RawIOBase | None) -> None:
        starts, size = [], 0
        for block in _whole_lines(self._blocks()):
            starts.append(_line_starts(block) + size)
            size += len(block)
            self.checksum = zlib.crc32(block, self.checksum)
            if copy is not None:
                copy.write(block)
        self.file.check()
        dtype = np.uint32 if size < 2**32 else np.int64
        self._bounds = np.concatenate([*starts, np.array([size])], dtype=dtype, casting="unsafe")

    def _copy(self, copy: io.RawIOBase) -> None:
        for block in self._blocks():
            copy.write(block)
        self.file.check()

    def _blocks(self, size: int = _BLOCK) -> Iterator[bytes]:
        if self._encoding.startswith("utf-8"):
            yield from self._unpacked(size)
            return
        # Lone surrogates pass here, to fail in the one row that has them.
        decoder = codecs.getincrementaldecoder(self._encoding)("surrogatepass")
        counter = _LineCounter()
        try:
            for block in self._unpacked(size):
                text = decoder.decode(block).encode("utf-8", "surrogatepass")
                counter.add(text)
                yield text
            decoder.decode(b"", final=True)
        except UnicodeError as cause:
            raise self._damaged(counter.line, self._encoding, cause) from cause

    def _unpacked(self, size: int) -> Iterator[bytes]:
        with self.file.open() as raw:
            try:
                if self._compression is None:
                    yield from iter(lambda: raw.read(size), b"")
                    return
                with importlib.import_module(self._compression).open(raw) as stream:
                    yield from iter(lambda: stream.read(size), b"")
            except Exception as cause:  # The decompressors' errors have no other base in common.
                raise self._damaged(self._last_line(), self._compression or "it", cause) from cause

    def _last_line(self) -> int:
        """The line at which unpacking fails. A large read would lose what came just before."""
        counter = _LineCounter()
        if self._compression is None:
            return counter.line
        with self.file.open() as raw:
            try:
                with importlib.import_module(self._compression).open(raw) as stream:
                    while block := stream.read1(4096):
                        counter.add(block)
            except Exception:
                pass
        return counter.line

    def _damaged(self, line: int, layer: str, cause: Exception) -> SourceError:
        return SourceError(
            f"{self.file.path}, line {line}: the file is damaged or cut short "
            f"(reading {layer}: {cause}).\nCopy or write it again."
        )


class _LineCounter:
    def __init__(self) -> None:
        self.line = 1
        self._after_return = False

    def add(self, block: bytes) -> None:
        self.line += block.count(b"\n") + block.count(b"\r") - block.count(b"\r\n")
        self.line -= self._after_return and block.startswith(b"\n")
        self._after_return = block.endswith(b"\r")


def _whole_lines(blocks: Iterable[bytes]) -> Iterator[bytes]:
    held: list[bytes] = []
    for block in blocks:
        cut = max(block.rfind(b"\n"), block.rfind(b"\r")) + 1
        if cut:
            yield b"".join([*held, block[:cut]])
            held.clear()
        held.append(block[cut:])
    if last := b"".join(held):
        yield last


def _line_starts(block: bytes) -> Array:
    data = np.frombuffer(block, np.uint8)
    controls = np.flatnonzero(data[:-1] <= 13)
    breaks = controls[(data[controls] == 10) | (data[controls] == 13)]
    starts = np.concatenate([[0], breaks + 1])
    first = data[starts]
    keep = (first != 10) & (first != 13)
    for line in np.flatnonzero((first == 32) | (first == 9) | (first == 0xEF)).tolist():
        keep[line] = not _BLANK_LINE.match(block, starts[line])
    kept: Array = starts[keep]
    return kept
