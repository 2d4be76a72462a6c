"""What any fsspec file system can do. A subclass does better for one kind of storage."""

from __future__ import annotations

import re
from collections.abc import Coroutine, Mapping
from typing import Any, ClassVar, NamedTuple, TypeAlias, TypeVar

T = TypeVar("T")
Info: TypeAlias = Mapping[str, Any]

SILENCE = 60  # Seconds without a byte, after which a connection counts as dropped.
# Other words turn up in Content-Encoding too, such as "aws-chunked" or "utf-8", and mean nothing.
_COMPRESSIONS = re.compile(r"gzip|zstd|br|deflate|compress", re.IGNORECASE)


class Download(NamedTuple):
    """Bytes, and what the answer that brought them says of their file."""

    data: bytes
    info: Info  # Under the names that ``look`` uses.
    start: int | None = None  # Where the answer puts ``data`` in the file.
    size: int | None = None  # Of the whole file.
    encoding: str | None = None  # The compression that ``data`` is still in.


class Client:
    """Makes the requests of one ``Store``, and is pickled with it. ``fs`` is the file system."""

    is_thread_safe: ClassVar[bool] = False  # As every asynchronous file system is.

    def options(self, given: dict[str, Any]) -> dict[str, Any]:
        """The arguments for the file system."""
        return given

    def look(self, fs: Any, key: str) -> Info:
        fs.invalidate_cache()  # All of it, since many answer from the listing of the parent.
        return dict(fs.info(key))

    def ls(self, fs: Any, folder: str) -> list[Info]:
        fs.invalidate_cache()
        return list(fs.ls(folder, detail=True))

    def find(self, fs: Any, folder: str) -> dict[str, Info]:
        fs.invalidate_cache()
        return dict(fs.find(folder, detail=True))

    def get(self, fs: Any, key: str, start: int, stop: int) -> Download:
        return Download(fs.cat_file(key, start=start, end=stop), {})


def run(fs: Any, request: Coroutine[Any, Any, T]) -> T:
    """The result of a request that runs in the event loop of an asynchronous file system."""
    from fsspec.asyn import sync

    result: T = sync(fs.loop, lambda: request)
    return result


def range_header(start: int, stop: int) -> dict[str, str]:
    return {"Range": f"bytes={start}-{stop - 1}"}


def placed(content_range: str | None) -> tuple[int | None, int | None]:
    """The start of a part and the size of its file, as far as a Content-Range tells them."""
    found = re.fullmatch(r"bytes[ =](?:(\d+)-\d+|\*)/(?:(\d+)|\*)", content_range or "")
    start, size = found.groups() if found else (None, None)
    return int(start) if start else None, int(size) if size else None


def compression(content_encoding: str | None) -> str | None:
    found = _COMPRESSIONS.search(content_encoding or "")
    return found[0].lower() if found else None


def proxy_options() -> dict[str, Any]:
    """For aiohttp, which would otherwise search the environment in a thread for each request."""
    import urllib.request

    return {"trust_env": bool({"http", "https"} & urllib.request.getproxies().keys())}
