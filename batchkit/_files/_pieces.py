"""The pieces of a source's files: read in place where that can be, and else from a copy.

A span of a local file is read where it lies. Every other piece is made into a ``PieceStore`` by
whichever process first wants it, so a read is right even if nothing was fetched ahead. A process
keeps the pieces that it has mapped, and must notice their eviction, or the disk would not be freed.
"""

from __future__ import annotations

import collections
import contextlib
import os
import time
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from batchkit._core._errors import SourceError
from batchkit._core._tensors import Array

from ._ahead import Ahead
from ._cache import Cache
from ._file import File, LocalFile, Origin, map_file, unreadable
from ._piece import Piece, Span
from ._storage import Storage
from ._threads import each

_MOST_MAPPED = 4096  # A process may have about 65,000 mappings.
_OFTEN = 0.03  # Seconds within which a second use of a piece is not noted.


class Pieces:
    """Pieces by number. ``stored`` has the bytes that each takes of the cache's ``limit``."""

    def __init__(self, storage: Storage, pieces: Sequence[Piece]) -> None:
        self._pieces = pieces
        in_place = [type(piece) is Span and not piece.file.is_remote for piece in pieces]
        self._stores = [
            None if own else storage.store_for(p.file) for p, own in zip(pieces, in_place)
        ]
        self._cache = next((store for store in self._stores if isinstance(store, Cache)), None)
        self.limit = self._cache.limit if self._cache else None
        self.folder = self._cache.folder if self._cache else None
        self.stored: Array = np.array(
            [p.size * isinstance(store, Cache) for p, store in zip(pieces, self._stores)], np.int64
        )
        self.is_remote = any(piece.file.is_remote for piece in pieces)
        # The spans of one local file are read together, through the first of them.
        firsts: dict[File, int] = {}
        self._together = np.arange(len(pieces))
        self._shift = np.zeros(len(pieces), np.int64)
        for number, piece in enumerate(pieces):
            if isinstance(piece, Span) and in_place[number]:
                self._together[number] = firsts.setdefault(piece.file, number)
                self._shift[number] = piece.start
        self._refuse_small_limit()
        self._own = _Own()

    def __len__(self) -> int:
        return len(self._pieces)

    def read(self, number: int, starts: Sequence[int], stops: Sequence[int]) -> list[bytes]:
        """Some spans of one piece."""
        shift = self._shift.item(number)
        sizes = [stop - start for start, stop in zip(starts, stops)]
        return self._read(number, [start + shift for start in starts], sizes)

    def gather(self, numbers: Array, starts: Array, stops: Array) -> list[bytes]:
        """For each piece in ``numbers``, its bytes from a start to a stop."""
        if not len(numbers):
            return []
        groups, sizes = self._together[numbers], stops - starts
        starts = starts + self._shift[numbers]
        if (groups == groups[0]).all():
            return self._read(groups.item(0), starts.tolist(), sizes.tolist())
        order = groups.argsort(kind="stable")
        groups, at, size = groups[order], starts[order].tolist(), sizes[order].tolist()
        edges = [0, *(np.flatnonzero(groups[1:] != groups[:-1]) + 1).tolist(), len(order)]
        wanted = groups[edges[:-1]].tolist()
        self.need(wanted)
        parts: list[bytes] = []
        for number, first, last in zip(wanted, edges, edges[1:]):
            parts += self._read(number, at[first:last], size[first:last])
        return list(map(parts.__getitem__, order.argsort().tolist()))

    def view(self, number: int) -> Array:
        """The bytes of a piece, mapped. Asking again checks the file, and notes the use."""
        piece, store = self._pieces[number], self._stores[number]
        if not piece.file.is_remote:
            piece.file.check()
        if store and store.limit is None:
            return store.view(self._name(number), piece)
        mapped = self._own.mapped
        key = self._together.item(number)
        memory = mapped.pop(key, None)
        if memory is None:
            self._drop_evicted()
            memory = store.view(self._name(number), piece) if store else _mapped(piece.file)
        else:
            self._touch(number)
        mapped[key] = memory
        return memory[piece.start : piece.stop] if isinstance(piece, Span) and not store else memory

    def touch(self, numbers: Array) -> None:
        """Note the use of pieces whose views are kept. It costs little to do so for each batch."""
        own, now = self._own, time.monotonic()
        if own.touched is None:
            own.touched = np.full(len(self), -np.inf)
        for number in set(numbers[own.touched[numbers] < now - _OFTEN].tolist()):
            with contextlib.suppress(KeyError):
                own.mapped.move_to_end(number)
                own.touched[number] = now
                self._touch(number)

    def let_go(self) -> list[int]:
        """The pieces that were evicted since the last call. Whoever keeps views must drop those."""
        self._drop_evicted()
        dropped, self._own.dropped = self._own.dropped, set()
        return list(dropped)

    def need(self, numbers: Iterable[int]) -> None:
        """Fetch side by side those of these pieces that the cache lacks."""
        if (cache := self._cache) is None:
            return
        missing = [
            number
            for number in dict.fromkeys(numbers)
            if number not in self._own.names and self._is_missing(number)
        ]
        # Fetching more than fits would evict the first of them before they are read.
        fits = np.cumsum(self.stored[missing]) <= cache.limit // 2
        missing = missing[: int(fits.sum())]
        each(lambda n: os.close(cache.fetch(self._name(n), self._pieces[n])), missing)

    def ahead(self) -> Ahead | None:
        """A downloader for one reading, if any of the pieces go to a cache."""
        return Ahead(self._cache, self._pieces, self.stored) if self._cache else None

    def _name(self, number: int) -> str:
        names = self._own.names
        name = names.get(number)
        if name is None:
            if len(names) >= _MOST_MAPPED:
                names.clear()
            piece = self._pieces[number]
            name = names[number] = piece.file.entry(piece.what)
        return name

    def _read(self, number: int, starts: list[int], sizes: list[int]) -> list[bytes]:
        piece, store = self._pieces[number], self._stores[number]
        if store is None:
            assert isinstance(piece.file, LocalFile)
            return piece.file.read_at(starts, sizes)
        if not piece.file.is_remote:
            piece.file.check()
        return store.read(self._name(number), piece, starts, sizes)

    def _is_missing(self, number: int) -> bool:
        cache = self._stores[number]
        return isinstance(cache, Cache) and not cache.has(self._name(number))

    def _touch(self, number: int) -> None:
        if isinstance(cache := self._stores[number], Cache):
            cache.touch(self._name(number))

    def _drop_evicted(self) -> None:
        """An evicted entry takes up the disk for as long as it is mapped."""
        own, kept = self._own, 0
        for number in list(own.mapped) if self._cache or len(own.mapped) >= _MOST_MAPPED else ():
            if self._is_missing(number) or len(own.mapped) >= _MOST_MAPPED:
                own.mapped.pop(number, None)
                own.dropped.add(number)
            # The cache evicts in about the order in which they were last read.
            elif (kept := kept + 1) == 8:
                break

    def _refuse_small_limit(self) -> None:
        if self.limit is None:
            return
        largest = int(self.stored.argmax())
        if self.stored[largest] > self.limit:
            raise SourceError(
                f"A piece of {self._pieces[largest].file.path} takes {self.stored[largest]} "
                f"bytes, but cache_limit is {self.limit}.\nTo read the rows in order, raise the "
                f"limit to at least {4 * self.stored[largest]}."
            )


def _mapped(file: Origin) -> Array:
    try:
        return map_file(os.open(file.path, os.O_RDONLY), file)
    except OSError as cause:
        raise unreadable(file.path, cause) from cause


class _Own:
    """What one process knows of the pieces. A pickled one is empty."""

    __slots__ = ("dropped", "mapped", "names", "touched")

    def __init__(self) -> None:
        self.names: dict[int, str] = {}
        self.mapped: collections.OrderedDict[int, Array] = collections.OrderedDict()
        self.dropped: set[int] = set()
        self.touched: Array | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _Own, ()
