"""A piece: the unit in which a file is downloaded or decoded, kept and evicted."""

from __future__ import annotations

import io
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from ._file import File, Origin
from ._remote import RemoteFile

SPAN = 1 << 25  # Orders and states depend on this.


class Span(NamedTuple):
    """Some bytes of a file, as they are."""

    file: File
    start: int
    stop: int

    @property
    def size(self) -> int:
        return self.stop - self.start

    @property
    def what(self) -> str:
        return f"bytes {self.start} {self.stop}"

    def fill(self, sink: io.RawIOBase) -> None:
        assert isinstance(self.file, RemoteFile)
        for chunk in self.file.chunks(self.start, self.stop):
            sink.write(chunk)


class Decoded(NamedTuple):
    """What ``fill`` makes of a file. ``what`` tells it from all else that is made of that file."""

    file: Origin
    what: str
    size: int  # This may be an estimate.
    fill: Callable[[io.RawIOBase], object]


Piece: TypeAlias = Span | Decoded
Fill: TypeAlias = Callable[[io.RawIOBase], object]


class NoRoom(Exception):
    """What is not needed yet would push out something that is."""
