"""Anonymous shared memory."""

from __future__ import annotations

import ctypes
import functools
import math
import mmap
import os
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, BinaryIO

import numpy as np

from batchkit._core._dtypes import DType
from batchkit._core._tensors import Array

from ._arena import ALIGNMENT, Arena, view
from ._pins import unpin

_MAP_FIXED = 0x10  # On Linux and macOS alike.


def anonymous_file() -> int:
    """A descriptor of an empty file with no name, so that nothing is left after a SIGKILL."""
    try:
        return os.memfd_create("batchkit")
    except (AttributeError, OSError):
        import tempfile

        with tempfile.TemporaryFile(prefix="batchkit-") as file:
            return os.dup(file.fileno())


@functools.cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.restype = ctypes.c_void_p
    libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
    libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
    return libc


def map_shared(descriptor: int, size: int, *, writable: bool = True) -> Any:
    """A buffer over a file, unmapped when nothing refers to it any more.

    Unlike an ``mmap.mmap``, it holds no descriptor and cannot be closed under a live array.
    """
    libc = _libc()
    access = mmap.PROT_READ | mmap.PROT_WRITE * writable
    start = libc.mmap(None, size, access, mmap.MAP_SHARED, descriptor, 0)
    if start == ctypes.c_void_p(-1).value:
        code = ctypes.get_errno()
        raise OSError(code, f"cannot map {size} bytes of shared memory: {os.strerror(code)}")
    buffer = (ctypes.c_char * size).from_address(start)
    # At exit, a framework's threads may still be reading.
    weakref.finalize(buffer, _unmap, start, size).atexit = False
    return buffer


def _unmap(start: int, size: int) -> None:
    unpin(start)
    _libc().munmap(start, size)


def make_private(buffer: Any, keep: int) -> None:
    """Turn a mapping of ``map_shared`` into this process's own memory, with its first bytes."""
    start = ctypes.addressof(buffer)
    kept = bytes(memoryview(buffer)[:keep])
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANON | _MAP_FIXED
    if _libc().mmap(start, len(buffer), mmap.PROT_READ | mmap.PROT_WRITE, flags, -1, 0) == start:
        ctypes.memmove(start, kept, keep)


class SharedFile:
    """Bytes that are written once, and then read by any number of processes.

    Pickling copies them; a loader hands its fresh workers the descriptor instead.
    """

    def __init__(self, descriptor: int | None = None) -> None:
        self.descriptor = anonymous_file() if descriptor is None else descriptor
        weakref.finalize(self, os.close, self.descriptor).atexit = False

    def writing(self) -> BinaryIO:
        return open(self.descriptor, "wb", closefd=False)

    def view(self) -> memoryview:
        size = os.fstat(self.descriptor).st_size
        return memoryview(map_shared(self.descriptor, size)).cast("B").toreadonly()

    def __reduce__(self) -> tuple[Any, ...]:
        return SharedFile, (), bytes(self.view())

    def __setstate__(self, data: bytes) -> None:
        with self.writing() as sink:
            sink.write(data)


class Slot(Arena):
    """A worker's end of a slot: shared memory that holds one batch at a time, and grows to fit."""

    def __init__(self) -> None:
        self.size = 0
        self.used = 0
        self.descriptor = -1
        self._memory: Any = None
        self._placed: dict[int, tuple[int, Array]] = {}

    def clear(self) -> None:
        self.used = 0
        self._placed.clear()

    def empty(self, shape: Sequence[int], dtype: DType) -> Array:
        nbytes = math.prod(shape) * dtype.itemsize
        if dtype.hasobject or not nbytes:
            return np.empty(shape, dtype)
        offset = self.used
        end = offset + nbytes + -nbytes % ALIGNMENT
        if end > self.size:
            self._grow(end)
        self.used = end
        array = view(shape, dtype, self._memory, offset)
        self._placed[id(array)] = offset, array
        return array

    def place(self, array: Array) -> int:
        """The offset of ``array``, which is copied in unless it was made here."""
        placed = self._placed.pop(id(array), None) or self._placed.pop(id(self.copy(array)))
        return placed[0]

    def write(self, pieces: Sequence[bytes | memoryview]) -> tuple[int, int]:
        """Copy in bytes, and give where they start and end."""
        start, at = self.used, 0
        with self.empty((sum(map(len, pieces)),), np.dtype(np.uint8)).data as memory:
            for piece in pieces:
                memory[at : at + len(piece)] = piece
                at += len(piece)
        return start, start + at

    def layout(self, arrays: Iterable[Any]) -> tuple[Any, ...] | None:
        """What tells these arrays from others; None unless all were made here."""
        placed = self._placed
        try:
            return tuple([(placed[id(a)][0], a.dtype, a.shape) for a in arrays])
        except KeyError:
            return None

    def _grow(self, needed: int) -> None:
        # Arrays over the old mapping stay valid: both show the same pages of the same file.
        if self.descriptor < 0:
            self.descriptor = anonymous_file()
        size = 1 << max(needed - 1, 0xFFFF).bit_length()  # Pages cost nothing until written.
        os.ftruncate(self.descriptor, size)
        self._memory = np.frombuffer(map_shared(self.descriptor, size), np.uint8)
        self.size = size

    def close(self) -> None:
        if self.descriptor >= 0:
            os.close(self.descriptor)
            self.descriptor = -1
