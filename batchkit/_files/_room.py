"""Keeping a cache's folder under its limit, at a cost for each entry that does not grow with it.

There is no server. The processes agree through one file, which holds the count of bytes in use and
three locks for each entry: that of its maker, and two pins. Eviction takes the least recently read
first, in this order: unpinned pieces, those pinned as coming, those pinned as in use, indexes.

Listing the folder is slow, so a process remembers the unpinned pieces that it found, and lists it
again only when it has evicted those. Indexes are counted apart, so that this need not list them.
"""

from __future__ import annotations

import collections
import contextlib
import os
import re
import struct
import zlib
from collections.abc import Iterator
from typing import NamedTuple

from batchkit._core._locks import Locks, locks_in

from ._seal import seal_of

FOLDERS = {"piece": "pieces", "index": "indexes"}
COMING, IN_USE = 1, 2  # The locks of the two kinds of pin, counted from that of their entry.
_OURS = re.compile(r"([0-9a-f]{40})\.(piece|seal|index)(\.part)?")
_TOTAL = 0  # The lock of the counts.
_COUNTS = struct.Struct("<qq")  # Of pieces and of indexes. Their CRC-32 follows, and then the mark.
_MARK_AT, _MARK = _COUNTS.size + 4, 8
_FEW = 32  # So few pieces are listed each time, since any of them may have been pinned or let go.


def byte_of(name: str) -> int:
    """The lock of whoever makes an entry. The next two are held by those who pin it."""
    return 2 + 3 * int(name[:15], 16)


class _Found(NamedTuple):
    read_at: int
    size: int
    path: str
    name: str


