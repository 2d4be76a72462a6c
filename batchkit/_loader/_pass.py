"""One pass over a loader."""

from __future__ import annotations

from time import perf_counter
from typing import Any

from batchkit._core._errors import BatchkitError, SampleError, log
from batchkit.backends._batcher import Batcher

from ._feed import Delivery
from ._finish import finish
from ._progress import Point
from ._runner import Reading, Runner


class Pass:
    """The iterator. After an error or Ctrl-C, ``next`` tries the same step again."""

    def __init__(self, runner: Runner, batcher: Batcher, *, indexed: bool) -> None:
        self._runner = runner
        self._batcher = batcher
        self._indexed = indexed
        self._reading: Reading | None = None
        self._at: Point | None = None  # None until the first next().
        self._start: Point | None = None  # The loader's upcoming point, until a batch is delivered.
        self._may_move_on = False
        self._skipped: list[int] = []
        self._over = False
        self._returned: float | None = None

    def __iter__(self) -> Pass:
        return self

    def __next__(self) -> Any:
        if self._over:
            raise StopIteration
        runner, began = self._runner, perf_counter()
        runner.adopt()
        with runner.lock:
            tally = runner.tally
            if self._returned is not None:
                tally.consumer += began - self._returned
            at, delivered = self._at, runner.progress.at
            try:
                return self._next()
            except BaseException:
                if at is not None and runner.progress.at is not delivered and not self._over:
                    # Ctrl-C came when the batch had been counted but not yet handed over.
                    self._at, runner.progress.at = at, delivered
                reading, self._reading = self._reading, None
                if reading is not None:
                    reading.deliveries.close()
                raise
            finally:
                self._returned = perf_counter()
                tally.waiting += self._returned - began

    def __del__(self) -> None:
        # An early break: an endless stream goes on from here in the next epoch.
        if self._reading is not None and self._at and self._runner.settings.batches_per_epoch:
            self._runner.set_aside(self._reading, self._at)

    def _next(self) -> Any:
        runner = self._runner
        settings, progress = runner.settings, runner.progress
        at = self._at or self._begin()
        while True:
            delivery = None if at.finished else self._take(at)
            if delivery is None:
                at = self._end(at)
                continue
            skipped = self._check(delivery, at) if delivery.failures else []
            if delivery.error is not None:
                raise delivery.error
            step, batch = at.step, None
            if delivery.make is not None:
                origin, batch = finish(delivery, settings, self._batcher, at.epoch, step)
            if runner.feed.is_step(delivery):
                step += 1
            last = delivery.last or step == settings.batches_per_epoch
            at = self._at = Point(at.epoch, step, delivery.mark, last, at.skipped + len(skipped))
            for row, error in skipped:
                self._skipped.append(row)
                log.warning("skipped row %d in epoch %d: %s", row, at.epoch, error)
            if last and settings.batches_per_epoch and self._reading is not None:
                runner.set_aside(self._reading, at)
                self._reading = None
            if last:
                progress.resuming = False
            if delivery.make is None:
                continue
            if self._start is not None:
                self._leave_start(at)
            progress.at = at
            progress.recent.append(at)
            runner.tally.batches += 1
            runner.tally.rows += origin.real
            return (origin.indices, batch) if self._indexed else batch

    def _begin(self) -> Point:
        progress = self._runner.progress
        self._runner.heed_users_epoch()
        at = self._at = self._start = progress.upcoming
        # A state saved on an epoch's last batch may not know that it was the last.
        self._may_move_on = not progress.pinned and (at.finished or at.step > 0)
        if progress.begin(at):
            self._runner.forget_position()
        self._runner.skipped = self._skipped
        return at

    def _take(self, at: Point) -> Delivery | None:
        reading = self._reading
        if reading is None or reading.generation != self._runner.generation:
            reading = self._reading = self._runner.open(at, self._batcher)
        return next(reading.deliveries, None)

    def _leave_start(self, at: Point) -> None:
        progress = self._runner.progress
        if progress.upcoming is self._start:
            progress.upcoming, progress.pinned = Point(at.epoch + 1), False
        self._start, self._may_move_on = None, False

    def _end(self, at: Point) -> Point:
        """Stop, or go on to the next epoch if a resumed one turns out to be finished."""
        progress = self._runner.progress
        self._reading, progress.resuming = None, False
        if self._may_move_on and not self._runner.first_rank_goes_on(at):
            self._may_move_on = False
            self._at = Point(at.epoch + 1)
            return self._at
        self._over = True
        if self._start is not None:
            # A rank with no batch in this epoch must still move on with the others.
            self._leave_start(at)
        elif progress.recent and progress.at is progress.recent[-1]:
            progress.at = at._replace(finished=True)
        raise StopIteration

    def _check(self, delivery: Delivery, at: Point) -> list[tuple[int, BatchkitError]]:
        limit = self._runner.settings.max_errors
        allowed = max(limit - at.skipped, 0)
        if len(delivery.failures) <= allowed:
            return list(delivery.failures)
        error = delivery.failures[allowed][1]
        if limit:
            more = f"It is one bad sample more than max_errors={limit} allows in an epoch."
            error.args = (f"{error}\n{more}",)
        elif isinstance(error, SampleError):
            error.args = (f"{error}\nTo skip and log such rows, pass max_errors=.",)
        raise error
