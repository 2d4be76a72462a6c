"""The route for a single stream, which the loader's own process reads.

With a transform, the samples travel to the workers in their tasks. Without one there are no tasks:
the rows are packed as they are read, straight into the memory of the batch. A resume reads the
stream again up to its mark, and compares a few rows with the ``Digests`` in the state.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import numpy as np

from batchkit._collate._columns import samples_of
from batchkit._core._errors import SerdeError, StateError
from batchkit._memory._arena import SCRATCH, Arena, round_up
from batchkit._order._agreement import Opening
from batchkit._order._once import Once
from batchkit._order._position import Point
from batchkit._order._shard import Shard, Split
from batchkit._order._twin import twin_of
from batchkit._pipeline._block import Block
from batchkit._pipeline._packing import PackerOutput, arrays_of, assembled, listed, stream_packer
from batchkit._pipeline._task import SPAN_ROWS, Task
from batchkit.sources._streams._stream_reader import Sink, StreamReader

from ._blocks import BlockPipeline, BlockRoute, Blocks, in_cycle
from ._compiled import Pace, make_entries
from ._digests import Digests
from ._drought import Drought
from ._marks import Mark, Spans, cycles_from
from ._route import Reading, State

_MOST_ROWS = 1 << 16
_TINY_BATCH = 1 << 16  # Bytes.
_OPENING_ROWS = 64  # Ranks compare the digests that are among so many rows.
_TWIN_ROWS = 17
_INT64 = np.dtype(np.int64)
_new = tuple.__new__  # Three times as quick as calling a named tuple's class.


class StreamPipeline(BlockPipeline):
    redoes = False

    def _run(self, task: Task, arena: Arena, block: Block) -> None:
        assert task.samples is not None
        keys, parts, _ = task.samples
        if keys is not None or type(given := parts[0]) is not list:
            start = perf_counter()
            given = samples_of(assembled(*task.samples))
            block.source = perf_counter() - start
        make_entries(self, task, arena, block, given, (self.seed, task.cycle))


@dataclass(eq=False)
class StreamRoute(BlockRoute):
    pipeline_type = StreamPipeline

    def __post_init__(self) -> None:
        self.digests, self._once = Digests(), Once(self.dataset, "the source")
        self.at_once = 1  # The streams that take turns.

    @property
    def once(self) -> Once:
        return self._once

    def _blocks(self, reading: Reading, mark: Mark, drought: Drought) -> Blocks:
        if self.pipeline.ops:
            return super()._blocks(reading, mark, drought)
        return self._untransformed(reading, mark, drought)

    def _tasks(self, reading: Reading, mark: Mark, pace: Pace, again: bool) -> Iterator[Task]:
        cycle, start, reader = mark.cycle, mark.start, self._open(reading, mark)
        shard = in_cycle(reading.shard, cycle)
        while not reader.ended:
            spans = pace.spans()
            count = spans * SPAN_ROWS
            if reading.engine.workers:  # Packing pays only for samples that travel.
                began, packer = (
                    perf_counter(),
                    stream_packer(count, SCRATCH.empty, None, exact=True),
                )
                places = self._read(reading, cycle, shard, reader, start, count, packer.sink)
                made = [packer.finish()]
                pace.read(perf_counter() - began, spans)
                del packer  # No variable here may hold on to the samples, which can be large.
            else:
                made = [listed([])]
                places = self._read(reading, cycle, shard, reader, start, count, made[0][1][0])
            if places:
                yield _task(cycle, places, start, made.pop())
            start += count * shard.world_size
        self.check_end(mark, reader.position, reader.error)

    def _run(
        self, reading: Reading, tasks: Iterator[Task | None]
    ) -> Generator[tuple[Task, Block] | None, None, None]:
        if not reading.engine.setup.workers:
            return super()._run(reading, tasks)
        return self._sent(reading, tasks)

    def _sent(
        self, reading: Reading, tasks: Iterator[Task | None]
    ) -> Generator[tuple[Task, Block] | None, None, None]:
        """A sample that cannot be sent does not hold back the spans before it in its task."""
        waiting = collections.deque[Task | None]()
        try:
            done = super()._run(reading, itertools.filterfalse(waiting.append, tasks))
            with contextlib.closing(done):
                for pair in done:
                    waiting.popleft()
                    yield pair
        except GeneratorExit:  # At exit, the module may have lost the name in the next clause.
            raise
        except SerdeError:
            if len(waiting) == 1 and (task := waiting.pop()) and len(task.rows) > SPAN_ROWS:
                yield from super()._run(reading, _spans_of(task))
            raise

    def _untransformed(self, reading: Reading, mark: Mark, drought: Drought) -> Blocks:
        """Where a block can be a whole batch, it is the only copy."""
        size, window, world = self.batch_size, self.window, reading.shard.world_size
        arena = SCRATCH if window else reading.engine.setup.arena
        pace = Pace(self, reading.engine, mark)
        # A second copy of a tiny batch costs less than packing it by itself does.
        tiny = False
        for first in cycles_from(mark, self):
            cycle, start, reader = first.cycle, first.start, self._open(reading, first)
            shard = in_cycle(reading.shard, cycle)
            while not reader.ended:
                count = min(pace.lacking(), _MOST_ROWS)
                count = round_up(count, SPAN_ROWS) if tiny or window else count
                packer = stream_packer(count, arena.empty, None if tiny else self.pipeline.packing)
                if places := self._read(reading, cycle, shard, reader, start, count, packer.sink):
                    read, before = len(places), (start - first.start) // world % SPAN_ROWS
                    rows = np.arange(places.start, places.stop, world, dtype=_INT64)
                    starts = range(start - before * world, start + read * world, SPAN_ROWS * world)
                    note = _new(Spans, (starts, range(-before, read, SPAN_ROWS)))
                    made = [
                        Block(rows, assembled(*packer.finish()), unshared=not window, note=note)
                    ]
                    del packer  # The batch's memory is free again once the user lets go of it.
                    start += read * world
                    pace.count(read)
                    if size < SPAN_ROWS:
                        tiny = _bytes_in(made[0].columns) // read * size < _TINY_BATCH
                    drought.saw(read)
                    yield made.pop()
            self.check_end(first, reader.position, reader.error)
            pace.end_cycle()
            drought.end_cycle()
            yield None

    def _open(self, reading: Reading, mark: Mark) -> StreamReader:
        self.once.check()
        self.digests.begin(mark.cycle, skips=reading.skips)
        return self._reader(self.once, mark.cycle)

    def _reader(self, stream: Once, cycle: int) -> StreamReader:
        held = stream.held(first=cycle <= max(self.former, 0))
        opener = functools.partial(stream.open, cycle, formerly=cycle <= self.former)
        return StreamReader(opener, (self.pipeline.seed, cycle), held=held)

    def _read(
        self,
        reading: Reading,
        cycle: int,
        shard: Shard,
        reader: StreamReader,
        start: int,
        count: int,
        add: Sink,
    ) -> range:
        """Pass this rank's next ``count`` rows from ``start`` to ``add``, and give their places."""
        began, world = perf_counter(), shard.world_size
        first, stop = start + shard.rank, start + count * world
        reader.feed(start, stop, range(first, stop, world), add)
        reading.tally.add_own(perf_counter() - began)
        if reader.digests:
            self.digests.note(cycle, 0, reader.take_digests(), "the stream")
        return range(first, reader.position, world)

    def check_end(self, mark: Mark, length: int, error: Exception | None = None) -> None:
        """A stream that was read from ``mark`` on has ended after that many rows."""
        if error is not None:
            raise error
        if mark != Mark(mark.cycle) and length <= mark.start:
            raise StateError(
                f"the stream ended after {length} rows, but the loader had read at least "
                f"{mark.start + 1} of them before.\nGive it the same stream, from its start, or "
                "start the epoch afresh with a new loader and set_epoch."
            )

    def opening(self, cycle: int) -> Opening:
        digests = self.digests.before(Mark(cycle, _OPENING_ROWS), self.at_once)
        return {f"stream {stream} {row}": digest for stream, row, digest in digests}

    def twins_opening(self, reading: Reading, cycle: int, *, board: bool) -> Opening:
        # Opening a stream may take long, which is not worth it where the ranks can compare.
        if board or reading.skips or (stream := twin_of(self.once, None)) is None:
            return {}
        reader = self._reader(stream, cycle)
        reader.read(0, _TWIN_ROWS, range(0))
        return {f"stream 0 {row}": digest for row, digest in reader.take_digests().items()}

    def evidence(self, at: Point, shard: Shard) -> dict[str, Any]:
        digest = {} if at.mark is None else {"digest": self.digests.before(at.mark, self.at_once)}
        return super().evidence(at, shard) | digest

    def trust(self, at: Point, state: State) -> None:
        super().trust(at, state)
        saved = None if state["source"] is None else state.get("digest")
        self.digests.load(self.cycle_at(at), saved)

    def split_once(self, state: State, shard: Shard, split: Split) -> State:
        if self.window or not self._counts_rows or state["origin"] is not None:
            return state
        position = state["position"]
        if position is not None:
            mark = self.read_mark(position)
            first = (split.rank + mark.cycle) % split.world_size
            spans, last = divmod(first + max(mark.taken - 1, 0) * split.world_size, SPAN_ROWS)
            position = Mark(mark.cycle, mark.start + spans * SPAN_ROWS, taken=last + 1)
        return {**state, "shard": [shard.rank, shard.world_size], "position": position}


def _task(cycle: int, places: range, start: int, samples: PackerOutput) -> Task:
    rows = np.arange(places.start, places.stop, places.step, dtype=_INT64)
    return _new(
        Task, (cycle, cycle, rows, places, start, places.stop, False, False, False, None, samples)
    )


def _spans_of(task: Task) -> Iterator[Task]:
    assert task.samples is not None and isinstance(task.places, range)
    samples = samples_of(assembled(*task.samples))
    for at in range(0, len(samples), SPAN_ROWS):
        span, start = slice(at, at + SPAN_ROWS), task.start + at * task.places.step
        yield _task(task.cycle, task.places[span], start, listed(samples[span]))


def _bytes_in(columns: Any) -> int:
    return sum(array.nbytes for array in arrays_of(columns))
