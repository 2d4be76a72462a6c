"""The pieces of local files without a ``cache_dir``: written once, and shared by the workers.

It has no name, so nothing is left behind however the program ends, and it never evicts. A maker
locks the byte that stands for its piece, and the end of the file only from its first write on.
"""

from __future__ import annotations

import contextlib
import io
import math
import os
import shutil
import stat
import struct
import tempfile
import weakref
from typing import Any, cast

import numpy as np

from batchkit._core._dtypes import DType
from batchkit._core._errors import Unavailable
from batchkit._core._locks import Locks
from batchkit._core._tensors import Array
from batchkit._memory._arena import ALIGNMENT, round_up
from batchkit._memory._shared import map_shared

from ._piece import Fill, Piece
from ._threads import is_one_of_many

_RECORD = struct.Struct("16sq")
_TAIL, _END = 0, 1  # The bytes that are locked to append, and to use the header.
_MOST_HELD = 1 << 14  # pyarrow writes a table in a dozen parts, most of them a few bytes long.
_STAGED = 1 << 29  # The size of a file that is too large to be unpacked beside the spool first.


class Spool:
    """An unlinked temporary file: a header, then pieces that each start with their key and size.

    The header says where the last whole piece ends, and the kernel frees a dead process's locks,
    so a process may be killed at any moment. A pickled spool opens the same file if it can, as on
    Linux while the process that pickled it lives. Otherwise it is an empty one.
    """

    def __init__(self) -> None:
        token = os.urandom(16)
        with _disk_errors, tempfile.TemporaryFile(prefix="batchkit-", buffering=0) as file:
            file.write(_RECORD.pack(token, ALIGNMENT))
            self._adopt(os.dup(file.fileno()), token)

    def _adopt(self, descriptor: int, token: bytes) -> None:
        self.descriptor = descriptor
        self._locks = Locks(descriptor)
        self._token = token
        self._known: dict[bytes, tuple[int, int]] = {}
        self._seen = ALIGNMENT
        self._memory: Array = np.empty(0, np.uint8)
        _alive[token] = self
        weakref.finalize(self, os.close, descriptor).atexit = False

    def __reduce__(self) -> tuple[Any, ...]:
        path = f"/proc/{os.getpid()}/fd/{self.descriptor}"
        return _reopened, (self._token, path, os.fstat(self.descriptor).st_ino)

    def fetch(self, name: str, fill: Fill) -> tuple[int, int]:
        """The offset and size of a piece, which ``fill`` writes unless some process has done so."""
        if (key := bytes.fromhex(name[:32])) not in self._known:
            with contextlib.ExitStack() as stack:
                with _disk_errors:
                    stack.enter_context(self._locks.alone(2 + int.from_bytes(key[:7], "big")))
                    # A misreading, while another piece is added, at worst makes this one twice.
                    if _record(self.descriptor, 0)[1] != self._seen:
                        with self._locks.alone(_END):
                            self._catch_up()
                if key not in self._known:
                    self._append(key, fill, _Tail(self._locks, stack))
        return self._known[key]

    def offer(self, name: str, piece: Piece, fill: Fill) -> None:
        # Threads that index side by side would take turns at the end of the spool, so each fills a
        # file of its own first. A large file does take its turn, rather than twice its room.
        if not is_one_of_many() or piece.file.size >= _STAGED:
            self.fetch(name, fill)
            return
        with _disk_errors, tempfile.TemporaryFile(prefix="batchkit-") as file:
            fill(cast(io.RawIOBase, file))
            file.seek(0)
            self.fetch(name, lambda sink: shutil.copyfileobj(file, sink, 1 << 20))

    def read(self, name: str, piece: Piece, starts: list[int], sizes: list[int]) -> list[bytes]:
        memory = self.view(name, piece).data
        return [bytes(memory[start : start + size]) for start, size in zip(starts, sizes)]

    def view(self, name: str, piece: Piece) -> Array:
        offset, size = self.fetch(name, piece.fill)
        memory = self._memory
        if offset + size > len(memory):
            # Mapping well past the end costs nothing, and keeps the mappings few as the file grows.
            with _disk_errors:
                memory = np.frombuffer(map_shared(self.descriptor, 2 * (offset + size)), np.uint8)
            memory.flags.writeable = False
            self._memory = memory
        return memory[offset : offset + size]

    def _catch_up(self) -> None:
        """The caller holds ``_END``."""
        end = _record(self.descriptor, 0)[1]
        while self._seen < end:
            key, size = _record(self.descriptor, self._seen)
            self._known[key] = self._seen + ALIGNMENT, size
            self._seen = round_up(self._seen + ALIGNMENT + size)

    def _append(self, key: bytes, fill: Fill, tail: _Tail) -> None:
        try:
            fill(tail)
            tail.drain()
        except BaseException:
            if tail.start:
                os.ftruncate(self.descriptor, tail.start - ALIGNMENT)
            raise
        header = _RECORD.pack(self._token, round_up(tail.start + tail.size))
        with _disk_errors, self._locks.alone(_END):
            os.pwrite(self.descriptor, _RECORD.pack(key, tail.size), tail.start - ALIGNMENT)
            os.pwrite(self.descriptor, header, 0)
            self._catch_up()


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


def table_on_disk(shape: tuple[int, ...], dtype: DType) -> Array:
    """Zeros in a temporary file. It is given its blocks now: a mapping that finds none is fatal."""
    size = math.prod(shape) * dtype.itemsize
    with _disk_errors, tempfile.TemporaryFile(prefix="batchkit-") as file:
        if hasattr(os, "posix_fallocate"):
            os.posix_fallocate(file.fileno(), 0, size)
        else:
            file.writelines(bytes(min(size - at, 1 << 20)) for at in range(0, size, 1 << 20))
            file.flush()
        return np.frombuffer(map_shared(file.fileno(), size), dtype).reshape(shape)


def _record(descriptor: int, offset: int) -> tuple[bytes, int]:
    return _RECORD.unpack(os.pread(descriptor, _RECORD.size, offset))


class _Tail(io.RawIOBase):
    """The end of a spool. It is locked only to write, so processes can decode side by side."""

    def __init__(self, locks: Locks, stack: contextlib.ExitStack) -> None:
        self.start = self.size = 0
        self._descriptor = locks.descriptor
        self._locks, self._stack = locks, stack
        self._held = bytearray()

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self.size

    def write(self, data: Any) -> int:
        view = memoryview(data).cast("B")
        if len(self._held) + len(view) <= _MOST_HELD:
            self._held += view
        else:
            self.drain(view)
        self.size += len(view)
        return len(view)

    def drain(self, more: bytes | memoryview = b"") -> None:
        with _disk_errors:
            if not self.start:
                self._stack.enter_context(self._locks.alone(_TAIL))
                self.start = _record(self._descriptor, 0)[1] + ALIGNMENT
            at = self.start + self.size - len(self._held)
            for rest in memoryview(self._held), memoryview(more):
                while rest:
                    done = os.pwrite(self._descriptor, rest, at)
                    rest, at = rest[done:], at + done
        self._held = bytearray()


class _DiskErrors:
    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, cause: BaseException | None, trace: object) -> None:
        if isinstance(cause, OSError):
            raise Unavailable(
                f"Decoded rows cannot be kept in {tempfile.tempdir}: {cause.strerror}.\n"
                "Set TMPDIR to a folder on a local disk with room for the uncompressed data."
            ) from cause


_disk_errors = _DiskErrors()
