"""A source as blocks of transformed samples."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from time import perf_counter
from typing import Any

import numpy as np

from batchkit._core._errors import BatchkitError
from batchkit._memory._arena import SCRATCH, round_up
from batchkit._order._once import Once
from batchkit._order._position import Mark
from batchkit._order._shard import Shard
from batchkit._order._task import BLOCK_ROWS, SAMPLES, Task, joined
from batchkit._pipeline._block import Block
from batchkit._pipeline._packing import PackerOutput, arrays_of, assembled, stream_packer
from batchkit._plan._block_plan import BlockPlan, in_cycle
from batchkit._plan._plan import Plan
from batchkit.sources._streams._stream_reader import StreamReader

from ._idle import watched
from ._interleaved import interleaved
from ._route import Blocks, Route

# For workers, cheap blocks go several to a task, until that takes this long.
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


def _entries_at(plan: BlockPlan, mark: Mark) -> int:
    """Where the count of entries starts: below 0, by those that a resume passes over."""
    return -(mark.offset if plan.window else min(mark.taken, BLOCK_ROWS))


def _lacking(plan: BlockPlan, entries: int) -> int:
    """How many more entries complete the shuffle window, or without one the batch."""
    whole = plan.window or plan.batch_size
    return whole - (entries % whole if entries > 0 else entries)


def _from_tasks(route: Route, plan: BlockPlan, mark: Mark) -> Blocks:
    engine = route.engine
    width, entries = BLOCK_ROWS * route.shard.world_size, _entries_at(plan, mark)
    for_workers = 1
    each = 0  # The most entries that a block of 32 rows has given, where a row may give many.

    def together() -> int:
        """How many blocks the next task is to have."""
        if engine.workers:
            return for_workers
        return min(-(-_lacking(plan, entries) // each), _MOST_BLOCKS) if each else 1

    def tasks() -> Iterator[Task | None]:
        for first in plan.cycles(mark):
            engine.enter_epoch(first.cycle)
            if plan.stream is None:
                singles = plan.blocks(first, route.shard, again=route.again and first is mark)
                yield from _grouped(route.announced(singles), together)
            else:
                yield from _stream_tasks(route, plan, first, together)
            yield None

    with contextlib.closing(route.run(tasks())) as done:
        for pair in done:
            if pair is None:
                entries = 0 if plan.window else entries  # Unlike a batch, it ends with the cycle.
                yield None
                continue
            task, block = pair
            route.tally.add(block)
            if block.firsts:
                # A bad row has a place in a window, but none in a batch.
                entries += len(block.rows) - (0 if plan.window else len(block.failures))
                each = max(each, BLOCK_ROWS, len(block.rows) // len(block.firsts))
                # Blocks that the loader holds beyond its pass must be no more than without workers.
                outlives = plan.per_epoch and (plan.window or plan.once) and engine.setup.may_change
                if engine.workers and not outlives:
                    for_workers = min(_fitting(block), 4 * for_workers, _most_blocks(plan))
                block.starts = range(task.start, task.start + len(block.firsts) * width, width)
                yield block
            if block.error is not None:
                raise block.error


def _fitting(block: Block) -> int:
    """How many blocks of 32 rows like these a worker makes in ``_TASK_SECONDS``."""
    seconds = (block.source + block.transform + block.transport) / len(block.firsts)
    return max(int(_TASK_SECONDS / (seconds or 1e-9)), 1)


def _most_blocks(plan: BlockPlan) -> int:
    if plan.once is None:
        return _MOST_BLOCKS
    if plan.stream is not None:
        return 1  # A sample that cannot be sent must not hold back the blocks before it.
    # The loop may be steering the sampler, so a task takes the rows of about one batch from it.
    return min(-(-plan.batch_size // BLOCK_ROWS), _MOST_BLOCKS)


def _grouped(tasks: Iterator[Task], together: Callable[[], int]) -> Iterator[Task]:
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
    cycle, start = mark.cycle, mark.start
    reader, shard = _open_stream(route, plan, mark), in_cycle(route.shard, cycle)
    while not reader.ended:
        count = together() * BLOCK_ROWS
        # Packing pays only for samples that travel.
        packer = stream_packer(count, SCRATCH.empty, None, exact=route.engine.workers > 0)
        if places := _read(route, plan, cycle, shard, reader, start, count, packer.add):
            rows = np.arange(places.start, places.stop, places.step, dtype=np.int64)
            made = [assembled(*packer.finish())]
            del packer  # No variable here may hold on to the samples, which can be large.
            yield Task(SAMPLES, cycle, cycle, rows, places, start, places.stop, payload=made.pop())
        start += count * shard.world_size
    _check_end(plan, mark, reader)


def _untransformed(route: Route, plan: BlockPlan, mark: Mark) -> Blocks:
    """A stream with no transform. Where a block can be a whole batch, it is the only copy."""
    size, world = plan.batch_size, route.shard.world_size
    arena = route.engine.setup.arena if plan.window is None else SCRATCH
    entries = _entries_at(plan, mark)
    # A second copy of a tiny batch costs less than packing it by itself does.
    tiny = False
    for first in plan.cycles(mark):
        cycle = first.cycle
        reader, shard = _open_stream(route, plan, first), in_cycle(route.shard, cycle)
        done = 0  # This rank's rows since `first`.
        while not reader.ended:
            count = min(_lacking(plan, entries), _MOST_STREAM_ROWS)
            count = round_up(count, BLOCK_ROWS) if tiny or plan.window else count
            packer = stream_packer(count, arena.empty, None if tiny else route.pipeline.packing)
            start = first.start + done * world
            if read := len(_read(route, plan, cycle, shard, reader, start, count, packer.add)):
                made = [_stream_block(plan, first, shard, done, done + read, packer.finish())]
                del packer  # The batch's memory is free again as soon as the user lets go of it.
                done, entries = done + read, entries + read
                if size < BLOCK_ROWS:
                    tiny = _row_bytes(made[0]) * size < _TINY_BATCH
                yield made.pop()
        _check_end(plan, first, reader)
        entries = 0 if plan.window else entries
        yield None


def _stream_block(
    plan: BlockPlan,
    mark: Mark,
    shard: Shard,
    begin: int,
    end: int,
    packed: PackerOutput,
) -> Block:
    """The block of this rank's rows from ``begin`` to ``end``, which are counted from ``mark``."""
    world, before = shard.world_size, begin % BLOCK_ROWS
    start, stop = mark.start + begin * world, mark.start + end * world
    rows = np.arange(start + shard.rank, stop, world, dtype=np.int64)
    block = Block(rows, assembled(*packed), read=len(rows), unshared=plan.window is None)
    block.firsts = range(-before, len(rows), BLOCK_ROWS)
    block.starts = range(start - before * world, stop, BLOCK_ROWS * world)
    return block


