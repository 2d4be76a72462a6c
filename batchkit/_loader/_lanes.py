"""``Streams`` as steps: the workers make whole batches, and the loader takes them in turn."""

from __future__ import annotations

import collections
import contextlib
import itertools
import os
import sys
from collections.abc import Callable

import numpy as np

from batchkit._core._errors import SourceError
from batchkit._order._position import Mark, Point
from batchkit._order._task import LANE_BATCH, Task
from batchkit._pipeline._block import NO_ROWS, Block
from batchkit._pipeline._lane import Report, Request, read_note
from batchkit._pipeline._packing import sliced
from batchkit._plan._lane_plan import CYCLE, PLACE, LanePlan
from batchkit._workers._engine import Ticket
from batchkit.sources._streams._lane_rows import read_differently

from ._idle import watched
from ._route import Blocks, Route, Steps

_readings = itertools.count()
_live: set[int] = set()  # Workers keep the lanes of these readings open, and of no others.
# Quick batches of a lane travel several to a task, within all of these limits.
_TOGETHER, _TASK_SECONDS, _TASK_BYTES, _ALL_LANES_BYTES = 16, 0.01, 1 << 20, 32 << 20
_DEALS = 64  # After so many shuffled cycles, a rank is taken to have had every stream.


def lane_steps(route: Route, plan: LanePlan, at: Point) -> Steps:
    """The steps from ``at.mark`` on, and blocks that only report bad rows."""
    world = route.shard.world_size
    plan.warn_of_idle_workers(route.engine.setup.workers, route.shard)
    passes = 1  # The cycles after which this rank has had every stream that it will ever have.
    if world > 1 and plan.per_epoch:
        passes = max(plan.streams._lanes, _DEALS * plan.streams._shuffle)
    elif world > 1:
        passes = world
    begun = Mark(0, int(at.mark is not None))
    blocks = watched(_LaneTurns(route, plan, at).blocks(), plan, route.pipeline.ops, begun, passes)
    with contextlib.closing(blocks):
        # A loop's variable would hold on to each block, and so to its slot.
        yield from filter(_has_news, filter(None, blocks))


def _has_news(block: Block) -> bool:
    return bool(block.real or block.failures)


