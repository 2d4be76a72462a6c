"""Web servers, through the aiohttp session of fsspec's file system.

That file system's own methods hide the headers of a download, ask for the whole file where HEAD
is refused, and miss some links of a listing.
"""

from __future__ import annotations

import contextlib
import html.parser
import re
from collections.abc import AsyncIterator
from typing import Any
from urllib.parse import quote, unquote, urljoin, urlsplit

from . import _any
from ._any import Client, Download, Info, compression, placed, proxy_options, range_header, run

MOST_UNASKED = 1 << 24  # The largest file that is taken whole from a server that ignores Range.
_SENT_AS_THEY_ARE = "%/?:@!$&'()*+,;=[]"


class NoRanges(Exception):
    """The server sends all of a large file when asked for a part."""


class Http(Client):
    def options(self, given: dict[str, Any]) -> dict[str, Any]:
        import aiohttp

        class Request(aiohttp.ClientRequest):  # type: ignore[misc]
            def __init__(self, method: str, url: Any, **more: Any) -> None:
                super().__init__(method, _escaped(str(url)), **more)  # A redirect may be careless.

        session = {
            "timeout": aiohttp.ClientTimeout(sock_connect=_any.SILENCE, sock_read=_any.SILENCE),
            "requote_redirect_url": False,
            "request_class": Request,
            **proxy_options(),
        }
        session |= given.get("client_kwargs", {})
        return {**given, "encoded": True, "client_kwargs": session}

    def look(self, fs: Any, key: str) -> Info:
        return run(fs, _look(fs, key))

    def ls(self, fs: Any, folder: str) -> list[Info]:
        folder = folder.rstrip("/")
        page, text = run(fs, _page(fs, f"{folder}/"))
        return [
            {"name": f"{folder}/{name}", "size": None, "type": kind}
            for name, kind in _children(page, text)
        ]

    def get(self, fs: Any, key: str, start: int, stop: int) -> Download:
        return run(fs, _get(fs, key, start, stop))


def _escaped(url: str) -> Any:
    """Only what cannot be sent is escaped, because a signature covers the URL as it is spelled."""
    import yarl

    parts = urlsplit(url)
    server = f"{parts.scheme}://{parts.netloc}"
    path = urljoin("/", parts.path) if re.search(r"/\.\.?/", parts.path) else parts.path
    rest = re.sub(r"%(?![0-9a-fA-F]{2})", "%25", path + "?" * bool(parts.query) + parts.query)
    return yarl.URL(f"{yarl.URL(server)}{quote(rest, safe=_SENT_AS_THEY_ARE)}", encoded=True)


@contextlib.asynccontextmanager
async def _answer(
    fs: Any, method: str, url: str, headers: dict[str, str], decode: bool = False
) -> AsyncIterator[Any]:
    # Offsets count the file's own bytes, so nobody on the way may pack or unpack them.
    headers = {**fs.kwargs.get("headers", {}), "Accept-Encoding": "identity", **headers}
    options = {**fs.kwargs, "headers": headers, "auto_decompress": decode}
    session = await fs.set_session()
    async with session.request(method, _escaped(url), **options) as response:
        yield response


def _validators(response: Any) -> Info:
    return {name: response.headers.get(name) for name in ("ETag", "Last-Modified")}


async def _look(fs: Any, url: str) -> Info:
    import aiohttp

    # A URL that is signed for GET refuses HEAD, and some servers answer it badly or not at all.
    info: Info = {}
    with contextlib.suppress(aiohttp.ServerDisconnectedError):
        async with _answer(fs, "HEAD", url, {}) as response:
            if response.status in (429, 503):
                response.raise_for_status()
            info = _described(url, response) if response.ok else {}
            if info.get("size") is not None and any(_validators(response).values()):
                return info
    async with _answer(fs, "GET", url, range_header(0, 1)) as response:
        if response.status == 416:  # Only an empty file has no first byte.
            return {"name": url, "type": "file", "size": 0}
        response.raise_for_status()
        if response.status == 206:
            await response.read()  # So that the connection can be used again.
        got = _described(url, response)
        return info if got["size"] is None and info.get("size") is not None else got


def _described(url: str, response: Any) -> Info:
    is_part = response.status == 206
    is_folder = response.url.path == unquote(urlsplit(url).path).rstrip("/") + "/"
    headers = response.headers
    encoding = headers.get("Content-Encoding") or headers.get("x-goog-stored-content-encoding")
    return {
        "name": url,
        "type": "directory" if is_folder and response.content_type == "text/html" else "file",
        "size": placed(headers.get("Content-Range"))[1] if is_part else response.content_length,
        "mimetype": response.content_type,
        "encoding": compression(encoding),
        **_validators(response),
    }


async def _get(fs: Any, url: str, start: int, stop: int) -> Download:
    async with _answer(fs, "GET", url, range_header(start, stop)) as response:
        response.raise_for_status()
        if response.status != 206 and (response.content_length or 0) > MOST_UNASKED:
            raise NoRanges
        return Download(
            await response.read(),
            _validators(response),
            *placed(response.headers.get("Content-Range")),
            compression(response.headers.get("Content-Encoding")),
        )


async def _page(fs: Any, url: str) -> tuple[str, str]:
    """Where a page is after any redirect, and its text."""
    async with _answer(fs, "GET", url, {}, decode=True) as response:
        response.raise_for_status()
        is_page = response.content_type == "text/html" or "Content-Type" not in response.headers
        return str(response.url), await response.text(errors="replace") if is_page else ""


class _Links(html.parser.HTMLParser):
    def __init__(self, page: str) -> None:
        super().__init__()
        self._base = page
        self.found: list[str] = []

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        with contextlib.suppress(ValueError):  # Not a URL.
            if tag in ("a", "base") and (target := dict(attrs).get("href")):
                if tag == "base":
                    self._base = urljoin(self._base, target.strip())
                else:
                    self.found.append(urljoin(self._base, target.strip()))


def _children(page: str, text: str) -> list[tuple[str, str]]:
    """The name, as the link spells it, and the type of all that a page links to in its folder."""
    links, here = _Links(page), urlsplit(page)
    links.feed(text)
    folder = unquote(re.sub(r"/index\.\w+$", "", here.path))
    found: dict[str, tuple[str, str]] = {}
    for link in map(urlsplit, links.found):
        parent, _, name = link.path.rstrip("/").rpartition("/")
        if name and link.hostname == here.hostname and unquote(parent) == folder.rstrip("/"):
            if link.path.endswith("/"):
                found[unquote(name)] = f"{name}/", "directory"
            else:
                found.setdefault(unquote(name), (name, "file"))
    return list(found.values())
