"""The seal of a piece: a small file beside it, which says what the piece must hold.

A run reads a piece through, and compares its checksum, when it first uses it and again whenever
anything has written to its file. The seal notes the last such check, which spares the run's other
processes theirs. Nothing in the cache writes to a whole piece or sets its times, so the time of
its last use is the modification time of the seal.
"""

from __future__ import annotations

import contextlib
import os
import struct
import time
import zlib
from typing import TypeAlias

Stamp: TypeAlias = tuple[int, int, int, int]

_LAYOUT = struct.Struct("<IqQqqq")  # The checksum, and the time and the stamp of the last check.
_BLOCK = 1 << 18  # It is still in the processor's cache when it is summed.
SEAL_SIZE = _LAYOUT.size


def stamp(status: os.stat_result) -> Stamp:
    """A writer can put the modification time back, but no program can set the ctime."""
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def first_checksum(name: str) -> int:
    """A checksum starts from the piece's name, so that another piece cannot pass for it."""
    return zlib.crc32(name.encode())


def seal_of(path: str) -> str:
    return f"{path.removesuffix('.piece')}.seal"


def write_seal(path: str, checksum: int, checked: Stamp, flags: int = 0) -> None:
    descriptor = os.open(seal_of(path), os.O_WRONLY | flags, 0o666)
    try:
        os.write(descriptor, _LAYOUT.pack(checksum, time.time_ns(), *checked))
    finally:
        os.close(descriptor)


def is_sound(path: str, name: str, descriptor: int, now: Stamp, since: int) -> bool:
    """Whether a piece holds what was written. A check from the time ``since`` on still counts."""
    try:
        with open(seal_of(path), "rb", buffering=0) as file:
            checksum, checked_at, *then = _LAYOUT.unpack(file.read(SEAL_SIZE))
        if tuple(then) == now and since <= checked_at <= time.time_ns():
            return True
        # It is read and not mapped, since a bad sector under a mapping would end the process.
        found = first_checksum(name)
        for start in range(0, now[1], _BLOCK):
            found = zlib.crc32(os.pread(descriptor, _BLOCK, start), found)
    except (OSError, struct.error):
        return False
    if found != checksum:
        return False
    with contextlib.suppress(OSError):  # A cache that cannot be written to is still read.
        write_seal(path, checksum, now)
    return True
