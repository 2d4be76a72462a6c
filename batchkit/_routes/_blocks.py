"""The route for rows by number with a ``Filter``, a ``FlatMap`` or a shuffle window.

No worker can know where a batch starts. So a task reads and transforms some spans of the order, and
the loader cuts batches out of the blocks that come back. Cheap spans go several to a task, and are
seeded one by one as if each had come alone. The routes for streams build on this one.
"""

from __future__ import annotations

import bisect
import contextlib
import dataclasses
import itertools
import sys
from collections.abc import Callable, Generator, Iterator
from time import perf_counter
from typing import Any, TypeAlias

import numpy as np

from batchkit._collate._snapshot import snapshot
from batchkit._core._errors import BatchkitError
from batchkit._memory._arena import Arena
from batchkit._order._position import Point, count_in, malformed
from batchkit._order._shard import Shard
from batchkit._order._shares import Places, count_steps
from batchkit._pipeline._block import Block
from batchkit._pipeline._packing import packed
from batchkit._pipeline._pipeline import Pipeline
from batchkit._pipeline._task import SPAN_ROWS, Task
from batchkit._random._global import seed_globals
from batchkit.sources._reader import reader_of
from batchkit.sources._rows._row_context import RowContext
from batchkit.sources._source import Source, reads_many
from batchkit.transforms._chain import BlockOp

from ._cutter import Mark, Spans, cut_batches, cycles_from
from ._drought import Drought
from ._route import Reading, Route, Steps

Blocks: TypeAlias = Generator[Block | None, None, None]  # None stands for the end of a cycle.

# For workers, cheap spans go several to a task, until that takes this long.
_TASK_SECONDS = 0.003
_MOST_SPANS = 32


class BlockPipeline(Pipeline):
    """A block's note has the first entry of each span, the rows read, and ``Drought``'s op."""

    def __post_init__(self) -> None:
        super().__post_init__()
        # One call of __getitems__ may refill what the last gave, which is not yet in a batch.
        copied = any(op._user_code for op in self.ops) or isinstance(self.source, Source)
        self._may_share_reads = not copied and reads_many(type(self.source))
        # Where only transforms of single samples can draw, all spans are made in one go.
        draws = self.reading_draws or any(isinstance(op, BlockOp) for op in self.ops)
        self._in_one_go = not (draws and self.runs_user_code)

    def to_send(self, block: Block, arena: Arena) -> Block:
        samples = block.columns
        if self.packing is None or block.failures or type(samples) is not list or not samples:
            return block
        return dataclasses.replace(block, columns=packed(samples, arena.empty, self.packing))

    def part_before(self, block: Block, samples: list[Any], entry: int) -> Block | None:
        firsts = [first for first in block.note[0] if first <= entry]
        if len(firsts) < 2:
            return None
        count = firsts.pop()
        note = firsts, *block.note[1:]
        return dataclasses.replace(
            block, rows=block.rows[:count], columns=samples[:count], note=note
        )

    def _run(self, task: Task, arena: Arena, block: Block) -> None:
        self._transform(task, arena, block, None, (self.seed, task.cycle))

    def _transform(
        self,
        task: Task,
        arena: Arena,
        block: Block,
        given: list[Any] | None,
        key: tuple[int, ...],
        suffix: str = "",
    ) -> None:
        """Make the entries of a stream's ``given`` samples, or else of rows that are read here."""
        start, rows = perf_counter() - block.source, task.rows.tolist()
        count, done = len(rows if given is None else given), 0
        samples: list[Any] = []
        ats: list[int] = []

        def reseed(at: int) -> int:
            first = at - at % SPAN_ROWS
            seed_globals(self.global_key(task, first), self.user_code.held)
            return first + SPAN_ROWS

        guard = self.user_code.guard if given is None else self.user_code.stream_guard
        with RowContext(key, rows, task.places, guard, suffix=suffix) as context:
            if self._in_one_go and self.runs_user_code:
                context.reseeds, context.reseed = SPAN_ROWS, reseed
            try:
                while done < count:
                    if done:
                        reseed(done)
                    stop = count if self._in_one_go else min(done + SPAN_ROWS, count)
                    if given is None:
                        began = perf_counter()
                        read, theirs = context.read(self.source, done, stop)
                        if self._may_share_reads:
                            read = snapshot(read, sys.maxsize)
                        block.source += perf_counter() - began
                    else:
                        read, theirs = given[done:stop], range(done, stop)
                    read, theirs = context.transform(
                        read, theirs, self.ops, guard=given is None, stop=self.by_row
                    )
                    samples += read
                    ats += theirs
                    done = stop
            except BatchkitError as error:  # The spans before it are still delivered.
                block.error = error
                context.failures = {at: x for at, x in context.failures.items() if at < done}
            context.reseeds = sys.maxsize
            block.columns, theirs = self.entries(context, samples, ats, arena.empty)
        firsts = [0] if done else []
        for at in range(SPAN_ROWS, done, SPAN_ROWS):
            firsts.append(bisect.bisect_left(theirs, at))
        block.rows, block.note = task.rows.take(theirs), (firsts, done, context.emptied)
        if context.failures:
            block.failures = [(rows[at], error) for at, error in context.failures.items()]
        block.transform, block.op_seconds = perf_counter() - start - block.source, context.seconds


