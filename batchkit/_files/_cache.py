"""A folder of pieces and indexes under a limit in bytes, shared by the processes of a machine.

An entry is written under its lock and a temporary name, and renamed when it is whole. Room for it
is taken beforehand, so the folder is never over its limit, and a writer may be killed at any
moment. An index holds its own checksum, and a piece has a seal. What fails its check is made again,
so nothing needs to be flushed to the disk.
"""

from __future__ import annotations

import contextlib
import io
import os
import struct
import time
import zlib
from collections.abc import Callable, Iterator
from typing import Any

from batchkit._core._errors import Unavailable, log
from batchkit._core._new_pass import listeners
from batchkit._core._tensors import Array

from ._file import map_file, read_at, unreadable
from ._piece import Fill, NoRoom, Piece
from ._room import COMING, FOLDERS, IN_USE, Room, byte_of
from ._seal import SEAL_SIZE, Stamp, first_checksum, is_sound, seal_of, stamp, write_seal

_PATIENCE = 600  # Seconds to wait for room that only unfinished entries take up.
_MOST_KNOWN = 4096  # Stamps that a process remembers. For the rest it reads the seals.
_EARLIER = 2 * 10**9  # Nanoseconds, and the longest tick of any file system's clock.
# An index is this mark, a CRC-32 of the rest, and what its source made of the file.
_INDEX = struct.Struct("<16sI")
_MARK = b"batchkit index 1"


