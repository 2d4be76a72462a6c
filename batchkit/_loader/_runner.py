"""A loader's working parts: its feed, its workers and its position."""

from __future__ import annotations

import contextlib
import os
import threading
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

from batchkit._memory._private import Buffers
from batchkit._plan._sampler import SamplerOrder
from batchkit._plan._shard import Shard, resolve_shard
from batchkit._workers._auto import Auto
from batchkit._workers._engine import Engine, Inline, Setup
from batchkit._workers._processes import Processes
from batchkit.backends._batcher import Batcher
from batchkit.sources._epochs import users_epoch

from ._ahead import one_ahead
from ._feed import Deliveries, Feed, Route
from ._progress import Point, Progress
from ._stats import Tally


class Reading(NamedTuple):
    """Deliveries under way, and what they were started with."""

    deliveries: Deliveries
    shard: Shard
    generation: object


class Runner:
    def __init__(self, feed: Feed, dataset: Any) -> None:
        self.feed = feed
        self.dataset = dataset
        self.settings = feed.settings
        self.progress = Progress(feed.settings.batches_per_epoch)
        self.tally = Tally()
        self.skipped: list[int] = []
        self._reset()

    def _reset(self) -> None:
        self.lock = threading.RLock()
        self.generation = object()  # Readings of an earlier one are void.
        self._pid = os.getpid()
        self._engine: Engine | None = None
        self._length: int | None = None
        self._spare: tuple[Reading, Point] | None = None
        self._arena = Buffers()

    def __getstate__(self) -> dict[str, Any]:
        return {
            name: vars(self)[name]
            for name in ("feed", "dataset", "settings", "progress", "tally", "skipped")
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._reset()

    def adopt(self) -> None:
        """In a forked child, leave the parent's workers to the parent."""
        if self._pid != os.getpid():
            self._reset()

    def shard(self) -> Shard:
        # A user's sampler may split the rows between ranks itself. ByLength does not.
        may_split = isinstance(self.feed.order, SamplerOrder)
        shard = resolve_shard(self.settings.shard, has_sampler=may_split)
        self.settings.check_shard(shard)
        return shard

    @property
    def engine(self) -> Engine:
        if self._engine is None:
            settings = self.settings
            workers, pool = settings.num_workers, settings.pool or Processes()
            setup = Setup(self.feed.job, self._arena, 0, settings.prefetch_factor, settings.timeout)
            if workers == 0 or not self.feed.needs_workers:
                self._engine = Inline(setup)
            elif workers == "auto":
                self._engine = Auto(setup, pool)
            else:
                self._engine = pool._engine(setup._replace(workers=workers))
            weakref.finalize(self, _close, self._engine, self._pid)
        return self._engine

    def open(self, point: Point, batcher: Batcher) -> Reading:
        """The deliveries from ``point`` on."""
        shard = self.shard()
        if shard.world_size > 1:
            batcher._check_sharded(self.feed.job.rules)
        self._prepare(point.epoch)
        spare, self._spare = self._spare, None
        if spare is not None:
            reading, at = spare
            gap = self.progress.distance(at, point.epoch, point.step)
            usable = (reading.shard, reading.generation) == (shard, self.generation)
            if usable and (gap == 0 or (gap > 0 and not self.feed.seeks)):
                self.feed.pass_over(reading.deliveries, gap)
                return reading
            reading.deliveries.close()
        if point.mark is None:
            mark, skip = self.progress.locate(point.epoch, point.step)
        else:
            mark, skip = point.mark, 0
        again = point.mark is not None
        route = Route(point.epoch, point.step, mark, skip, shard, self.engine, self.tally, again)
        deliveries = self.feed.deliveries(route)
        if batcher._sends_ahead:
            deliveries = one_ahead(deliveries, batcher)
        return Reading(deliveries, shard, self.generation)

    def first_rank_goes_on(self, point: Point) -> bool:
        """Whether rank 0, which takes the most steps, is known to have one after ``point``."""
        shard, settings = self.shard(), self.settings
        if shard.even or point.finished or settings.in_blocks or settings.batches_per_epoch:
            return False
        return bool(self.feed.count(Shard(0, shard.world_size), point.mark or 0, point.epoch))

    def _prepare(self, epoch: int) -> None:
        job, settings = self.feed.job, self.settings
        # Blocks that cycle tell the source each cycle's number themselves.
        if not (settings.is_stream or (settings.in_blocks and settings.batches_per_epoch)):
            self.enter_epoch(epoch)
            # Workers hold the source as it was when they started.
            length, self._length = self._length, len(job.source)
            if length not in (None, self._length):
                self.close()
        self.engine.start()

    def enter_epoch(self, epoch: int) -> None:
        with self.engine.paused():
            self.feed.job.enter_epoch(epoch)

    def set_aside(self, reading: Reading, point: Point) -> None:
        """Keep an endless reading, which has come to ``point``, for the next epoch."""
        self._spare = reading, point

    def forget_position(self) -> None:
        self._spare = None
        self.feed.forget()

    def heed_users_epoch(self) -> None:
        """Take over an epoch that was set on the sampler or the source, and not on the loader."""
        if self.progress.pinned or self.settings.batches_per_epoch:
            return
        for target in (getattr(self.feed.order, "inner", None), self.dataset):
            epoch = users_epoch(target)
            if epoch is not None:
                self.progress.set_epoch(epoch)
                return

    @contextlib.contextmanager
    def visiting(self, epoch: int) -> Iterator[None]:
        """Read another epoch in this process, and leave the source as it was."""
        job, settings = self.feed.job, self.settings
        with self.engine.paused():
            before = job.epoch
            try:
                if not settings.is_stream:
                    job.enter_epoch(epoch)
                yield
            finally:
                if before is not None:
                    job.enter_epoch(before)

    def close(self) -> None:
        self.generation = object()
        self._spare = None
        if self._engine is not None:
            _close(self._engine, self._pid)


def _close(engine: Engine, pid: int) -> None:
    if pid == os.getpid():
        engine.close()
