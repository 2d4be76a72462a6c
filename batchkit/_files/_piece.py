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

    @property
    def is_exact(self) -> bool:
        return True

    def fill(self, sink: io.RawIOBase) -> None:
        assert isinstance(self.file, RemoteFile)
        for chunk in self.file.chunks(self.start, self.stop):
            sink.write(chunk)
        self.file.check()


class Decoded(NamedTuple):
    """What ``fill`` makes of a file. ``what`` tells it from all else that is made of that file."""

    file: Origin
    what: str
    size: int
    fill: Callable[[io.RawIOBase], object]
    is_exact: bool = True  # Whether ``size`` is more than an estimate.


Piece: TypeAlias = Span | Decoded