class Cache:
    """Unlike a ``Spool``, it outlasts the program. ``advice`` tells a user how to move it."""

    def __init__(self, folder: str, limit: int, advice: str) -> None:
        self.folder = folder
        self.limit = limit
        self.room = Room(folder, limit)
        self._advice = advice
        self._since = time.time_ns()
        self._sound: dict[str, Stamp] = {}
        listeners[id(self)] = self

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_sound": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        listeners[id(self)] = self

    def begin_pass(self) -> None:
        with contextlib.suppress(OSError):
            self.room.change_mark()

    def mark(self) -> bytes:
        """This changes in all processes when a loader begins a pass."""
        try:
            return self.room.mark()
        except OSError:
            return b""

    def could_hold(self, size: int) -> bool:
        """Whether a piece of this size would fit if there were nothing else."""
        return self.room.could_hold(size + SEAL_SIZE)

    def path(self, name: str, kind: str = "piece") -> str:
        return f"{self.folder}/{FOLDERS[kind]}/{name}.{kind}"

    def stamped_view(self, name: str, piece: Piece) -> tuple[Array, Stamp]:
        """The bytes of a piece, mapped. They outlive its eviction."""
        descriptor = self.fetch(name, piece)
        found = stamp(os.fstat(descriptor))
        self.room.find_mark_again()  # The folder may have been removed and made anew.
        return map_file(descriptor, piece.file), found

    def read(self, name: str, piece: Piece, starts: list[int], sizes: list[int]) -> list[bytes]:
        descriptor = self.fetch(name, piece)
        try:
            return read_at(descriptor, starts, sizes)
        except OSError as cause:
            raise unreadable(self.path(name), cause) from cause
        finally:
            os.close(descriptor)

    def offer(self, name: str, piece: Piece, fill: Fill) -> None:
        """Keep what ``fill`` writes as a piece that nobody waits for. It may raise ``NoRoom``."""
        with self.making(name):
            if not self.has(name):
                os.close(self.write(name, piece.size, fill, early=True))

    def has(self, name: str) -> bool:
        path = self.path(name)
        return os.access(path, os.F_OK) and os.access(seal_of(path), os.F_OK)

    def stamp(self, name: str) -> Stamp | None:
        try:
            return stamp(os.stat(self.path(name)))
        except OSError:
            return None

    def touch(self, name: str) -> None:
        try:  # noqa: SIM105 (`suppress` would double the cost.)
            os.utime(f"{self.folder}/pieces/{name}.seal")
        except OSError:  # A cache that cannot be written to is still read.
            pass

    def index(self, name: str, make: Callable[[], bytes]) -> bytes:
        """What ``make`` gives, or gave under this name in any earlier run."""
        if (found := self._stored_index(name, warns=False)) is not None:
            return found
        with self.making(name):
            if (found := self._stored_index(name, warns=True)) is not None:
                return found
            made = make()
            data = _INDEX.pack(_MARK, zlib.crc32(made)) + made
            if len(data) <= self.limit // 2:
                os.close(self.write(name, len(data), lambda sink: sink.write(data), kind="index"))
        return made

    def _stored_index(self, name: str, *, warns: bool) -> bytes | None:
        path, header, data = self.path(name, "index"), b"", b""
        if (descriptor := self._open(path)) is None:
            return None
        with contextlib.suppress(OSError), open(descriptor, "rb") as stream:
            header, data = stream.read(_INDEX.size), stream.read()
            os.utime(descriptor)
        if header == _INDEX.pack(_MARK, zlib.crc32(data)):
            return data
        if warns:
            log.warning("The index %s is damaged, and is made again.", path)
        return None

    def _open(self, path: str) -> int | None:
        try:
            return os.open(path, os.O_RDONLY)
        except FileNotFoundError:
            return None
        except OSError as cause:
            raise self._failure(cause) from cause

    def _sound_piece(self, name: str, *, warns: bool) -> int | None:
        """A descriptor of a piece, which now counts as read. None if it is absent or damaged."""
        if (descriptor := self._open(path := self.path(name))) is None:
            return None
        if (now := stamp(os.fstat(descriptor))) != self._sound.get(name):
            if not is_sound(path, name, descriptor, now, self._since):
                os.close(descriptor)
                if warns and self.has(name):
                    log.warning("The piece %s is damaged, and is made again.", path)
                return None
            if len(self._sound) >= _MOST_KNOWN:
                self._sound.clear()
            self._sound[name] = now
        self.touch(name)
        return descriptor

    def fetch(self, name: str, piece: Piece) -> int:
        """A descriptor of a piece's entry, which is made unless some process has done so."""
        descriptor = self._sound_piece(name, warns=False)
        if descriptor is None:
            with self.making(name):
                descriptor = self._sound_piece(name, warns=True)
                if descriptor is None:
                    descriptor = self.write(name, piece.size, piece.fill)
        return descriptor

    @contextlib.contextmanager
    def making(self, name: str) -> Iterator[None]:
        """Inside, nobody else makes this entry."""
        with contextlib.ExitStack() as stack:
            with self.errors():
                stack.enter_context(self.room.locks().alone(byte_of(name)))
            yield

    def write(
        self, name: str, size: int, fill: Fill, *, kind: str = "piece", early: bool = False
    ) -> int:
        """Make an entry of about ``size`` bytes, inside ``making``, and return a descriptor of it.

        An ``early`` entry is one that nobody waits for. It raises ``NoRoom`` rather than evict
        what is pinned.
        """
        path = self.path(name, kind)
        part = f"{path}.part"
        with self.errors(), self.room.counting():
            os.makedirs(os.path.dirname(path), exist_ok=True)
            for old in (path, part, seal_of(path)):
                self.room.remove(kind, old)
            descriptor = os.open(part, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666)
        try:
            # With no estimate of its size, an early entry is still early as it grows.
            sink = _Sink(self, kind, name, descriptor, early=early and not size)
            if early and not self.could_hold(size):
                raise NoRoom
            sink.resize(size if self.could_hold(size) else self.limit // 2, early=early)
            fill(sink)
            sink.resize(sink.tell(), early=False)
            with self.errors(), self.room.counting():
                if kind == "piece":
                    os.ftruncate(descriptor, sink.tell())  # The rest of its room is the seal's.
                    # Else a write within the same tick of the clock would leave its stamp as it is.
                    os.utime(descriptor, ns=(now := time.time_ns(), now - _EARLIER))
                os.rename(part, path)
                if kind == "piece":
                    write_seal(path, sink.checksum, stamp(os.fstat(descriptor)), os.O_CREAT)
        except BaseException:
            os.close(descriptor)
            with contextlib.suppress(OSError), self.room.counting():
                for unfinished in (path, part, seal_of(path)):
                    self.room.remove(kind, unfinished)
            raise
        return descriptor

    def pin(self, name: str, *, in_use: bool = False) -> Callable[[], None]:
        """Evict this entry only as a last resort, until the returned function is called.

        An entry is ``in_use`` if its reading has begun. Until then it is still to come.
        """
        byte = byte_of(name) + (IN_USE if in_use else COMING)
        with self.errors():
            locks = self.room.locks()
            locks.share(byte)
        return lambda: locks.release(byte)

    @contextlib.contextmanager
    def errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as cause:
            raise self._failure(cause) from cause

    def _failure(self, cause: OSError) -> Unavailable:
        return Unavailable(
            f"The cache in {self.folder} cannot be used: {cause.strerror}.\n{self._advice}"
        )


class _Sink(io.RawIOBase):
    """An unfinished entry, which takes more room if it outgrows what it has."""

    def __init__(self, cache: Cache, kind: str, name: str, descriptor: int, *, early: bool) -> None:
        self.checksum = first_checksum(name)
        self._cache, self._kind, self._descriptor = cache, kind, descriptor
        self._early = early
        self._size, self._room = 0, -1

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._size

    def reserve(self, size: int) -> None:
        """Correct the estimate before writing. Waiting with no room held, it blocks nobody."""
        if size > self._room:
            self.resize(0, early=False)
        self.resize(size, early=False)

    def resize(self, size: int, *, early: bool) -> None:
        """Take room for this many bytes and their seal, once there is any."""
        cache, deadline = self._cache, time.monotonic() + _PATIENCE
        whole = size + SEAL_SIZE * (self._kind == "piece")
        while size != self._room:
            with cache.errors(), cache.room.counting():
                if cache.room.resize(self._kind, self._descriptor, whole, early=early):
                    self._room = size
                    return
            if early:
                raise NoRoom
            if not cache.room.could_hold(whole) or time.monotonic() > deadline:
                raise Unavailable(
                    f"A piece of at least {size} bytes finds no room in {cache.folder}, whose "
                    f"cache_limit is {cache.limit}.\nRaise the limit to several times that size."
                )
            time.sleep(0.05)

    def write(self, data: Any) -> int:
        view = memoryview(data).cast("B")
        end = self._size + len(view)
        if end > self._room:
            self.resize(max(end, min(end + end // 8, self._cache.limit // 2)), early=self._early)
        with self._cache.errors():
            while self._size < end:
                self._size += os.pwrite(self._descriptor, view[self._size - end :], self._size)
        self.checksum = zlib.crc32(view, self.checksum)
        return len(view)
