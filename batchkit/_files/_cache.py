"""A folder of pieces and indexes under a limit in bytes, shared by the processes of a machine.

An entry is written under its lock and a temporary name, and renamed when it is whole. Room for it
is taken beforehand, so the folder is never over its limit, and a writer may be killed at any
moment. The modification time of an entry says when it was last read.

There is no server. The processes agree through one file, which holds the count of bytes in use and
three locks for each entry: that of its maker, and two pins. Eviction takes the least recently read
first, in this order: unpinned entries, those pinned as coming, those pinned as in use, indexes.
"""

from __future__ import annotations

import contextlib
import io
import os
import re
import struct
import time
import zlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from batchkit._core._errors import Unavailable, log
from batchkit._core._locks import Locks, locks_in
from batchkit._core._tensors import Array

from ._file import map_file, read_at, unreadable
from ._piece import Fill, NoRoom, Piece

_FOLDERS = {"piece": "pieces", "index": "indexes"}
_OURS = re.compile(r"([0-9a-f]{40})\.(piece|index)(\.part)?")
_TOTAL = 0  # The lock of the count of bytes in use, which is kept in the file of the locks.
_COUNT = 8  # The bytes that the count takes.
_COMING, _IN_USE = 1, 2  # The locks of the two kinds of pin, counted from that of their entry.
_PATIENCE = 600  # Seconds to wait for room that only unfinished entries take up.
# An index is this mark, a CRC-32 of the rest, and what its source made of the file.
_INDEX = struct.Struct("<16sI")
_MARK = b"batchkit index 1"


class _Found(NamedTuple):
    read_at: float
    size: int
    path: str
    name: str


