"""A source as blocks of transformed samples."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from time import perf_counter

import numpy as np

from batchkit._collate._columns import Columns
from batchkit._core._errors import BatchkitError
from batchkit._memory._arena import SCRATCH
from batchkit._pipeline._block import Block
from batchkit._pipeline._packing import arrays_of, assembled, stream_packer
from batchkit._plan._block_plan import BlockPlan, in_cycle
from batchkit._plan._position import Mark
from batchkit._plan._task import BLOCK_ROWS, SAMPLES, Task, joined
from batchkit.sources._stream_reader import StreamReader

from ._idle import watched
from ._interleaved import interleaved
from ._route import Blocks, Route

# Cheap blocks go several to a task, until that takes this long.
_TASK_SECONDS = 0.003
_MOST_BLOCKS = 32
_MOST_STREAM_ROWS = 1 << 16
_TINY_BATCH = 1 << 16  # Bytes.


def blocks_from(route: Route, plan: BlockPlan, mark: Mark) -> Blocks:
    """The blocks of each cycle, and then None. Workers run on into the next cycle."""
    if plan.stream is not None and route.pipeline.source is not None:
        blocks = interleaved(route, plan, mark)
    elif plan.stream is not None and not route.pipeline.ops:
        blocks = _untransformed(route, plan, mark)
    else:
        blocks = _from_tasks(route, plan, mark)
    return watched(blocks, plan, route.pipeline.ops, mark, route.shard.world_size)


def _from_tasks(route: Route, plan: BlockPlan, mark: Mark) -> Blocks:
    engine, width = route.engine, BLOCK_ROWS * route.shard.world_size
    together = 1

    def tasks() -> Iterator[Task | None]:
        for first in plan.cycles(mark):
            engine.enter_epoch(first.cycle)
            if plan.stream is None:
                singles = plan.blocks(first, route.shard, again=route.again and first is mark)
                yield from _joined(route.announced(singles), lambda: together)
            else:
                yield from _stream_tasks(route, plan, first, lambda: together)
            yield None

    with contextlib.closing(route.run(tasks())) as done:
        for pair in done:
            if pair is None:
                yield None
                continue
            task, block = pair
            route.tally.add(block)
            if block.firsts:
                seconds = (block.source + block.transform + block.transport) / len(block.firsts)
                fitting = int(_TASK_SECONDS / (seconds or 1e-9))
                together = max(1, min(fitting, 4 * together, _most_blocks(route, plan)))
                block.starts = range(task.start, task.start + len(block.firsts) * width, width)
                yield block
            if block.error is not None:
                raise block.error


def _most_blocks(route: Route, plan: BlockPlan) -> int:
    if route.engine.workers and plan.once is None:
        return _MOST_BLOCKS
    if route.engine.workers and plan.stream is not None:
        return 1  # A sample that cannot be sent must not hold back the blocks before it.
    # Nothing is gained here by reading far ahead of the loop, which may be steering a sampler.
    return min(-(-plan.batch_size // BLOCK_ROWS) * (1 if plan.once else 2), _MOST_BLOCKS)


def _joined(tasks: Iterator[Task], together: Callable[[], int]) -> Iterator[Task]:
    while True:
        group: list[Task] = []
        try:
            group += itertools.islice(tasks, together())
        except BatchkitError:
            if group:
                yield joined(group)
            raise
        if not group:
            return
        yield joined(group)


def _stream_tasks(
    route: Route, plan: BlockPlan, mark: Mark, together: Callable[[], int]
) -> Iterator[Task]:
    """The loader's process reads the stream, and the workers transform its samples."""

    def read(reader: StreamReader, start: int, wanted: range) -> Columns:
        # Packing pays only for samples that travel.
        exact = route.engine.workers > 0
        packer = stream_packer(len(wanted), SCRATCH.empty, None, exact=exact)
        reader.feed(start, start + len(wanted) * wanted.step, wanted, packer.add)
        return assembled(*packer.finish())

    for start, places, columns in _stretches(
        route, plan, mark, lambda: together() * BLOCK_ROWS, read
    ):
        rows = np.arange(places.start, places.stop, places.step, dtype=np.int64)
        cycle = mark.cycle
        yield Task(SAMPLES, cycle, cycle, rows, places, start, places.stop, payload=columns)


def _untransformed(route: Route, plan: BlockPlan, mark: Mark) -> Blocks:
    """A stream with no transform. Where a block can be a whole batch, it is the only copy."""
    size, world = plan.batch_size, route.shard.world_size
    arena = route.engine.setup.arena if plan.window is None else SCRATCH
    # Counted from the mark. The samples that were taken after it are read again.
    delivered = -min(mark.taken, BLOCK_ROWS)
    row_bytes = _TINY_BATCH

    def wanted_rows() -> int:
        if plan.window is not None:
            return min(max(min(size, plan.window), BLOCK_ROWS), _MOST_STREAM_ROWS)
        rest = size - (delivered % size if delivered > 0 else delivered)
        # A second copy of a tiny batch costs less than reading it by itself does.
        more = (BLOCK_ROWS - 1) // size * size if row_bytes * size < _TINY_BATCH else 0
        return min(rest + more, _MOST_STREAM_ROWS)

    def read(reader: StreamReader, start: int, wanted: range) -> Columns:
        rules = route.pipeline.packing if row_bytes * size >= _TINY_BATCH else None
        packer = stream_packer(len(wanted), arena.empty, rules)
        reader.feed(start, start + len(wanted) * world, wanted, packer.add)
        return assembled(*packer.finish())

    for first in plan.cycles(mark):
        for start, places, columns in _stretches(route, plan, first, wanted_rows, read):
            count, before = len(places), (start - first.start) // world % BLOCK_ROWS
            rows = np.arange(places.start, places.stop, world, dtype=np.int64)
            block = Block(rows, columns, read=count, unshared=plan.window is None)
            block.firsts = range(-before, count, BLOCK_ROWS)
            block.starts = range(start - before * world, places.stop, BLOCK_ROWS * world)
            delivered += count
            if size < BLOCK_ROWS:
                row_bytes = sum(array.nbytes for array in arrays_of(columns)) // count
            del columns  # The batch's memory is free again as soon as the user lets go of it.
            yield block
        yield None


def _stretches(
    route: Route,
    plan: BlockPlan,
    mark: Mark,
    rows: Callable[[], int],
    read: Callable[[StreamReader, int, range], Columns],
) -> Iterator[tuple[int, range, Columns]]:
    """One pass over a stream, ``rows()`` of this rank's at a time: the start, places and rows."""
    stream, cycle = plan.stream, mark.cycle
    assert stream is not None
    stream.check()
    shard, start = in_cycle(route.shard, cycle), mark.start
    reader = StreamReader(functools.partial(stream.open, cycle), (plan.seed, cycle))
    plan.begin_reading(mark, skips=route.skips)
    while not reader.ended:
        began, stop = perf_counter(), start + rows() * shard.world_size
        columns = [read(reader, start, range(start + shard.rank, stop, shard.world_size))]
        route.tally.add_own(source=perf_counter() - began)
        if digests := reader.take_digests():
            plan.digests.note(cycle, 0, digests, "the stream")
        if places := range(start + shard.rank, reader.position, shard.world_size):
            yield start, places, columns.pop()
        start = stop
    if reader.error is not None:
        raise reader.error
    plan.check_length(mark, reader.position)
