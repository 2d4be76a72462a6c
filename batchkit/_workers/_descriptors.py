"""The files that a forked process inherits. Finding their descriptors needs Linux."""

from __future__ import annotations

import contextlib
import io
import os
import socket
import stat
from collections.abc import Iterable

_OWN = "/proc/self/fd"

# The device and inode of each descriptor.
Inherited = dict[int, tuple[int, int]]


def _descriptors() -> dict[int, os.stat_result]:
    """All but the standard streams and their copies, which are meant to be shared."""
    found = {}
    for descriptor in map(int, os.listdir(_OWN) if os.path.isdir(_OWN) else ()):
        with contextlib.suppress(OSError):
            found[descriptor] = os.fstat(descriptor)
    standard = {_identity(found[number]) for number in (1, 2) if number in found}
    return {
        descriptor: status
        for descriptor, status in found.items()
        if descriptor > 2 and _identity(status) not in standard
    }


def _identity(status: os.stat_result) -> tuple[int, int]:
    return status.st_dev, status.st_ino


def _flags(descriptor: int) -> int:
    import fcntl

    kept = os.O_ACCMODE | os.O_APPEND | os.O_NONBLOCK | os.O_SYNC | getattr(os, "O_DIRECT", 0)
    return fcntl.fcntl(descriptor, fcntl.F_GETFL) & kept


def _is_only_written(descriptor: int) -> bool:
    """Whether several writers need their shared position, so as not to overwrite each other."""
    return _flags(descriptor) & (os.O_ACCMODE | os.O_APPEND) == os.O_WRONLY


def flush(files: Iterable[io.IOBase]) -> None:
    """Write out what the program has buffered, or each worker would write its own copy of that."""
    for file in files:
        with contextlib.suppress(OSError, ValueError):  # It is closed, or has no descriptor.
            # Flushing a pipe could block.
            if stat.S_ISREG(os.fstat(file.fileno()).st_mode) and file.writable():
                file.flush()


def read_positions() -> dict[int, int]:
    """The position in each file in which a forked process should have its own."""
    positions = {}
    for descriptor, status in _descriptors().items():
        with contextlib.suppress(OSError):
            if stat.S_ISREG(status.st_mode) and not _is_only_written(descriptor):
                positions[descriptor] = os.lseek(descriptor, 0, os.SEEK_CUR)
    return positions


def reopen(positions: dict[int, int]) -> None:
    """Stop sharing positions, or a source that seeks and reads would get another worker's row.

    The files' ``flock`` locks then stay with the program, too.
    """
    for descriptor, position in positions.items():
        with contextlib.suppress(OSError):
            if not stat.S_ISREG(os.fstat(descriptor).st_mode):
                continue  # Another thread closed the file before the fork.
            own = os.open(f"{_OWN}/{descriptor}", _flags(descriptor))
            try:
                os.lseek(own, position, os.SEEK_SET)
                os.dup2(own, descriptor, os.get_inheritable(descriptor))
            finally:
                os.close(own)


def inherit(but: set[int]) -> Inherited:
    """The descriptors that ``let_go`` is to watch. No worker needs a server's port at all."""
    inherited = {}
    for descriptor, status in _descriptors().items():
        if stat.S_ISSOCK(status.st_mode) and _listens(descriptor):
            _disable(descriptor)
        elif descriptor not in but:
            inherited[descriptor] = _identity(status)
    return inherited


def let_go(inherited: Inherited, program: int) -> None:
    """Let go of what the program has closed, so that a pipe's other end sees its end, say.

    A file that can be read and still has its name stays: holding it does no harm, and a source may
    have swapped its own handle for another while its copy in a worker still reads from this one.
    """
    for descriptor, identity in list(inherited.items()):
        try:
            if _identity(os.stat(f"/proc/{program}/fd/{descriptor}")) == identity:
                continue
        except FileNotFoundError:
            pass
        except OSError:
            continue
        with contextlib.suppress(OSError):
            status = os.fstat(descriptor)
            if _identity(status) == identity:  # Else this process has closed it too.
                is_file = stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode)
                if is_file and status.st_nlink and not _is_only_written(descriptor):
                    continue
                _disable(descriptor)
        del inherited[descriptor]


def _listens(descriptor: int) -> bool:
    with contextlib.suppress(OSError):
        # SOCK_NONBLOCK keeps a default timeout from changing the mode, which the program shares.
        view = socket.socket(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK, fileno=descriptor)
        try:
            return bool(view.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN))
        finally:
            view.detach()
    return False


def _disable(descriptor: int) -> None:
    """Keep the number taken, since an object still refers to it, and make any use of it fail."""
    nothing = os.open(os.devnull, os.O_PATH)
    os.dup2(nothing, descriptor, inheritable=False)
    os.close(nothing)
