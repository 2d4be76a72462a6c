"""The files of a folder whose names are known beforehand. One that is absent is None."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

from ._file import File, LocalFile, unreadable
from ._remote import RemoteFile, remote_if_there
from ._store import Store
from ._threads import each


def local_named(folder: str, names: Sequence[str]) -> list[File | None]:
    def file(path: str) -> File | None:
        try:
            os.lstat(path)
        except FileNotFoundError:
            return None
        except OSError as cause:
            raise unreadable(path, cause) from cause
        return LocalFile(path)

    return [file(f"{folder}/{name}") for name in names]


def remote_named(url: str, names: Sequence[str], options: Mapping[str, Any]) -> list[File | None]:
    store = Store(url, options)
    folder = store.key(url).rstrip("/")
    keys = [f"{folder}/{name}" for name in names]

    if store.is_http:  # A web server need not list its files.
        return each(lambda key: remote_if_there(store, key), keys, "Finding files")
    listed = store.find(folder)
    return [RemoteFile(store, key, listed[key]) if key in listed else None for key in keys]
