"""An ``Interleave`` as blocks: the workers read and transform, and the loader takes turns."""

from __future__ import annotations

import collections
import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from batchkit._collate._columns import samples_of
from batchkit._core._errors import BatchkitError, SampleError
from batchkit._order._position import Mark
from batchkit._order._task import BLOCK_ROWS, INTERLEAVED, Task
from batchkit._pipeline._block import NO_ROWS, Block, Failed
from batchkit._plan._block_plan import BlockPlan, in_cycle
from batchkit._workers._engine import Ticket
from batchkit.sources._streams._interleave import take_turns

from ._route import Blocks, Route, Steps

_readings = itertools.count()


def interleaved(route: Route, plan: BlockPlan, mark: Mark) -> Blocks:
    for first in plan.cycles(mark):
        route.engine.enter_epoch(first.cycle)
        plan.begin_reading(first, skips=route.skips)
        with contextlib.closing(_StreamTurns(route, plan, first).blocks()) as blocks:
            yield from blocks
        yield None


class _StreamTurns:
    """One pass over all the streams, from a mark on."""

    def __init__(self, route: Route, plan: BlockPlan, mark: Mark) -> None:
        self._route, self._plan, self._mark = route, plan, mark
        self._shard = in_cycle(route.shard, mark.cycle)
        self._reading = next(_readings)
        self._waiting: dict[int, collections.deque[Ticket]] = {}  # For each open stream.
        self._position = 0  # In the whole, of the next row.
        self._emptied = -1

    def blocks(self) -> Steps:
        first, count = self._mark.start, 0
        rows: list[int] = []
        entries: list[Any] = []

        def block() -> Block:
            failures = [(row, x.error) for row, x in zip(rows, entries) if type(x) is Failed]
            made = Block(np.array(rows, np.int64), entries, failures=failures, read=count)
            made.starts, made.firsts, made.emptied = [first], [0], self._emptied
            return made

        streams = map(self._open, range(len(self._route.pipeline.source._streams)))
        try:
            for position, samples in enumerate(take_turns(streams, self._plan.at_once)):
                self._position = position + 1
                if position < self._mark.start or samples is None:
                    continue
                if samples and type(samples[0]) is Failed:
                    _blame(samples[0].error, position)
                rows += [position] * len(samples)
                entries += samples
                count += 1
                if count == BLOCK_ROWS:
                    yield block()
                    first, count, rows, entries = position + 1, 0, [], []
        except BatchkitError as error:
            if count:
                yield block()
            _blame(error, self._position)
            raise
        finally:
            for stream in list(self._waiting):
                self._close(stream)
        if count:
            yield block()
        self._plan.check_length(self._mark, self._position)

    def _open(self, stream: int) -> Iterator[list[Any] | None]:
        self._waiting[stream] = collections.deque()
        if not self._mark.start:  # Else it depends on the other streams, which are not open yet.
            self._top_up(stream, 0, 0)
        return self._rows(stream)

    def _close(self, stream: int) -> None:
        for ticket in self._waiting.pop(stream):
            self._route.engine.cancel(ticket)

    def _rows(self, stream: int) -> Iterator[list[Any] | None]:
        """The samples of each row of a stream, or None for a row that this rank does not need."""
        route, waiting, start = self._route, self._waiting[stream], 0
        while True:
            if not waiting:
                self._top_up(stream, start, start, needed=True)
            task = waiting[0].task
            block = route.engine.result(waiting[0])
            waiting.popleft()
            route.tally.add(block)
            if block.columns is None:
                raise block.error or AssertionError("a block has columns or an error")
            if block.digests:
                name = f"stream {stream} of the Interleave"
                self._plan.digests.note(task.cycle, stream, block.digests, name)
            self._emptied = max(self._emptied, block.emptied)
            own: dict[int, list[Any]] = {row: [] for row in task.places}
            for row, sample in zip(block.rows.tolist(), samples_of(block.columns)):
                own[row].append(sample)
            start, length, error = task.end, block.length, block.error
            del block
            if length is None and error is None:
                self._top_up(stream, task.start, start)
            else:
                while waiting:
                    route.engine.cancel(waiting.pop())
            if error is not None and length is None:
                raise error
            yield from map(own.get, range(task.start, task.end if length is None else length))
            if error is not None:
                raise error
            if length is not None:
                self._close(stream)
                self._plan.digests.ended(task.cycle, stream)
                return
            del own

    def _top_up(self, stream: int, row: int, start: int, *, needed: bool = False) -> None:
        """Send a stream's tasks from ``start`` on. ``row`` is the one that it gives next."""
        engine, waiting = self._route.engine, self._waiting[stream]
        cycle, world = self._mark.cycle, self._shard.world_size
        width = BLOCK_ROWS * world
        while len(waiting) < max(1, -(-engine.depth // self._plan.at_once)):
            start = waiting[-1].task.end if waiting else start
            # Each stream starts with another rank, so that short streams are spread evenly.
            places = range(start + (self._shard.rank + stream) % world, start + width, world)
            # No more streams than now will be open, so the block has been taken by this position.
            latest = self._position + (start + width - row) * len(self._waiting)
            if latest <= self._mark.start:
                places = range(0)  # It is read, to count its rows, and not transformed.
            elif self._position < self._mark.start and (waiting or not needed):
                break  # It may yet turn out to lie before the mark.
            rows = np.array(places, np.int64) if places else NO_ROWS
            payload = self._reading, stream
            task = Task(
                INTERLEAVED, cycle, cycle, rows, places, start, start + width, payload=payload
            )
            waiting.append(engine.submit(task, stream))
        engine.flush()


def _blame(error: BatchkitError, position: int) -> None:
    """Only the loader knows a row's position in the whole."""
    if isinstance(error, SampleError):
        error.index = position
