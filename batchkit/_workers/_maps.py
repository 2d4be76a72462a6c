"""Sending a memory map to another process by the name of its file."""

from __future__ import annotations

import mmap
import os
from typing import Any

import numpy as np

from batchkit._core._errors import SourceError
from batchkit._core._tensors import Array


def reduce_mapped(array: Array, known: dict[int, Any]) -> tuple[Any, ...] | None:
    """What pickle needs to map ``array`` again, or None if only a copy has its values.

    ``known`` serves one pickler. The views of a map share one mapping, as each costs a descriptor.
    """
    root = root_of(array)
    if not (isinstance(root, np.memmap) and isinstance(root.base, mmap.mmap) and array.size):
        return None
    if id(root) not in known:
        known[id(root)] = root, _file_of(root)  # Holding the map keeps its id its own.
    file = known[id(root)][1]
    if file is None:
        return None
    start = array.ctypes.data - root.ctypes.data
    return _view, (file, array.shape, array.dtype, start, array.strides, array.flags.writeable)


def root_of(array: Array) -> Any:
    """The array that ``array`` is a view on, or else itself."""
    while True:
        base = array.base
        if not isinstance(base, np.ndarray):
            # sliding_window_view and as_strided put an object between a view and its array.
            base = getattr(base, "base", None)
        if not isinstance(base, np.ndarray):
            return array
        array = base


def _file_of(root: np.memmap[Any, Any]) -> list[Any] | None:
    # Changes to a copy-on-write map are not in the file.
    if root.mode == "c" or not root.filename or not os.path.exists(root.filename):
        return None
    path = os.path.realpath(root.filename)
    if _file_at(root.ctypes.data) not in (path, None):
        return None  # Another file has taken the name.
    mode = "r" if root.mode == "r" else "r+"
    return [path, os.stat(path).st_ino, mode, root.offset, root.nbytes]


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


def _mapped(path: str, inode: int, mode: Any, offset: int, size: int) -> Array:
    if os.stat(path).st_ino != inode:
        raise SourceError(f"{path} was replaced while workers were mapping it.\nOpen it again.")
    return np.memmap(path, np.uint8, mode, offset, size)


def _view(
    file: list[Any], shape: Any, dtype: Any, start: int, strides: Any, writable: bool
) -> Array:
    # The views of a map unpickle with the same list, in which the first leaves the mapping.
    if len(file) > 1:
        file[:] = [_mapped(*file)]
    array: Array = np.ndarray(shape, dtype, file[0], start, strides)
    array.flags.writeable = writable
    return array
