"""``Pipeline``: the one function that every pool runs for a task."""

from __future__ import annotations

import bisect
import dataclasses
import functools
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

import numpy as np

from batchkit._collate._collation import Collation
from batchkit._collate._columns import Columns, samples_of
from batchkit._collate._guard import Guard
from batchkit._collate._rules import Rules
from batchkit._collate._snapshot import snapshot
from batchkit._core._batch import Origin
from batchkit._core._errors import BatchkitError, SourceError, user_failure
from batchkit._core._tensors import Array
from batchkit._memory._arena import Arena
from batchkit._order._task import (
    BLOCK,
    BLOCK_ROWS,
    INTERLEAVED,
    LANE_BATCH,
    SHARD_BATCH,
    Places,
    Task,
)
from batchkit._random._global import OwnGlobals, seed_globals, this_thread
from batchkit._random._held import Held
from batchkit._random._rng import derive_key
from batchkit.sources._epochs import pass_epoch
from batchkit.sources._read import split
from batchkit.sources._reader import read_columns, reader_of
from batchkit.sources._rows._row_context import RowContext
from batchkit.sources._source import Source, reads_many
from batchkit.sources._streams._dataset_shards import epochs_as_formerly
from batchkit.sources._streams._stream_reader import StreamReader
from batchkit.transforms._chain import BlockOp, Op

from ._block import NO_ROWS, Block, Failed
from ._lane import Lane, run_lane
from ._packing import are_arrays, arrays_of, packed
from ._user_code import UserCode
from ._whole_batch import origin_of, transformed

_OPEN_READINGS = 4
_ENDED_STREAMS = 256
_STAND_INS = 1000


def filled(rows: Array, size: int) -> Array:
    """``rows``, with the last repeated as filler up to ``size``."""
    return rows if len(rows) >= size else np.append(rows, np.full(size - len(rows), rows[-1]))


