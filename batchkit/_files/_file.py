"""A file that must stay as it was when its source was made."""

from __future__ import annotations

import abc
import hashlib
import itertools
import operator
import os
import stat
from collections.abc import Callable, Iterable
from typing import BinaryIO

import numpy as np

from batchkit._core._errors import SourceError, Unavailable
from batchkit._core._tensors import Array
from batchkit._memory._shared import map_shared

# Spans that lie within this many bytes for each are read in one call, up to a limit.
_NEAR, _MOST_TOGETHER = 1024, 4 << 20
SMALL_FILE = 1 << 16  # Opening such a file takes longer than reading all of it.
_MOST_AT_ONCE = 1 << 30  # Linux gives less than 2 GiB for one read.


class Origin(abc.ABC):
    """What pieces are made of: a file, or an array that is kept in many.

    ``path`` is for messages, and holds no credentials. ``version`` changes with the content,
    and is None if a server tells nothing that does.
    """

    is_remote: bool
    path: str
    size: int
    version: str | None

    @abc.abstractmethod
    def check(self) -> None:
        """Raise if the file has changed or is gone."""

    def _address(self) -> str:
        return self.path

    def entry(self, what: str) -> str:
        """The name in the cache for something made from this version of the file."""
        text = "\0".join([self._address(), str(self.size), self.version or "", what])
        return hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=20).hexdigest()

    def _changed(self, size: int, otherwise: str) -> Unavailable:
        detail = otherwise if size == self.size else f"it had {self.size} bytes and has {size}"
        return Unavailable(
            f"{self.path} has changed since it was indexed: {detail}.\n"
            "Make the source again, once nothing writes to the file."
        )


class File(Origin):
    """Bytes on a disk or behind a URL."""

    @abc.abstractmethod
    def read(self, spans: Iterable[tuple[int, int]]) -> list[bytes]:
        """The bytes from each start to its stop, or to the end of the file."""

    @abc.abstractmethod
    def opener(self) -> Callable[[], BinaryIO]:
        """A function that opens the file at its start. Looking at the start again is cheap."""

    @abc.abstractmethod
    def sibling(self, name: str) -> File | None:
        """The file of this name in the same folder, if there is one."""


class LocalFile(File):
    """Holds no descriptor, so that a source may have any number of files."""

    is_remote = False

    def __init__(self, path: str) -> None:
        self.path = path
        status = self._status()
        if not stat.S_ISREG(status.st_mode):
            raise SourceError(
                f"{path} is not a regular file, so its rows cannot be read by number.\n"
                "Save what it gives to a file."
            )
        self.size = status.st_size
        self.version, self._time = str(status.st_mtime_ns), status.st_mtime_ns

    def check(self) -> None:
        self._compare(self._status())

    def _compare(self, status: os.stat_result) -> None:
        if status.st_size != self.size or status.st_mtime_ns != self._time:
            raise self._changed(status.st_size, "its modification time differs")

    def read(self, spans: Iterable[tuple[int, int]]) -> list[bytes]:
        pairs = list(spans)
        return self.read_at([start for start, _ in pairs], [stop - start for start, stop in pairs])

    def read_at(self, starts: list[int], sizes: list[int]) -> list[bytes]:
        try:
            descriptor = os.open(self.path, os.O_RDONLY)
            try:
                parts = read_at(descriptor, starts, sizes)
                status = os.fstat(descriptor)  # Afterwards, to see a write during the read too.
            finally:
                os.close(descriptor)
        except OSError as cause:
            raise unreadable(self.path, cause) from cause
        self._compare(status)
        return parts

    def opener(self) -> Callable[[], BinaryIO]:
        return self.open

    def open(self) -> BinaryIO:
        try:
            return open(self.path, "rb")
        except OSError as cause:
            raise unreadable(self.path, cause) from cause

    def sibling(self, name: str) -> File | None:
        path = os.path.join(os.path.dirname(self.path), name)
        return LocalFile(path) if os.path.lexists(path) else None

    def _status(self) -> os.stat_result:
        try:
            return os.stat(self.path)
        except OSError as cause:
            raise unreadable(self.path, cause) from cause


def read_at(descriptor: int, starts: list[int], sizes: list[int]) -> list[bytes]:
    if len(starts) == 1 and sizes[0] <= _MOST_AT_ONCE:  # As a batch asks of each of many files.
        return [os.pread(descriptor, sizes[0], starts[0])]
    near = min(_NEAR * len(starts), _MOST_TOGETHER)
    if len(starts) > 4 and abs(starts[-1] - starts[0]) <= near:
        first, stops = min(starts), list(map(operator.add, starts, sizes))
        if (size := max(stops) - first) <= near:
            data = os.pread(descriptor, size, first)
            return [data[start - first : stop - first] for start, stop in zip(starts, stops)]
    if max(sizes, default=0) <= _MOST_AT_ONCE:
        return list(map(os.pread, itertools.repeat(descriptor), sizes, starts))
    return [
        b"".join(
            os.pread(descriptor, min(size - done, _MOST_AT_ONCE), start + done)
            for done in range(0, size, _MOST_AT_ONCE)
        )
        for start, size in zip(starts, sizes)
    ]


def map_file(descriptor: int, file: Origin) -> Array:
    """All the bytes of a descriptor, which is then closed. Errors name ``file``."""
    try:
        size = os.fstat(descriptor).st_size
        memory = np.frombuffer(map_shared(descriptor, size, writable=False) if size else b"", "u1")
    except OSError as cause:
        raise unreadable(file.path, cause) from cause
    finally:
        os.close(descriptor)
    memory.flags.writeable = False
    return memory


def read_whole(path: str) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.readall()
    except OSError as cause:
        raise unreadable(path, cause) from cause


def unreadable(path: str, cause: OSError) -> Unavailable:
    return Unavailable(
        f"{path} cannot be read: {cause.strerror}.\n"
        "It must stay readable at this path, on every machine, while the source is in use."
    )
