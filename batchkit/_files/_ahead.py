"""Fetching pieces before their rows are read, on threads of the loader's process.

The loader numbers the rows that it is going to read, and these numbers are the places. ``expect``
hears which piece each place needs. ``reach`` hears how far the tasks have been sent out and how far
they are done. Between the two a piece is pinned as in use, and some beyond are pinned as coming.

Nothing depends on this. A reader makes a piece that it does not find, and reports any error.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from batchkit._core._errors import Unavailable, log
from batchkit._core._tensors import Array

from ._cache import Cache
from ._piece import NoRoom, Piece
from ._threads import AT_ONCE, FETCHER

_MOST_BYTES = 1 << 30
_MOST_PIECES = 256


@dataclasses.dataclass
class _Wanted:
    """A piece, and the first and the last place that need it."""

    number: int
    first: int
    last: int
    name: str = ""
    unpin: Callable[[], None] | None = None


class Ahead:
    def __init__(
        self, cache: Cache, pieces: Sequence[Piece], sizes: Array, name: Callable[[Piece], str]
    ) -> None:
        self._name = name
        self._cache = cache
        self._pieces = pieces
        self._sizes = sizes
        self._growth = 1.0  # How much larger than its estimate the last piece came out.
        self._lock = threading.Lock()
        self._fetching = self._without_room = 0
        self._is_starting = False
        self._wanted: dict[int, _Wanted] = {}
        self._clear()

    def _clear(self) -> None:
        self._is_stopped = False
        for wanted in list(self._wanted.values()):
            self._let_go(wanted)
        # A wanted piece goes through the first three.
        self._waiting: collections.deque[_Wanted] = collections.deque()
        self._coming: collections.deque[_Wanted] = collections.deque()
        self._in_use: list[_Wanted] = []
        self._absent: collections.deque[_Wanted] = collections.deque()
        self._done = self._sent = 0
        self.next_last = self.next_first = np.inf  # Up to these, `reach` changes nothing.

    def expect(self, numbers: Array, places: Array) -> None:
        distinct, firsts = np.unique(numbers, return_index=True)
        lasts = len(numbers) - 1 - np.unique(numbers[::-1], return_index=True)[1]
        order = firsts.argsort()
        order = order[self._sizes[distinct[order]] > 0]
        ends = places[firsts[order]].tolist(), places[lasts[order]].tolist()
        with self._changing():
            for number, first, last in zip(distinct[order].tolist(), *ends):
                if number in self._wanted:
                    self._wanted[number].last = last
                else:
                    self._wanted[number] = _Wanted(number, first, last)
                    self._waiting.append(self._wanted[number])

    def reach(self, done: int, sent: int) -> None:
        if done > self.next_last or sent > self.next_first:
            with self._changing():
                self._done, self._sent = done, sent

    def stop(self) -> None:
        """This waits for no lock, since the garbage collector may call it on any thread."""
        self._is_stopped = True
        if self._lock.acquire(blocking=False):
            try:
                self._clear()
            finally:
                self._lock.release()

    @contextlib.contextmanager
    def _changing(self) -> Iterator[None]:
        with self._lock:
            if self._is_stopped:
                self._clear()
            yield
            try:
                self._follow()
                self._start_more()
            except (Unavailable, RuntimeError) as error:  # The second if no thread can start.
                log.debug("Fetching ahead has stopped: %s", error)
                self._clear()
        if self._is_stopped:
            self.stop()

    def _follow(self) -> None:
        for queue in (self._coming, self._waiting):
            while queue and queue[0].first < self._sent:
                self._in_use.append(self._pin(queue.popleft(), in_use=True))
        for wanted in self._in_use:
            if wanted.last < self._done:
                self._let_go(wanted)
        self._in_use = [wanted for wanted in self._in_use if wanted.unpin]
        self.next_last = min((wanted.last for wanted in self._in_use), default=np.inf)
        self.next_first = later[0].first if (later := self._coming or self._waiting) else np.inf

    def _start_more(self) -> None:
        size = int(self._sizes[[wanted.number for wanted in self._coming]].sum())
        while self._waiting:
            size += self._sizes.item(self._waiting[0].number)
            if len(self._coming) >= self._most_coming(size * self._growth):
                break
            self._coming.append(self._pin(self._waiting.popleft(), in_use=False))
        # Starting a thread waits for the GIL, so the loader starts one, and that one the next.
        may_start = self._fetching < AT_ONCE and not (self._is_starting or self._without_room)
        if self._absent and may_start:
            threading.Thread(None, self._fetch_absent, FETCHER, daemon=True).start()
            self._fetching, self._is_starting = self._fetching + 1, True

    def _most_coming(self, size: float) -> int:
        """How many pieces may be ahead of the readers, if they take this many bytes together."""
        if size > self._cache.limit // 8:
            return 2
        # A window of ByFile needs several pieces at the same moment, however large they are.
        return AT_ONCE if size > _MOST_BYTES else _MOST_PIECES

    def _pin(self, wanted: _Wanted, *, in_use: bool) -> _Wanted:
        piece, earlier = self._pieces[wanted.number], wanted.unpin
        wanted.name = wanted.name or self._name(piece)
        wanted.unpin = self._cache.pin(wanted.name, in_use=in_use)
        if earlier:
            earlier()
        elif not self._cache.has(wanted.name):
            self._absent.append(wanted)
        return wanted

    def _fetch_absent(self) -> None:
        with self._lock:
            self._is_starting = False
        while True:
            with self._changing():
                if not self._absent or self._without_room:
                    self._fetching -= 1
                    return
                wanted = self._absent.popleft()
            self._fetch(wanted)

    def _fetch(self, wanted: _Wanted) -> None:
        piece, pause = self._pieces[wanted.number], 0.01
        try:
            while wanted.unpin and not self._is_stopped:
                with contextlib.suppress(NoRoom):
                    self._cache.offer(wanted.name, piece, piece.fill)
                    self._growth = max(
                        os.path.getsize(self._cache.path(wanted.name)) / piece.size, 1
                    )
                    break
                with self._changing():
                    self._without_room += 1
                time.sleep(pause := min(2 * pause, 0.5))
                with self._lock:
                    self._without_room -= 1
        except Exception as error:
            log.debug("A piece was not fetched ahead: %s", error)

    def _let_go(self, wanted: _Wanted) -> None:
        self._wanted.pop(wanted.number, None)
        unpin, wanted.unpin = wanted.unpin, None
        if unpin:
            unpin()