@dataclass(eq=False)
class Pipeline:
    """Everything about a loader's tasks that does not change."""

    source: Any  # None for a stream that the loader reads itself.
    ops: Sequence[Op]
    rules: Rules
    collate_fn: Callable[[list[Any]], Any] | None
    batch_transform: Callable[[Any], Any] | None
    seed: int
    pad_to: int
    max_errors: int
    # An integration's work around each collation, which it gets as its last argument.
    fitting: Callable[[Pipeline, Block, Callable[[], None]], None] | None = None
    epoch: int | None = field(default=None, init=False)
    _held_between: Held | None = field(default=None, init=False)
    former: int = field(default=-1, init=False)  # The plan's, for a stream.
    _readings: dict[int, dict[Any, StreamReader]] = field(default_factory=dict, init=False)
    lanes: dict[tuple[int, int], dict[int, Lane]] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        ops = self.ops
        needs_samples = self.collate_fn is not None or any(map(callable, self.rules.values()))
        self.collates_with_user_code = needs_samples or self.batch_transform is not None
        reading_draws = self.source is not None and reader_of(self.source).runs_user_code
        self.runs_user_code = (
            self.collates_with_user_code or reading_draws or any(op._user_code for op in ops)
        )
        # A stream's own generators belong to its reader.
        rows = self.source if hasattr(type(self.source), "__getitem__") else None
        self._rows = rows if reading_draws else None
        self.user_code = UserCode(
            [rows, ops, self.rules, self.collate_fn, self.batch_transform], reading_draws
        )
        # One call of __getitems__ may refill what the last gave, which is not yet in a batch.
        copied = any(op._user_code for op in ops) or isinstance(self.source, Source)
        self._may_share_reads = not copied and reads_many(type(self.source))
        self._reseeds_by_row = not (reading_draws or any(isinstance(op, BlockOp) for op in ops))
        self.takes_epoch = hasattr(self.source, "set_epoch")
        # The rules to pack samples for; None if something needs each sample as it was made.
        self.packing = None if needs_samples or "" in self.rules else self.rules
        self._as_packed = not (self.rules or self.collates_with_user_code)
        by_row = max((at + 1 for at, op in enumerate(ops) if not op._takes_columns), default=0)
        self._reads_columns = not (needs_samples or by_row) and reader_of(self.source).gives_columns
        splits = not needs_samples and any(op._prefers_columns for op in ops[by_row:])
        self._by_row = by_row if splits else len(ops)  # The transforms that get single samples.

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "epoch": None, "_held_between": None, "_readings": {}, "lanes": {}}

    def begin_pass(self) -> None:
        """The program may have changed since the last pass."""
        self.user_code.forget()

    def global_key(self, task: Task, at: int = 0) -> int:
        """What the global generators are seeded with, for the task's rows from ``at`` on."""
        if task.kind == LANE_BATCH:
            return 0  # The lane seeds them itself, by its own position.
        if task.kind == INTERLEAVED:
            place = task.places[0] if len(task.places) else task.start
            return derive_key(self.seed, task.cycle, place, task.payload[1])
        return derive_key(self.seed, task.cycle, int(task.places[at]), task.rows.item(at))

    def enter_epoch(self, epoch: int, held: Held | None = None) -> None:
        if not self.takes_epoch or epoch == self.epoch:
            return
        held = Held(self._rows) if held is None else held
        try:
            # Every process must come to the same order, if the source draws one.
            with (
                OwnGlobals(derive_key(self.seed, epoch, "set_epoch"), held=held),
                epochs_as_formerly(epoch <= self.former),
            ):
                pass_epoch(self.source, epoch)
        except Exception as error:
            raise user_failure("the source's set_epoch failed", error) from error
        self.epoch = epoch
        self.user_code.forget()

    def run(self, task: Task, arena: Arena) -> Block:
        """Run a task. Except in a thread, the caller has seeded the globals with ``global_key``."""
        if self.takes_epoch:
            try:
                self.enter_epoch(task.epoch)
            except BatchkitError as error:
                return Block(NO_ROWS, error=error)
        if not self.runs_user_code:
            return self._run(task, arena)
        if task.spans_epochs:  # Their own seeds cannot be told once the task has seeded them.
            self._held_between = Held(self._rows)
        return self.user_code.run(self._run, self.global_key, task, arena)

    def _run(self, task: Task, arena: Arena) -> Block:
        block = Block(NO_ROWS)
        try:
            if task.kind == LANE_BATCH:
                run_lane(self, task, arena, block)
            elif task.kind > SHARD_BATCH:
                self._blocks(task, block)
            elif (task.payload is not None and self._spans_cycles(task)) or not (
                self._reads_columns and self._batch_of_columns(task, arena, block)
            ):
                self._batch_of_samples(task, arena, block)
        except BatchkitError as error:
            block.error = error
        return block

    def pack(self, block: Block, arena: Arena) -> Block:
        """A block that is to be sent, with its samples as columns where they allow it."""
        if self.packing is None or block.failures or not len(block.rows):
            return block
        assert isinstance(block.columns, list)
        return dataclasses.replace(block, columns=packed(block.columns, arena.empty, self.packing))

    def collate(
        self,
        block: Block,
        arena: Arena,
        collation: Collation | None = None,
        guard: Guard | None = None,
    ) -> None:
        """Make a block's columns into its batch, with filler and ``batch_transform``."""
        if self.fitting is None:
            self._collate(block, arena, collation, guard)
        else:
            self.fitting(self, block, lambda: self._collate(block, arena, collation, guard))

    def _collate(
        self, block: Block, arena: Arena, collation: Collation | None, guard: Guard | None
    ) -> None:
        start, columns, rows = perf_counter(), block.columns, block.rows
        assert columns is not None
        block.columns = None
        if block.unshared and self._as_packed and self.pad_to <= len(rows) and are_arrays(columns):
            block.batch = columns
            return
        if self.pad_to > len(rows):
            rows = filled(rows, self.pad_to)
            if collation is None:
                samples = samples_of(columns)
                columns = samples + samples[-1:] * (len(rows) - len(samples))
        collation = collation or Collation(self.rules, arena, rows)
        collation.guard = guard
        if self.collate_fn is not None:
            batch = collation.by_function(self.collate_fn, samples_of(columns), "collate_fn")
            block.order = collation.order
        elif isinstance(columns, list):
            batch = collation.of_samples(columns)
        else:
            if block.unshared:
                collation.own(arrays_of(columns))
            batch = collation.of_columns(columns)
        collated = perf_counter()
        block.collate += collated - start
        if self.batch_transform is not None:
            origin = (
                origin_of(batch, rows.copy(), block)
                if self.collate_fn
                else Origin(rows.copy(), block.real)
            )
            batch = transformed(self.batch_transform, batch, origin, collation)
            seconds = perf_counter() - collated
            each = block.op_seconds or [block.transform] * len(self.ops)
            block.op_seconds, block.transform = [*each, seconds], block.transform + seconds
        block.batch = batch

    def names(self) -> list[str]:
        """Of the transforms, in the order of a block's ``op_seconds``."""
        return [*map(repr, self.ops), *["batch_transform"] * (self.batch_transform is not None)]

    def _context(self, task: Task, rows: list[int], places: Places) -> RowContext:
        return RowContext(
            (self.seed, task.cycle),
            rows,
            places,
            tolerance=self.max_errors,
            guard=self.user_code.guard,
        )

    def _batch_of_columns(self, task: Task, arena: Arena, block: Block) -> bool:
        """Make the batch from columns. False leaves it to samples, where a bad row is found."""
        start, rows = perf_counter(), task.rows
        if self.pad_to > len(rows):
            if self.ops:  # Filler repeats the last sample, with its draws.
                return False
            rows = filled(rows, self.pad_to)
        collation = Collation(self.rules, arena, rows)
        columns = read_columns(self.source, rows, collation.empty, None if self.ops else self.rules)
        if columns is None:
            return False
        block.source = perf_counter() - start
        if not (self.ops or self.batch_transform):
            self._deliver(task, columns, arena, block, collation)
            return True
        with self._context(task, rows.tolist(), task.places) as context:
            columns = context.transform_columns(columns, self.ops, 0, collation.empty)
            if columns is not None:
                block.transform, block.op_seconds = (
                    perf_counter() - start - block.source,
                    context.seconds,
                )
                self._deliver(task, columns, arena, block, collation)
        return columns is not None

    def _deliver(
        self, task: Task, columns: Columns, arena: Arena, block: Block, collation: Collation | None
    ) -> None:
        block.rows, block.columns = task.rows.copy(), columns
        block.real = 0 if task.filler else len(task.rows)
        self.collate(block, arena, collation, self.user_code.guard)

    def _spans_cycles(self, task: Task) -> bool:
        """Whether the rows are of several cycles. The source must be as long in each."""
        if len(self.source) != task.payload[0]:
            raise SourceError(
                f"the source had {task.payload[0]} rows, and has {len(self.source)} after "
                f"set_epoch({self.epoch}), so the loader cannot count its cycles.\nKeep its length "
                "the same, or leave batches_per_epoch out."
            )
        return task.spans_epochs

    def _read_cycles(self, task: Task, context: RowContext) -> tuple[list[Any], Sequence[int]]:
        samples: list[Any] = []
        ats: list[int] = []
        first = 0
        for stop, cycle in task.payload[1]:
            self.enter_epoch(cycle, self._held_between)
            self._spans_cycles(task)
            read, theirs = context.read(self.source, first, stop)
            # set_epoch may shuffle their memory in place.
            samples += [snapshot(sample, sys.maxsize) for sample in read]
            ats += theirs
            first = stop
        return samples, ats

    def _batch_of_samples(self, task: Task, arena: Arena, block: Block) -> None:
        start, rows = perf_counter(), task.rows.tolist()
        with self._context(task, rows, task.places) as context:
            samples, ats = (
                self._read_cycles(task, context) if task.spans_epochs else context.read(self.source)
            )
            read = perf_counter()
            block.source = read - start
            columns: Columns | None = None
            collation = None
            if self.ops:
                first = self._by_row if self.pad_to <= len(rows) else len(self.ops)
                samples, ats = context.transform(samples, ats, self.ops, guard=True, stop=first)
                if first < len(self.ops) and not context.failures:
                    collation = Collation(self.rules, arena, task.rows)
                    whole = split(samples)
                    columns = context.transform_columns(whole, self.ops, first, collation.empty)
                if first < len(self.ops) and columns is None:
                    samples, ats = context.transform(
                        samples, ats, self.ops, guard=False, first=first
                    )
                block.transform, block.op_seconds = perf_counter() - read, context.seconds
            if context.failures:
                self._without_bad_rows(task, context, samples, ats, arena, block)
            elif columns is None:
                self._deliver(task, samples, arena, block, None)
            else:
                self._deliver(task, columns, arena, block, collation)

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
        if not samples and task.kind == SHARD_BATCH:
            samples, rows = self._stand_in(task, failures[0][1])
        if task.filler:
            block.failures = ()  # That row is another rank's to skip.
        if samples:
            block.rows, block.columns, block.real = rows, samples, 0 if task.filler else len(ats)
            self.collate(block, arena, None, self.user_code.guard)

    def _stand_in(self, task: Task, failure: BatchkitError) -> tuple[list[Any], Array]:
        """Any good row, for a rank whose rows were all skipped: the other ranks take this step."""
        for row in range(min(len(self.source), self.max_errors + _STAND_INS)):
            with self._context(task, [row], task.places) as context:
                samples, _ = context.transform(*context.read(self.source), self.ops, guard=True)
            if samples:
                return samples, np.array([row], np.int64)
        raise failure

    def _blocks(self, task: Task, block: Block) -> None:
        start, rows = perf_counter(), task.rows.tolist()
        key: tuple[int, ...] = (self.seed, task.cycle)
        suffix, given, ended = "", None, None
        if task.kind == INTERLEAVED:
            stream = task.payload[1]
            key, suffix = (*key, stream), f" of stream {stream}"
            reader = self._reader(task, key, suffix)
            assert isinstance(task.places, range)
            given = reader.read(task.start, task.end, task.places)
            block.digests, rows = reader.take_digests(), rows[: len(given)]
            if reader.ended:
                block.length, ended = reader.position, reader.error
        elif task.kind != BLOCK:
            given = samples_of(task.payload)
        block.source = perf_counter() - start
        entries: list[Any] = []
        ats: list[int] = []
        done = 0

        def reseed(at: int) -> int:
            first = at - at % BLOCK_ROWS
            seed_globals(self.global_key(task, first), self.user_code.held)
            return first + BLOCK_ROWS

        # The global generators are seeded anew for each 32 rows. Where only transforms of single
        # samples can draw from them, all the rows are read and transformed in one go.
        together = self._reseeds_by_row or not self.runs_user_code
        size = max(len(rows), 1) if together else BLOCK_ROWS
        guard = self.user_code.guard if given is None else self.user_code.stream_guard
        with RowContext(key, rows, task.places, suffix=suffix, guard=guard) as context:
            if together and self.runs_user_code:
                context.reseeds, context.reseed = BLOCK_ROWS, reseed
            try:
                for first in range(0, len(rows), size):
                    if first:
                        reseed(first)
                    stop = min(first + size, len(rows))
                    samples, theirs = self._block(context, first, stop, given, block)
                    entries += samples
                    ats += theirs
                    done = stop
            finally:
                # The blocks before an error are still delivered.
                block.columns, block.rows, block.read = entries, task.rows.take(ats), done
                block.firsts = [bisect.bisect_left(ats, at) for at in range(0, done, BLOCK_ROWS)]
                block.failures = [(rows[at], error) for at, error in context.failures.items()]
                block.emptied, block.op_seconds = context.emptied, context.seconds
                block.transform = perf_counter() - start - block.source
        block.error = ended

    def _block(
        self, context: RowContext, first: int, stop: int, given: list[Any] | None, block: Block
    ) -> tuple[list[Any], Sequence[int]]:
        """The entries of some rows, and for each its row's place in the task."""
        failures = len(context.failures)
        if given is None:
            start = perf_counter()
            samples, ats = context.read(self.source, first, stop)
            if self._may_share_reads:
                samples = [snapshot(sample, sys.maxsize) for sample in samples]
            block.source += perf_counter() - start
        else:
            samples, ats = given[first:stop], range(first, stop)
        samples, ats = context.transform(samples, ats, self.ops, guard=given is None)
        if len(context.failures) == failures:
            return samples, ats
        bad = {at: Failed(error) for at, error in context.failures.items() if at >= first}
        good = [entry for entry in zip(ats, samples) if entry[0] not in bad]
        entries = sorted([*good, *bad.items()], key=lambda entry: entry[0])
        return [sample for _, sample in entries], [at for at, _ in entries]

    def _reader(self, task: Task, key: tuple[int, ...], suffix: str) -> StreamReader:
        """The open reader of a stream. After a crash it is a new one, which skips to the block."""
        reading, stream = task.payload
        readers = self._readings.setdefault(reading, {})
        for old in list(self._readings)[:-_OPEN_READINGS]:
            self._readings.pop(old, None)
        # While "auto" changes pools, a thread and the loader may both be on one stream.
        which = stream, this_thread.in_pool
        reader = readers.get(which)
        if reader is None or reader.position > task.start:
            # One that has ended is kept for a while, to answer the tasks that were sent ahead.
            ended = [name for name, other in list(readers.items()) if other.ended]
            for name in ended[:-_ENDED_STREAMS]:
                readers.pop(name, None)
            opener = functools.partial(self.source._open, stream)
            held = Held.for_pass(
                self.source._streams[stream],
                first=task.cycle <= max(self.former, 0),
                rank=self.user_code.rank,
            )
            reader = readers[which] = StreamReader(opener, key, suffix, held)
        return reader
