"""A loader's working parts: its plan, its pipeline, its workers and its position."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

from batchkit._memory._private import Buffers
from batchkit._order._position import Point
from batchkit._order._shard import Shard, own_rank
from batchkit._order._task import BLOCK_ROWS
from batchkit._pipeline._block import NO_ROWS
from batchkit._pipeline._pipeline import Pipeline
from batchkit._plan._plan import Plan
from batchkit._plan._told import is_told_cycles
from batchkit._workers._auto import Auto
from batchkit._workers._engine import Engine, Inline, Setup
from batchkit._workers._processes import Processes
from batchkit._workers._reach import FirstUses
from batchkit._workers._threads import Threads
from batchkit.backends._batcher import Batcher
from batchkit.sources._epochs import users_epoch
from batchkit.sources._mix._mix import warn_of_mixes
from batchkit.sources._reader import reader_of
from batchkit.sources._streams._dataset_shards import check_same_shards, is_dataset

from ._reading import Reading
from ._route import Route
from ._settings import Settings
from ._stats import Tally
from ._steps import pass_over
from ._tracker import Tracker

_PICKLED = ("settings", "plan", "pipeline", "dataset", "tracker", "tally", "skipped")


class Runner:
    def __init__(self, settings: Settings, plan: Plan, pipeline: Pipeline, dataset: Any) -> None:
        self.settings = settings
        self.plan = plan
        self.pipeline = pipeline
        self.dataset = dataset
        self.tracker = Tracker(plan)
        self.tally = Tally(pipeline.names())
        self.skipped: list[int] = []
        self._reset()

    def _reset(self) -> None:
        self.lock = threading.RLock()
        self.generation = object()  # It is replaced to make all open readings void.
        self._pid = os.getpid()
        self._engine: Engine | None = None
        self._length: int | None = None
        self._has_begun = False
        self._spare: tuple[Reading, Point] | None = None
        self._arena = Buffers()
        self._first_uses = FirstUses(self.pipeline)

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
        shard = self.shard()
        self.pipeline.user_code.rank = rank = own_rank() if shard.world_size == 1 else 0
        if self.plan.once is not None:
            self.plan.once.rank = rank
        if shard.world_size > 1 and not self._has_begun and is_dataset(self.dataset):
            check_same_shards(self.dataset, "the loader", with_shards=1)
        self.pipeline.begin_pass()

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
                self._holds_streams,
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

    @property
    def _holds_streams(self) -> bool:
        in_workers = self.plan.source is None and self.pipeline.source is not None
        return in_workers and self.plan.per_epoch is not None

    def reading_here(self) -> AbstractContextManager[object]:
        """Inside ``with``, this process reads rows. Workers will not get what that opens."""
        has_copies = self.settings.num_workers and not isinstance(self.settings.pool, Threads)
        return self._first_uses.noting() if has_copies else contextlib.nullcontext()

    def open(self, point: Point, batcher: Batcher, *, keeps: bool) -> Reading:
        """The steps from ``point`` on. ``keeps`` says that they may be taken back."""
        plan, shard = self.plan, self.shard()
        if shard.world_size > 1:
            pads, rules = self.settings.pad_last, self.pipeline.rules
            batcher._check_sharded(rules, lambda: not pads and plan.ends_unevenly(point, shard))
        if not self._has_begun:
            plan.order.check(shard, plan.batch_size if plan.makes_batches else BLOCK_ROWS)
        # Rows by number are found again at no cost, unless a sampler or a window lies between.
        by_number = plan.source is not None and plan.once is None
        if self._spare and by_number and not self.settings.shuffle_window and self._may_change:
            self._spare[0].close()
            self._spare = None
        self._prepare(point.epoch)
        shuffled = self.settings.shuffle
        if not (self._has_begun or self.settings.has_sampler) and isinstance(shuffled, bool):
            warn_of_mixes(plan.source, shuffled=shuffled, world_size=shard.world_size)
        self._has_begun = True
        spare, self._spare = self._spare, None
        if spare is not None:
            reading, at = spare
            gap = self.tracker.distance(at, point.epoch, point.step)
            usable = (reading.route.shard, reading.generation) == (shard, self.generation)
            if usable and (gap == 0 or (gap > 0 and plan.per_epoch and not plan.seeks)):
                pass_over(reading.route, reading, gap)
                return reading
            reading.close()
        again, skip = point.mark is not None, 0
        if not again:
            mark, skip = self.tracker.locate(point.epoch, point.step)
            point = point._replace(mark=mark)
        if plan.once is not None:
            plan.once.keep(keeps and point.mark is None and not skip)
            if keeps and not plan.once.one_shot:
                self.interrupt_passes()
        route = Route(
            plan, self.pipeline, self.engine, shard, self.tally, again, again or skip > 0, True
        )
        return Reading(route, point, skip, self.settings.index_field, self.generation)

    def allow_filler(self, allowed: bool) -> None:
        """Switch ``pad_last`` on or off. A pass under way switches it back as it goes on."""
        pad_to = self.settings.batch_size if allowed and self.settings.pad_last else 0
        if pad_to != self.pipeline.pad_to:
            self.close()
            self.pipeline.pad_to = pad_to
            self.plan.order.lends = not pad_to

    def interrupt_passes(self) -> None:
        """A sampler or a stream is about to be opened beside a pass that may be under way.

        It may keep its place in its own object, so that pass must find its position anew.
        """
        self.generation = object()

    def set_aside(self, reading: Reading, point: Point) -> None:
        """Keep a reading, which has come to ``point``, for the next pass."""
        self._spare = reading, point

    def drop_spare(self) -> None:
        self._spare = None

    def first_rank_goes_on(self, point: Point) -> bool:
        """Whether rank 0, which takes the most steps, is known to have one after ``point``."""
        shard, plan = self.shard(), self.plan
        if shard.even or point.finished or not plan.makes_batches or plan.per_epoch:
            return False
        return bool(plan.count(Shard(0, shard.world_size), point.mark, point.epoch))

    def _prepare(self, epoch: int) -> None:
        plan = self.plan
        # With blocks and batches_per_epoch, the source is told each cycle's number instead.
        if plan.source is not None and (plan.makes_batches or not plan.per_epoch):
            # Where each task names its cycle, the source stays in the one that it is in.
            stays = is_told_cycles(plan) and plan.former < 0
            self.enter_epoch((self.pipeline.epoch or 0) if stays else epoch)
            # Even persistent workers must have all the rows that will be asked for.
            length, self._length = self._length, len(plan.source)
            if length not in (None, self._length):
                self.close()
        self.begin_pass()
        self.engine.start()

    def enter_epoch(self, epoch: int) -> None:
        self.engine.enter_epoch(epoch)

    def heed_users_epoch(self) -> None:
        """Take over an epoch that was set on the sampler or the source, and not on the loader."""
        if self.tracker.pinned or self.plan.per_epoch:
            return
        for target in (self.plan.order.inner, self.dataset):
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
        reader_of(self.plan.source).expect(NO_ROWS)


def _close(engine: Engine, pid: int) -> None:
    if pid == os.getpid():
        engine.close()
