"""A piece: the unit in which a file is downloaded or decoded, kept and evicted; and its stores."""

from __future__ import annotations

import io
from collections.abc import Callable
from typing import NamedTuple, Protocol, TypeAlias

from batchkit._core._tensors import Array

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
Fill: TypeAlias = Callable[[io.RawIOBase], object]


class NoRoom(Exception):
    """What is not needed yet would push out something that is."""


class PieceStore(Protocol):
    """Keeps the pieces that cannot be read in place, for all processes: a cache or a spool.

    Whoever first asks for a piece makes it, and the others wait. ``name`` is what ``Storage.name``
    gives for the piece, which callers remember since it takes a hash.
    """

    @property
    def limit(self) -> int | None:
        """The bytes beyond which it evicts pieces. None if it never does."""

    def view(self, name: str, piece: Piece) -> Array:
        """The bytes of a piece, mapped. They outlive its eviction."""

    def read(self, name: str, piece: Piece, starts: list[int], sizes: list[int]) -> list[bytes]:
        """Some spans of a piece."""

    def offer(self, name: str, piece: Piece, fill: Fill) -> None:
        """Keep what ``fill`` writes as a piece that nobody waits for. It may raise ``NoRoom``."""
