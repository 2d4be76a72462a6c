"""Sending a memory map to another process by the name of its file."""

from __future__ import annotations

import mmap
import os
from typing import Any

import numpy as np

from batchkit._core._errors import SourceError
from batchkit._core._tensors import Array


def map_reference(array: Array) -> tuple[Any, ...] | None:
    """What pickle needs to map ``array`` again, or None if only a copy has its values."""
    root: Any = array
    while isinstance(root.base, np.ndarray):
        root = root.base
    if not (isinstance(root, np.memmap) and isinstance(root.base, mmap.mmap) and array.size):
        return None
    # Changes to a copy-on-write map are not in the file.
    if root.mode == "c" or not root.filename or not os.path.exists(root.filename):
        return None
    path = os.path.realpath(root.filename)
    if _file_at(root.ctypes.data) not in (path, None):
        return None  # Another file has taken the name.
    start = array.ctypes.data - root.ctypes.data
    file = path, os.stat(path).st_ino, "r" if root.mode == "r" else "r+", root.offset, root.nbytes
    return _mapped, (*file, array.shape, array.dtype, start, array.strides)


def _file_at(address: int) -> str | None:
    """The present name of the file that is mapped there, where the system tells."""
    try:
        with open("/proc/self/maps", "rb") as maps:
            for line in maps:
                span, *_, name = line.rstrip(b"\n").split(maxsplit=5)
                start, end = span.split(b"-")
                if int(start, 16) <= address < int(end, 16):
                    return os.fsdecode(name)
    except OSError:
        pass
    return None


def _mapped(path: str, inode: int, mode: Any, offset: int, size: int, *view: Any) -> Array:
    shape, dtype, start, strides = view
    if os.stat(path).st_ino != inode:
        raise SourceError(f"{path} was replaced while workers were mapping it.\nOpen it again.")
    return np.ndarray(shape, dtype, np.memmap(path, np.uint8, mode, offset, size), start, strides)
