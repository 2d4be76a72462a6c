"""Locks on the bytes of one file, between the threads and processes of a machine.

These are POSIX record locks, which a forked process does not inherit, and which the kernel frees
when their process dies. They belong to a whole process, so its threads are told apart here, and
they are polled, since the kernel would report false deadlocks between waiting threads.
"""

from __future__ import annotations

import collections
import contextlib
import errno
import os
import threading
import time
import weakref
from collections.abc import Iterator

# Closing any descriptor of a file drops all the process's locks on it, so each is opened once.
_opened: dict[str, Locks] = {}
_opening = threading.Lock()


def _forget() -> None:
    global _opening
    _opening = threading.Lock()
    while _opened:
        with contextlib.suppress(OSError):
            os.close(_opened.popitem()[1].descriptor)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget)


def locks_in(path: str) -> Locks:
    with _opening:
        if path not in _opened or not os.fstat(_opened[path].descriptor).st_nlink:
            os.makedirs(os.path.dirname(path), exist_ok=True)
            _opened[path] = Locks(os.open(path, os.O_RDWR | os.O_CREAT, 0o666))
        return _opened[path]


class Locks:
    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self.is_new = True  # Until its owner has looked at what the file stands for.
        self._held: collections.Counter[int] = collections.Counter()
        self._guard = threading.RLock()
        # This process's threads queue for a byte here, so that only one of them polls for it.
        self._queues: weakref.WeakValueDictionary[int, threading.Lock] = (
            weakref.WeakValueDictionary()
        )

    @contextlib.contextmanager
    def alone(self, byte: int) -> Iterator[None]:
        with self._guard:
            queue = self._queues.setdefault(byte, threading.Lock())
        with queue:
            pause = 0.0005
            while not self._take(byte):
                time.sleep(pause := min(2 * pause, 0.02))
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

        fcntl.lockf(self.descriptor, fcntl.LOCK_UN, 1, byte)
