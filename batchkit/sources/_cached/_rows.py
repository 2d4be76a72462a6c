"""Making the rows of a folder, in this process or on workers."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Generator, Iterator, Sequence
from typing import Any

from batchkit._core import _inner_pass
from batchkit._random._held import Held
from batchkit.transforms._chain import Op

from .._streams._stream_reader import StreamReader
from ._maker import KEY, EncodedRows, Maker

_TASK_ROWS = 64
# A loader puts 32 items of a stream in a task, and each item holds this many of our rows.
_ITEM_ROWS = 4


class Rows:
    """The rows to be cached. A stream is read once, so rows must be asked for in rising order."""

    def __init__(self, source: Any, numbered: Any, ops: Sequence[Op], workers: int) -> None:
        self.maker = Maker(numbered, ops)
        self.length = None if numbered is None else len(numbered)
        self._workers = workers
        self._of_stream = Held.for_pass(source, first=True) if numbered is None else None
        self._reader = StreamReader(lambda: iter(source), KEY, held=self._of_stream)

    def hold_generators(self) -> bool:
        return bool(self.maker.held or self._of_stream)

    def count_up_to(self, most: int) -> int:
        """How many rows there are. A stream is read no further than ``most``."""
        if self.length is not None:
            return self.length
        self._reader.read(most, most, range(0))
        if self._reader.error is not None:
            raise self._reader.error
        return self._reader.position

    def records(self, start: int, stop: int = sys.maxsize) -> Generator[EncodedRows, None, None]:
        if self.length is None:
            yield from self._streamed(start, stop)
            return
        rows, workers = range(start, min(stop, self.length)), self._workers
        if not workers:
            for at in range(0, len(rows), _TASK_ROWS):
                yield self.maker.of_rows(rows[at : at + _TASK_ROWS])
        elif rows:
            # Few rows may still be slow ones, so each worker gets several tasks.
            size = min(_TASK_ROWS, max(1, len(rows) // (8 * workers)))
            options = {"sampler": rows, "collate_fn": self.maker.of_rows}
            yield from _inner_pass.on_workers(
                range(self.length), workers, batch_size=size, **options
            )

    def _streamed(self, start: int, stop: int) -> Iterator[EncodedRows]:
        workers = self._workers
        items = self._items(start, stop, _ITEM_ROWS if workers else _TASK_ROWS)
        if not workers:
            yield from map(self.maker.of_samples, items)
        elif (first := next(items, None)) is not None:
            options = {"transform": self.maker.of_samples, "collate_fn": list}
            for (records,) in _inner_pass.on_workers(
                itertools.chain([first], items), workers, **options
            ):
                yield records
        if self._reader.error is not None:
            raise self._reader.error

    def _items(self, start: int, stop: int, size: int) -> Iterator[tuple[int, list[Any]]]:
        while start < stop and not self._reader.ended:
            rows = range(start, min(start + _TASK_ROWS, stop))
            samples = self._reader.read(start, rows.stop, rows)
            for at in range(0, len(samples), size):
                yield start + at, samples[at : at + size]
            start = rows.stop
