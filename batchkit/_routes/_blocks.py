"""The route for rows by number with a ``Filter``, a ``FlatMap`` or a shuffle window.

No worker can know where a batch starts. So a task reads and transforms some spans of the order, and
the loader cuts batches out of the blocks that come back. Cheap spans go several to a task, and are
seeded one by one as if each had come alone. The routes for streams build on this one.
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections.abc import Generator, Iterator
from typing import Any, TypeAlias

import numpy as np

from batchkit._core._errors import BatchkitError
from batchkit._memory._arena import Arena
from batchkit._order._position import Point, count_in, malformed
from batchkit._order._shard import Shard
from batchkit._order._shares import Places, count_steps
from batchkit._pipeline._block import Block
from batchkit._pipeline._packing import packed
from batchkit._pipeline._pipeline import Pipeline
from batchkit._pipeline._task import SPAN_ROWS, Task
from batchkit.sources._reader import reader_of
from batchkit.sources._source import Source, reads_many
from batchkit.transforms._chain import BlockOp

from ._compiled import Pace, cut_batches, make_entries
from ._drought import Drought
from ._marks import Mark, Spans, cycles_from
from ._route import Reading, Route, Steps

Blocks: TypeAlias = Generator[Block | None, None, None]  # None stands for the end of a cycle.

_new = tuple.__new__  # Three times as quick as calling a named tuple's class.


class BlockPipeline(Pipeline):
    """A block's note has the first entry of each span, the rows read, and ``Drought``'s op."""

    def __post_init__(self) -> None:
        super().__post_init__()
        # One call of __getitems__ may refill what the last gave, which is not yet in a batch.
        copied = any(op._user_code for op in self.ops) or isinstance(self.source, Source)
        self.may_share_reads = not copied and reads_many(type(self.source))
        # Where only transforms of single samples can draw, all spans are made in one go.
        draws = self.reading_draws and not self.reads_streams
        self.in_one_go = not (draws or any(isinstance(op, BlockOp) for op in self.ops))
        self.needs_seeds &= draws or bool(self.ops)  # The loader collates, with seeds of its own.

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
        make_entries(self, task, arena, block, None, (self.seed, task.cycle))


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
        width, pace = SPAN_ROWS * reading.shard.world_size, Pace(self, engine, mark)
        reading = self._with_downloads(reading)

        def tasks() -> Iterator[Task | None]:
            for first in cycles_from(mark, self):
                engine.enter_epoch(first.cycle)
                yield from self._tasks(reading, first, pace, reading.again and first is mark)
                yield None

        with contextlib.closing(self._run(reading, tasks())) as done:
            for pair in done:
                if pair is None:
                    pace.end_cycle()
                    drought.end_cycle()
                    yield None
                    continue
                task, block = pair
                reading.tally.add(block)
                if block.note and block.note[0]:
                    firsts, read, emptied = block.note
                    count, spans = len(block.rows), len(firsts)
                    # A bad row has a place in a window, but none in a batch.
                    pace.count(count if window else count - len(block.failures))
                    pace.saw(block, spans)
                    starts = range(task.start, task.start + spans * width, width)
                    block.note = _new(Spans, (starts, firsts))
                    drought.saw(count, read, emptied)
                    yield block
                if block.error is not None:
                    raise block.error

    def _tasks(self, reading: Reading, mark: Mark, pace: Pace, again: bool) -> Iterator[Task]:
        """The tasks from ``mark`` to the end of its cycle."""
        cycle, shard = mark.cycle, in_cycle(reading.shard, mark.cycle)
        shares = self.order.deal(
            self.length, cycle, mark.start, SPAN_ROWS, shard, drop_last=False, again=again
        )
        spans = self._announced(
            reading,
            (_new(Task, (cycle, cycle, *share, False, False, None, None)) for share in shares),
        )
        for first in spans:
            if (count := pace.spans()) == 1:
                yield first
                continue
            group = [first]
            try:
                group += itertools.islice(spans, count - 1)
            except BatchkitError:
                yield _joined(group)
                raise
            yield _joined(group)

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
