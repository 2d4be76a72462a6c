"""The library's one kind of lock between processes: on the bytes of a file.

These are POSIX record locks, which a forked process does not inherit, and which the kernel frees
when their process dies. They belong to a whole process, which has three consequences. Its threads
must be told apart here. Locks are polled, since the kernel would report false deadlocks between
waiting threads. And closing any descriptor of a file drops them all, so each file is opened once.
"""

from __future__ import annotations

import collections
import contextlib
import errno
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator

_alive: weakref.WeakSet[Locks] = weakref.WeakSet()
_opened: dict[str, Locks] = {}
_opening = threading.Lock()


def _forget() -> None:
    global _opening
    _opening = threading.Lock()
    for locks in _alive:
        locks.reset()
    while _opened:
        with contextlib.suppress(OSError):
            _opened.popitem()[1].close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget)


def locks_in(path: str) -> Locks:
    """The locks in a file, which is made if need be, and stays open."""
    with _opening:
        return _open(path)


@contextlib.contextmanager
def locked(path: str, waiting: Callable[[], None]) -> Iterator[None]:
    """Hold a file alone, where its file system has locks. It is open only for that long."""
    with _opening:
        locks = _open(path := os.path.realpath(path))
        locks.users += 1
    try:
        with contextlib.ExitStack() as stack:
            # Windows and some network file systems have none.
            with contextlib.suppress(ImportError, OSError):
                stack.enter_context(locks.alone(0, waiting))
            yield
    finally:
        with _opening:
            locks.users -= 1
            if not locks.users:
                locks.close()
                if _opened.get(path) is locks:
                    del _opened[path]


def _open(path: str) -> Locks:
    if path not in _opened or not os.fstat(_opened[path].descriptor).st_nlink:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        _opened[path] = Locks(os.open(path, os.O_RDWR | os.O_CREAT, 0o666))
    return _opened[path]


class Locks:
    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self.is_new = True  # Until its owner has looked at what the file stands for.
        self.users = 0
        self.reset()
        _alive.add(self)

    def reset(self) -> None:
        """Hold nothing, as a forked process must."""
        self._held: collections.Counter[int] = collections.Counter()
        self._guard = threading.RLock()
        # This process's threads queue for a byte here, so that only one of them polls for it.
        self._queues: weakref.WeakValueDictionary[int, threading.Lock] = (
            weakref.WeakValueDictionary()
        )

    def close(self) -> None:
        descriptor, self.descriptor = self.descriptor, -1
        if descriptor >= 0:
            os.close(descriptor)

    @contextlib.contextmanager
    def alone(self, byte: int, waiting: Callable[[], None] | None = None) -> Iterator[None]:
        """Hold ``byte`` inside. ``waiting`` is called if another process has it."""
        with self._guard:
            queue = self._queues.setdefault(byte, threading.Lock())
        with queue:
            start = time.monotonic()
            while not self._take(byte):
                if waiting is not None:
                    waiting()
                    waiting = None
                # So the pauses add a sixteenth to a wait at most.
                time.sleep(min(max((time.monotonic() - start) / 16, 0.0002), 0.02))
            try:
                yield
            finally:
                self.release(byte)

    def share(self, byte: int) -> None:
        """Hold ``byte`` until ``release``, along with anybody else. It is never held ``alone``."""
        with self._guard:
            while not self._try(byte, shared=True):
                time.sleep(0.001)  # Another process is asking ``is_held``.
            self._held[byte] += 1

    def release(self, byte: int) -> None:
        with self._guard:
            self._held[byte] -= 1
            if self._held[byte] <= 0:
                del self._held[byte]
                self._unlock(byte)

    def is_held(self, byte: int) -> bool:
        with self._guard:
            if byte in self._held or not self._try(byte, shared=False):
                return True
            self._unlock(byte)
            return False

    def _take(self, byte: int) -> bool:
        with self._guard:
            if is_taken := self._try(byte, shared=False):
                self._held[byte] = 1
            return is_taken

    def _try(self, byte: int, *, shared: bool) -> bool:
        import fcntl  # Windows has none, and must still be able to import batchkit.

        try:
            kind = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
            fcntl.lockf(self.descriptor, kind | fcntl.LOCK_NB, 1, byte)
        except OSError as error:
            if error.errno not in (errno.EACCES, errno.EAGAIN):
                raise
            return False
        return True

    def _unlock(self, byte: int) -> None:
        import fcntl

        if self.descriptor >= 0:  # Else a forked process is letting go of what its parent took.
            fcntl.lockf(self.descriptor, fcntl.LOCK_UN, 1, byte)
