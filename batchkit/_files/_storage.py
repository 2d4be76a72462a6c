"""The keywords of every file source, and what follows from them."""

from __future__ import annotations

import contextlib
import io
import math
import os
import re
import shutil
import struct
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from batchkit._core._checks import whole_number
from batchkit._core._errors import log
from batchkit._core._tensors import Array

from ._cache import Cache, NoRoom
from ._file import File, LocalFile, Origin, map_file
from ._find import Paths, entries_of, find_local, find_remote, is_url
from ._piece import Decoded, Piece
from ._secrets import shown
from ._spool import Spool
from ._threads import AT_ONCE, each, is_one_of_many

R = TypeVar("R")

_DEFAULT_LIMIT = 50 * 10**9
_STAGED = 1 << 29  # The size of a file that is too large to be unpacked beside the spool first.
_SIZE = re.compile(r"\s*(\d{1,20}(?:\.\d{1,20})?)\s*(?:([kmgtp])(i?))?b?\s*", re.IGNORECASE)
# An index is this mark, a CRC-32 of the rest, and what its source made of the file.
_INDEX = struct.Struct("<16sI")
_MARK = b"batchkit index 1"


class Storage:
    """Finds a source's files, and keeps what is made of them in the cache or in a spool."""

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
        self._cache: Cache | None = None
        self._spools: list[Spool] = []

    def find(
        self,
        paths: Paths,
        what: str,
        suffixes: tuple[str, ...],
        local: Callable[[str], list[str]] | None = None,
    ) -> list[File]:
        """The files of a source. ``local`` may choose those of a path that is not a URL."""
        entries = entries_of(paths, what)
        urls = list(dict.fromkeys(filter(is_url, entries)))
        remote = dict(zip(urls, find_remote(urls, self.options, what, suffixes)))
        files: list[File] = []
        for entry in entries:
            if entry in remote:
                files += remote[entry]
            else:
                files += map(
                    LocalFile, local(entry) if local else find_local(entry, what, suffixes)
                )
        return files

    def each(self, function: Callable[[File], R], files: Sequence[File], title: str) -> list[R]:
        """``function`` of each file, side by side, with a progress bar if that takes long."""
        is_remote = any(file.is_remote for file in files)
        return each(function, files, title, AT_ONCE if is_remote else min(os.cpu_count() or 1, 8))

    def cache_for(self, file: Origin) -> Cache | None:
        if self._folder is None and not file.is_remote:
            return None
        if self._cache is None:
            folder = self._folder or default_folder()
            self._cache = Cache(folder, self._limit or _default_limit(folder))
        return self._cache

    def index(self, file: File, what: str, make: Callable[[], bytes]) -> bytes:
        """What ``make`` gives, or gave for this version of the file in any earlier run."""
        cache = self.cache_for(file)
        if cache is None:
            return make()
        name = file.entry(what)
        if (found := _stored_index(cache, name)) is not None:
            return found
        with cache.making(name):
            if (found := _stored_index(cache, name)) is not None:
                return found
            made = make()
            data = _INDEX.pack(_MARK, zlib.crc32(made)) + made
            if len(data) <= cache.limit // 2:
                os.close(cache.write(name, len(data), lambda sink: sink.write(data), kind="index"))
        return made

    def keep(self, piece: Piece, read: Callable[[Callable[[bytes], object]], R]) -> R:
        """The result of ``read(write)``. What it writes is kept as ``piece``, room allowing."""
        cache, name = self.cache_for(piece.file), piece.file.entry(piece.what)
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

        if cache is None:
            # Threads that index side by side would take turns at the end of the spool. A large
            # file still does, rather than take twice its room.
            if is_one_of_many() and piece.file.size < _STAGED:
                self.spool().stage(name, fill)
            else:
                self.spool().fetch(name, fill)
        else:
            with contextlib.suppress(NoRoom), cache.making(name):
                if not os.path.exists(cache.path(name)):
                    os.close(cache.write(name, piece.size, fill, early=True))
        return results[0] if results else read(lambda data: None)  # It was there, or has no room.

    def view(self, piece: Decoded) -> Array:
        """The bytes of something that is no piece of the order, such as a converted column."""
        cache, name = self.cache_for(piece.file), piece.file.entry(piece.what)
        if cache is None:
            return self.spool().view(name, piece.fill)
        return map_file(cache.fetch(name, piece), piece.file)

    def spool(self) -> Spool:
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


def _stored_index(cache: Cache, name: str) -> bytes | None:
    descriptor = cache.open(name, None, "index")
    if descriptor is None:
        return None
    with cache.errors(), open(descriptor, "rb") as stream:
        header, data = stream.read(_INDEX.size), stream.read()
    if header != _INDEX.pack(_MARK, zlib.crc32(data)):
        log.warning("The index %s is damaged, and is made again.", cache.path(name, "index"))
        return None
    return data