def _row_bytes(block: Block) -> int:
    assert block.columns is not None
    return sum(array.nbytes for array in arrays_of(block.columns)) // len(block.rows)


def _open_stream(route: Route, plan: BlockPlan, mark: Mark) -> StreamReader:
    assert plan.stream is not None
    plan.stream.check()
    plan.begin_reading(mark, skips=route.skips)
    return reader_of(plan.stream, plan, mark.cycle)


def reader_of(stream: Once, plan: Plan, cycle: int) -> StreamReader:
    held = stream.held(first=cycle <= max(plan.former, 0))
    opener = functools.partial(stream.open, cycle, formerly=cycle <= plan.former)
    return StreamReader(opener, (plan.seed, cycle), held=held)


def _read(
    route: Route,
    plan: BlockPlan,
    cycle: int,
    shard: Shard,
    reader: StreamReader,
    start: int,
    count: int,
    add: Callable[[Any], object],
) -> range:
    """Pass this rank's next ``count`` rows from ``start`` to ``add``, and give their places."""
    began, world = perf_counter(), shard.world_size
    first, stop = start + shard.rank, start + count * world
    reader.feed(start, stop, range(first, stop, world), add)
    route.tally.add_own(source=perf_counter() - began)
    if digests := reader.take_digests():
        plan.digests.note(cycle, 0, digests, "the stream")
    return range(first, reader.position, world)


def _check_end(plan: BlockPlan, mark: Mark, reader: StreamReader) -> None:
    if reader.error is not None:
        raise reader.error
    plan.check_length(mark, reader.position)
