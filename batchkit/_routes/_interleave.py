"""The route for an ``Interleave``: each stream is read and transformed in one worker.

The loader takes one row of each stream in turn, and puts them together as the spans of one long
stream. Marks and states are therefore those of ``StreamRoute``. After a resume, rows that lie
before the mark are read, to count them, but not transformed.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from time import perf_counter
from typing import Any

import numpy as np

from batchkit._collate._columns import samples_of
from batchkit._core._errors import BatchkitError, SampleError, name_rows
from batchkit._memory._arena import Arena
from batchkit._order._agreement import Opening
from batchkit._pipeline._block import NO_ROWS, Block, Failed
from batchkit._pipeline._task import SPAN_ROWS, Task
from batchkit._random._global import this_thread
from batchkit._random._held import Held
from batchkit._random._rng import derive_key
from batchkit._workers._queues import Queues
from batchkit.sources._streams._interleave import take_turns
from batchkit.sources._streams._stream_reader import StreamReader

from ._blocks import Blocks, in_cycle
from ._cutter import Mark, Spans, cycles_from
from ._drought import Drought
from ._route import Reading, Steps
from ._stream import StreamPipeline, StreamRoute

_ENDED_STREAMS = 256


class InterleavePipeline(StreamPipeline):
    """A task's note is its stream and ``Queues.key``. A block's ends with length and digests."""

    reads_streams = True

    def global_key(self, task: Task, at: int = 0) -> int:
        place = task.places[0] if len(task.places) else task.start
        return derive_key(self.seed, task.cycle, place, task.note[0])

    def describe(self, task: Task) -> str:
        rows = task.rows.tolist() or range(task.start, task.end)
        return f"{name_rows(rows)} of stream {task.note[0]}"

    def _run(self, task: Task, arena: Arena, block: Block) -> None:
        start, (stream, reading) = perf_counter(), task.note
        key, suffix = (self.seed, task.cycle, stream), f" of stream {stream}"
        # While "auto" changes pools, a thread and the loader may both be on one stream.
        readers, which = self.open_streams(*reading), (stream, this_thread.in_pool)
        reader = readers.get(which)
        if reader is None or reader.position > task.start:  # After a crash, it skips to the task.
            # One that has ended is kept for a while, to answer the tasks that were sent ahead.
            ended = [name for name, other in list(readers.items()) if other.ended]
            for name in ended[:-_ENDED_STREAMS]:
                readers.pop(name, None)
            first = task.cycle <= max(self.former, 0)
            held = Held.for_pass(
                self.source._streams[stream], first=first, rank=self.user_code.rank
            )
            opener = functools.partial(self.source._open, stream)
            reader = readers[which] = StreamReader(opener, key, suffix, held)
        assert isinstance(task.places, range)
        given = reader.read(task.start, task.end, task.places)
        block.source = perf_counter() - start
        self._transform(task, arena, block, given, key, suffix)
        block.note += reader.position if reader.ended else None, reader.take_digests()
        block.error = block.error or reader.error


class InterleaveRoute(StreamRoute):
    pipeline_type = InterleavePipeline

    def __post_init__(self) -> None:
        super().__post_init__()
        self.at_once = self.dataset._at_once

    def _blocks(self, reading: Reading, mark: Mark, drought: Drought) -> Blocks:
        for first in cycles_from(mark, self):
            reading.engine.enter_epoch(first.cycle)
            self.digests.begin(first.cycle, skips=reading.skips)
            with Queues(reading.engine) as queues:
                yield from _Turns(self, reading, queues, first).blocks(drought)
            drought.end_cycle()
            yield None

    def twins_opening(self, reading: Reading, cycle: int, *, board: bool) -> Opening:
        return {}


class _Turns:
    """One pass over all the streams, from a mark on."""

    def __init__(self, route: StreamRoute, reading: Reading, queues: Queues, mark: Mark) -> None:
        self._route, self._reading, self._queues, self._mark = route, reading, queues, mark
        self._shard = in_cycle(reading.shard, mark.cycle)
        self._position = 0  # In the whole, of the next row.
        self._emptied = -1

    def blocks(self, drought: Drought) -> Steps:
        route, first, count = self._route, self._mark.start, 0
        rows: list[int] = []
        entries: list[Any] = []

        def block() -> Block:
            drought.saw(len(rows), count, self._emptied)
            failures = [(row, x.error) for row, x in zip(rows, entries) if type(x) is Failed]
            note = Spans([first], [0])
            return Block(np.array(rows, np.int64), entries, failures=failures, note=note)

        streams = map(self._open, range(len(route.dataset._streams)))
        try:
            for position, samples in enumerate(take_turns(streams, route.at_once)):
                self._position = position + 1
                if position < self._mark.start or samples is None:
                    continue
                if samples and type(samples[0]) is Failed:
                    _blame(samples[0].error, position)
                rows += [position] * len(samples)
                entries += samples
                count += 1
                if count == SPAN_ROWS:
                    yield block()
                    first, count, rows, entries = position + 1, 0, [], []
        except BatchkitError as error:
            if count:
                yield block()
            _blame(error, self._position)
            raise
        if count:
            yield block()
        route.check_end(self._mark, self._position)

    def _open(self, stream: int) -> Iterator[list[Any] | None]:
        self._queues.open(stream)
        if not self._mark.start:  # Else it depends on the other streams, which are not open yet.
            self._top_up(stream, 0, 0)
        return self._rows(stream)

    def _rows(self, stream: int) -> Iterator[list[Any] | None]:
        """The samples of each row of a stream, or None for a row that this rank does not need."""
        queues, digests, start = self._queues, self._route.digests, 0
        while True:
            if not queues[stream]:
                self._top_up(stream, start, start, needed=True)
            task, block = queues.take(stream)
            self._reading.tally.add(block)
            if block.columns is None:
                raise block.error or AssertionError("a block has columns or an error")
            *_, emptied, length, found = block.note
            if found:
                digests.note(task.cycle, stream, found, f"stream {stream} of the Interleave")
            self._emptied = max(self._emptied, emptied)
            own: dict[int, list[Any]] = {row: [] for row in task.places}
            for row, sample in zip(block.rows.tolist(), samples_of(block.columns)):
                own[row].append(sample)
            start, error = task.end, block.error
            del block
            if length is None and error is None:
                self._top_up(stream, task.start, start)
            else:
                queues.cancel(stream)
            if error is not None and length is None:
                raise error
            yield from map(own.get, range(task.start, task.end if length is None else length))
            if error is not None:
                raise error
            if length is not None:
                del queues[stream]
                digests.ended(task.cycle, stream)
                return
            del own

    def _top_up(self, stream: int, row: int, start: int, *, needed: bool = False) -> None:
        """Send a stream's tasks from ``start`` on. ``row`` is the one that it gives next."""
        engine, queues, waiting = self._reading.engine, self._queues, self._queues[stream]
        cycle, world = self._mark.cycle, self._shard.world_size
        width = SPAN_ROWS * world
        while len(waiting) < max(1, -(-engine.depth // self._route.at_once)):
            start = waiting[-1].task.end if waiting else start
            # Each stream starts with another rank, so that short streams are spread evenly.
            places = range(start + (self._shard.rank + stream) % world, start + width, world)
            # No more streams than now will be open, so the span has been taken by this position.
            latest = self._position + (start + width - row) * len(queues)
            if latest <= self._mark.start:
                places = range(0)  # It is read, to count its rows, and not transformed.
            elif self._position < self._mark.start and (waiting or not needed):
                break  # It may yet turn out to lie before the mark.
            rows = np.array(places, np.int64) if places else NO_ROWS
            note = stream, queues.key
            queues.put(stream, Task(cycle, cycle, rows, places, start, start + width, note=note))
        engine.flush()


def _blame(error: BatchkitError, position: int) -> None:
    """Only the loader knows a row's position in the whole."""
    if isinstance(error, SampleError):
        error.index = position
