"""The keywords of every file source, and what follows from them."""

from __future__ import annotations

import contextlib
import io
import math
import os
import re
import shutil
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from batchkit._core._checks import whole_number
from batchkit._core._errors import log

from ._cache import Cache
from ._file import SMALL_FILE, File, LocalFile, Origin
from ._find import Paths, entries_of, find_local, find_remote, is_url
from ._piece import NoRoom, Piece
from ._secrets import shown
from ._spool import Spool
from ._threads import AT_ONCE, each

R = TypeVar("R")

_DEFAULT_LIMIT = 50 * 10**9
_QUICK = 0.0005  # Seconds for a small file that was in memory.
_UNSHOWN = 1.0  # Seconds, after which the rest get a progress bar.
_SIZE = re.compile(r"\s*(\d{1,20}(?:\.\d{1,20})?)\s*(?:([kmgtp])(i?))?b?\s*", re.IGNORECASE)


class Storage:
    """Finds a source's files, and keeps what is made of them in the cache or in a spool."""

    _advice = ""

    def __init__(
        self,
        storage_options: Mapping[str, Any] | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        cache_limit: int | str | None = None,
    ) -> None:
        if not isinstance(storage_options, Mapping | None):
            raise TypeError(
                f"storage_options must be a dict, not {type(storage_options).__name__}."
            )
        self.options = dict(storage_options or {})
        self._limit = None if cache_limit is None else _bytes(cache_limit)
        self._folder = None
        if cache_dir is not None:
            if is_url(folder := os.fsdecode(cache_dir)) or not folder:
                raise ValueError(f"cache_dir must be a local folder, not {shown(folder)!r}.")
            self._folder = os.path.abspath(os.path.expanduser(folder))
        self._run = os.urandom(8).hex()
        self._cache: Cache | None = None
        self._spools: list[Spool] = []

    @classmethod
    def by_default(cls, limit: int | None = None) -> Storage:
        """With the cache in its default folder, for a caller that takes none of the keywords."""
        storage = cls(None, default_folder(), limit)
        storage._advice = "Set XDG_CACHE_HOME to a folder on a local disk with room for the data."
        return storage

    def find(self, paths: Paths, what: str, suffixes: tuple[str, ...]) -> list[File]:
        """The files of a source. ``suffixes`` are its extensions, without those of compressions."""
        entries = entries_of(paths, what)
        urls = list(dict.fromkeys(filter(is_url, entries)))
        remote = dict(zip(urls, find_remote(urls, self.options, what, suffixes)))
        files: list[File] = []
        for entry in entries:
            if entry in remote:
                files += remote[entry]
            else:
                files += map(LocalFile, find_local(entry, what, suffixes))
        return files

    def each(self, function: Callable[[File], R], files: Sequence[File], title: str) -> list[R]:
        """``function`` of each file, side by side, with a progress bar if that takes long."""
        is_remote = any(file.is_remote for file in files)
        done: list[R] = []
        # Threads only get in each other's way over small files, unless the disk makes them wait.
        if not is_remote and all(file.size <= SMALL_FILE for file in files):
            start = time.monotonic()
            for file in files:
                done.append(function(file))
                if time.monotonic() - start > min(_QUICK * (len(done) + 100), _UNSHOWN):
                    break
        threads = AT_ONCE if is_remote else min(os.cpu_count() or 1, 8)
        return done + each(function, files[len(done) :], title, threads)

    def cache_for(self, file: Origin) -> Cache | None:
        if self._folder is None and not file.is_remote:
            return None
        if self._cache is None:
            folder = self._folder or default_folder()
            limit = self._limit or _default_limit(folder)
            advice = self._advice or (
                "Set cache_dir to a folder on a local disk with room for cache_limit, which is "
                f"{limit} bytes, or lower that limit."
            )
            self._cache = Cache(folder, limit, advice)
        return self._cache

    def name(self, piece: Piece) -> str:
        """Its name in a store. If its file has no version, no other source finds it by that."""
        own = f" for {self._run}" if piece.file.version is None else ""
        return piece.file.entry(piece.what + own)

    def index(self, file: File, what: str, make: Callable[[], bytes]) -> bytes:
        """What ``make`` gives, or gave for this version of the file in any earlier run."""
        cache = None if file.version is None else self.cache_for(file)
        return make() if cache is None else cache.index(file.entry(what), make)

    def keep(self, piece: Piece, read: Callable[[Callable[[bytes], object]], R]) -> R:
        """The result of ``read(write)``. What it writes is kept as ``piece``, room allowing."""
        results: list[R] = []

        def fill(sink: io.RawIOBase) -> None:
            def write(data: bytes) -> None:
                try:
                    if not sink.closed:
                        sink.write(data)
                except NoRoom:
                    sink.close()

            results.append(read(write))
            if sink.closed:
                raise NoRoom

        with contextlib.suppress(NoRoom):
            self.store_for(piece.file).offer(self.name(piece), piece, fill)
        return results[0] if results else read(lambda data: None)  # It was there, or has no room.

    def store_for(self, file: Origin) -> Cache | Spool:
        """Ask before workers start, or each of them would have a spool of its own."""
        if cache := self.cache_for(file):
            return cache
        if not self._spools:
            self._spools.append(spool := Spool())
            if self._limit is not None and spool is self._spools[0]:
                log.warning("cache_limit has no effect on local files without cache_dir.")
            del self._spools[1:]  # Threads that raced all take the first.
        return self._spools[0]


def default_folder() -> str:
    import platformdirs

    return str(platformdirs.user_cache_dir("batchkit"))


def _default_limit(folder: str) -> int:
    while not os.path.exists(folder):
        folder = os.path.dirname(folder)
    return min(_DEFAULT_LIMIT, shutil.disk_usage(folder).total // 4)


def _bytes(limit: int | str) -> int:
    if isinstance(limit, float) and math.isfinite(limit):
        limit = int(limit)  # As in 50e9.
    if isinstance(limit, str):
        found = _SIZE.fullmatch(limit)
        if not found:
            raise ValueError(f"cache_limit must be bytes, or text such as '50GB', not {limit!r}.")
        power = " kmgtp".index((found[2] or " ").lower())
        limit = round(float(found[1]) * (1024 if found[3] else 1000) ** power)
    return min(whole_number("cache_limit", limit, 1), 2**62)
