"""Giving a forked worker its own position in the files that it inherits.

Forked processes share one position in each open file, so a source that seeks and then reads would
get the bytes of another worker's row.
"""

from __future__ import annotations

import contextlib
import os
import stat

_OWN = "/proc/self/fd"


def read_positions() -> dict[int, int]:
    """The position in each regular file that is open for reading alone. Empty but on Linux."""
    import fcntl

    positions = {}
    for descriptor in map(int, os.listdir(_OWN) if os.path.isdir(_OWN) else ()):
        with contextlib.suppress(OSError):
            read_only = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY
            if read_only and stat.S_ISREG(os.fstat(descriptor).st_mode):
                positions[descriptor] = os.lseek(descriptor, 0, os.SEEK_CUR)
    return positions


def reopen(positions: dict[int, int]) -> None:
    for descriptor, position in positions.items():
        with contextlib.suppress(OSError):
            if not stat.S_ISREG(os.fstat(descriptor).st_mode):
                continue  # Another thread closed the file before the fork.
            own = os.open(f"{_OWN}/{descriptor}", os.O_RDONLY)
            try:
                os.lseek(own, position, os.SEEK_SET)
                os.dup2(own, descriptor, os.get_inheritable(descriptor))
            finally:
                os.close(own)
