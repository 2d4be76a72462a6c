"""Reading a stream a block at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from batchkit._collate._snapshot import snapshot
from batchkit._core._errors import BatchkitError
from batchkit._core._global_random import OwnGlobals
from batchkit._core._rng import derive_key

from ._making import Making, row_failure

_END = object()
_SKIPPED_AT_ONCE = 4096


class StreamReader:
    """One pass over a stream, under global generators of its own.

    Once ``ended``, ``error`` is what ended it, if anything did.
    """

    def __init__(
        self, open_stream: Callable[[], Iterator[Any]], key: tuple[int | str, ...], suffix: str = ""
    ) -> None:
        self.position = 0
        self.ended = False
        self.error: BatchkitError | None = None
        self._open = open_stream
        self._key = (*key, "stream")
        self._suffix = suffix
        self._iterator: Iterator[Any] | None = None
        self._globals = OwnGlobals(derive_key(*self._key), resumes=True)

    def read(self, start: int, stop: int, wanted: range) -> list[Any]:
        """Move on to ``stop``, and give copies of the rows from ``start`` that are ``wanted``."""
        while self.position < start and not self.ended:
            self._advance(min(start, self.position + _SKIPPED_AT_ONCE), range(0))
        return [] if self.ended else self._advance(stop, wanted)

    def _advance(self, stop: int, wanted: range) -> list[Any]:
        samples = []
        rows = range(self.position, stop)
        with self._globals, Making(self._key, rows, rows.start, 1) as making:
            try:
                for making.at, row in enumerate(rows):
                    if self._iterator is None:
                        self._iterator = self._open()
                    sample = next(self._iterator, _END)
                    if sample is _END:
                        self.ended = True
                        break
                    if row in wanted:
                        samples.append(snapshot(sample))
                    self.position += 1
            except Exception as error:
                doing = f"reading row {self.position}{self._suffix or ' of the stream'}"
                self.ended, self.error = True, row_failure(error, doing, self.position)
        if self.ended:
            self._iterator = None
        return samples
