"""Requests to an fsspec file system: one client for each process, retries, and clear errors."""

from __future__ import annotations

import contextlib
import functools
import itertools
import logging
import os
import random
import re
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

from batchkit._core._errors import BatchkitError, SourceError, Unavailable, log, require

from ._addresses import address, server_of, unchained
from ._clients import Download, Http, Info, client_for
from ._faults import explained, is_missing
from ._secrets import shown
from ._threads import each
from ._versions import versions

T = TypeVar("T")

# Nothing is chained after these, so a "::" that no other URL follows is part of the key.
_NEVER_INNER = re.compile(r"(https?|s3a?|gc?s|az|abfss?|hf)://(?!.*://)")
PAUSES = (0.1, 0.2, 0.4, 0.8, 1.6, 3.2, 6.4, 12.8)  # Seconds before each further attempt.
_jitter = random.SystemRandom()  # The global generator belongs to the user's rows.

# A forked process leaves its parent's clients in here for good. Collecting one would close
# connections that the parent still uses.
_connections: dict[tuple[int, str], tuple[threading.Lock, list[Any]]] = {}


class Store:
    """The file system that ``url`` is in."""

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        fsspec = require("fsspec", f"Reading {shown(url)}", SourceError, pip="'fsspec[http]'")
        self._url = url
        self._options = options
        self._client = client_for(url)
        self.is_http = isinstance(self._client, Http)
        # The file system of an archive keeps its table of contents, so each version has its own.
        self._outer = unchained(url)[1]
        self._stamp, has_version = _archive(self._outer, options) if self._outer else ("", True)
        self._archive = self._stamp if has_version else f"{self._stamp} {os.urandom(16).hex()}"
        self._token: str = fsspec.utils.tokenize(root_of(url), options, self._archive)

    @functools.cached_property
    def server(self) -> str:
        """What tells the files here from others with the same URLs."""
        scheme = self._url.partition("://")[0].lower()
        found = self._archive or self.ask(
            self._url, lambda fs: server_of(scheme, fs, self._options)
        )
        return found and f" on {found}"

    def key(self, url: str) -> str:
        """The file system's own name for ``url``."""
        inner = url if _NEVER_INNER.match(url) else url.split("::")[0]
        return str(self.ask(url, lambda fs: fs._strip_protocol(inner)))

    def url(self, key: str) -> str:
        if self.is_http:
            return key
        root, chain, outer = root_of(self._url).partition("::")
        # A bucket is part of a key, but the host of a file server is not.
        scheme, _, place = root.partition("://")
        if key.lstrip("/").partition("/")[0] == place.rpartition("@")[2]:
            return f"{scheme}://{key.lstrip('/')}{chain}{outer}"
        return f"{root}/{key.lstrip('/')}" if place else f"{root}{key}{chain}{outer}"

    def look(self, key: str) -> Info:
        """What the server says about ``key`` now."""
        return self.ask(self.url(key), lambda fs: self._client.look(fs, key))

    def ls(self, folder: str) -> list[Info]:
        """What is directly in a folder now: each one's "name" (a key), "type" and any "size"."""
        try:
            listing = self.ask(self.url(folder), lambda fs: self._client.ls(fs, folder))
        except Unavailable as error:
            if not (self.is_http and is_missing(error)):
                raise
            advice = "\nA server that lists no folders needs the files' own URLs, or a range."
            raise Unavailable(f"{error}{advice}") from None
        # A bucket may have an empty object for a folder, inside it or beside it.
        inside = [i for i in listing if _parent(i["name"]) == folder.strip("/")]
        folders = {i["name"].rstrip("/"): i for i in inside if i["type"] == "directory"}
        files = [i for i in inside if i["type"] != "directory"]
        files = [i for i in files if i.get("size") or i["name"].rstrip("/") not in folders]
        if self.is_http:  # A link to a folder need not end in a slash.
            bare = [i for i in files if "." not in i["name"].rpartition("/")[2]]
            files = [i for i in files if "." in i["name"].rpartition("/")[2]]
            files += each(self._look_if_able, bare)
        return [*folders.values(), *files]

    def find(self, folder: str) -> dict[str, Info]:
        """The files at any depth, by their keys. A web server cannot tell them."""
        return self.ask(self.url(folder), lambda fs: self._client.find(fs, folder))

    def _look_if_able(self, listed: Info) -> Info:
        try:
            return self.look(listed["name"])
        except Unavailable as error:
            if is_missing(error):
                return listed
            raise

    def get(self, key: str, at: str, start: int, stop: int, take: Callable[[Download], T]) -> T:
        """``take`` of a span of the file ``key``, which is ``at`` there. It may raise a fault."""

        def request(fs: Any) -> T:
            try:
                return take(self._client.get(fs, at, start, stop))
            finally:
                # Its table of contents was read earlier, and cannot tell of a change.
                if self._outer and _archive(self._outer, self._options)[0] != self._stamp:
                    raise Unavailable(
                        f"{shown(self._outer)} has changed since it was indexed.\n"
                        "Make the source again, once nothing writes to the file."
                    ) from None

        return self.ask(self.url(key), request)

    def ask(self, url: str, request: Callable[[Any], T]) -> T:
        """The result of ``request(fs)``, which is tried again after a fault that may pass."""
        for attempt in itertools.count(1):
            try:
                with self._file_system() as fs:
                    return request(fs)
            except (BatchkitError, MemoryError):
                raise
            except Exception as cause:  # Each file system has exceptions of its own.
                error, wait = explained(cause, url, self._options, attempt)
            # Raised out here, it has no link to the library's error, which may hold credentials.
            if wait is None or attempt > len(PAUSES):
                raise error
            level = logging.INFO if attempt < 4 and wait < 5 else logging.WARNING
            wait = max(wait, 0) + PAUSES[attempt - 1] * _jitter.uniform(0.5, 1.5)
            log.log(level, "%s Trying again in %.1f s.", str(error).partition("\n")[0], wait)
            time.sleep(wait)
        raise AssertionError("the loop does not end")

    @contextlib.contextmanager
    def _file_system(self) -> Iterator[Any]:
        lock, idle = _connections.setdefault((os.getpid(), self._token), (threading.Lock(), []))
        with lock:  # It is slow to make, so threads that start together wait for the first.
            fs = idle.pop() if idle else self._connect()
            # An asynchronous one serves any number of threads. Another may have one connection.
            if shared := fs.async_impl or self._client.is_thread_safe:
                idle.append(fs)
        try:
            yield fs
        finally:
            if not shared:
                idle.append(fs)

    def _connect(self) -> Any:
        import fsspec

        options = self._client.options({**self._options, "skip_instance_cache": True})
        if web := re.search(r"(?:^|::)(https?)://", self._outer):
            options[web[1]] = Http().options(options.get(web[1], {}))
        url = self._url.split("::")[0] if _NEVER_INNER.match(self._url) else self._url
        return fsspec.core.url_to_fs(url, **options)[0]


def root_of(url: str) -> str:
    """The part of a URL that chooses the file system, such as ``s3://bucket``."""
    inner, outer = unchained(url)
    scheme, _, rest = inner.partition("://")
    return f"{scheme}://::{outer}" if outer else f"{scheme}://{rest.partition('/')[0]}"


def _archive(url: str, options: Mapping[str, Any]) -> tuple[str, bool]:
    """Stands for the file that a chained URL ends in as it is now, and whether it has a version."""
    url = re.sub(r"^(\w+::)+", "", url)  # These are caches of fsspec.
    if outer := unchained(url)[1] if "://" in url else "":
        return _archive(outer, options)
    scheme, is_url, _ = url.partition("://")
    own = {**options.get("target_options", {}), **options.get(scheme, {})} if is_url else {}
    url = url if is_url else f"file://{os.path.abspath(os.path.expanduser(url))}"
    store = Store(url, own)
    try:
        info = store.look(store.key(url))
    except Unavailable as error:
        if not is_missing(error):
            raise
        info = {}  # fsspec may still find it, as a pattern.
    known = versions(info)
    return f"{address(url)}{store.server} {info.get('size')} {known}", bool(known)


def _parent(key: str) -> str:
    return key.strip("/").rpartition("/")[0]