class Room:
    """One process's view of a folder. Files may change size or name only inside ``counting``."""

    def __init__(self, folder: str, limit: int) -> None:
        self._folder, self._limit = folder, limit
        self._locks_path = f"{folder}/{FOLDERS['piece']}/batchkit.lock"
        self._used = dict.fromkeys(FOLDERS, 0)
        self._free: collections.deque[_Found] = collections.deque()
        self._free_bytes = self._listed = 0
        self._marked: Locks | None = None

    def __reduce__(self) -> tuple[object, ...]:
        return Room, (self._folder, self._limit)

    def locks(self) -> Locks:
        return locks_in(self._locks_path)

    def mark(self) -> bytes:
        """This is read for each batch, so the file is not looked up each time."""
        if (locks := self._marked) is None or locks.descriptor < 0:  # A fork closes it.
            locks = self._marked = self.locks()
        return os.pread(locks.descriptor, _MARK, _MARK_AT)

    def find_mark_again(self) -> None:
        self._marked = None

    def change_mark(self) -> None:
        if os.path.exists(self._locks_path):  # A folder that was removed is not made for this.
            os.pwrite(self.locks().descriptor, os.urandom(_MARK), _MARK_AT)

    @contextlib.contextmanager
    def counting(self) -> Iterator[None]:
        with (locks := self.locks()).alone(_TOTAL):
            noted = os.pread(locks.descriptor, _MARK_AT, 0)
            # The counts may be off after a crash, and know nothing of copied indexes.
            if locks.is_new or len(noted) < _MARK_AT or noted != _checked(noted[: _COUNTS.size]):
                for kind in FOLDERS:
                    self._list(kind)
                locks.is_new = False
            else:
                self._used = dict(zip(FOLDERS, _COUNTS.unpack_from(noted)))
            try:
                yield
            finally:
                os.pwrite(locks.descriptor, _checked(_COUNTS.pack(*self._used.values())), 0)

    def remove(self, kind: str, path: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            size = os.stat(path).st_size
            os.unlink(path)
            self._used[kind] -= size

    def could_hold(self, size: int) -> bool:
        return _MARK_AT + _MARK + size <= self._limit

    def resize(self, kind: str, descriptor: int, size: int, *, early: bool) -> bool:
        """Give an unfinished entry this size, if room can be made now."""
        own = os.fstat(descriptor).st_size
        if size > own and not (self.could_hold(size) and self._make(size - own, own, early)):
            return False
        os.ftruncate(descriptor, size)
        self._used[kind] += size - own
        return True

    def _lacking(self, more: int) -> int:
        return _MARK_AT + _MARK + sum(self._used.values()) + more - self._limit

    def _make(self, more: int, own: int, early: bool) -> bool:
        # What comes early leaves some room to the pieces that a reader turns out to need first.
        spare = self._limit // 8 if early else 0
        if self._lacking(more + spare) <= 0:
            return True
        # An index costs far more to make again than a piece, so it goes only if there are many.
        if self._used["index"] > self._limit // 2 and self._lacking(more) > 0:
            indexes = self._list("index")
            for entry in indexes[: len(indexes) // 2]:
                self.remove("index", entry.path)
        if self._listed > _FEW and self._evict_free(more, spare, may_be_stale=True):
            return True
        pinned = self._list_free()
        if self._evict_free(more, spare, may_be_stale=False):
            return True
        if early:
            return False
        pinned += self._free
        unfinished = self._used["piece"] - sum(entry.size for entry in pinned)
        if self._lacking(more) > sum(entry.size for entry in pinned) and unfinished > own:
            return False  # The others' entries can go once they are whole.
        for entry in [*self._free, *pinned]:
            if self._lacking(more) > 0:
                self._evict(entry)
        for entry in self._list("index") if self._lacking(more) > 0 else ():
            if self._lacking(more) > 0:
                self.remove("index", entry.path)
        return self._lacking(more) <= 0

    def _evict_free(self, more: int, spare: int, *, may_be_stale: bool) -> bool:
        """Make room from the unpinned pieces, if they would do for ``spare`` bytes more."""
        while self._lacking(more + spare) <= self._free_bytes:
            if self._lacking(more) <= 0:
                return True
            if not self._free:  # A fork came while another thread was counting.
                break
            entry = self._free.popleft()
            self._free_bytes -= entry.size
            if not may_be_stale or (_read_at(entry.path) == entry.read_at and not self._pin(entry)):
                self._evict(entry)
        return False

    def _evict(self, entry: _Found) -> None:
        self.remove("piece", entry.path)
        self.remove("piece", seal_of(entry.path))

    def _pin(self, entry: _Found) -> int:
        locks, byte = self.locks(), byte_of(entry.name)
        return next((pin for pin in (COMING, IN_USE) if locks.is_held(byte + pin)), 0)

    def _list_free(self) -> list[_Found]:
        """Find the unpinned pieces anew, and return the others in the order of their eviction."""
        by_pin: dict[int, list[_Found]] = {0: [], COMING: [], IN_USE: []}
        for entry in (found := self._list("piece")):
            by_pin[self._pin(entry)].append(entry)
        self._free, self._listed = collections.deque(by_pin[0]), len(found)
        self._free_bytes = sum(entry.size for entry in self._free)
        return by_pin[COMING] + by_pin[IN_USE]

    def _list(self, kind: str) -> list[_Found]:
        """Count the entries of a kind, and return the whole ones, least recently read first."""
        os.makedirs(folder := f"{self._folder}/{FOLDERS[kind]}", exist_ok=True)
        files, used = set(os.listdir(folder)), 0
        sizes: collections.Counter[str] = collections.Counter()
        times: dict[str, int] = {}
        for ours in filter(None, map(_OURS.fullmatch, files)):
            name, suffix, unfinished = ours.groups()
            path = f"{folder}/{ours[0]}"
            if unfinished:
                is_waste = not self.locks().is_held(byte_of(name))  # Its writer was killed.
            else:
                is_waste = suffix != "index" and not {f"{name}.piece", f"{name}.seal"} <= files
            with contextlib.suppress(FileNotFoundError):
                if is_waste:
                    os.unlink(path)
                    continue
                status = os.stat(path)
                used += status.st_size
                if not unfinished:
                    sizes[name] += status.st_size
                    if suffix != "piece":
                        times[name] = status.st_mtime_ns
        self._used[kind] = used
        return sorted(_Found(at, sizes[n], f"{folder}/{n}.{kind}", n) for n, at in times.items())


def _read_at(piece: str) -> int:
    try:
        return os.stat(seal_of(piece)).st_mtime_ns
    except FileNotFoundError:
        return 0


def _checked(counts: bytes) -> bytes:
    return counts + zlib.crc32(counts).to_bytes(4, "little")
