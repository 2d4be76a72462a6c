"""One pass over a loader."""

from __future__ import annotations

from time import perf_counter
from typing import Any

import numpy as np

from batchkit._collate._snapshot import snapshot
from batchkit._core._errors import BatchkitError, SampleError, log
from batchkit._core._subclasses import remember, subclasses
from batchkit._core._tree import map_leaves
from batchkit._memory._arena import HEAP
from batchkit._order._position import Point
from batchkit._pipeline._block import Block
from batchkit.backends._batcher import Batcher

from ._consumer import Consumer, Step
from ._delivery import Delivery, check_aligned, delivered
from ._identity import Identity
from ._runner import Runner
from ._tracker import Memento

_new = tuple.__new__  # Three times as quick as calling a named tuple's class.


class Pass:
    """The iterator. After an error or Ctrl-C, ``next`` tries the same step again.

    ``next`` is ``peek`` and then ``commit``. ``rewind`` takes the whole pass back. If it had given
    no more than ``keep`` batches, the next pass starts with those, and no row is read twice.

    A pass that resumes a finished epoch goes on to the next one, unless ``set_epoch`` has asked for
    the finished one. With ``moves_on`` it goes on even then.
    """

    def __init__(
        self,
        runner: Runner,
        identity: Identity,
        batcher: Batcher,
        *,
        indexed: bool = False,
        keep: int = 0,
        moves_on: bool = False,
        consumer: Consumer | None = None,
    ) -> None:
        self.first: Point | None = None  # The point after its first batch, once that is made.
        self._runner = runner
        self._identity = identity
        self._batcher = batcher
        self._indexed = indexed
        self._keep = keep
        self._consumer = consumer
        self._may_move_on = moves_on
        self._only_looks = False  # A look need not stay in one epoch with the other ranks.
        self._delivery: Delivery | None = None
        self._at: Point | None = None  # None until the pass begins.
        self._start: Point | None = None  # What the tracker began with, until a batch is committed.
        self._before: Memento | None = None
        # A step that is made but not yet committed: its block, its batch and the point after it.
        self._pending: tuple[Block, Any, Point] | None = None
        # For `rewind`: the delivery, the point where it was opened, and all that it has given.
        self._kept: tuple[Delivery, Point, list[Block]] | None = None
        self._skipped: list[int] = []
        self._unreported: list[tuple[int, BatchkitError]] = []
        self._over = False
        self._last_skip = runner.tracker.last_skip
        self._returned: float | None = None

    def __iter__(self) -> Pass:
        return self

    def __next__(self) -> Any:
        return self._step(True)

    def peek(self) -> Any:
        """What ``next`` would give. It stays the same until ``commit``."""
        return self._step(False)

    def peek_at_copy(self) -> Any:
        """As ``peek``, but the caller may change the batch."""
        self._only_looks = True
        self._step(False)
        assert self._pending is not None
        block, _, after = self._pending
        copy = Block(block.rows.copy(), None, map_leaves(_copied, block.batch), block.real)
        copy.aligned = block.aligned
        return delivered(copy, self._batcher, after.epoch, after.step - 1)

    def commit(self, *, last: bool = False) -> None:
        """Count the batch that ``peek`` gave. With ``last``, it ends the epoch."""
        with self._runner.lock:
            assert self._pending is not None
            block, batch, after = self._pending
            if last:
                self._pending = block, batch, after._replace(finished=True)
            self._commit()

    def rewind(self, *, reuse: bool = True) -> None:
        """End this pass, and put the loader back where it was before it."""
        runner = self._runner
        with runner.lock:
            self._over, self._pending = True, None
            kept, self._kept, self._delivery = self._kept, None, None
            if self._before is not None:
                runner.tracker.rewind(self._before)
            if reuse and kept is not None and kept[0].holder is self._skipped:
                kept[0].put_back(kept[2])
                runner.set_aside(kept[0], kept[1])

    def __del__(self) -> None:
        # An early break: an endless stream goes on from here in the next epoch.
        if self._delivery is not None and self._at and self._runner.route.per_epoch:
            if self._pending is not None:
                self._delivery.put_back(self._pending[:1])
            self._runner.set_aside(self._delivery, self._at)

    def _step(self, commit: bool) -> Any:
        if self._over:
            raise StopIteration
        runner, began = self._runner, perf_counter()
        runner.adopt()
        with runner.lock:
            tally, undo = runner.tally, None
            if self._returned is not None:
                tally.consumer += began - self._returned
            try:
                if self._last_skip is not runner.tracker.last_skip:
                    self._follow_skip()
                block, batch, _ = self._pending or self._make()
                if self._indexed:
                    check_aligned(block)
                if commit:
                    undo = self._at, self._start, runner.tracker.memento()
                    self._commit()
                return (block.rows, batch) if self._indexed else batch
            except BaseException:
                if undo is not None:
                    # Ctrl-C came when the batch had been counted but not yet handed over.
                    self._at, self._start = undo[:2]
                    runner.tracker.rewind(undo[2])
                if commit:
                    self._report()
                delivery, self._delivery, self._pending = self._delivery, None, None
                if delivery is not None:
                    self._kept = None
                    delivery.close()
                raise
            finally:
                self._returned = perf_counter()
                tally.waiting += self._returned - began

    def _follow_skip(self) -> None:
        tracker, at = self._runner.tracker, self._at
        skip = self._last_skip = tracker.last_skip
        if at is None or skip is None or (self._start is None and at.epoch != skip.epoch):
            return
        delivery, self._delivery, self._pending, self._kept = self._delivery, None, None, None
        if delivery is not None:
            delivery.close()
        if self._start is not None:  # It has delivered nothing, and so begins again.
            self._at = self._start = self.first = None
        elif skip.to.epoch == at.epoch:
            tracker.take_up_skip()
            self._at = skip.to
        else:
            self._over = True
            raise StopIteration

    def _make(self) -> tuple[Block, Any, Point]:
        """The next batch, with the point after it. Steps that have no batch are passed."""
        runner = self._runner
        at = self._at or self._begin()
        while True:
            delivery = self._delivery
            if not at.finished and (delivery is None or delivery.generation != runner.generation):
                delivery = self._open(at)
            block = None if at.finished or not delivery else delivery.take(self._batcher, at.step)
            if block is None:
                at = self._end(at)
                continue
            if self._kept is not None:
                self._kept[2].append(block)
            if block.failures:
                self._check(block, at)
            if block.error is not None:
                raise block.error
            has_batch = len(block.rows) > 0
            step = at.step + (has_batch or runner.route.is_step(block))
            last = block.last or step == runner.route.per_epoch
            skipped = at.skipped + len(block.failures)
            after = _new(Point, (at.epoch, step, block.after, last, skipped))
            if has_batch:
                self._pending = block, delivered(block, self._batcher, at.epoch, at.step), after
                self.first = self.first or after
                return self._pending
            self._unreported += block.failures
            at = self._advance(after)

    def _commit(self) -> None:
        assert self._pending is not None
        runner, (block, _, after) = self._runner, self._pending
        self._pending = None
        if block.failures or self._unreported or self._start is not None:
            self._unreported += block.failures
            self._report()
        runner.tracker.consumer = self._consumer
        if self._consumer is not None:
            assert self._at is not None
            self._consumer.took(Step(len(block.rows), block.real, self._at))
        self._at = self._advance(after) if after.finished else after
        runner.tracker.commit(after, self._start)
        self._start, self._may_move_on = None, False
        tally = runner.tally
        tally.batches += 1
        tally.rows += block.real
        if self._keep >= 0:
            self._keep -= 1
            if self._keep < 0:
                self._kept = None
                if runner.route.once is not None:
                    runner.route.once.let_go()

    def _advance(self, after: Point) -> Point:
        self._at = after
        per_epoch = self._runner.route.per_epoch
        if after.finished and per_epoch and self._delivery is not None:
            self._runner.set_aside(self._delivery, after)
            self._delivery = None
        return after

    def _report(self) -> None:
        if self._start is not None or self._over:
            self._runner.skipped = self._skipped
        unreported, self._unreported = self._unreported, []
        for row, error in unreported:
            self._skipped.append(row)
            log.warning("skipped row %d in epoch %d: %s", row, self._at and self._at.epoch, error)

    def _begin(self) -> Point:
        runner, tracker = self._runner, self._runner.tracker
        runner.heed_users_epoch()
        self._identity.begin(self, tracker.upcoming)
        self._before, recounted = tracker.memento(), tracker.recounted
        at = self._at = self._start = tracker.begin()
        if tracker.recounted is not recounted:
            runner.drop_spare()
        # A state saved on an epoch's last batch may not know that it was the last.
        self._may_move_on = (self._may_move_on or not tracker.pinned) and (
            at.finished or at.step > 0
        )
        return at

    def _open(self, at: Point) -> Delivery:
        keeps = self._keep > 0 and self.first is None
        self._runner.allow_filler(self._consumer is None or self._consumer.takes_filler)
        delivery = self._delivery = self._runner.open(at, self._batcher, keeps=keeps)
        # This list identifies the pass, and unlike the pass itself does not make a cycle.
        delivery.holder = self._skipped
        self._kept = (delivery, at, []) if keeps else None
        return delivery

    def _end(self, at: Point) -> Point:
        """Stop, or go on to the next epoch if a resumed one turns out to be finished."""
        runner = self._runner
        self._delivery = None
        if self._may_move_on and (
            self._only_looks or not runner.route.others_may_go_on(at, runner.shard())
        ):
            self._at = runner.tracker.run_out(at)
            self._may_move_on = self._at.finished
            return self._at
        self._over = True
        runner.tracker.end(at, self._start)
        raise StopIteration

    def _check(self, block: Block, at: Point) -> None:
        limit = self._runner.pipeline.max_errors
        allowed = max(limit - at.skipped, 0)
        if len(block.failures) <= allowed:
            return
        error = block.failures[allowed][1]
        if limit:
            more = f"It is one bad sample more than max_errors={limit} allows in an epoch."
            error.args = (f"{error}\n{more}",)
        elif isinstance(error, SampleError):
            error.args = (f"{error}\nTo skip and log such rows, pass max_errors=.",)
        raise error


def _copied(value: Any, path: str) -> Any:
    plain = type(value) is np.ndarray and not value.dtype.hasobject
    return remember(HEAP.copy(value), subclasses.get(id(value))) if plain else snapshot(value)
