"""Decoded data on disk, written once and shared by forked processes."""

from __future__ import annotations

import contextlib
import io
import os
import struct
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from batchkit._core._errors import SourceError
from batchkit._core._tensors import Array
from batchkit._memory._arena import round_up
from batchkit._memory._shared import map_shared

_ENTRY = struct.Struct("qq")
_TAIL = 0

# Record locks belong to a process, not a thread. They exclude no thread of their owner, and the
# kernel reports false deadlocks if one thread holds one while another waits.
_turn = threading.Lock()


def _new_turn() -> None:
    global _turn
    _turn = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_new_turn)


class Spool:
    """An unlinked temporary file: a table with an entry for each key, then the pieces.

    An entry is written after its piece, and the kernel frees a dead process's locks, so a process
    may be killed at any moment. A pickled spool is an empty one.
    """

    def __init__(self, keys: int) -> None:
        self._keys = keys
        self._known: dict[int, tuple[int, int]] = {}
        self._memory: Array = np.empty(0, np.uint8)
        with _disk_errors(), tempfile.TemporaryFile(prefix="batchkit-") as file:
            file.truncate(keys * _ENTRY.size)
            self.descriptor = os.dup(file.fileno())
        weakref.finalize(self, os.close, self.descriptor).atexit = False

    def __reduce__(self) -> tuple[Any, ...]:
        return Spool, (self._keys,)

    def fetch(self, key: int, fill: Callable[[io.RawIOBase], object]) -> tuple[int, int]:
        """The offset and size of a piece, which ``fill`` writes unless some process has done so."""
        if key not in self._known:
            with _turn, _locked(self.descriptor, key + 1):
                entry = os.pread(self.descriptor, _ENTRY.size, key * _ENTRY.size)
                if not any(entry):
                    entry = _ENTRY.pack(*self._append(fill))
                    with _disk_errors():
                        os.pwrite(self.descriptor, entry, key * _ENTRY.size)
                self._known[key] = _ENTRY.unpack(entry)
        return self._known[key]

    def view(self, key: int, fill: Callable[[io.RawIOBase], object]) -> Array:
        """The bytes of a piece, mapped."""
        offset, size = self.fetch(key, fill)
        memory = self._memory
        if offset + size > len(memory):
            # Mapping well past the end costs nothing, and keeps the mappings few as the file grows.
            with _disk_errors():
                memory = np.frombuffer(map_shared(self.descriptor, 2 * (offset + size)), np.uint8)
            memory.flags.writeable = False
            self._memory = memory
        return memory[offset : offset + size]

    def _append(self, fill: Callable[[io.RawIOBase], object]) -> tuple[int, int]:
        with contextlib.ExitStack() as locks:
            tail = _Tail(self.descriptor, locks)
            try:
                fill(tail)
                tail.write(b"")
            except BaseException:
                if tail.start:
                    os.ftruncate(self.descriptor, tail.start)
                raise
            return tail.start, tail.size


class _Tail(io.RawIOBase):
    """The end of a spool. It is locked at the first write, so processes can decode side by side."""

    def __init__(self, descriptor: int, locks: contextlib.ExitStack) -> None:
        self.start = self.size = 0
        self._descriptor = descriptor
        self._locks = locks

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self.size

    def write(self, data: Any) -> int:
        if not self.start:
            self._locks.enter_context(_locked(self._descriptor, _TAIL))
            self.start = round_up(os.fstat(self._descriptor).st_size)
        view, done = memoryview(data), 0
        with _disk_errors():
            while done < len(view):
                done += os.pwrite(self._descriptor, view[done:], self.start + self.size + done)
        self.size += done
        return done


@contextlib.contextmanager
def _locked(descriptor: int, byte: int) -> Iterator[None]:
    import fcntl  # Windows has none, and must still be able to import batchkit.

    try:
        with _disk_errors():
            fcntl.lockf(descriptor, fcntl.LOCK_EX, 1, byte)
        yield
    finally:
        fcntl.lockf(descriptor, fcntl.LOCK_UN, 1, byte)


@contextlib.contextmanager
def _disk_errors() -> Iterator[None]:
    try:
        yield
    except OSError as cause:
        raise SourceError(
            f"Decoded rows cannot be kept in {tempfile.tempdir}: {cause.strerror}.\n"
            "Set TMPDIR to a folder on a local disk with room for the uncompressed data."
        ) from cause