class Cache:
    """A ``PieceStore`` that outlasts the program."""

    def __init__(self, folder: str, limit: int) -> None:
        self.folder = folder
        self.limit = limit

    def path(self, name: str, kind: str = "piece") -> str:
        return f"{self.folder}/{_FOLDERS[kind]}/{name}.{kind}"

    def view(self, name: str, piece: Piece) -> Array:
        return map_file(self.fetch(name, piece), piece.file)

    def read(self, name: str, piece: Piece, starts: list[int], sizes: list[int]) -> list[bytes]:
        descriptor = self.fetch(name, piece)
        try:
            return read_at(descriptor, starts, sizes)
        except OSError as cause:
            raise unreadable(self.path(name), cause) from cause
        finally:
            os.close(descriptor)

    def offer(self, name: str, piece: Piece, fill: Fill) -> None:
        with self.making(name):
            if not self.has(name):
                os.close(self.write(name, piece.size, fill, early=True))

    def has(self, name: str) -> bool:
        return os.path.exists(self.path(name))

    def touch(self, name: str) -> None:
        with contextlib.suppress(OSError):  # A mapping outlives an evicted entry.
            os.utime(self.path(name))

    def index(self, name: str, make: Callable[[], bytes]) -> bytes:
        """What ``make`` gives, or gave under this name in any earlier run."""
        if (found := self._stored_index(name)) is not None:
            return found
        with self.making(name):
            if (found := self._stored_index(name)) is not None:
                return found
            made = make()
            data = _INDEX.pack(_MARK, zlib.crc32(made)) + made
            if len(data) <= self.limit // 2:
                os.close(self.write(name, len(data), lambda sink: sink.write(data), kind="index"))
        return made

    def _stored_index(self, name: str) -> bytes | None:
        descriptor = self._open(name, None, "index")
        if descriptor is None:
            return None
        with self.errors(), open(descriptor, "rb") as stream:
            header, data = stream.read(_INDEX.size), stream.read()
        if header != _INDEX.pack(_MARK, zlib.crc32(data)):
            log.warning("The index %s is damaged, and is made again.", self.path(name, "index"))
            return None
        return data

    def _open(self, name: str, size: int | None, kind: str = "piece") -> int | None:
        """A descriptor of an entry, which now counts as read. None if it is absent or damaged."""
        try:
            descriptor = os.open(self.path(name, kind), os.O_RDONLY)
        except FileNotFoundError:
            return None
        except OSError as cause:
            raise self._failure(cause) from cause
        if size is not None and os.fstat(descriptor).st_size != size:
            os.close(descriptor)
            return None
        with contextlib.suppress(OSError):  # A cache that cannot be written to is still read.
            os.utime(descriptor)
        return descriptor

    def fetch(self, name: str, piece: Piece) -> int:
        """A descriptor of a piece's entry, which is made unless some process has done so."""
        size = piece.size if piece.is_exact else None
        descriptor = self._open(name, size)
        if descriptor is None:
            with self.making(name):
                descriptor = self._open(name, size)
                if descriptor is None:
                    descriptor = self.write(name, piece.size, piece.fill)
        return descriptor

    @contextlib.contextmanager
    def making(self, name: str) -> Iterator[None]:
        """Inside, nobody else makes this entry."""
        with contextlib.ExitStack() as stack:
            with self.errors():
                stack.enter_context(self._locks().alone(_byte(name)))
            yield

    def write(
        self,
        name: str,
        size: int,
        fill: Fill,
        *,
        kind: str = "piece",
        early: bool = False,
    ) -> int:
        """Make an entry of about ``size`` bytes, inside ``making``, and return a descriptor of it.

        An ``early`` entry is one that nobody waits for. It raises ``NoRoom`` rather than evict
        what is pinned.
        """
        path = self.path(name, kind)
        with self.errors():
            os.makedirs(os.path.dirname(path), exist_ok=True)
            self._remove(path, f"{path}.part")
            descriptor = os.open(f"{path}.part", os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666)
        try:
            # With no estimate of its size, an early entry is still early as it grows.
            sink = _Sink(self, descriptor, early=early and not size)
            self.resize(descriptor, min(size, self.limit), early=early)
            fill(sink)
            with self.errors():
                self.resize(descriptor, sink.tell(), early=False)
                os.fsync(descriptor)  # Or a power cut could leave zeros under the final name.
                with self._locks().alone(_TOTAL):
                    os.rename(f"{path}.part", path)
        except BaseException:
            os.close(descriptor)
            with contextlib.suppress(OSError):
                self._remove(f"{path}.part")
            raise
        return descriptor

    def pin(self, name: str, *, in_use: bool = False) -> Callable[[], None]:
        """Evict this entry only as a last resort, until the returned function is called.

        An entry is ``in_use`` if its reading has begun. Until then it is still to come.
        """
        byte = _byte(name) + (_IN_USE if in_use else _COMING)
        with self.errors():
            locks = self._locks()
            locks.share(byte)
        return lambda: locks.release(byte)

    def resize(self, descriptor: int, size: int, *, early: bool) -> None:
        """Give an unfinished entry this size, once there is room."""
        deadline = time.monotonic() + _PATIENCE
        with self.errors():
            more = size - os.fstat(descriptor).st_size
            while more:
                with (locks := self._locks()).alone(_TOTAL):
                    used = (
                        self._used(locks, more, size - more, early) if size <= self.limit else None
                    )
                    if used is not None:
                        _note(locks, used + max(more, 0))
                        os.ftruncate(descriptor, size)
                        _note(locks, used + more)
                        return
                if early:
                    raise NoRoom
                if size > self.limit or time.monotonic() > deadline:
                    raise Unavailable(
                        f"A piece of at least {size} bytes finds no room in {self.folder}, whose "
                        f"cache_limit is {self.limit}.\nRaise the limit to several times that size."
                    )
                time.sleep(0.05)

    @contextlib.contextmanager
    def errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as cause:
            raise self._failure(cause) from cause

    def _failure(self, cause: OSError) -> Unavailable:
        return Unavailable(
            f"The cache in {self.folder} cannot be used: {cause.strerror}.\nSet cache_dir to a "
            f"folder on a local disk with room for cache_limit, which is {self.limit} bytes, or "
            "lower that limit."
        )

    def _locks(self) -> Locks:
        return locks_in(f"{self.folder}/{_FOLDERS['piece']}/batchkit.lock")

    def _remove(self, *paths: str) -> None:
        for path in filter(os.path.exists, paths):
            with (locks := self._locks()).alone(_TOTAL), contextlib.suppress(FileNotFoundError):
                size = os.stat(path).st_size
                os.unlink(path)
                _note(locks, _noted(locks) - size)

    def _used(self, locks: Locks, more: int, own: int, early: bool) -> int | None:
        """The bytes in use after making room for ``more`` than ``own``, if that can be done."""
        # What comes early leaves some room to the pieces that a reader turns out to need first.
        spare = self.limit // 8 if early else 0
        # The count errs on the high side after a crash, and knows nothing of copied indexes.
        if more < 0 or (not locks.is_new and _noted(locks) + more + spare <= self.limit):
            return _noted(locks)
        pieces, indexes, used = self._look(locks)
        locks.is_new = False
        _note(locks, used)
        # An index costs far more to make again than a piece, so it goes only if there are many.
        old_indexes = len(indexes) // 2 * (sum(entry.size for entry in indexes) > self.limit // 2)
        # Looking at a large folder is slow, so it makes room for a number of entries at once.
        wanted = used + more - self.limit + (self.limit // 64 if len(pieces) > 1024 else 0)
        free: list[_Found] = []
        pinned: list[_Found] = []
        in_use: list[_Found] = []
        found = 0
        for entry in indexes[:old_indexes] + pieces:
            if found >= wanted + spare:
                break
            if locks.is_held(_byte(entry.name) + _COMING):
                pinned.append(entry)
            elif locks.is_held(_byte(entry.name) + _IN_USE):
                in_use.append(entry)
            else:
                free.append(entry)
                found += entry.size
        if early and used + more + spare - found > self.limit:
            return None
        going = sum(entry.size for entry in indexes[:old_indexes] + pieces)
        unfinished = used - _COUNT - sum(entry.size for entry in indexes + pieces)
        if used + more - going > self.limit and unfinished > own:
            return None  # The others' entries can go once they are whole.
        for number, entry in enumerate([*free, *pinned, *in_use, *indexes[old_indexes:]]):
            if used + more <= self.limit and (wanted <= 0 or number >= len(free)):
                break
            with contextlib.suppress(FileNotFoundError):
                os.unlink(entry.path)
            used, wanted = used - entry.size, wanted - entry.size
        _note(locks, used)
        return used if used + more <= self.limit else None

    def _look(self, locks: Locks) -> tuple[list[_Found], list[_Found], int]:
        """The pieces and the indexes, least recently read first, and all the bytes in use."""
        found: dict[str, list[_Found]] = {kind: [] for kind in _FOLDERS}
        used = _COUNT
        for folder in _FOLDERS.values():
            os.makedirs(f"{self.folder}/{folder}", exist_ok=True)
            for file in os.listdir(f"{self.folder}/{folder}"):
                if not (ours := _OURS.fullmatch(file)):
                    continue
                name, kind, unfinished = ours.groups()
                path = f"{self.folder}/{folder}/{file}"
                with contextlib.suppress(FileNotFoundError):
                    status = os.stat(path)
                    # A writer takes room before it writes, so an empty file may be a new one.
                    if unfinished and status.st_size and not locks.is_held(_byte(name)):
                        os.unlink(path)  # Its writer was killed.
                        continue
                    used += status.st_size
                    if not unfinished:
                        found[kind].append(_Found(status.st_mtime, status.st_size, path, name))
        return sorted(found["piece"]), sorted(found["index"]), used


class _Sink(io.RawIOBase):
    """An unfinished entry, which takes more room if it outgrows what it has."""

    def __init__(self, cache: Cache, descriptor: int, *, early: bool) -> None:
        self._cache = cache
        self._descriptor = descriptor
        self._early = early
        self._size = 0

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._size

    def reserve(self, size: int) -> None:
        """Correct the estimate before writing. Waiting with no room held, it blocks nobody."""
        if size > os.fstat(self._descriptor).st_size:
            self._cache.resize(self._descriptor, 0, early=False)
        self._cache.resize(self._descriptor, size, early=False)

    def write(self, data: Any) -> int:
        view = memoryview(data).cast("B")
        end = self._size + len(view)
        with self._cache.errors():
            if end > os.fstat(self._descriptor).st_size:
                room = max(end, min(end + end // 8, self._cache.limit // 2))
                self._cache.resize(self._descriptor, room, early=self._early)
            while self._size < end:
                self._size += os.pwrite(self._descriptor, view[self._size - end :], self._size)
        return len(view)


def _noted(locks: Locks) -> int:
    return int.from_bytes(os.pread(locks.descriptor, _COUNT, 0), "little")


def _note(locks: Locks, used: int) -> None:
    os.pwrite(locks.descriptor, max(used, 0).to_bytes(_COUNT, "little"), 0)


def _byte(name: str) -> int:
    """The lock of whoever makes an entry. The next two are held by those who pin it."""
    return 2 + 3 * int(name[:15], 16)
