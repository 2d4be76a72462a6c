"""Rows by number with one-to-one transforms: each step is one task."""

from __future__ import annotations

import collections
import contextlib
import itertools
from collections.abc import Iterator

import numpy as np

from batchkit._plan._shard import Shard
from batchkit._plan._steps import Share, count_steps, shares, shares_of_batches
from batchkit._workers._job import Job
from batchkit._workers._task import BATCH, SHARD_BATCH, Result, Task

from ._feed import Deliveries, Delivery, Feed, Route
from ._progress import REMEMBERED
from ._settings import Settings


class BatchFeed(Feed):
    def __init__(self, settings: Settings, job: Job) -> None:
        super().__init__(settings, job)
        self._sampled: dict[tuple[int, int, Shard], tuple[Task, Share]] = {}

    def recall(self, route: Route) -> Delivery | None:
        task, share = self._sampled.get((route.epoch, route.step, route.shard), (None, None))
        if task is None or share is None:
            return None
        return self._delivery(share, route.engine.result(route.engine.submit(task)), False)

    def forget(self) -> None:
        self._sampled.clear()

    def count(self, shard: Shard, start: int = 0, epoch: int = 0) -> int | None:
        count = self.order.left(len(self.job.source), epoch, start)
        if count is None:
            return None
        return count_steps(count, self.settings.batch_size, shard, self.settings.drop_last)

    def deliveries(self, route: Route) -> Deliveries:
        settings, shard = self.settings, route.shard
        length = len(self.job.source)
        per_epoch = settings.batches_per_epoch
        kind = SHARD_BATCH if shard.even and shard.world_size > 1 else BATCH
        given: collections.deque[Share] = collections.deque()

        def tasks() -> Iterator[Task]:
            epoch = cycle = route.epoch
            for step, share in enumerate(self._shares(route, length), route.step):
                if per_epoch is not None:
                    # Places go on from cycle to cycle, so they alone tell samples apart.
                    epoch, step, cycle = route.epoch + step // per_epoch, step % per_epoch, 0
                given.append(share)
                task = Task(kind, epoch, cycle, share.place, share.stride, share.rows)
                if settings.has_sampler:
                    self._sampled[epoch, step, shard] = task, share
                    if len(self._sampled) > REMEMBERED:
                        del self._sampled[next(iter(self._sampled))]
                yield task

        # A step that ends after this place leaves too few rows for another.
        last_place = float("inf")
        if self.order.seeks and per_epoch is None:
            last_place = self.order.rows(length) - (
                settings.batch_size * shard.world_size if settings.drop_last else 1
            )

        def deliver(done: tuple[Task, Result]) -> Delivery:
            route.tally.add(done[1])
            share = given.popleft()
            return self._delivery(share, done[1], share.end > last_place)

        cap = 2 if self.once is not None else None  # The loop may be steering its sampler.
        with contextlib.closing(route.engine.map(tasks(), cap)) as results:
            yield from map(deliver, results)

    def _shares(self, route: Route, length: int) -> Iterator[Share]:
        settings, order = self.settings, self.order
        start, skip = route.mark or 0, route.skip
        epoch = None if settings.batches_per_epoch else route.epoch
        later = order.after(start, skip * settings.batch_size * route.shard.world_size, epoch)
        if later is not None:
            start, skip = later, 0
        if settings.batches_per_epoch is None:
            runs = order.runs(length, route.epoch, start, again=route.again)
        else:
            runs = order.cycled(length, start, again=route.again)
        if order.of_batches:
            return itertools.islice(shares_of_batches(runs, start, route.shard), skip, None)
        return shares(runs, start, settings.batch_size, route.shard, settings.drop_last)

    def _delivery(self, share: Share, result: Result, last: bool) -> Delivery:
        rows = share.rows
        real = 0 if share.borrowed else len(rows)
        if not result.failures:
            make = None if result.error else lambda: result.value
            return Delivery(make, rows.copy(), real, share.end, last, (), result.error)
        failures = [(rows.item(at), error) for at, error in sorted(result.failures.items())]
        if result.rows is None:
            return Delivery(None, rows, 0, share.end, last, failures, result.error)
        return Delivery(
            (lambda: result.value) if result.rows and not result.error else None,
            np.array(result.rows, np.int64),
            max(real - len(failures), 0),
            share.end,
            last,
            () if share.borrowed else failures,  # That row is another rank's to skip.
            result.error,
        )
