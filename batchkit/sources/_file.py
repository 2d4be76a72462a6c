"""A file that must stay as it was when it was indexed."""

from __future__ import annotations

import os
import stat
from typing import BinaryIO

from batchkit._core._errors import SourceError


class File:
    """Holds no descriptor, so that a source may have any number of files."""

    def __init__(self, path: str) -> None:
        self.path = path
        try:
            status = os.stat(path)
        except OSError as cause:
            raise self._unreadable(cause) from cause
        if not stat.S_ISREG(status.st_mode):
            raise SourceError(
                f"{path} is not a regular file, so its rows cannot be read by number.\n"
                "Save what it gives to a file."
            )
        self.size = status.st_size
        self._modified = status.st_mtime_ns

    def check(self) -> None:
        try:
            status = os.stat(self.path)
        except OSError as cause:
            raise self._unreadable(cause) from cause
        if (status.st_size, status.st_mtime_ns) != (self.size, self._modified):
            detail = "its modification time differs"
            if status.st_size != self.size:
                detail = f"it had {self.size} bytes and has {status.st_size}"
            raise SourceError(
                f"{self.path} has changed since it was indexed: {detail}.\n"
                "Make the source again, once nothing writes to the file."
            )

    def open(self) -> BinaryIO:
        try:
            return open(self.path, "rb")
        except OSError as cause:
            raise self._unreadable(cause) from cause

    def read(self, spans: list[tuple[int, int]]) -> list[bytes]:
        """The bytes from each start to its stop."""
        try:
            descriptor = os.open(self.path, os.O_RDONLY)
            try:
                parts = [os.pread(descriptor, stop - start, start) for start, stop in spans]
            finally:
                os.close(descriptor)
        except OSError as cause:
            raise self._unreadable(cause) from cause
        self.check()  # Afterwards, so that a write during the read is seen too.
        return parts

    def _unreadable(self, cause: OSError) -> SourceError:
        return SourceError(
            f"{self.path} cannot be read: {cause.strerror}.\n"
            "It must stay readable at this path, on every machine, while the source is in use."
        )