class _LaneTurns:
    """A rank's lanes, which go by their number among those.

    A lane that has come to its next cycle waits for the others, so that no stream is read twice
    before another has been read once.
    """

    def __init__(self, route: Route, plan: LanePlan, at: Point) -> None:
        self._route, self._plan, self._reading = route, plan, next(_readings)
        self._run = plan.run(route.shard)
        self._turn, marks = plan.marks_at(at, route.shard)
        self._marks = list(marks)
        self._numbers = [0] * len(marks)  # Of each lane's next result.
        self._ahead = [0] * len(marks)  # Its results from there on that have been asked for.
        self._waiting = [collections.deque[Ticket]() for _ in marks]
        self._ready = [collections.deque[tuple[Block, Report]]() for _ in marks]
        self._open = set(range(len(marks)))
        self._due = collections.deque[int]()  # The lanes of this cycle, the next one first.
        self._undelivered = False  # Whether the last result had samples but no batch.
        self._openings: dict[tuple[int, int], int] = {}  # The lane, by corpus and opening.

    def blocks(self, at_exit: Callable[[], bool] = sys.is_finalizing) -> Blocks:
        _live.add(self._reading)
        try:
            while self._open:
                cycle = min(map(self._cycle, self._open))
                due = sorted(at for at in self._open if self._cycle(at) == cycle)
                self._due = collections.deque(due)
                self._due.rotate(-sum(self._marks[at][0] < self._turn for at in due))
                # Only a round that is a whole cycle of every lane shows an empty source.
                whole = len(due) == len(self._open)
                whole = whole and not any(any(self._marks[at][1:CYCLE]) for at in due)
                while self._due:
                    yield self._take()
                    if self._undelivered:
                        yield Block(np.zeros(1, np.int64))  # For `watched`: there were some.
                if whole or self._plan.per_epoch is None:
                    yield None
        finally:
            if not at_exit():  # By then the workers have ended, and modules are being emptied.
                _live.discard(self._reading)
                self._route.pipeline.lanes.pop((os.getpid(), self._reading), None)
                for at in range(len(self._waiting)):
                    self._cancel(at)

    def _cycle(self, at: int) -> int:
        return self._marks[at][CYCLE] if self._plan.streams._shares is None else 0

    def _take(self) -> Block:
        at = self._due[0]
        if not self._ready[at]:
            self._fetch(at)
        block, report = self._ready[at].popleft()
        cycle, lane = self._cycle(at), self._marks[at][0]
        if report.before != self._marks[at]:
            raise read_differently(f"lane {lane} gave other rows when another worker took it over")
        for opening in report.openings:
            self._compare(*opening)
        self._marks[at] = report.after
        self._numbers[at] += 1
        self._ahead[at] -= 1
        self._undelivered = report.had_samples and not report.rows
        if report.rows:
            self._turn = lane + 1
        if report.ended:
            self._open.remove(at)
            self._cancel(at)
        if report.ended or self._cycle(at) != cycle:
            self._due.popleft()
        elif report.rows:
            self._due.rotate(-1)
        block.rows = np.frombuffer(report.rows, np.int64).copy()
        block.real, block.last = len(block.rows), not self._open
        block.after = self._turn, tuple(self._marks)
        return block

    def _fetch(self, at: int) -> None:
        """Wait for the lane's next task, and keep each of its results."""
        engine, waiting = self._route.engine, self._waiting[at]
        if not waiting:
            self._submit(at)
            self._top_up()
        block = engine.result(waiting[0])
        waiting.popleft()
        self._route.tally.add(block)
        if not block.note:
            raise block.error or AssertionError("a lane gives a report or an error")
        reports, size = read_note(block)
        if block.batch is not None or block.columns is not None:
            self._plan.together = self._fitting(size, block.source / len(reports))
        if not reports[-1].ended:  # Else the other lanes are likely to be near their ends too.
            self._top_up()
        if len(reports) == 1:
            self._ready[at].append((block, reports[0]))
            return
        start = 0
        for report in reports:
            part, stop = Block(NO_ROWS), start + len(report.rows) // 8
            if report.rows and block.columns is not None:
                part.columns = sliced(block.columns, start, stop)
            elif report.rows:
                part.batch = sliced(block.batch, start, stop)
            self._ready[at].append((part, report))
            start = stop

    def _fitting(self, size: int, seconds: float) -> int:
        """How many batches a task should make, if each takes that many bytes and seconds."""
        setup = self._route.engine.setup
        if not (size and setup.workers) or setup.prefetch:
            return 1
        room = min(_TASK_BYTES, _ALL_LANES_BYTES // len(self._marks)) // size
        # One slow task may only mean that the machine was busy, or that a file was opened.
        in_time = max(int(_TASK_SECONDS / (seconds + 1e-9)), self._plan.together - 1)
        return max(min(_TOGETHER, room, in_time), 1)

    def _top_up(self) -> None:
        """Send tasks for the coming turns, as those will be if no lane ends."""
        engine, due = self._route.engine, self._due
        # The lanes' tasks come due one right after the other, so each lane should have one.
        depth = max(engine.depth // self._plan.together, min(engine.depth, len(due)))
        for _ in range(depth - sum(len(self._waiting[at]) for at in due)):
            self._submit(min(due, key=self._ahead.__getitem__))

    def _submit(self, at: int) -> None:
        plan, mark, number = self._plan, self._marks[at], self._numbers[at]
        lanes = plan.streams._lanes
        alone = len(self._marks) == 1 < lanes and not mark[PLACE]
        request = Request(
            self._reading,
            tuple(sorted(_live)),
            mark[0],
            mark,
            1 if any(mark[1:PLACE]) else plan.together,
            plan.batch_size,
            plan.window,
            plan.drop_last,
            plan.per_epoch is not None,
            (mark[0] + 1) % lanes if alone else None,
            self._run,
        )
        end = number + self._ahead[at]
        task = Task(LANE_BATCH, 0, 0, NO_ROWS, range(0), number, end, payload=request.payload())
        self._waiting[at].append(self._route.engine.submit(task, at))
        self._ahead[at] += request.results

    def _cancel(self, at: int) -> None:
        while self._waiting[at]:
            self._route.engine.cancel(self._waiting[at].pop())

    def _compare(self, corpus: int, lane: int, opening: int) -> None:
        other = self._openings.setdefault((corpus, opening), lane)
        if other != lane:
            name = type(self._plan.streams._corpora[corpus].given).__name__
            raise SourceError(
                f"lanes {other} and {lane} of Streams open with the same rows, so {name} does not "
                "split itself between workers, and every row would be repeated.\nIn its __iter__, "
                "give only the share that torch's get_worker_info() names, by its id and "
                "num_workers. Do not split it by rank, since Streams does that."
            )
        if len(self._openings) > 2 * self._plan.streams._count:  # Each cycle brings new ones.
            del self._openings[next(iter(self._openings))]