class BlockRoute(Route):
    pipeline_type = BlockPipeline
    name = "blocks"

    def _steps(self, reading: Reading, at: Point) -> Steps:
        mark, shard, cycling = self._mark_at(at), reading.shard, self.per_epoch is not None
        begun = mark != Mark(mark.cycle)
        drought = Drought(self.pipeline.ops, shard.world_size, cycling=cycling, begun=begun)
        with contextlib.closing(self._blocks(reading, mark, drought)) as blocks:
            yield from cut_batches(blocks, self, mark, shard.rank)

    def _blocks(self, reading: Reading, mark: Mark, drought: Drought) -> Blocks:
        """The blocks of each cycle, and then None. Workers run on into the next cycle."""
        engine, window = reading.engine, self.window
        width, entries = SPAN_ROWS * reading.shard.world_size, self._entries_at(mark)
        # Blocks that the loader holds beyond its pass must be no more than without workers.
        outlives = self.per_epoch and (window or self.once) and engine.setup.may_change
        # Ops on columns see all the rows of a task at once, and those may be large until then.
        most = self.batch_size if self.pipeline.by_row < len(self.pipeline.ops) else sys.maxsize
        reading = self._with_downloads(reading)
        for_workers = 1
        each = 0  # The most entries that a span has given, where a row may give many.

        def together() -> int:
            """How many spans the next task is to have."""
            if engine.workers:
                return for_workers
            return min(-(-min(self._lacking(entries), most) // each), _MOST_SPANS) if each else 1

        def tasks() -> Iterator[Task | None]:
            for first in cycles_from(mark, self):
                engine.enter_epoch(first.cycle)
                yield from self._tasks(reading, first, together, reading.again and first is mark)
                yield None

        with contextlib.closing(self._run(reading, tasks())) as done:
            for pair in done:
                if pair is None:
                    entries = 0 if window else entries  # Unlike a batch, it ends with the cycle.
                    drought.end_cycle()
                    yield None
                    continue
                task, block = pair
                reading.tally.add(block)
                if block.note and block.note[0]:
                    firsts, read, emptied = block.note
                    count, spans = len(block.rows), len(firsts)
                    # A bad row has a place in a window, but none in a batch.
                    entries += count - (0 if window else len(block.failures))
                    each = max(each, SPAN_ROWS, count // spans)
                    if engine.workers and not outlives:
                        seconds = (block.source + block.transform + block.transport) / spans
                        in_time = max(int(_TASK_SECONDS / (seconds or 1e-9)), 1)
                        for_workers = min(in_time, 4 * for_workers, self._most_spans())
                    starts = range(task.start, task.start + spans * width, width)
                    block.note = tuple.__new__(Spans, (starts, firsts))
                    drought.saw(count, read, emptied)
                    yield block
                if block.error is not None:
                    raise block.error

    def _tasks(
        self, reading: Reading, mark: Mark, together: Callable[[], int], again: bool
    ) -> Iterator[Task]:
        """The tasks from ``mark`` to the end of its cycle."""
        cycle, shard = mark.cycle, in_cycle(reading.shard, mark.cycle)
        shares = self.order.deal(
            self.length, cycle, mark.start, SPAN_ROWS, shard, drop_last=False, again=again
        )
        spans = self._announced(
            reading,
            (
                tuple.__new__(Task, (cycle, cycle, *share, False, False, None, None))
                for share in shares
            ),
        )
        while True:
            group: list[Task] = []
            try:
                group += itertools.islice(spans, together())
            except BatchkitError:
                if group:
                    yield _joined(group)
                raise
            if not group:
                return
            yield _joined(group)

    def _most_spans(self) -> int:
        # The loop may be steering a sampler, so a task takes the rows of about one batch from it.
        return min(-(-self.batch_size // SPAN_ROWS), _MOST_SPANS) if self.once else _MOST_SPANS

    def _entries_at(self, mark: Mark) -> int:
        """Where the count of entries starts: below 0, by those that a resume passes over."""
        return -(mark.offset if self.window else min(mark.taken, SPAN_ROWS))

    def _lacking(self, entries: int) -> int:
        """How many more entries complete the shuffle window, or without one the batch."""
        whole = self.window or self.batch_size
        return whole - (entries % whole if entries > 0 else entries)

    def _mark_at(self, at: Point) -> Mark:
        return at.mark or Mark(at.epoch if self.per_epoch is None else 0)

    @property
    def _counts_rows(self) -> bool:
        """Whether each row gives exactly one sample."""
        return all(op._one_to_one for op in self.pipeline.ops) and not self.pipeline.max_errors

    def count(self, shard: Shard, mark: Any = None, epoch: int = 0) -> int | None:
        if self.source is None or not self._counts_rows or shard.world_size > 1 or mark:
            return None
        rows = self.order.left(self.length, 0, 0)
        return None if rows is None else count_steps(rows, self.batch_size, shard, self.drop_last)

    def rows_read(self, mark: Mark | None, shard: Shard, length: int) -> int | None:
        if mark is None:
            return None
        row = mark.start + SPAN_ROWS * bool(mark.taken)
        if mark != Mark(mark.cycle) and (self.window or shard.world_size > 1):
            row = length  # No state says how far a window, or another rank, has read.
        return mark.cycle * length + min(row, length)

    def told_at(self, at: Point) -> int:
        by_cycle = self.per_epoch and reader_of(self.source).heeds_epoch
        return self.cycle_at(at) if by_cycle else super().told_at(at)

    def cycle_at(self, at: Point) -> int:
        return self._mark_at(at).cycle

    def read_mark(self, saved: Any) -> Mark:
        if not isinstance(saved, (list, tuple)) or len(saved) != len(Mark._fields):
            raise malformed("its position is malformed")
        return Mark(*(count_in("position", part) for part in saved))

    def last_cycle(self, at: Point, size: int, ranks: int, per_epoch: int) -> int | None:
        # Several ranks may be in different cycles, and must agree.
        return self.cycle_at(at) if at.mark and ranks == 1 else None


def in_cycle(shard: Shard, cycle: int) -> Shard:
    """Ranks trade places at each cycle, so that none is left with the rows that a filter drops."""
    return Shard((shard.rank + cycle) % shard.world_size, shard.world_size, even=False)


def _joined(tasks: list[Task]) -> Task:
    """Spans that follow each other, as one task."""
    first, last = tasks[0], tasks[-1]
    if len(tasks) == 1:
        return first
    places: Places
    if isinstance(first.places, range) and isinstance(last.places, range):
        places = range(first.places.start, last.places.stop, first.places.step)
    else:
        places = np.concatenate([task.places for task in tasks])
    rows = np.concatenate([task.rows for task in tasks])
    return Task(first.epoch, first.cycle, rows, places, first.start, last.end)
