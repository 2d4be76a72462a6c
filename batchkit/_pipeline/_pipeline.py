"""``Pipeline``: what every pool runs for a task. It reads, runs the ops, and collates or packs.

Each route has a subclass, which says what its tasks mean. This class has what they all need: the
source's epoch, the seeding of user code, the ops and the collation.

The ops at the end of a chain may prefer columns, as ``Decode`` does, so that they can write where
the rows are going. If batches are cut where the samples are made, those ops wait until the batch is
known, and write into it. Otherwise they write into their task's block. They never wait for a
shuffle window, which would then hold pictures of full size, or their open files.
"""

from __future__ import annotations

import functools
import itertools
import os
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any, ClassVar, NamedTuple

import numpy as np

from batchkit._collate._collation import Collation
from batchkit._collate._columns import Columns, Empty, samples_of
from batchkit._collate._guard import Guard
from batchkit._collate._rules import Rules
from batchkit._core._batch import Origin
from batchkit._core._errors import BatchkitError, SampleError, name_rows, user_failure
from batchkit._core._tensors import Array
from batchkit._memory._arena import SCRATCH, Arena
from batchkit._random._global import OwnGlobals
from batchkit._random._held import Held
from batchkit._random._rng import derive_key
from batchkit.sources._epochs import pass_epoch
from batchkit.sources._mix._gate import GATE
from batchkit.sources._mix._mixes import Mixes
from batchkit.sources._read import split
from batchkit.sources._reader import reader_of
from batchkit.sources._rows._row_context import RowContext
from batchkit.sources._streams._dataset_shards import epochs_as_formerly
from batchkit.transforms._chain import MANY, Op

from ._block import NO_ROWS, Block, Failed
from ._packing import are_arrays, arrays_of
from ._task import Task
from ._user_code import UserCode
from ._whole_batch import origin_of, transformed


def filled(rows: Array, size: int) -> Array:
    """``rows``, with the last repeated as filler up to ``size``."""
    return rows if len(rows) >= size else np.append(rows, np.full(size - len(rows), rows[-1]))


class _Pending(NamedTuple):
    """A sample that the last ops have yet to see, and the row whose generator it draws from."""

    sample: Any
    context: RowContext
    at: int


class _AtHand:
    """What an op on columns sees of samples that need not be one for each row of one context."""

    def __init__(self, entries: list[_Pending], empty: Empty) -> None:
        self.entries, self.empty, self.at = entries, empty, None

    def rng(self, at: int) -> np.random.Generator:
        return self.entries[at].context.rng(self.entries[at].at)


