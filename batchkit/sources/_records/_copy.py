"""The rows of small local files, held in memory: a system call takes longer than parsing a row."""

from __future__ import annotations

import weakref
from collections.abc import Callable

import numpy as np

from batchkit._collate._columns import Taken, distinct
from batchkit._core._errors import SourceError
from batchkit._core._per_process import PerProcess
from batchkit._core._tensors import Array
from batchkit._files import File, Rechecks

MOST_BYTES = 1 << 25  # Of all the copies in one process.
_BYTES_OF_A_READ = 4096  # Copying these takes about as long as reading one row from its file.
_guard = PerProcess()
_taken = 0


def rows_that_pay(size: int, files: int) -> int:
    """Reading so many rows costs a quarter of a copy. Whoever has read them will mostly go on."""
    return (size // _BYTES_OF_A_READ + files) // 4


class Copy:
    """Row ``i`` is ``data[offsets[i]:offsets[i + 1]]``, and file ``n`` starts at ``starts[n]``."""

    def __init__(self, data: bytes, offsets: Array, files: list[File], starts: Array) -> None:
        self._parts = [(np.frombuffer(data, np.uint8), offsets)]
        self._files, self._ends, self._rechecks = files, starts[1:], Rechecks()

    def records(self, rows: Array) -> list[bytes]:
        files = self._files
        if len(files) == 1:
            files[0].check()
        elif len(recent := self._rechecks.recent()) < len(files):
            for number in distinct(self._ends.searchsorted(rows, "right"), len(files)):
                if number not in recent:
                    files[number].check()
                    recent.add(number)
        return Taken(self._parts, None, rows, "bytes").values()


def if_room(size: int, make: Callable[[], Copy]) -> Copy | None:
    """A file that cannot be read is left to be reported with the rows that are in it."""
    if not _take(size):
        return None
    try:
        copy = make()
    except (SourceError, MemoryError):
        _take(-size)
        return None
    weakref.finalize(copy, _take, -size).atexit = False
    return copy


def _take(size: int) -> bool:
    global _taken
    with _guard.lock:
        if fits := size <= 0 or _taken + size <= MOST_BYTES:
            _taken += size
        return fits
