"""What one process has mapped of a source's pieces, and which of those views must be given up.

A view shows whatever is written to its file, and ends the process if the file is cut. So the file's
stamp is compared before the view is used: at its first use in each pass, and then many times a
second. An evicted piece is let go of too, since it takes up the disk for as long as it is mapped.
"""

from __future__ import annotations

import collections
import time
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from batchkit._core._per_process import PerProcess
from batchkit._core._tensors import Array

from ._cache import Cache
from ._seal import Stamp

Forget: TypeAlias = Callable[[list[int]], None]

_MOST_MAPPED = 4096  # A process may have about 65,000 mappings.
OFTEN = 0.03  # Seconds within which a second use of an entry is neither checked nor noted.
_guard = PerProcess()


class Views:
    """By the number of the piece. With ``keeps_all``, eviction counts only at the next pass."""

    def __init__(self, cache: Cache | None, count: int, keeps_all: bool) -> None:
        self.keeps_all = keeps_all
        self._cache, self._count = cache, count
        self._mapped: collections.OrderedDict[int, Array] = collections.OrderedDict()
        # The entries of the cache that are mapped for a piece: itself, and what is made of it.
        self._entries: dict[int, dict[str, Stamp]] = {}
        self._dropped: set[int] = set()
        self._due: Array = np.zeros(0)  # When each is checked next. It is 0 until its first check.
        self._noted: dict[int, float] = {}
        self._mark = b""

    def get(self, number: int, name: str | None) -> Array | None:
        """The view of a piece, if it still holds. ``name`` is that of its entry, if it has one."""
        with _guard.lock:
            if number in self._mapped and name is not None and self._cache is not None:
                if self._cache.stamp(name) != self._entries[number][name]:
                    self._drop(number)
                elif self._noted.get(number, 0) < (now := time.monotonic()) - OFTEN:
                    self._noted[number] = now
                    self._cache.touch(name)
            if (memory := self._mapped.get(number)) is None:
                self._drop_evicted()
            else:
                self._mapped.move_to_end(number)
            return memory

    def put(self, number: int, memory: Array | None, entry: tuple[str, Stamp] | None) -> None:
        with _guard.lock:
            if memory is not None:
                self._mapped[number] = memory
            if entry is not None:
                self._entries.setdefault(number, {})[entry[0]] = entry[1]

    def use(self, numbers: Array, forget: Forget) -> None:
        if not (self._entries or self._dropped):
            return
        # No thread gets past this while another is making the owner forget.
        with _guard.lock:
            if self._cache is not None:
                self._check_due(self._cache.mark(), numbers)
            if self._dropped:
                forget(list(self._dropped))
                self._dropped.clear()

    def _check_due(self, mark: bytes, numbers: Array) -> None:
        if mark != self._mark or not len(self._due):
            self._mark, self._due = mark, np.zeros(self._count)
        now = time.monotonic()
        if np.count_nonzero(is_due := self._due.take(numbers) < now):
            for number in set(numbers[is_due].tolist()):
                names = list(self._entries.get(number, ()))
                self._check(number, names, strictly=not self._due[number])
                self._due[number] = now + OFTEN * max(len(names), 1)

    def _check(self, number: int, names: list[str], *, strictly: bool) -> None:
        """An entry that has gone may have been damaged first, which counts only ``strictly``."""
        assert self._cache is not None
        for name in names:
            known, found = self._entries[number][name], self._cache.stamp(name)
            if found != known and (strictly or (found and found[0] == known[0])):
                self._drop(number)
                return
            self._cache.touch(name)
        if number in self._mapped:
            self._mapped.move_to_end(number)

    def _drop(self, number: int) -> None:
        self._mapped.pop(number, None)
        self._entries.pop(number, None)
        self._noted.pop(number, None)
        self._dropped.add(number)

    def _drop_evicted(self) -> None:
        if self.keeps_all:
            return
        while len(self._mapped) >= _MOST_MAPPED:
            self._drop(next(iter(self._mapped)))
        if (cache := self._cache) is None:
            return
        evicted, kept = [], 0
        for number in self._mapped:
            if not all(map(cache.has, list(self._entries.get(number, ()))[:1])):
                evicted.append(number)
            # The cache evicts in about the order in which they were last read.
            elif (kept := kept + 1) == 8:
                break
        for number in evicted:
            self._drop(number)
