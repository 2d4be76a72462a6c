"""Decoded data on disk, written once and shared by the workers."""

from __future__ import annotations

import contextlib
import hashlib
import io
import os
import shutil
import stat
import struct
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, cast

import numpy as np

from batchkit._core._errors import Unavailable
from batchkit._core._tensors import Array
from batchkit._memory._arena import ALIGNMENT, round_up
from batchkit._memory._shared import map_shared

_RECORD = struct.Struct("16sq")
_TAIL, _END = 0, 1  # The bytes that are locked to append, and to use the header.

# Record locks belong to a process, not a thread. They exclude no thread of their owner, and the
# kernel reports false deadlocks if one thread holds one while another waits.
_turn = threading.Lock()


def _new_turn() -> None:
    global _turn
    _turn = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_new_turn)


class Spool:
    """An unlinked temporary file: a header, then pieces that each start with their key and size.

    The header says where the last whole piece ends, and the kernel frees a dead process's locks,
    so a process may be killed at any moment. A pickled spool opens the same file if it can, as on
    Linux while the process that pickled it lives. Otherwise it is an empty one.
    """

    def __init__(self) -> None:
        token = os.urandom(16)
        with _disk_errors(), tempfile.TemporaryFile(prefix="batchkit-", buffering=0) as file:
            file.write(_RECORD.pack(token, ALIGNMENT))
            self._adopt(os.dup(file.fileno()), token)

    def _adopt(self, descriptor: int, token: bytes) -> None:
        self.descriptor = descriptor
        self._token = token
        self._known: dict[bytes, tuple[int, int]] = {}
        self._seen = ALIGNMENT
        self._memory: Array = np.empty(0, np.uint8)
        _alive[token] = self
        weakref.finalize(self, os.close, descriptor).atexit = False

    def __reduce__(self) -> tuple[Any, ...]:
        path = f"/proc/{os.getpid()}/fd/{self.descriptor}"
        return _reopened, (self._token, path, os.fstat(self.descriptor).st_ino)

    def fetch(self, key: object, fill: Callable[[io.RawIOBase], object]) -> tuple[int, int]:
        """The offset and size of a piece, which ``fill`` writes unless some process has done so."""
        name = hashlib.blake2b(str(key).encode(), digest_size=16).digest()
        if name not in self._known:
            with _turn, _locked(self.descriptor, 2 + int.from_bytes(name[:7], "big")):
                self._catch_up()
                if name not in self._known:
                    self._append(name, fill)
                    self._catch_up()
        return self._known[name]

    def stage(self, key: object, fill: Callable[[io.RawIOBase], object]) -> tuple[int, int]:
        """As ``fetch``, by way of a file of its own, so that ``fill`` holds up no other thread."""
        with _disk_errors(), tempfile.TemporaryFile(prefix="batchkit-") as file:
            fill(cast(io.RawIOBase, file))
            file.seek(0)
            return self.fetch(key, lambda sink: shutil.copyfileobj(file, sink, 1 << 20))

    def view(self, key: object, fill: Callable[[io.RawIOBase], object]) -> Array:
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

    def _catch_up(self) -> None:
        with _locked(self.descriptor, _END):
            end = _record(self.descriptor, 0)[1]
        while self._seen < end:
            name, size = _record(self.descriptor, self._seen)
            self._known[name] = self._seen + ALIGNMENT, size
            self._seen = round_up(self._seen + ALIGNMENT + size)

    def _append(self, name: bytes, fill: Callable[[io.RawIOBase], object]) -> None:
        with contextlib.ExitStack() as locks:
            tail = _Tail(self.descriptor, locks)
            try:
                fill(tail)
                tail.write(b"")
            except BaseException:
                if tail.start:
                    os.ftruncate(self.descriptor, tail.start - ALIGNMENT)
                raise
            header = _RECORD.pack(self._token, round_up(tail.start + tail.size))
            with _disk_errors(), _locked(self.descriptor, _END):
                os.pwrite(self.descriptor, _RECORD.pack(name, tail.size), tail.start - ALIGNMENT)
                os.pwrite(self.descriptor, header, 0)


# Closing a second descriptor of a file would drop the locks that the process holds by the first.
_alive: weakref.WeakValueDictionary[bytes, Spool] = weakref.WeakValueDictionary()


def _reopened(token: bytes, path: str, inode: int) -> Spool:
    if (spool := _alive.get(token)) is not None:
        return spool
    with contextlib.suppress(OSError):
        status = os.stat(path)
        if stat.S_ISREG(status.st_mode) and (status.st_ino, status.st_nlink) == (inode, 0):
            with open(path, "r+b", buffering=0) as file:
                if file.read(len(token)) == token:
                    spool = Spool.__new__(Spool)
                    spool._adopt(os.dup(file.fileno()), token)
    return spool or Spool()


def _record(descriptor: int, offset: int) -> tuple[bytes, int]:
    with _disk_errors():
        return _RECORD.unpack(os.pread(descriptor, _RECORD.size, offset))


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
            self.start = _record(self._descriptor, 0)[1] + ALIGNMENT
        view, done = memoryview(data).cast("B"), 0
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
        raise Unavailable(
            f"Decoded rows cannot be kept in {tempfile.tempdir}: {cause.strerror}.\n"
            "Set TMPDIR to a folder on a local disk with room for the uncompressed data."
        ) from cause
