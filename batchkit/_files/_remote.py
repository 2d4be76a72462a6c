"""A file behind a URL. No byte of another version than the one that was opened gets through."""

from __future__ import annotations

import io
from collections.abc import Callable, Iterable, Iterator
from typing import Any, BinaryIO

from batchkit._core._errors import SourceError, Unavailable

from ._addresses import address
from ._clients import MOST_UNASKED, Download, Info, NoRanges
from ._faults import is_missing
from ._file import File
from ._secrets import shown
from ._store import Store
from ._threads import each
from ._versions import versions

_CHUNK = 1 << 24  # The most that one request asks for, and so the most that a fault can waste.
_HEAD = 1 << 20
_UNPACKED_BY_READERS = {"gzip": (".gz", ".tgz"), "zstd": (".zst", ".zstd")}


class RemoteFile(File):
    """``info`` is what a listing or ``look`` says about ``key``."""

    is_remote = True

    def __init__(self, store: Store, key: str, info: Info) -> None:
        self._store = store
        self._key = key
        self._server = store.server
        self.path = shown(store.url(key))
        if info.get("size") is None:
            if info.get("encoding"):
                raise self._encoded(info["encoding"])
            raise SourceError(
                f"The server does not tell the size of {self.path}, so it cannot be read in "
                "parts.\nDownload the file, and give its local path."
            )
        self.size = int(info["size"])
        known = versions(info)
        self._validator = next(iter(known), "")
        self.version = known.get(self._validator)
        self._pinned: str | None = info.get("pinned")  # Where this version stays for good.

    def check(self) -> None:
        """Each download has been checked already."""

    def read(self, spans: Iterable[tuple[int, int]]) -> list[bytes]:
        return each(lambda span: b"".join(self.chunks(*span)), list(spans))

    def chunks(self, start: int, stop: int, unpacks: bool = False) -> Iterator[bytes]:
        """The bytes of a span. ``unpacks`` says that the caller knows a compressed file as one."""
        stop = min(stop, self.size)
        for at in range(start, stop, _CHUNK):
            yield self._download(at, min(at + _CHUNK, stop), unpacks)

    def opener(self) -> Callable[[], BinaryIO]:
        head = b"".join(self.chunks(0, _HEAD, True))
        return lambda: io.BufferedReader(_Stream(head, self.chunks(len(head), self.size, True)))

    def sibling(self, name: str) -> File | None:
        path, mark, query = self._key.partition("?") if self._store.is_http else (self._key, "", "")
        return remote_if_there(self._store, f"{path.rpartition('/')[0]}/{name}{mark}{query}")

    def _address(self) -> str:
        return address(self._store.url(self._key)) + self._server

    def _download(self, start: int, stop: int, unpacks: bool) -> bytes:
        def take(got: Download) -> bytes:
            if got.encoding and not self._is_content(got, unpacks):
                raise self._encoded(got.encoding)
            version = versions(got.info).get(self._validator)
            if version is not None:
                self._compare(got.size or self.size, version)
            elif got.size is not None and (self._pinned or self.version is None):
                self._compare(got.size, self.version)
            elif not self._pinned:
                self._look_again()  # Afterwards, so that a change during the download is seen too.
            if len(got.data) == stop - start and got.start in (None, start):
                return got.data
            if got.start or len(got.data) != self.size:
                raise ConnectionError(
                    f"{len(got.data)} bytes came from {got.start or 0} on, "
                    f"for {stop - start} from {start} on"
                )
            if self.size > MOST_UNASKED:
                raise NoRanges
            return got.data[start:stop]

        try:
            return self._store.get(self._key, self._pinned or self._key, start, stop, take)
        except Unavailable as error:
            if "status 416" in str(error):  # The range lies past the end of a file that shrank.
                self._look_again()
            raise

    def _look_again(self) -> None:
        info = self._store.look(self._key)
        self._compare(info.get("size") or 0, versions(info).get(self._validator))

    def _compare(self, size: int, version: str | None) -> None:
        if (size, version) != (self.size, self.version):
            raise self._changed(size, "the server has another version")

    def _is_content(self, got: Download, unpacks: bool) -> bool:
        """Whether bytes that came with a Content-Encoding give the right rows as they are."""
        suffixes = _UNPACKED_BY_READERS.get(got.encoding or "")
        if not suffixes or (got.size or len(got.data)) != self.size:
            return False
        return unpacks or self.path.lower().endswith(suffixes)

    def _encoded(self, encoding: str) -> Unavailable:
        return Unavailable(
            f"{self.path} is served with Content-Encoding: {encoding}, so its own bytes cannot "
            "be read in parts.\nStore it uncompressed and without that header, or download it."
        )


class _Stream(io.RawIOBase):
    def __init__(self, head: bytes, rest: Iterator[bytes]) -> None:
        self._held = memoryview(head)
        self._rest = rest

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._held = self._held or memoryview(next(self._rest, b""))
        count = min(len(buffer), len(self._held))
        buffer[:count], self._held = self._held[:count], self._held[count:]
        return count


def remote_if_there(store: Store, key: str) -> File | None:
    try:
        return RemoteFile(store, key, store.look(key))
    except Unavailable as error:
        if is_missing(error):
            return None
        raise
