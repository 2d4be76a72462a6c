"""Requests to an fsspec file system: one client for each process, retries, and clear errors."""

from __future__ import annotations

import contextlib
import itertools
import logging
import os
import random
import re
import ssl
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

from batchkit._core._errors import BatchkitError, SourceError, Unavailable, log, require

from ._secrets import scrubbed, shown

T = TypeVar("T")

PAUSES = (0.1, 0.2, 0.4, 0.8, 1.6, 3.2, 6.4, 12.8)  # Seconds before each further attempt.
_SILENCE = 60  # Seconds without a byte, after which an HTTP connection counts as dropped.
_CONNECTIONS = 100  # As aiohttp has for HTTP.
_MISUSE = (TypeError, ValueError, ImportError, NotImplementedError, ssl.SSLCertVerificationError)
_MISSING = " does not exist (404)."
_jitter = random.SystemRandom()  # The global generator belongs to the user's rows.

# A forked process leaves its parent's clients in here for good. Collecting one would close
# connections that the parent still uses.
_clients: dict[tuple[int, str], tuple[threading.Lock, list[Any]]] = {}


def is_missing(error: Unavailable) -> bool:
    return _MISSING in str(error)


class Store:
    """The file system that ``url`` is in."""

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        fsspec = require("fsspec", f"Reading {shown(url)}", SourceError, pip="'fsspec[http]'")
        self._url = url
        self._options = options
        self.is_http = url.lower().startswith(("http://", "https://"))
        self._token: str = fsspec.utils.tokenize(root_of(url), options)

    def key(self, url: str) -> str:
        """The file system's own name for ``url``."""
        return str(self.ask(url, lambda client: client._strip_protocol(url.split("::")[0])))

    def url(self, key: str) -> str:
        if self.is_http:
            return key
        root, chain, outer = root_of(self._url).partition("::")
        # A bucket is part of a key, but the host of a file server is not.
        scheme, _, place = root.partition("://")
        if key.lstrip("/").partition("/")[0] == place.rpartition("@")[2]:
            return f"{scheme}://{key.lstrip('/')}{chain}{outer}"
        return f"{root}{'/' * bool(place)}{key.lstrip('/')}{chain}{outer}"

    def ls(self, folder: str) -> list[Mapping[str, Any]]:
        """What is directly in a folder now: each one's "name" (a key), "type" and any "size"."""

        def request(client: Any) -> list[Mapping[str, Any]]:
            client.invalidate_cache(folder)
            return list(client.ls(folder + "/" * self.is_http, detail=True))

        try:
            listing = self.ask(self.url(folder), request)
        except Unavailable as error:
            if not (self.is_http and is_missing(error)):
                raise
            advice = "\nA server that lists no folders needs the files' own URLs, or a range."
            raise Unavailable(f"{error}{advice}") from None
        return [
            info
            for info in listing
            if info["name"].strip("/").rpartition("/")[0] == folder.strip("/")
            and not (self.is_http and re.search("[?#]", info["name"]))
        ]

    def ask(self, url: str, request: Callable[[Any], T]) -> T:
        """The result of ``request(client)``, which is tried again after a fault that may pass."""
        for attempt in itertools.count(1):
            try:
                with self._client() as client:
                    return request(client)
            except (BatchkitError, MemoryError):
                raise
            except Exception as cause:  # Each file system has exceptions of its own.
                error, may_pass = self._explain(url, cause, attempt)
            # Raised out here, it has no link to the library's error, which may hold credentials.
            if not may_pass or attempt > len(PAUSES):
                raise error
            level = logging.INFO if attempt < 4 else logging.WARNING
            log.log(level, "%s Trying again.", str(error).partition("\n")[0])
            time.sleep(PAUSES[attempt - 1] * _jitter.uniform(0.5, 1.5))
        raise AssertionError("the loop does not end")

    @contextlib.contextmanager
    def _client(self) -> Iterator[Any]:
        lock, idle = _clients.setdefault((os.getpid(), self._token), (threading.Lock(), []))
        with lock:  # A client is slow to make, so threads that start together wait for the first.
            client = idle.pop() if idle else self._connect()
            # An asynchronous client serves any number of threads. Another may have one connection.
            if shared := client.async_impl:
                idle.append(client)
        try:
            yield client
        finally:
            if not shared:
                idle.append(client)

    def _connect(self) -> Any:
        import fsspec

        options = {**self._options, "skip_instance_cache": True}
        if self.is_http:
            import aiohttp

            # Offsets count the file's own bytes, so the server must not compress them.
            options["headers"] = {**options.get("headers", {}), "Accept-Encoding": "identity"}
            timeout = aiohttp.ClientTimeout(sock_connect=_SILENCE, sock_read=_SILENCE)
            options["client_kwargs"] = {"timeout": timeout, **options.get("client_kwargs", {})}
        elif self._url.startswith(("s3://", "s3a://")):
            # botocore would open only ten connections. A keyword replaces fsspec's own setting.
            given = {**fsspec.config.conf.get("s3", {}), **options}.get("config_kwargs") or {}
            options["config_kwargs"] = {"max_pool_connections": _CONNECTIONS, **given}
        return fsspec.core.url_to_fs(self._url, **options)[0]

    def _explain(self, url: str, cause: BaseException, attempt: int) -> tuple[Unavailable, bool]:
        """Our error for a library's, and whether the fault may pass."""
        status = _status(cause)
        if self.is_http and isinstance(cause, FileNotFoundError) and cause.__cause__:
            cause = cause.__cause__  # fsspec reports any failure to look at a URL as "not found".
        said = scrubbed(f"{type(cause).__name__}: {cause}", url, self._options).partition("\n")[0]
        said = said if status is None else f"status {status}, {said}"
        name = shown(url)
        if status in (404, 410) or (status is None and isinstance(cause, FileNotFoundError)):
            return Unavailable(f"{name}{_MISSING}\nCheck the path."), False
        no_login = "Credential" in type(cause).__name__
        if status in (401, 403) or isinstance(cause, PermissionError) or no_login:
            return Unavailable(
                f"Access to {name} is refused ({said}).\n"
                "Check that the credentials, in storage_options or the environment, are right "
                "and have not expired."
            ), False
        is_refusal = status is not None and 400 <= status < 500 and status not in (408, 429)
        if is_refusal or isinstance(cause, _MISUSE):
            return Unavailable(
                f"{name} cannot be read ({said}).\nCheck the URL and storage_options, and that "
                "fsspec's package for this kind of URL is installed."
            ), False
        return Unavailable(
            f"{name} could not be read at attempt {attempt} ({said}).\n"
            "Check the network and the server. What has been downloaded stays in the cache."
        ), True


def root_of(url: str) -> str:
    """The part of a URL that chooses the file system, such as ``s3://bucket``."""
    inner, chain, outer = url.partition("::") if "://" in url.partition("::")[2] else (url, "", "")
    scheme, _, rest = inner.partition("://")
    return f"{scheme}://{'' if chain else rest.partition('/')[0]}{chain}{outer}"


def _status(error: BaseException | None) -> int | None:
    """The HTTP status, where aiohttp, botocore, gcsfs, Azure or requests put it."""
    while error is not None:
        response = getattr(error, "response", None)
        found = [getattr(error, name, None) for name in ("status", "status_code")]
        if isinstance(response, dict):
            found.append(response.get("ResponseMetadata", {}).get("HTTPStatusCode"))
        found += [getattr(response, "status_code", None), vars(error).get("code")]
        for status in found:
            if isinstance(status, int) and 400 <= status < 600:
                return status
        error = error.__cause__
    return None
