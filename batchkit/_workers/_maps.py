"""Sending a memory map to another process by the name of its file."""

from __future__ import annotations

import mmap
import os
from dataclasses import astuple, dataclass
from typing import Any

import numpy as np

from batchkit._core._errors import SourceError
from batchkit._core._tensors import Array


class MapReferences:
    """Serves one pickler. The views of a map share one mapping, since each costs a descriptor."""

    def __init__(self) -> None:
        # Holding the map keeps its id its own.
        self._files: dict[int, tuple[Array, _MappedFile | None]] = {}

    def reduce(self, array: Array) -> tuple[Any, ...] | None:
        """What pickle needs to map ``array`` again, or None if only a copy has its values."""
        root = _root(array)
        if not (isinstance(root, np.memmap) and isinstance(root.base, mmap.mmap) and array.size):
            return None
        if id(root) not in self._files:
            self._files[id(root)] = root, _file_of(root)
        file = self._files[id(root)][1]
        if file is None:
            return None
        start = array.ctypes.data - root.ctypes.data
        return _view, (file, array.shape, array.dtype, start, array.strides, array.flags.writeable)


@dataclass
class _MappedFile:
    """Unpickles as the mapped bytes."""

    path: str
    inode: int
    mode: str
    offset: int
    size: int

    def __reduce__(self) -> tuple[Any, ...]:
        return _mapped, astuple(self)


def _root(array: Array) -> Any:
    while True:
        base = array.base
        if not isinstance(base, np.ndarray):
            # sliding_window_view and as_strided put an object between a view and its array.
            base = getattr(base, "base", None)
        if not isinstance(base, np.ndarray):
            return array
        array = base


def _file_of(root: np.memmap[Any, Any]) -> _MappedFile | None:
    # Changes to a copy-on-write map are not in the file.
    if root.mode == "c" or not root.filename or not os.path.exists(root.filename):
        return None
    path = os.path.realpath(root.filename)
    if _file_at(root.ctypes.data) not in (path, None):
        return None  # Another file has taken the name.
    mode = "r" if root.mode == "r" else "r+"
    return _MappedFile(path, os.stat(path).st_ino, mode, root.offset, root.nbytes)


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


def _view(memory: Array, shape: Any, dtype: Any, start: int, strides: Any, writable: bool) -> Array:
    array: Array = np.ndarray(shape, dtype, memory, start, strides)
    array.flags.writeable = writable
    return array
