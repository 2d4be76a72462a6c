"""The pieces of a source's files: read in place where that can be, and else from a copy.

A span of a local file is read where it lies. Every other piece is made into a cache or a spool by
whichever process first wants it, so a read is right even if nothing was fetched ahead.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from batchkit._core._errors import SourceError
from batchkit._core._tensors import Array

from ._ahead import Ahead
from ._cache import Cache
from ._file import File, LocalFile, Origin, map_file, unreadable
from ._piece import Decoded, Piece, Span
from ._spool import Spool
from ._storage import Storage
from ._threads import each
from ._views import Forget, Views

_MOST_NAMES = 4096


class Pieces:
    """Pieces by number. ``stored`` has the bytes that each takes of the cache's ``limit``.

    Whoever keeps what ``view`` or ``derived`` gave must call ``use`` before each reading of it.
    """

    _keeps_all = False

    def __init__(self, storage: Storage, pieces: Sequence[Piece]) -> None:
        self._storage, self._pieces = storage, pieces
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
        self._start_over()

    def _start_over(self) -> None:
        caches = (self._storage.cache_for(piece.file) for piece in self._pieces)
        cache = next(filter(None, caches), None)
        self.may_change = cache is not None  # Whether a view can be of an entry in a cache.
        self._views = Views(cache, len(self), self._keeps_all)
        self._names: dict[int, str] = {}

    def __getstate__(self) -> dict[str, Any]:
        own = ("may_change", "_views", "_names")
        return {name: value for name, value in vars(self).items() if name not in own}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start_over()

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
        if isinstance(store, Spool):
            return store.view(self._name(number), piece)
        key, name = self._together.item(number), self._name(number) if store else None
        if (memory := self._views.get(key, name)) is None:
            if store and name:
                memory, found = store.stamped_view(name, piece)
                self._views.put(key, memory, (name, found))
            else:
                self._views.put(key, memory := _mapped(piece.file), None)
        return memory[piece.start : piece.stop] if isinstance(piece, Span) and not store else memory

    def derived(self, number: int, made: Decoded) -> Array:
        """The bytes of something that is made of a piece, such as a converted column, mapped."""
        store, name = self._storage.store_for(made.file), self._storage.name(made)
        if isinstance(store, Spool):
            return store.view(name, made)
        memory, found = store.stamped_view(name, made)
        self._views.put(number, None, (name, found))
        return memory

    def use(self, numbers: Array, forget: Forget) -> None:
        """Note the use of these pieces. It costs little to do so for each batch.

        ``forget`` is given any pieces whose views must be dropped, as damaged or evicted.
        """
        self._views.use(numbers, forget)

    def keep_all(self) -> None:
        """Keep evicted pieces mapped until the next pass, for an owner that needs all at once."""
        self._keeps_all = self._views.keeps_all = True

    def need(self, numbers: Iterable[int]) -> None:
        """Fetch side by side those of these pieces that the cache lacks."""
        if (cache := self._cache) is None:
            return
        missing = [
            number
            for number in dict.fromkeys(numbers)
            if number not in self._names and self._is_missing(number)
        ]
        # Fetching more than fits would evict the first of them before they are read.
        fits = np.cumsum(self.stored[missing]) <= cache.limit // 2
        missing = missing[: int(fits.sum())]
        each(lambda n: os.close(cache.fetch(self._name(n), self._pieces[n])), missing)

    def ahead(self) -> Ahead | None:
        """A downloader for one reading, if any of the pieces go to a cache."""
        if self._cache is None:
            return None
        return Ahead(self._cache, self._pieces, self.stored, self._storage.name)

    def _name(self, number: int) -> str:
        names = self._names
        name = names.get(number)
        if name is None:
            if len(names) >= _MOST_NAMES:
                names.clear()
            name = names[number] = self._storage.name(self._pieces[number])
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

    def _refuse_small_limit(self) -> None:
        if self._cache is None:
            return
        largest = int(self.stored.argmax())
        if not self._cache.could_hold(self.stored.item(largest)):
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
