"""A file behind a URL."""

from __future__ import annotations

import io
from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import datetime
from typing import Any, BinaryIO

from batchkit._core._errors import SourceError, Unavailable

from ._file import File
from ._secrets import address, shown
from ._store import Store, is_missing
from ._threads import each

_CHUNK = 1 << 24  # The most that one request asks for, and so the most that a fault can waste.
_HEAD = 1 << 20
# What file systems call a file's version, best first.
_VERSIONS = (
    *("etag", "generation", "blob_id", "sha", "crc"),
    *("last-modified", "lastmodified", "last_modified", "mtime", "modify", "updated", "created"),
)


class RemoteFile(File):
    """``info`` is what a listing or ``look`` says about ``key``."""

    is_remote = True

    def __init__(self, store: Store, key: str, info: Mapping[str, Any]) -> None:
        self._store = store
        self._key = key
        self.path = shown(store.url(key))
        if info.get("size") is None:
            raise SourceError(
                f"The server does not tell the size of {self.path}, so it cannot be read in "
                "parts.\nDownload the file, and give its local path."
            )
        self.size = int(info["size"])
        self.version = _version(info)

    def check(self) -> None:
        info = look(self._store, self._key)
        if (info.get("size"), _version(info)) != (self.size, self.version):
            raise self._changed(info.get("size") or 0, "the server has another version")

    def read(self, spans: Iterable[tuple[int, int]]) -> list[bytes]:
        parts = each(lambda span: b"".join(self.chunks(*span)), list(spans))
        self.check()  # Afterwards, so that a change during the download is seen too.
        return parts

    def chunks(self, start: int, stop: int) -> Iterator[bytes]:
        """The bytes of a span. They are known to be of this version only after ``check``."""
        stop = min(stop, self.size)
        for at in range(start, stop, _CHUNK):
            yield self._download(at, min(at + _CHUNK, stop))

    def opener(self) -> Callable[[], BinaryIO]:
        head = b"".join(self.chunks(0, _HEAD))
        return lambda: io.BufferedReader(_Download(head, self.chunks(len(head), self.size)))

    def sibling(self, name: str) -> File | None:
        path, mark, query = self._key.partition("?") if self._store.is_http else (self._key, "", "")
        return remote_if_there(self._store, f"{path.rpartition('/')[0]}/{name}{mark}{query}")

    def _address(self) -> str:
        return address(self._store.url(self._key))

    def _download(self, start: int, stop: int) -> bytes:
        def request(client: Any) -> bytes:
            data: bytes = client.cat_file(self._key, start=start, end=stop)
            if len(data) == stop - start:
                return data
            self.check()
            if len(data) != self.size:
                raise ConnectionError(f"{len(data)} bytes came of {stop - start}")
            if self.size > _CHUNK:
                raise Unavailable(
                    f"The server of {self.path} sends the whole file when asked for a part.\n"
                    "Use a server that takes Range requests, or download the file."
                )
            return data[start:stop]

        try:
            return self._store.ask(self._store.url(self._key), request)
        except Unavailable as error:
            if "status 416" in str(error):  # The range lies past the end of a file that shrank.
                self.check()
            raise


class _Download(io.RawIOBase):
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
        return RemoteFile(store, key, look(store, key))
    except Unavailable as error:
        if is_missing(error):
            return None
        raise


def look(store: Store, key: str) -> Mapping[str, Any]:
    """What the server says about ``key`` now."""

    def request(client: Any) -> Mapping[str, Any]:
        client.invalidate_cache(key)
        return dict(client.info(key))

    return store.ask(store.url(key), request)


def _version(info: Mapping[str, Any]) -> str | None:
    known = {name.lower(): value for name, value in info.items() if value}
    version = next((known[name] for name in _VERSIONS if name in known), "")
    # A listing may give a time as a number where a look at the one file gives an object.
    return str(version.timestamp() if isinstance(version, datetime) else version).strip('"') or None
