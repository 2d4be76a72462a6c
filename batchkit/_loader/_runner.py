"""A loader's working parts: its route, its pipeline, its workers and its position.

A ``Delivery`` may outlive its pass, so that an endless stream goes on without being opened again.
The runner keeps one such spare, and voids all deliveries at once by replacing ``generation``.
"""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

from batchkit._core._new_pass import announce_pass
from batchkit._memory._private import Buffers
from batchkit._order._position import Point
from batchkit._order._shard import Shard, own_rank
from batchkit._routes._route import Reading, Route
from batchkit._workers._auto import Auto
from batchkit._workers._engine import Engine, Inline, Setup
from batchkit._workers._processes import Processes
from batchkit._workers._reach import FirstUses
from batchkit._workers._threads import Threads
from batchkit.backends._batcher import Batcher
from batchkit.sources._epochs import users_epoch
from batchkit.sources._reader import reader_of
from batchkit.sources._streams._dataset_shards import check_same_shards, is_dataset

from . import _mixtures
from ._delivery import Delivery
from ._settings import Settings
from ._stats import Tally
from ._tracker import Tracker

_PICKLED = ("settings", "route", "pipeline", "dataset", "tracker", "tally", "skipped", "mixes")


class Runner:
    def __init__(self, settings: Settings, route: Route, dataset: Any) -> None:
        self.settings = settings
        self.route = route
        self.pipeline = route.pipeline
        self.dataset = dataset
        self.tracker = Tracker(route)
        self.tally = Tally(route.pipeline.names())
        self.skipped: list[int] = []
        self.mixes = self.pipeline.mixes = _mixtures.mixes_of(settings, route)
        self._reset()

    def _reset(self) -> None:
        self.lock = threading.RLock()
        self.generation = object()  # It is replaced to make all open readings void.
        self._pid = os.getpid()
        self._engine: Engine | None = None
        self._length: int | None = None
        self._has_begun = False
        self._spare: tuple[Delivery, Point] | None = None
        self._arena = Buffers()
        self._first_uses = FirstUses(self.pipeline)
        if self.mixes and self.route.per_epoch:
            span = functools.partial(_mixtures.span, self.settings, self.route, self.tracker)
            self.mixes.set_span(span)

    def __getstate__(self) -> dict[str, Any]:
        return {name: vars(self)[name] for name in _PICKLED}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._reset()

    def adopt(self) -> None:
        """In a forked child, leave the parent's workers to the parent."""
        if self._pid != os.getpid():
            self._reset()

    def shard(self) -> Shard:
        return self.settings.resolved_shard()

    def begin_pass(self) -> None:
        """Before rows are read, and before workers get their copies of the pipeline."""
        self.pipeline.claim_mixes()
        shard = self.shard()
        self.pipeline.user_code.rank = rank = own_rank() if shard.world_size == 1 else 0
        if self.route.once is not None:
            self.route.once.rank = rank
        if shard.world_size > 1 and not self._has_begun and is_dataset(self.dataset):
            check_same_shards(self.dataset, "the loader", with_shards=1)
        self.pipeline.user_code.forget()  # The program may have changed since the last pass.

    @property
    def engine(self) -> Engine:
        if self._engine is None:
            settings, pipeline = self.settings, self.pipeline
            workers, pool = settings.num_workers, settings.pool or Processes()
            setup = Setup(
                pipeline,
                self._arena,
                0,
                settings.prefetch_factor,
                settings.timeout,
                self.dataset,
                self._first_uses,
                self._may_change,
                pipeline.reads_streams and self.route.per_epoch is not None,
            )
            if workers == 0 or (pipeline.source is None and not pipeline.ops):
                self._engine = Inline(setup)
            elif workers == "auto":
                self._engine = Auto(setup, pool)
            else:
                self._engine = pool._engine(setup._replace(workers=workers))
            weakref.finalize(self, _close, self._engine, self._pid)
        return self._engine

    @property
    def _may_change(self) -> bool:
        """Whether what was made or copied for one pass may be stale in the next."""
        pipeline, pool = self.pipeline, self.settings.pool
        if pool is not None and pool.persistent:
            return False
        has_code = pipeline.collates_with_user_code or getattr(pool, "init", None) is not None
        return has_code or not (
            reader_of(pipeline.source).is_fixed and all(op._is_fixed for op in pipeline.ops)
        )

    def reading_here(self) -> AbstractContextManager[object]:
        """Inside ``with``, this process reads rows. Workers will not get what that opens."""
        has_copies = self.settings.num_workers and not isinstance(self.settings.pool, Threads)
        return self._first_uses.noting() if has_copies else contextlib.nullcontext()

    def open(self, point: Point, batcher: Batcher, *, keeps: bool) -> Delivery:
        """The steps from ``point`` on. ``keeps`` says that they may be taken back."""
        announce_pass()
        route, shard = self.route, self.shard()
        if shard.world_size > 1:
            pads, rules = self.settings.pad_last, self.pipeline.rules
            batcher._check_sharded(rules, lambda: not pads and route.ends_unevenly(point, shard))
        if not self._has_begun:
            route.check_order(shard)
        # Rows by number are found again at no cost, unless a sampler or a window lies between.
        by_number = route.source is not None and route.once is None
        if self._spare and by_number and not self.settings.shuffle_window and self._may_change:
            self._spare[0].close()
            self._spare = None
        self._prepare(point.epoch)
        self._has_begun = True
        spare, self._spare = self._spare, None
        if spare is not None:
            delivery, at = spare
            gap = self.tracker.distance(at, point.epoch, point.step)
            usable = (delivery.reading.shard, delivery.generation) == (shard, self.generation)
            if usable and (gap == 0 or (gap > 0 and route.per_epoch and not route.seeks)):
                route.pass_over(delivery, gap)
                return delivery
            delivery.close()
        again, skip = point.mark is not None, 0
        if not again:
            mark, skip = self.tracker.locate(point.epoch, point.step)
            point = point._replace(mark=mark)
        if route.once is not None:
            route.once.keep(keeps and point.mark is None and not skip)
            if keeps and not route.once.one_shot:
                self.interrupt_passes()
        reading = Reading(self.engine, shard, self.tally, again, again or skip > 0, True)
        return Delivery(route, reading, point, skip, self.settings.index_field, self.generation)

    def allow_filler(self, allowed: bool) -> None:
        """Switch ``pad_last`` on or off. A pass under way switches it back as it goes on."""
        pad_to = self.settings.batch_size if allowed and self.settings.pad_last else 0
        if pad_to != self.pipeline.pad_to:
            self.close()
            self.pipeline.pad_to = pad_to
            self.route.order.lends = not pad_to

    def interrupt_passes(self) -> None:
        """A sampler or a stream is about to be opened beside a pass that may be under way.

        It may keep its place in its own object, so that pass must find its position anew.
        """
        self.generation = object()

    def set_aside(self, delivery: Delivery, point: Point) -> None:
        """Keep a delivery, which has come to ``point``, for the next pass."""
        self._spare = delivery, point

    def drop_spare(self) -> None:
        self._spare = None

    def _prepare(self, epoch: int) -> None:
        if (told := self.route.epoch_to_enter(epoch)) is not None:
            self.enter_epoch(told)
            # Even persistent workers must have all the rows that will be asked for.
            length, self._length = self._length, self.route.length
            if length not in (None, self._length):
                self.close()
        self.begin_pass()
        self.engine.start()

    def enter_epoch(self, epoch: int) -> None:
        self.pipeline.claim_mixes()
        self.engine.enter_epoch(epoch)

    def heed_users_epoch(self) -> None:
        """Take over an epoch that was set on the sampler or the source, and not on the loader."""
        if self.tracker.pinned or self.route.per_epoch:
            return
        for target in (self.route.order.inner, self.dataset):
            epoch = users_epoch(target)
            if epoch is not None:
                self.tracker.set_epoch(epoch)
                return

    @contextlib.contextmanager
    def keeping_epoch(self) -> Iterator[None]:
        """After ``with``, the source is in the epoch that it was in before."""
        before = self.pipeline.epoch
        try:
            yield
        finally:
            if before is not None:
                self.enter_epoch(before)

    def close(self, at_exit: Callable[[], bool] = sys.is_finalizing) -> None:
        # An open generator may leave its `with` block while Python shuts down. The workers have
        # ended by then, modules are being emptied, and a lock may be held by a thread that is gone.
        if at_exit():
            return
        self.generation = object()
        self._spare = None
        if self._engine is not None:
            _close(self._engine, self._pid)
        # It may be fetching files for rows that will not be read.
        self.route.stop_downloads()


def _close(engine: Engine, pid: int) -> None:
    if pid == os.getpid():
        engine.close()
