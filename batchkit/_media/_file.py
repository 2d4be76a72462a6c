"""From a field's value to a file."""

from __future__ import annotations

import io
import os
import stat
from collections.abc import Mapping
from typing import Any, BinaryIO

import numpy as np

from batchkit._core._errors import name_type
from batchkit._files import unreadable
from batchkit.sources._folder import Unread


class BadFile(ValueError):
    """A file cannot be decoded. The message goes on from the file's name."""


def broken(kind: str, reason: object) -> BadFile:
    return BadFile(f"is a cut or broken {kind} file ({reason}).\nReplace it or leave it out.")


def are_several(value: Any) -> bool:
    """Whether a field's value is a list of files."""
    if isinstance(value, np.ndarray):
        return value.ndim == 1 and value.dtype.kind in "OUT"
    return isinstance(value, (list, tuple))


def file_of(value: Any) -> bytes | str | None:
    """The bytes or the path of the file that a value stands for; None if it is something else."""
    if isinstance(value, (bytes, str)):
        return value
    if isinstance(value, (bytearray, memoryview)):
        return bytes(value)
    if isinstance(value, np.ndarray):
        return value.tobytes() if value.ndim == 1 and value.dtype == np.uint8 else None
    if isinstance(value, Mapping) and value.keys() - {"sampling_rate"} == {"bytes", "path"}:
        return file_of(value["path"] if value["bytes"] is None else value["bytes"])
    return os.fsdecode(value) if isinstance(value, os.PathLike) else None


def no_file(value: Any, wanted: str = "a file's bytes or its path") -> BadFile:
    found = "None" if value is None else f"a {name_type(type(value))}"
    return BadFile(f"is {found}, not {wanted}.")


def opened(file: bytes | str) -> BinaryIO:
    """A seekable file, which the caller closes.

    Give a library this and never the path, which FFmpeg would take for an address or a command.
    """
    if isinstance(file, bytes):
        return io.BytesIO(file)
    if "://" in file and not isinstance(file, Unread):
        raise BadFile(
            "is not a local file.\nRead remote files with bk.sources.Folder(url), or download them."
        )
    try:
        if not stat.S_ISREG(os.stat(file).st_mode):  # Opening a pipe would wait for ever.
            raise BadFile("is a folder or a device, not a file.")
        # Since Python 3.14, the default would read 128 KiB for each look at a header.
        return open(file, "rb", buffering=4096)
    except OSError as cause:
        if isinstance(file, Unread):  # It was there when the Folder was made.
            raise unreadable(file, cause) from cause
        where = "" if os.path.isabs(file) else f" The path is taken from {os.getcwd()!r}."
        raise BadFile(f"cannot be opened: {cause.strerror}.{where}") from cause


def bytes_of(file: bytes | str) -> bytes:
    if isinstance(file, bytes):
        return file
    with opened(file) as whole:
        return whole.read()


def called(noun: str, value: Any, sample: Any = None) -> str:
    """For a message: the noun, followed by the file's name if that is known."""
    name = _name_of(value, sample)
    return noun if name is None else f"{noun} {name!r}"


def _name_of(value: Any, sample: Any) -> str | None:
    """What a file is called, if its value or its sample says so."""
    if isinstance(value, (str, os.PathLike)) and not isinstance(value, Unread):
        return os.fsdecode(value)[:300]
    places = (value, "path"), (sample, "path"), (sample, "__key__")
    names = [holder.get(key) for holder, key in places if isinstance(holder, Mapping)]
    names.append(getattr(value, "filename", None) or None)  # A Pillow image's.
    return next((str(name) for name in names if name is not None), None)
