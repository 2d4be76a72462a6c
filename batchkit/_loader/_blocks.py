"""A source as blocks of transformed samples."""

from __future__ import annotations

import collections
import contextlib
import itertools
from collections.abc import Generator, Iterator
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from batchkit._core._errors import BatchkitError, SampleError
from batchkit._plan._shard import Shard
from batchkit._plan._steps import shares
from batchkit._workers._task import BLOCK, LANE, SAMPLES, Lane, Result, Task
from batchkit.sources._interleave import Interleave, take_turns
from batchkit.sources._stream_reader import StreamReader

from ._feed import Route

# A rank's rows in a block. Saved states and the draws of the global generators depend on it.
BLOCK_ROWS = 32

_readings = itertools.count()


class Failed(NamedTuple):
    """Stands where a bad row's samples would, so that it surfaces at the step it belongs to."""

    error: BatchkitError


class Made(NamedTuple):
    """A block: where it starts in the order, how many rows were read, and (row, sample) pairs."""

    start: int
    rows: int
    entries: list[tuple[int, Any]]
    emptied: int


def _by_row(result: Result) -> list[list[Any]]:
    if result.value is None:
        raise result.error or AssertionError("a block has a value or an error")
    samples: list[list[Any]] = result.value.samples
    for at, error in (result.failures or {}).items():
        samples[at] = [Failed(error)]
    return samples


def share_of(shard: Shard, cycle: int) -> Shard:
    """Ranks trade places at each cycle, so that none is left with the rows that a filter drops."""
    return Shard((shard.rank + cycle) % shard.world_size, shard.world_size, even=False)


def run_tasks(
    route: Route, tasks: Iterator[Task | None], cap: int | None
) -> Generator[Made | None, None, None]:
    """The block of each task. A None, which stands for a cycle's end, stays in its place."""

    def made(done: tuple[Task, Result] | None) -> Made | None:
        if done is None:
            return None
        task, result = done
        route.tally.add(result)
        rows = task.rows.tolist()
        entries = [(row, one) for row, samples in zip(rows, _by_row(result)) for one in samples]
        start = task.place - share_of(route.shard, task.cycle).rank
        return Made(start, len(rows), entries, result.value.emptied)

    with contextlib.closing(route.engine.map(tasks, cap)) as results:
        yield from map(made, results)


def numbered_tasks(runs: Iterator[Any], cycle: int, start: int, shard: Shard) -> Iterator[Task]:
    for part in shares(runs, start, BLOCK_ROWS, shard, drop_last=False):
        yield Task(BLOCK, cycle, cycle, part.place, part.stride, part.rows)


def stream_tasks(
    route: Route, reader: StreamReader, cycle: int, start: int, shard: Shard
) -> Iterator[Task]:
    """The loader's process reads the stream, and the workers transform its samples."""
    rank, world = shard.rank, shard.world_size
    for first in itertools.count(start, BLOCK_ROWS * world):
        wanted = range(first + rank, first + BLOCK_ROWS * world, world)
        began = perf_counter()
        samples = reader.read(first, wanted.stop, wanted)
        route.tally.add_own(source=perf_counter() - began)
        if samples:
            rows = np.array(wanted[: len(samples)], np.int64)
            yield Task(SAMPLES, cycle, cycle, wanted.start, world, rows, samples)
        if reader.error is not None:
            raise reader.error
        if reader.ended:
            return


class _LaneRows:
    """The rows of one stream: for each its samples, or None if it is another rank's."""

    def __init__(
        self, route: Route, reading: int, stream: int, cycle: int, shard: Shard, at_once: int
    ):
        self._route = route
        self._at_once = at_once
        self._tasks = self._plan(reading, stream, cycle, shard)
        self._stream = stream
        self._waiting: collections.deque[tuple[Task, Any]] = collections.deque()
        self.emptied = -1
        self._top_up()

    @staticmethod
    def _plan(reading: int, stream: int, cycle: int, shard: Shard) -> Iterator[Task]:
        world = shard.world_size
        for start in itertools.count(0, BLOCK_ROWS * world):
            # Each stream starts with another rank, so that short streams are spread evenly.
            first, stop = start + (shard.rank + stream) % world, start + BLOCK_ROWS * world
            rows = np.arange(first, stop, world, dtype=np.int64)
            yield Task(LANE, cycle, cycle, first, world, rows, Lane(reading, stream, start, stop))

    def _top_up(self) -> None:
        engine = self._route.engine
        while len(self._waiting) < max(1, -(-engine.depth // self._at_once)):
            task = next(self._tasks)
            self._waiting.append((task, engine.submit(task, self._stream)))
        engine.flush()

    def cancel(self) -> None:
        while self._waiting:
            self._route.engine.cancel(self._waiting.pop()[1])

    def __iter__(self) -> Iterator[list[Any] | None]:
        while True:
            task, ticket = self._waiting[0]
            result = self._route.engine.result(ticket)
            self._waiting.popleft()
            self._route.tally.add(result)
            own = dict(zip(task.rows.tolist(), _by_row(result)))
            _, emptied, end = result.value
            self.emptied = max(self.emptied, emptied)
            if end is None:
                self._top_up()
            else:
                self.cancel()
            yield from map(
                own.get, range(task.payload.start, task.payload.stop if end is None else end)
            )
            if result.error is not None:
                raise result.error
            if end is not None:
                return


def interleaved_blocks(
    route: Route, source: Interleave, cycle: int, start: int, shard: Shard
) -> Iterator[Made]:
    """The workers read and transform the streams, and the loader's process takes turns."""
    reading = next(_readings)
    lanes: list[_LaneRows] = []

    def open_lane(stream: int) -> Iterator[list[Any] | None]:
        lanes.append(_LaneRows(route, reading, stream, cycle, shard, source._at_once))
        return iter(lanes[-1])

    def block() -> Made:
        return Made(
            first, count, entries, max(lane.emptied for lane in lanes) if not entries else -1
        )

    first, count, position = start, 0, -1
    entries: list[tuple[int, Any]] = []
    try:
        turns = take_turns(map(open_lane, range(len(source._streams))), source._at_once)
        for position, samples in enumerate(turns):
            if position < start or samples is None:
                continue
            # Only now is the row's position in the whole known.
            if samples and type(samples[0]) is Failed and isinstance(samples[0].error, SampleError):
                samples[0].error.index = position
            entries += [(position, sample) for sample in samples]
            count += 1
            if count == BLOCK_ROWS:
                yield block()
                first, count, entries = position + 1, 0, []
        if count:
            yield block()
    except BatchkitError as error:
        if count:
            yield block()
        if isinstance(error, SampleError):
            error.index = position + 1
        raise
    finally:
        for lane in lanes:
            lane.cancel()
