"""The lines of a text file, however it is compressed or encoded."""

from __future__ import annotations

import codecs
import contextlib
import json
import re
import zlib
from collections.abc import Iterable, Iterator

import numpy as np

from batchkit._core._errors import SourceError
from batchkit._core._kernels import has_kernel
from batchkit._core._tensors import Array
from batchkit._files import File, LocalFile, unpacking

from .._other_formats import refuse_other_format
from ._content import BLOCK, Content

# Joining files with cat leaves byte-order marks at the starts of lines.
PADDING = " \t\r\n\ufeff"
_BLANKS = re.compile(rb"[ \t]*(?:\xef\xbb\xbf[ \t]*)*")
_BLANK_LINE = re.compile(rb"(?:[ \t]|\xef\xbb\xbf)*(?:[\r\n]|\Z)")


class TextFile(Content):
    """Lines end at LF, CRLF or CR, and those that are blank are no rows.

    Offsets count bytes of uncompressed UTF-8. A file that is anything else is read from a copy.
    """

    most_bytes = 1 << 28

    def __init__(self, file: File | str) -> None:
        super().__init__(LocalFile(file) if isinstance(file, str) else file)
        refuse_other_format(self.file.path, self.magic)
        self._encoding = json.detect_encoding(
            next(super().blocks(4), b"") if self.compression else self.magic[:4]
        )
        self.is_plain = self.is_plain and self._encoding.startswith("utf-8")

    def head(self, size: int) -> bytes:
        """About the first ``size`` bytes."""
        return next(self.blocks(size), b"")

    def blocks(self, size: int = BLOCK) -> Iterator[bytes]:
        return super().blocks(size) if self._encoding.startswith("utf-8") else self._recoded(size)

    def _recoded(self, size: int) -> Iterator[bytes]:
        # Lone surrogates pass here, to fail in the one row that has them.
        decoder = codecs.getincrementaldecoder(self._encoding)("surrogatepass")
        counter = LineCounter()
        try:
            for block in super().blocks(size):
                text = decoder.decode(block).encode("utf-8", "surrogatepass")
                counter.add(text)
                yield text
            decoder.decode(b"", final=True)
        except UnicodeError as cause:
            detail = f"reading {self._encoding}: {cause}"
            raise self.damaged(detail, f", line {counter.line}") from cause

    def scan(self, blocks: Iterator[bytes]) -> Iterator[Array]:
        # Of the unfinished line, which may be of any length, only its start is held, and as much
        # of its text as tells whether it is blank.
        start, begun = 0, b""
        for block in blocks:
            self.checksum = zlib.crc32(block, self.checksum)
            cut = max(block.rfind(b"\n"), block.rfind(b"\r")) + 1
            if self.size + len(block) - start > self.most_bytes:
                rest = len(re.split(rb"[\r\n]", block, maxsplit=1)[0])
                self.refuse_large(self.size + rest - start, f"the line at byte {start}")
            if cut:
                yield line_starts(begun + block[:cut], start, self.size - len(begun))
                start, begun = self.size + cut, b""
            if cut < len(block):
                begun = _BLANKS.sub(b"", begun + block[cut:], count=1)[:3]
            self.size += len(block)
        if begun:
            yield np.array([start])

    def damaged(self, detail: str, place: str = "") -> SourceError:
        return super().damaged(detail, place or f", line {self._last_line()}")

    def _last_line(self) -> int:
        """The line at which unpacking fails. A large read would lose what came just before."""
        counter = LineCounter()
        if self.compression is not None:
            with self.open() as raw, contextlib.suppress(Exception):
                stream = unpacking(raw, self.compression)
                while block := stream.read1(4096):
                    counter.add(block)
        return counter.line


class LineCounter:
    def __init__(self) -> None:
        self.line = 1
        self._after_return = False

    def add(self, block: bytes) -> None:
        self.line += block.count(b"\n") + block.count(b"\r") - block.count(b"\r\n")
        self.line -= self._after_return and block.startswith(b"\n")
        self._after_return = block.endswith(b"\r")


def line_at(blocks: Iterable[bytes], offset: int) -> int:
    """The number that an editor shows for the line that starts at ``offset``."""
    counter = LineCounter()
    for block in blocks:
        counter.add(block[:offset])
        offset -= len(block)
        if offset <= 0:
            break
    return counter.line


def line_starts_with_numpy(block: bytes, first: int, shift: int) -> Array:
    """Of the lines that are not blank: ``first`` for one at 0, and else ``shift`` further on."""
    data = np.frombuffer(block, np.uint8)
    controls = np.flatnonzero(data[:-1] <= 13)
    breaks = controls[(data[controls] == 10) | (data[controls] == 13)]
    starts = np.concatenate([[0], breaks + 1])
    opening = data[starts]
    keep = (opening != 10) & (opening != 13)
    for line in np.flatnonzero((opening == 32) | (opening == 9) | (opening == 0xEF)).tolist():
        keep[line] = not _BLANK_LINE.match(block, starts[line])
    kept: Array = starts[keep] + shift
    kept[: int(keep[0])] = first
    return kept


if has_kernel("sources._records._json_kernel"):
    from ._json_kernel import line_starts
else:
    line_starts = line_starts_with_numpy
