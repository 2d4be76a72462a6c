"""Runs the ``scan`` of a user's format, and checks what it yields.

``scan`` gets the same stream for every file, plain or compressed, local or remote, so a format that
works on one works on all. That is why the stream never goes back, even where it could.
"""

from __future__ import annotations

import io
import math
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, BinaryIO, cast

import numpy as np

from batchkit._core._errors import BatchkitError, SourceError
from batchkit._core._kernels import has_kernel
from batchkit._core._tensors import Array
from batchkit._files import PACKINGS, File, unpacking

from .._other_formats import LFS_POINTER, WEB_PAGE, refuse_other_format
from ._content import Content

if TYPE_CHECKING or not has_kernel("sources._records._cursor_kernel"):
    from . import _cursor as cursor
else:
    from . import _cursor_kernel as cursor

Scan = Callable[[BinaryIO], Iterable[int]]

_UNREAD = 1 << 18  # After this many offsets without a read, the file's end is looked for.
_OFFSETS = "Yield the offset at which each row starts: file.tell() before its first byte is read."


class ScannedFile(Content):
    """``name`` is what errors call ``scan``. Unpacking the file needs neither."""

    what = "records 1"

    def __init__(self, file: File, scan: Scan = lambda file: (), name: str = "") -> None:
        super().__init__(file)
        self._scan, self._name = scan, name

    def scan(self, blocks: Iterator[bytes]) -> Iterator[Array]:
        self._refuse_stand_in(LFS_POINTER)
        raw = _Blocks(self, blocks)
        last, checksum = -1, 0
        starts: list[int] = []
        for last in self._offsets(raw, starts):
            # A download keeps its bytes until it hears where rows start, and cuts only what it has.
            if last <= self.size:
                yield (some := np.fromiter(starts, "<i8", len(starts)))
                checksum = zlib.crc32(some.data, checksum)
                starts.clear()
            elif len(starts) >= _UNREAD and raw.end == math.inf:
                raw.end = sum(map(len, self.blocks()))
            if last >= raw.end:
                break  # `scan` may never end.
        raw.skip_all()
        if last < 0:  # With rows, web pages may be the format.
            self._refuse_stand_in(WEB_PAGE)
        if last >= self.size:
            raise SourceError(
                f"{self._name} yielded {last} for {self.file.path}, which has {self.size} bytes, "
                "so no row starts there.\nYield an offset only once a byte of its row has been "
                "read. If scan does so, the file is cut short."
            )
        yield (some := np.fromiter(starts, "<i8", len(starts)))
        # The same bytes are other rows if they are cut at other places.
        self.checksum |= zlib.crc32(some.data, checksum) << 32

    def _refuse_stand_in(self, mark: bytes) -> None:
        if re.match(mark, self.magic):
            refuse_other_format(self.file.path, self.magic)

    def _offsets(self, raw: _Blocks, starts: list[int]) -> Iterator[int]:
        """Adds each to ``starts``. It yields the last, and any beyond the bytes known till then."""
        last, known, problem = -1, 0, None
        try:
            offsets = iter(self._scan(cast(BinaryIO, _Stream(raw))))
            while True:
                try:
                    unusual = cursor.add_usual(offsets, starts, last, known)
                finally:
                    last = starts[-1] if starts else last
                if not unusual:
                    break
                [given] = unusual
                if type(given) is not int and not isinstance(given, np.integer):
                    problem = f"{given!r:.80}, which is not a whole number"
                    break
                if given <= last:
                    problem = f"{given} after {last}" if last >= 0 else f"{given}"
                    break
                starts.append(last := int(given))
                if last >= known:
                    known = self.size
                    yield last
        except (BatchkitError, MemoryError):
            raise
        except Exception as cause:
            raw.check()
            raise SourceError(
                f"{self._name} failed on {self.file.path}"
                + (f", after the row at byte {last}" if last >= 0 else "")
                + f": {type(cause).__name__}: {cause}\nIf the file is damaged or of another "
                "format, write it again or leave it out of the path."
            ) from cause
        if problem:
            raise SourceError(
                f"For {self.file.path}, {self._name} yielded {problem}.\n"
                f"{_OFFSETS} Each must be larger than the one before."
            )
        yield last

    def _compression(self) -> str | None:
        """A plain file may begin with a number whose bytes are a compression's mark."""
        compression = super()._compression()
        is_named_packed = self.file.path.lower().endswith(PACKINGS[1:])
        if is_named_packed and not compression and self.magic:
            # A format with no header of its own would make rows of a damaged archive.
            refuse_other_format(self.file.path, self.magic)
            raise SourceError(
                f"{self.file.path} is named like a compressed file, but starts with "
                f"{self.magic[:8]!r}.\nIf it is damaged, copy it again. If it is not compressed, "
                "take that ending off its name."
            )
        if compression and not is_named_packed:
            try:
                with self.open() as raw:
                    unpacking(raw, compression).read(1)
            except (BatchkitError, MemoryError):
                raise
            except Exception as error:  # The decompressors' errors have no other base in common.
                return compression if isinstance(error, EOFError) else None
        return compression


class _Blocks:
    """Counts the bytes into its file's ``size`` and ``checksum``."""

    def __init__(self, content: Content, blocks: Iterator[bytes]) -> None:
        self.content = content
        self.end = content.file.size if content.is_plain else math.inf  # Until it is known.
        self._blocks = blocks
        self._error: BaseException | None = None

    def skip_all(self) -> None:
        while self.next():
            pass

    def check(self) -> None:
        """A ``scan`` that catches an error of the file must not make that the file's end."""
        if self._error is not None:
            raise self._error

    def next(self) -> bytes:
        self.check()
        try:
            block = next(self._blocks, b"")
        except BaseException as error:
            self._error = error
            raise
        if not block:
            self.end = self.content.size
        self.content.size += len(block)
        self.content.checksum = zlib.crc32(block, self.content.checksum)
        return block

    def refuse_seek(self, at: int, goal: int) -> None:
        if at < goal:
            self._error = self.content.damaged(f"scan seeks byte {goal} of {at}")
        else:
            self._error = SourceError(
                f"scan seeks back from byte {at} to {goal} of {self.content.file.path}, but a file "
                "is read once, from its start to its end.\nKeep the bytes that you need again."
            )
        self.check()


class _Stream(io.BufferedIOBase):
    def __init__(self, raw: _Blocks) -> None:
        self.name = raw.content.file.path
        for name, method in cursor.methods(raw.next, raw.refuse_seek).items():
            setattr(self, name, method)

    def readable(self) -> bool:
        return True
