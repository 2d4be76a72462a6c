"""Streams, one-to-many transforms and shuffle windows: blocks, regrouped into full batches."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Generator, Iterable, Iterator
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from batchkit._core._errors import BatchkitError, SourceError, log
from batchkit._core._global_random import OwnGlobals
from batchkit._core._rng import derive_key
from batchkit._plan._orders import Once, empty_cycle
from batchkit._plan._permutation import Permutation
from batchkit._plan._shard import Shard
from batchkit._plan._steps import count_steps
from batchkit._workers._job import Job
from batchkit.sources._making import Making
from batchkit.sources._stream_reader import StreamReader

from ._blocks import (
    Failed,
    Made,
    interleaved_blocks,
    numbered_tasks,
    run_tasks,
    share_of,
    stream_tasks,
)
from ._feed import Deliveries, Delivery, Feed, Route
from ._settings import Settings

# A random filter on a tiny source may pass nothing in a cycle by chance, but not for this long.
_IDLE_ROWS = 1000
_LONG_DROUGHT = 100_000
_IDLE_DRAWS = 4096  # For a step that is known to be random.


class Mark(NamedTuple):
    """A window starts ``offset`` samples into the block at ``start``; ``taken`` of it are gone."""

    cycle: int
    start: int = 0
    offset: int = 0
    window: int = 0
    taken: int = 0


_Window = tuple[Mark, list[tuple[int, Any]]]


class _Seen:
    """What came of the rows read since the last sample."""

    rows = cycles = 0
    emptied = -1
    samples = False


class BlockFeed(Feed):
    def __init__(self, settings: Settings, job: Job, stream: Iterable[Any] | None) -> None:
        super().__init__(settings, job)
        self._stream = stream
        if stream is not None:
            self.once = Once(stream, "the source")

    @property
    def needs_workers(self) -> bool:
        return self.job.source is not None or bool(self.job.steps)

    @property
    def seeks(self) -> bool:
        return False

    def count(self, shard: Shard, start: int = 0, epoch: int = 0) -> int | None:
        settings = self.settings
        if settings.is_stream or not settings.one_to_one or shard.world_size > 1:
            return None
        count = self.order.count(len(self.job.source))
        if count is None or settings.max_errors or start:
            return None
        return count_steps(count, settings.batch_size, shard, settings.drop_last)

    def deliveries(self, route: Route) -> Deliveries:
        with contextlib.closing(self._batches(route)) as batches:
            self.pass_over(batches, route.skip)
            yield from batches

    def is_step(self, delivery: Delivery) -> bool:
        return delivery.make is not None  # The others only report bad samples.

    def _batches(self, route: Route) -> Deliveries:
        settings = self.settings
        size = settings.batch_size
        first = Mark(route.epoch if settings.batches_per_epoch is None else 0)
        mark = first if route.mark is None else Mark(*route.mark)
        taken = mark.taken
        entries: list[tuple[int, Any]] = []
        failures: list[tuple[int, BatchkitError]] = []
        with contextlib.closing(self._all_windows(route, mark)) as windows:
            for mark, window in windows:
                while taken < len(window):
                    part = window[taken : taken + size - len(entries)]
                    taken += len(part)
                    good = [entry for entry in part if type(entry[1]) is not Failed]
                    entries += good
                    if len(good) < len(part):
                        failures += [(row, x.error) for row, x in part if type(x) is Failed]
                    # With too many failures the pass must hear of them now: more may never end.
                    if len(entries) == size or len(failures) > settings.max_errors:
                        full = entries if len(entries) == size else []
                        yield self._delivery(route, full, mark._replace(taken=taken), failures)
                        entries, failures = [] if full else entries, []
                mark, taken = mark._replace(taken=taken), 0
        entries = [] if settings.drop_last else entries
        if entries or failures:
            yield self._delivery(route, entries, mark, failures)._replace(last=True)

    def _delivery(
        self, route: Route, entries: list[tuple[int, Any]], mark: Mark, failures: list[Any]
    ) -> Delivery:
        rows = [row for row, _ in entries]
        samples = [sample for _, sample in entries]
        make = functools.partial(self._collate, route, samples, rows, mark) if rows else None
        return Delivery(make, np.array(rows, np.int64), len(rows), mark, False, failures)

    def _collate(self, route: Route, samples: list[Any], rows: list[int], mark: Mark) -> Any:
        job, began = self.job, perf_counter()
        with contextlib.ExitStack() as stack:
            if job.collates_with_user_code:
                key = (job.seed, route.shard.rank, *mark)
                stack.enter_context(OwnGlobals(derive_key(*key)))
                stack.enter_context(Making(key, rows, 0, 1))
            tree = job.collate(samples, rows, route.engine.setup.arena)
        route.tally.add_own(collate=perf_counter() - began)
        return tree

    def _all_windows(self, route: Route, mark: Mark) -> Generator[_Window, None, None]:
        idle = _Seen()
        with contextlib.closing(self._blocks(route, mark)) as blocks:
            for first in self._cycles(mark):
                of_cycle = self._watched(iter(blocks.__next__, None), idle)
                yield from self._windows(of_cycle, first, route.shard.rank)
                idle.cycles += 1
                if idle.samples or first != Mark(first.cycle):
                    idle = _Seen()
                else:
                    self._check_idle(idle, route.shard.world_size)

    def _cycles(self, mark: Mark) -> Iterator[Mark]:
        yield mark
        if self.settings.batches_per_epoch is not None:
            yield from map(Mark, itertools.count(mark.cycle + 1))

    def _check_idle(self, idle: _Seen, world: int) -> None:
        """Raise if whole cycles have left no sample, unless that may be chance."""
        cycling = self.settings.batches_per_epoch is not None
        # After `world` cycles, this rank has had every row.
        seen_all = idle.cycles >= world
        if not idle.rows:
            if cycling and seen_all:
                raise empty_cycle("the source")
            return
        if any(step._by_chance for step in self.job.steps):
            hopeless = idle.rows >= _IDLE_DRAWS
        elif cycling:
            hopeless = seen_all and idle.rows >= _IDLE_ROWS
        else:
            hopeless = seen_all or idle.rows >= _IDLE_ROWS
        if hopeless:
            raise SourceError(
                f"the transform {self.job.steps[idle.emptied]!r} left no sample of any row in "
                "a whole pass over the source.\nCheck its condition against the data."
            )

    def _watched(self, blocks: Iterator[Made], seen: _Seen) -> Iterator[Made]:
        drought = 0
        for block in blocks:
            before, drought = drought, 0 if block.entries else drought + block.rows
            if before < _LONG_DROUGHT <= drought:  # An endless stream has no cycle that could end.
                step = self.job.steps[block.emptied]
                log.warning(
                    "the transform %r has left no sample of the last %d rows", step, drought
                )
            seen.rows += block.rows
            seen.samples |= bool(block.entries)
            seen.emptied = max(seen.emptied, block.emptied)
            yield block

    def _blocks(self, route: Route, mark: Mark) -> Generator[Made | None, None, None]:
        """The blocks of each cycle, and then None. Workers run on into the next cycle."""
        job, stream, once = self.job, self._stream, self.once
        interleaved = stream is not None and job.source is not None

        def items() -> Generator[Any, None, None]:
            for cycle, start, *_ in self._cycles(mark):
                shard = share_of(route.shard, cycle)
                with route.engine.paused():
                    job.enter_epoch(cycle)
                if stream is None:
                    again = route.again and cycle == mark.cycle
                    runs = self.order.runs(len(job.source), cycle, start, again=again)
                    yield from numbered_tasks(runs, cycle, start, shard)
                elif interleaved:
                    yield from interleaved_blocks(route, job.source, cycle, start, shard)
                else:
                    assert once is not None
                    once.check()
                    opener = functools.partial(once.open, stream, cycle)
                    reader = StreamReader(opener, (job.seed, cycle))
                    yield from stream_tasks(route, reader, cycle, start, shard)
                yield None

        # The loop may be steering a sampler, and what is read of a live stream cannot be put back.
        cap = 2 if once is not None and (stream is None or once.one_shot) else None
        return items() if interleaved else run_tasks(route, items(), cap)

    def _windows(self, blocks: Iterator[Made], mark: Mark, rank: int) -> Iterator[_Window]:
        size = self.settings.shuffle_window
        cycle, _, offset, number, _ = mark
        if size is None:
            yield from ((Mark(cycle, block.start), block.entries) for block in blocks)
            return

        def shuffled() -> _Window:
            order = Permutation(len(window), self.job.seed, cycle, rank, number, "window")
            return mark, [window[at] for at in order(np.arange(len(window))).tolist()]

        window: list[tuple[int, Any]] = []
        for block in blocks:
            while offset < len(block.entries):
                if not window:
                    mark = Mark(cycle, block.start, offset, number)
                part = block.entries[offset : offset + size - len(window)]
                window += part
                offset += len(part)
                if len(window) == size:
                    yield shuffled()
                    window, number = [], number + 1
            offset = 0
        if window:
            yield shuffled()
