"""Fetching pieces before their rows are read, on threads of the loader's process.

The readers are in other processes, and report nothing. But reading a piece marks its entry in the
cache, so the first piece that is still unmarked shows how far they have come.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import os
import threading
import time
from collections.abc import Callable, Sequence

import numpy as np

from batchkit._core._errors import log
from batchkit._core._tensors import Array

from ._cache import Cache
from ._piece import NoRoom, Piece
from ._threads import AT_ONCE, FETCHER

_MOST_BYTES = 1 << 30
_MOST_PIECES = 256
_LINGER = 10.0  # Seconds for which pieces stay pinned once no other is to come.
_TICK = 0.05  # File times may lag behind the clock by some of this.


@dataclasses.dataclass
class _Wanted:
    """A piece, and the places of its first and last row among all that were announced."""

    number: int
    first: int
    last: int
    since: float
    name: str = ""
    is_fetching: bool = False
    unpin: Callable[[], None] | None = None


class Ahead:
    def __init__(self, cache: Cache, pieces: Sequence[Piece], sizes: Array) -> None:
        self.pid = os.getpid()
        self._cache = cache
        self._pieces = pieces
        self._sizes = sizes
        self._growth = 1.0  # How much larger than its estimate the last piece came out.
        self._changed = threading.Condition()
        self._wanted: dict[int, _Wanted] = {}
        # A wanted piece goes through these three.
        self._waiting: collections.deque[_Wanted] = collections.deque()
        self._unread: collections.deque[_Wanted] = collections.deque()
        self._being_read: list[_Wanted] = []
        self._announced = 0
        self._runs: collections.deque[int] = collections.deque([0], maxlen=4)
        self._reached = 0
        self._fetching = self._without_room = 0
        self._is_watching = self._is_stopped = False

    def expect(self, numbers: Array) -> None:
        if not len(numbers):
            return self.stop()
        distinct, firsts = np.unique(numbers, return_index=True)
        lasts = len(numbers) - 1 - np.unique(numbers[::-1], return_index=True)[1]
        order = firsts.argsort()
        order = order[self._sizes[distinct[order]] > 0]
        now = time.time() - _TICK
        with self._changed:
            if self._is_stopped:
                self._clear()
            places = [(ends[order] + self._announced).tolist() for ends in (firsts, lasts)]
            for number, first, last in zip(distinct[order].tolist(), *places):
                if number in self._wanted:
                    self._wanted[number].last = last
                else:
                    self._wanted[number] = _Wanted(number, first, last, now)
                    self._waiting.append(self._wanted[number])
            self._runs.append(self._announced)
            self._announced += len(numbers)
            if not self._is_watching:
                threading.Thread(target=self._watch, name="batchkit-ahead", daemon=True).start()
                self._is_watching = True
            self._changed.notify_all()

    def stop(self) -> None:
        """This takes no lock, since the garbage collector may call it on any thread."""
        self._is_stopped = True

    def _clear(self) -> None:
        self._is_stopped = False
        for wanted in list(self._wanted.values()):
            self._let_go(wanted)
        self._waiting.clear()
        self._unread.clear()
        self._being_read = []

    def _watch(self) -> None:
        moved, announced = time.monotonic(), -1
        with self._changed:
            try:
                while self._wanted and not self._is_stopped:
                    if self._follow() | self._start_more() or announced != self._announced:
                        moved, announced = time.monotonic(), self._announced
                        continue  # Quick readers may have passed the pieces that were just pinned.
                    idle = time.monotonic() - moved
                    if idle > _LINGER and not (self._waiting or self._unread):
                        break
                    self._changed.wait(min(max(idle / 4, 0.005 if self._waiting else 0.05), 0.5))
            except Exception as error:  # The readers will meet it too, and report it.
                log.debug("Fetching ahead has stopped: %s", error)
            finally:
                self._clear()
                self._is_watching = False

    def _follow(self) -> bool:
        """Note how far the reading has come, and unpin what has passed."""
        before = self._reached, len(self._unread)
        # The loader announces a run only when it has come to the one before.
        self._reached = max(self._reached, self._runs[0])
        for _ in range(self._count_read()):
            self._being_read.append(wanted := self._unread.popleft())
            self._reached = max(self._reached, wanted.first)
            unpin, wanted.unpin = wanted.unpin, self._cache.pin(wanted.name, in_use=True)
            if unpin:
                unpin()
        if before == (self._reached, len(self._unread)):
            return False
        for wanted in self._being_read:
            if wanted.last < self._reached:
                self._let_go(wanted)
        self._being_read = [wanted for wanted in self._being_read if wanted.unpin]
        return True

    def _count_read(self) -> int:
        """How many of the unread pieces the readers have come to since the last look."""
        count = 0
        for at, wanted in enumerate(self._unread, 1):
            try:
                if wanted.first >= self._reached and (
                    os.stat(self._cache.path(wanted.name)).st_mtime < wanted.since
                ):
                    break
                count = at
            except FileNotFoundError:
                # One that failed or was evicted is left to its reader. Taking it for read would
                # unpin the pieces that are being read, in favour of ever later ones.
                if wanted.is_fetching:
                    break
        return count

    def _start_more(self) -> bool:
        started = False
        unread = int(self._sizes[[wanted.number for wanted in self._unread]].sum())
        while self._waiting and self._fetching < AT_ONCE and not self._without_room:
            wanted = self._waiting[0]
            unread += self._sizes.item(wanted.number)
            if len(self._unread) >= self._most_unread(unread * self._growth):
                break
            self._waiting.popleft()
            if wanted.last < self._reached:
                self._let_go(wanted)
                continue
            piece = self._pieces[wanted.number]
            wanted.name = piece.file.entry(piece.what)
            wanted.unpin = self._cache.pin(wanted.name)
            self._unread.append(wanted)
            started = True
            if not os.path.exists(self._cache.path(wanted.name)):
                threading.Thread(None, self._fetch, FETCHER, [wanted], daemon=True).start()
                wanted.is_fetching = True
                self._fetching += 1
        return started

    def _most_unread(self, size: float) -> int:
        """How many pieces may be ahead of the readers, if they take this many bytes together."""
        if size > self._cache.limit // 8:
            return 2
        # A window of ByFile needs several pieces at the same moment, however large they are.
        return AT_ONCE if size > _MOST_BYTES else _MOST_PIECES

    def _fetch(self, wanted: _Wanted) -> None:
        cache, piece, pause = self._cache, self._pieces[wanted.number], 0.01
        try:
            while wanted.unpin and not self._is_stopped:
                with contextlib.suppress(NoRoom), cache.making(wanted.name):
                    if not os.path.exists(cache.path(wanted.name)):
                        descriptor = cache.write(wanted.name, piece.size, piece.fill, early=True)
                        self._growth = max(os.fstat(descriptor).st_size / piece.size, 1)
                        os.close(descriptor)
                    break
                with self._changed:
                    self._without_room += 1
                time.sleep(pause := min(2 * pause, 0.5))
                with self._changed:
                    self._without_room -= 1
        except Exception as error:  # Its reader will try again, and report it.
            log.debug("A piece was not fetched ahead: %s", error)
        finally:
            with self._changed:
                wanted.is_fetching = False
                self._fetching -= 1
                self._changed.notify_all()

    def _let_go(self, wanted: _Wanted) -> None:
        self._wanted.pop(wanted.number, None)
        unpin, wanted.unpin = wanted.unpin, None
        if unpin:
            unpin()
