"""The route for rows by number with one-to-one transforms: each task makes one whole batch.

The mark is the number of rows that all ranks together have had, so any step can be calculated, all
ranks save the same state, and a run can go on with another batch size or world size.

A source may put its rows in another order in ``set_epoch``. With ``batches_per_epoch`` it is
therefore told the cycle, which is what holds every row once. One batch may have rows of several,
so its task's note has the source's length, and the end and the cycle of each run of its rows.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

import numpy as np

from batchkit._collate._collation import Collation
from batchkit._collate._columns import Columns, Damaged
from batchkit._collate._snapshot import snapshot
from batchkit._core._errors import BatchkitError, SourceError
from batchkit._core._tensors import Array
from batchkit._memory._arena import Arena
from batchkit._order._finding import Found, Stretch
from batchkit._order._position import Point, count_in, malformed
from batchkit._order._shard import Shard, Split
from batchkit._order._shares import Places, Share, count_steps, cut
from batchkit._pipeline._block import NO_ROWS, Block
from batchkit._pipeline._pipeline import Pipeline, filled
from batchkit._pipeline._task import Task
from batchkit._random._global import OwnGlobals
from batchkit.sources._reader import read_columns, reader_of
from batchkit.sources._rows._row_context import RowContext

from ._route import REMEMBERED, Reading, Route, State, Steps

_STAND_INS = 1000


class BatchPipeline(Pipeline):
    def __post_init__(self) -> None:
        super().__post_init__()
        takes_columns = all(op._takes_columns for op in self.ops) and not self.needs_samples
        # A function for one field needs only its values, as a transform would see them.
        reader = reader_of(self.source)
        draws = self.reading_draws and (reader.columns_run_user_code or reader.heeds_epoch)
        takes_columns |= not self.ops and self.collate_fn is None and not draws
        self._reads_columns = takes_columns and reader.gives_columns
        # Such as a Hugging Face dataset, which runs user code only if it is given a transform.
        self._seeds_late = (self._reads_columns and self.reading_draws) and not (
            reader.columns_run_user_code
            or reader.heeds_epoch
            or self.collates_with_user_code
            or any(op._user_code for op in self.ops)
        )
        self.needs_seeds &= not self._seeds_late

    def spans_epochs(self, task: Task) -> bool:
        return task.note is not None and len(task.note[1]) > 1

    def _run(self, task: Task, arena: Arena, block: Block, seeded: bool = False) -> None:
        spans = task.note is not None and self._spans_cycles(task)
        try:
            if self._reads_columns and not spans and self._of_columns(task, arena, block):
                return
        except Damaged:
            block.rows = NO_ROWS
        if self._seeds_late and not seeded:
            return self._run_seeded(task, arena, block)
        start, rows, collation = perf_counter(), task.rows.tolist(), None
        key, guard = (self.seed, task.cycle), self.user_code.guard
        with RowContext(key, rows, task.places, guard, self.max_errors) as context:
            samples, ats = self._read_cycles(task, context) if spans else context.read(self.source)
            read = perf_counter()
            block.source = read - start
            if self.ops:
                first = self.by_row if self.pad_to <= len(rows) else len(self.ops)
                samples, ats = context.transform(samples, ats, self.ops, guard=True, stop=first)
                if first < len(self.ops):
                    collation = Collation(self.rules, arena, task.rows)
                    samples, ats = self.last_ops(context, samples, ats, collation.empty)
                block.transform, block.op_seconds = perf_counter() - read, context.seconds
            if context.failures:
                self._without_bad_rows(task, context, samples, ats, arena, block)
            else:
                self._deliver(task, samples, arena, block, collation)

    def _run_seeded(self, task: Task, arena: Arena, block: Block) -> None:
        def work(task: Task, arena: Arena) -> Block:
            self._run(task, arena, made := Block(NO_ROWS), seeded=True)
            return made

        with OwnGlobals(key := self.global_key(task)):
            made = self.user_code.run(work, task, arena, key)
        for name in Block.__slots__:
            setattr(block, name, getattr(made, name))

    def _of_columns(self, task: Task, arena: Arena, block: Block) -> bool:
        """Make the batch from columns. False leaves it to samples, where a bad row is found."""
        start, rows = perf_counter(), task.rows
        if self.pad_to > len(rows):
            if self.ops:  # Filler repeats the last sample, with its draws.
                return False
            rows = filled(rows, self.pad_to)
        collation = Collation(self.rules, arena, rows)
        rules = None if self.ops or self.needs_samples else self.rules
        columns = read_columns(self.source, rows, collation.empty, rules)
        if columns is None:
            return False
        read = perf_counter()
        block.source = read - start
        if not (self.ops or self.collates_with_user_code):
            self._deliver(task, columns, arena, block, collation)
            return True
        with RowContext(
            (self.seed, task.cycle), rows.tolist(), task.places, self.user_code.guard
        ) as context:
            if self.ops:
                columns = context.transform_columns(columns, self.ops, 0, collation.empty)
                block.transform, block.op_seconds = perf_counter() - read, context.seconds
            if columns is not None:
                self._deliver(task, columns, arena, block, collation)
        return columns is not None

    def _deliver(
        self, task: Task, columns: Columns, arena: Arena, block: Block, collation: Collation | None
    ) -> None:
        block.rows, block.columns = task.rows.copy(), columns
        block.real = 0 if task.filler else len(task.rows)
        self.collate(block, arena, collation, self.user_code.guard)

    def _spans_cycles(self, task: Task) -> bool:
        """As ``spans_epochs``. The source must be as long in each cycle."""
        if len(self.source) != task.note[0]:
            raise SourceError(
                f"the source had {task.note[0]} rows, and has {len(self.source)} after "
                f"set_epoch({self.epoch}), so the loader cannot count its cycles.\nKeep its length "
                "the same, or leave batches_per_epoch out."
            )
        return self.spans_epochs(task)

    def _read_cycles(self, task: Task, context: RowContext) -> tuple[list[Any], Sequence[int]]:
        samples: list[Any] = []
        ats: list[int] = []
        first = 0
        for stop, cycle in task.note[1]:
            self.enter_epoch(cycle, self._held_between)
            self._spans_cycles(task)
            read, theirs = context.read(self.source, first, stop)
            # set_epoch may shuffle their memory in place.
            samples += snapshot(read, sys.maxsize)
            ats += theirs
            first = stop
        return samples, ats

    def _without_bad_rows(
        self,
        task: Task,
        context: RowContext,
        samples: list[Any],
        ats: Sequence[int],
        arena: Arena,
        block: Block,
    ) -> None:
        failures = [(context.rows[at], error) for at, error in sorted(context.failures.items())]
        block.failures = failures
        if len(failures) > self.max_errors:
            return
        rows = task.rows[list(ats)]
        if not samples and task.even:
            samples, rows = self._stand_in(task, failures[0][1])
        if task.filler:
            block.failures = ()  # That row is another rank's to skip.
        if samples:
            block.rows, block.columns, block.real = rows, samples, 0 if task.filler else len(ats)
            self.collate(block, arena, None, self.user_code.guard)

    def _stand_in(self, task: Task, failure: BatchkitError) -> tuple[list[Any], Array]:
        """Any good row, for a rank whose rows were all skipped: the other ranks take this step."""
        for row in range(min(len(self.source), self.max_errors + _STAND_INS)):
            with RowContext(
                (self.seed, task.cycle), [row], task.places, self.user_code.guard
            ) as context:
                samples, _ = context.transform(*context.read(self.source), self.ops, guard=True)
            if samples:
                return samples, np.array([row], np.int64)
        raise failure


@dataclass(eq=False)
class BatchRoute(Route):
    pipeline_type = BatchPipeline
    name = "batches"
    shares_state = True

    _sampled: dict[tuple[int, int, Shard], Task] = field(default_factory=dict, init=False)
    _origin: tuple[object, int] = field(default=(None, 0), init=False)

    @property
    def seeks(self) -> bool:
        return self.once is None or not self.once.one_shot

    @property
    def calculates(self) -> bool:
        return self.order.seeks

    def check_order(self, shard: Shard) -> None:
        self.order.check(shard, self.batch_size)

    def steps(self, reading: Reading, at: Point, skip: int) -> Steps:
        reading = self._with_downloads(reading)
        tasks = self._announced(reading, self._tasks(at, skip, reading.shard, again=reading.again))
        with contextlib.closing(self._run(reading, tasks)) as done:
            # A loop's variable would hold on to each block, and so to its slot.
            yield from itertools.starmap(functools.partial(_as_step, reading), filter(None, done))

    def is_step(self, block: Block) -> bool:
        return True

    def recall(self, reading: Reading, epoch: int, step: int) -> Block | None:
        task, engine = self._sampled.get((epoch, step, reading.shard)), reading.engine
        return task and _as_step(reading, task, engine.result(engine.submit(task)))

    def forget(self) -> None:
        self._sampled.clear()

    def _tasks(self, at: Point, skip: int, shard: Shard, *, again: bool) -> Iterator[Task]:
        order, per_epoch, length = self.order, self.per_epoch, self.length
        even = shard.even and shard.world_size > 1
        # A step that ends after this position leaves too few rows for another.
        latest = float("inf")
        if order.seeks and per_epoch is None:
            least = self.batch_size * shard.world_size if self.drop_last else 1
            latest = order.latest_start(length, at.epoch, least)
        epoch = cycle = at.epoch
        by_cycle = self._tells_cycles
        is_plain = order.seeks and self.former < 0 and order.rows(length) == length
        for step, share in enumerate(self._shares(at, skip, shard, again), at.step):
            if per_epoch is not None:
                # Places keep rising from cycle to cycle, so the draws need no cycle in their key.
                epoch, step, cycle = at.epoch + step // per_epoch, step % per_epoch, 0
            task = tuple.__new__(Task, (epoch, cycle, *share, even, share[3] > latest, None, None))
            if by_cycle and is_plain and task.start // length == (task.end - 1) // length:
                told_once = task.start // length
                task = task._replace(epoch=told_once, note=(length, [(len(task.rows), told_once)]))
            elif by_cycle:
                told = self._told(task.places, length, epoch)
                stops = [*(np.flatnonzero(told[1:] != told[:-1]) + 1).tolist(), len(told)]
                runs = [(stop, int(told[stop - 1])) for stop in stops]
                task = task._replace(epoch=runs[0][1], note=(length, runs))
            if not order.seeks:
                self._sampled[epoch, step, shard] = task
                if len(self._sampled) > REMEMBERED:
                    del self._sampled[next(iter(self._sampled))]
            yield task

    def _shares(self, at: Point, skip: int, shard: Shard, again: bool) -> Iterator[Share]:
        order, length, start = self.order, self.length, at.mark or 0
        epoch = None if self.per_epoch else at.epoch
        # The step before may have lent rows, so only dealing it shows where this one starts.
        dealt = min(skip, 1) if order.borrows(epoch, shard) else 0
        later = self.after(start, skip - dealt, shard, epoch)
        if later is not None:
            start, skip = later, dealt
        shares = order.deal(
            length, epoch, start, self.batch_size, shard, drop_last=self.drop_last, again=again
        )
        return itertools.islice(shares, skip, None) if skip else shares

    @property
    def _tells_cycles(self) -> bool:
        reader = reader_of(self.source)
        return self.per_epoch is not None and (reader.heeds_epoch or reader.rotates)

    def _told(self, places: Places, length: int, epoch: int) -> Array:
        if isinstance(places, range):
            places = np.arange(places.start, places.stop, places.step, dtype=np.int64)
        cycles = self.order.cycles_of(places, length)
        if self.former < 0 or not reader_of(self.source).heeds_epoch:
            return cycles
        return np.where(cycles > self.former, cycles, epoch)

    def told_at(self, at: Point) -> int:
        if at.mark is None or not self._tells_cycles:
            return super().told_at(at)
        return int(self._told(range(max(at.mark, 1))[-1:], self.length, at.epoch)[0])

    def epoch_to_enter(self, epoch: int) -> int:
        # Where each task names its cycle, the source stays in the one that it is in.
        return (self.pipeline.epoch or 0) if self._tells_cycles and self.former < 0 else epoch

    def cycle_at(self, at: Point) -> int:
        return at.epoch if self.per_epoch is None else 0

    def count(self, shard: Shard, mark: Any = None, epoch: int = 0) -> int | None:
        rows = self.order.left(self.length, epoch, mark or 0)
        return None if rows is None else count_steps(rows, self.batch_size, shard, self.drop_last)

    def after(self, mark: Any, steps: int, shard: Shard, epoch: int | None) -> int | None:
        return self.order.after(mark or 0, steps * self.batch_size * shard.world_size, epoch)

    def point_after(self, at: Point, steps: int, shard: Shard) -> Point:
        task = next(self._tasks(at, steps - 1, shard, again=True))
        return Point(at.epoch, at.step + steps, task.end, task.last)

    def find(self, rows: Array, at: Point, skip: int, shard: Shard) -> Found:
        epoch = None if self.per_epoch else at.epoch
        start = self.after(at.mark, skip, shard, epoch) or 0
        if self.per_epoch:
            steps = self.per_epoch - at.step
        else:
            steps = self.count(Shard(0, shard.world_size), start, at.epoch) or 0
        stretch = Stretch(self.order, self.length, epoch, start, steps, self.batch_size, shard)
        found = stretch.find(rows)
        return found._replace(steps=found.steps + at.step)

    def real_rows(self, at: Point, skip: int, shard: Shard) -> list[int] | None:
        if self.pipeline.max_errors:
            return None
        order, size, world = self.order, self.batch_size, shard.world_size
        epoch = None if self.per_epoch else at.epoch
        if epoch is None and not order.of_batches:
            return [size] * world
        if order.seeks and not order.of_batches:
            left = order.rows(self.length) - (at.mark or 0)
            whole, short = cut(left, size, world, borrows=order.borrows(epoch, shard))
            if skip >= whole + len(short):
                return None
            count = size * world if skip < whole else short[skip - whole]
        else:
            task = self._sampled.get((at.epoch, at.step, shard))
            if order.seeks:
                task = next(self._tasks(at, skip, shard, again=True), None)
            if task is None:
                return None
            if order.of_batches and world > 1:
                return order.dealt.get((epoch, task.start, world))
            count = task.end - task.start
        return [len(range(rank, count, world)) for rank in range(world)]

    def ends_unevenly(self, at: Point, shard: Shard) -> bool:
        order, world = self.order, shard.world_size
        if order.of_batches or self.per_epoch or self.drop_last:
            return False
        left = order.left(self.length, at.epoch, at.mark or 0) or 0
        short = cut(left, self.batch_size, world, borrows=order.borrows(at.epoch, shard))[1]
        return any(rows > world and rows % world for rows in short)

    def _may_have_more(self, at: Point, shard: Shard) -> bool:
        # Rank 0 takes the most steps.
        return bool(self.count(Shard(0, shard.world_size), at.mark, at.epoch))

    def steps_to(self, at: Point, origin: Point, width: int) -> int | None:
        order, epoch = self.order, None if self.per_epoch else at.epoch
        if order.of_batches and not order.seeks:
            return None
        key = origin.mark or 0, epoch
        if self._origin[0] != key:  # ByLength would plan that cycle again for every state.
            self._origin = key, order.items_before(np.array(key[:1]), epoch).item()
        items: int = order.items_before(np.array([at.mark]), epoch).item() - self._origin[1]
        return -(-items // width)

    def own_state(self, state: State, shard: Shard) -> State:
        return state

    def read_mark(self, saved: Any) -> int:
        mark = count_in("position", saved)
        bounded = self.order.seeks and not self.order.of_batches and self.per_epoch is None
        if bounded and mark > self.order.rows(self.length):
            raise malformed("its position is beyond the last row")
        return mark

    def split_once(self, state: State, shard: Shard, split: Split) -> State:
        return {**state, "sampler_ranks": self.order.splits_among(shard)}

    def last_cycle(self, at: Point, size: int, ranks: int, per_epoch: int) -> int | None:
        if at.mark is None or not self.order.seeks or self.order.of_batches:
            return None
        end: int = at.mark + max(per_epoch - at.step, 0) * size * ranks
        return max(end - 1, 0) // max(self.order.rows(self.length), 1)


def _as_step(reading: Reading, task: Task, block: Block) -> Block:
    reading.tally.add(block)
    block.after, block.last = task.end, task.last
    return block
