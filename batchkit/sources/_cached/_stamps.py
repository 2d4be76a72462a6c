"""What changes when a file is written or replaced."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterable

from batchkit._files import File

from ._code import NoKey
from ._samples import INDEX, SAMPLES


def stamp(path: str) -> tuple[str, int, int, int]:
    """A copy may keep the size and the modification time, but no program can set the ctime."""
    status = os.stat(path)
    return path, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def stamps(files: Iterable[File | str]) -> bytes:
    digest = hashlib.sha256()
    for file in files:
        if isinstance(file, str):
            digest.update(ascii(stamp(file)).encode())
            continue
        if file.is_remote and not file.version:
            raise NoKey(f"the server tells no version of {file.path}")
        digest.update(ascii((file.entry(""), file.is_remote or stamp(file.path))).encode())
    return digest.digest()


def stamps_under(top: str, skipped: str) -> bytes:
    """Of the files in a folder at any depth, but for those in the folder ``skipped``."""
    paths, seen = [], {os.path.realpath(skipped)}
    for folder, folders, names in os.walk(top, followlinks=True):
        if (real := os.path.realpath(folder)) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders.sort()
        if SAMPLES in names:  # Else two cached folders would keep changing each other's keys.
            names = [SAMPLES, INDEX]
        paths += [os.path.join(folder, name) for name in sorted(names)]
    return stamps(path for path in paths if os.path.exists(path))