@dataclass(eq=False)
class Pipeline:
    """Everything about a loader's tasks that does not change."""

    # False for a stream, whose rows cannot be read again and may be changed by a transform.
    redoes: ClassVar[bool] = True
    cuts_batches: ClassVar[bool] = False  # Whether it cuts its own samples into batches.
    reads_streams: ClassVar[bool] = False  # Whether streams stay open in it between tasks.

    source: Any  # None for a stream that the loader reads itself.
    ops: Sequence[Op]
    rules: Rules
    collate_fn: Callable[[list[Any]], Any] | None
    batch_transform: Callable[[Any], Any] | None
    seed: int
    pad_to: int
    max_errors: int
    ops_may_wait: bool  # Batches are cut by the thread that runs the tasks, and with no window.
    # An integration's work around each collation, which it gets as its last argument.
    fitting: Callable[[Pipeline, Block, Callable[[], None]], None] | None = None
    epoch: int | None = field(default=None, init=False)
    former: int = field(default=-1, init=False)  # The route's, for a stream.
    # The open streams, by process and reading.
    kept: dict[tuple[int, int], dict[Any, Any]] = field(default_factory=dict, init=False)
    mixes: Mixes | None = field(default=None, init=False)
    _held_between: Held | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        ops, rules = self.ops, self.rules
        self.needs_samples = self.collate_fn is not None or any(map(callable, rules.values()))
        self.collates_with_user_code = self.needs_samples or self.batch_transform is not None
        self.reading_draws = self.source is not None and reader_of(self.source).runs_user_code
        self.runs_user_code = self.needs_seeds = (
            self.collates_with_user_code or self.reading_draws or any(op._user_code for op in ops)
        )
        rows = self.source
        if self.reads_streams:  # A stream's reader has generators of its own.
            rows, self.needs_seeds = None, bool(ops) or self.collates_with_user_code
        self._rows = rows if self.reading_draws else None
        parts = [rows, ops, rules, self.collate_fn, self.batch_transform]
        self.user_code = UserCode(parts, self.reading_draws)
        self.takes_epoch = hasattr(self.source, "set_epoch")
        # The rules to pack samples for; None if something needs each sample as it was made.
        self.packing = None if self.needs_samples or "" in rules else rules
        self._as_packed = not (rules or self.collates_with_user_code)
        by_row = max((at + 1 for at, op in enumerate(ops) if not op._takes_columns), default=0)
        splits = not self.needs_samples and any(op._prefers_columns for op in ops[by_row:])
        self.by_row = by_row if splits else len(ops)  # How many ops get single samples.
        # A skipped row moves the cut, and the samples of one row must draw in their order.
        exact = not (self.max_errors or any(op._call()[0] is MANY for op in ops))
        self._waits = splits and exact and self.ops_may_wait and self.batch_transform is None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "epoch": None, "_held_between": None, "kept": {}}

    def names(self) -> list[str]:
        """Of the transforms, in the order of a block's ``op_seconds``."""
        return [*map(repr, self.ops), *["batch_transform"] * (self.batch_transform is not None)]

    def claim_mixes(self) -> None:
        if self.mixes is not None:
            with self.mixes.turn(), GATE.telling if self.mixes.needs_turns() else nullcontext():
                self._claim_mixes()

    def _claim_mixes(self) -> None:
        if (mixes := self.mixes) is None:
            return
        if mixes.is_copy:
            mixes.set_hidden([*mixes.hidden, *mixes.hidden_in(self.source, self.ops)])
        if mixes.claim():
            self.epoch = None

    def enter_epoch(self, epoch: int, held: Held | None = None) -> None:
        if self.mixes is None or not self.mixes.needs_turns():
            self._enter_epoch(epoch, held)
            return
        with self.mixes.turn(), GATE.telling:
            self._enter_epoch(epoch, held)

    def _enter_epoch(self, epoch: int, held: Held | None) -> None:
        self._claim_mixes()
        if not self.takes_epoch or epoch == self.epoch:
            return
        if held is None:  # The search is slow, and batchkit's own set_epoch draws from none.
            held = Held(self._rows if reader_of(self._rows).heeds_epoch else None)
        try:
            # Every process must come to the same order, if the source draws one.
            with (
                OwnGlobals(derive_key(self.seed, epoch, "set_epoch"), held=held),
                epochs_as_formerly(epoch <= self.former),
                self.mixes.telling_epoch() if self.mixes else nullcontext(),
            ):
                pass_epoch(self.source, epoch)
        except Exception as error:
            raise user_failure("the source's set_epoch failed", error) from error
        self.epoch = epoch
        self.user_code.forget()

    # What a route's subclass says about its tasks.

    def _run(self, task: Task, arena: Arena, block: Block) -> None:
        """Put the task's result in ``block``."""
        raise NotImplementedError

    def global_key(self, task: Task, at: int = 0) -> int:
        """What the global generators are seeded with, for the task's rows from ``at`` on."""
        return derive_key(self.seed, task.cycle, int(task.places[at]), task.rows.item(at))

    def describe(self, task: Task) -> str:
        return name_rows(task.rows.tolist())

    def spans_epochs(self, task: Task) -> bool:
        """Whether the source is told another epoch in the middle of the task."""
        return False

    def to_send(self, block: Block, arena: Arena) -> Block:
        """The block in the form in which it travels best to another process."""
        return block

    def part_before(self, block: Block, samples: list[Any], entry: int) -> Block | None:
        """What can still be delivered of a block if one of its samples cannot be sent."""
        return None

    # What all routes share.

    def run(self, task: Task, arena: Arena, key: int = 0, has_turn: bool = False) -> Block:
        """Run a task. Except in a thread, the caller has seeded the globals with its ``key``."""
        if (mixes := self.mixes) is not None and mixes.has_any:
            if not has_turn and mixes.needs_turns():
                with mixes.turn():
                    return self.run(task, arena, key, True)
            if not self.takes_epoch:
                self.claim_mixes()
        if self.takes_epoch:
            try:
                self.enter_epoch(task.epoch)
            except BatchkitError as error:
                return Block(NO_ROWS, error=error)
            if self.needs_seeds and self.spans_epochs(task):
                # Their own seeds cannot be told once the task has seeded them.
                self._held_between = Held(self._rows)
        if not self.needs_seeds:
            return self._block_of(task, arena)
        return self.user_code.run(self._block_of, task, arena, key, self.redoes)

    def _block_of(self, task: Task, arena: Arena) -> Block:
        block = Block(NO_ROWS)
        try:
            self._run(task, arena, block)
        except BatchkitError as error:
            block.error = error
        return block

    def open_streams(self, reading: int, live: Sequence[int]) -> dict[Any, Any]:
        """Those of a reading. The streams of readings that were given up are let go."""
        # A forked worker must neither read on in files that its parent has open, nor close them.
        own = os.getpid()
        for pid, other in list(self.kept):
            if pid == own and other < live[-1] and other not in live:
                self.kept.pop((pid, other), None)
        return self.kept.setdefault((own, reading), {})

    def last_ops(
        self, context: RowContext, samples: list[Any], ats: Sequence[int], empty: Empty | None
    ) -> tuple[Any, Sequence[int]]:
        """What the ops from ``by_row`` on make of samples: columns if they can, or else samples."""
        if empty is not None and not context.failures:
            entries = list(map(_Pending, samples, itertools.repeat(context), ats))
            if (columns := self._on_columns(context, entries, empty)) is not None:
                return columns, ats
        return context.transform(samples, ats, self.ops, guard=False, first=self.by_row)

    def _on_columns(
        self, clock: RowContext, entries: list[_Pending], empty: Empty
    ) -> Columns | None:
        """With None, the rows' generators are as they were before."""
        drawn = [(x, x.context.generators.get(x.at)) for x in entries]
        states = [None if rng is None else rng.bit_generator.state for _, rng in drawn]
        columns, rows = split([entry.sample for entry in entries]), _AtHand(entries, empty)
        made = clock.transform_columns(columns, self.ops, self.by_row, empty, rows)
        for (entry, rng), state in zip(drawn, states) if made is None else ():
            if rng and state:
                rng.bit_generator.state = state
            else:
                entry.context.generators.pop(entry.at, None)
        return made

    def entries(
        self, context: RowContext, samples: list[Any], ats: Sequence[int], empty: Empty | None
    ) -> tuple[Any, Sequence[int]]:
        """What batches are cut from, given samples that have been through ``by_row`` ops."""
        if self._waits:
            samples = list(map(_Pending, samples, itertools.repeat(context), ats))
        elif self.by_row < len(self.ops) and samples:
            samples, ats = self.last_ops(context, samples, ats, empty)
        if not context.failures:
            return samples, ats
        good = [entry for entry in zip(ats, samples) if entry[0] not in context.failures]
        bad = [(at, Failed(error)) for at, error in context.failures.items()]
        merged = sorted(good + bad, key=lambda entry: entry[0])
        return [sample for _, sample in merged], [at for at, _ in merged]

    def _finish_ops(self, block: Block, entries: list[_Pending], empty: Empty) -> None:
        """Run the ops that have waited for this batch. A bad row leaves it without columns."""
        start, clock = perf_counter(), RowContext((), (), ())
        block.columns = self._on_columns(clock, entries, empty)
        if block.columns is None:
            samples: list[Any] = []
            for row, (sample, context, at) in zip(block.rows.tolist(), entries):
                with context:
                    context.seconds = clock.seconds
                    samples += self.last_ops(context, [sample], [at], None)[0]
                if (error := context.failures.get(at)) is not None:
                    if isinstance(error, SampleError):
                        error.index = row
                    block.failures = [(row, error)]
                    return
            block.columns = samples
        block.op_seconds = list(map(sum, zip(clock.seconds, block.op_seconds))) or clock.seconds
        block.transform += perf_counter() - start

    def collate(
        self,
        block: Block,
        arena: Arena,
        collation: Collation | None = None,
        guard: Guard | None = None,
        fitted: bool = False,
    ) -> None:
        """Make a block's columns into its batch, with filler and ``batch_transform``."""
        if self._waits and type(pending := block.columns) is list and type(pending[0]) is _Pending:
            if self.pad_to <= len(block.rows):
                collation = Collation(self.rules, arena, block.rows)
            self._finish_ops(block, pending, (collation or SCRATCH).empty)
            if block.columns is None:
                return
        if self.fitting is not None and not fitted:
            again = functools.partial(self.collate, block, arena, collation, guard, fitted=True)
            return self.fitting(self, block, again)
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
            batch = collation.by_function(self.collate_fn, samples_of(columns))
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
