"""``Streams`` as steps: the workers make whole batches, and the loader takes them in turn."""

from __future__ import annotations

import collections
import contextlib
import itertools

import numpy as np

from batchkit._core._errors import SourceError
from batchkit._pipeline._block import NO_ROWS, Block
from batchkit._pipeline._lane import Report, Request
from batchkit._plan._lane_plan import CYCLE, PLACE, LanePlan
from batchkit._plan._position import Mark, Point
from batchkit._plan._task import LANE_BATCH, Task
from batchkit._workers._engine import Ticket
from batchkit.sources._lane_rows import read_differently

from ._idle import watched
from ._route import Blocks, Route, Steps

_readings = itertools.count()
_DEALS = 64  # After so many shuffled cycles, a rank is taken to have had every stream.


def lane_steps(route: Route, plan: LanePlan, at: Point) -> Steps:
    """The steps from ``at.mark`` on, and blocks that only report bad rows."""
    world = route.shard.world_size
    passes = _DEALS if world > 1 and plan.per_epoch and plan.streams._shuffle else world
    begun = Mark(0, int(at.mark is not None))
    blocks = watched(_Turns(route, plan, at).blocks(), plan, route.pipeline.ops, begun, passes)
    with contextlib.closing(blocks):
        # A loop's variable would hold on to each block, and so to its slot.
        yield from filter(_has_news, filter(None, blocks))


def _has_news(block: Block) -> bool:
    return bool(block.real or block.failures)


class _Turns:
    """A rank's lanes, which go by their number among those.

    A lane that has come to its next cycle waits for the others, so that no stream is read twice
    before another has been read once.
    """

    def __init__(self, route: Route, plan: LanePlan, at: Point) -> None:
        self._route, self._plan, self._reading = route, plan, next(_readings)
        self._turn, marks = plan.marks_at(at, route.shard)
        self._marks = list(marks)
        self._numbers = [0] * len(marks)  # Of each lane's next result.
        self._waiting = [collections.deque[Ticket]() for _ in marks]
        self._open = set(range(len(marks)))
        self._due = collections.deque[int]()  # The lanes of this cycle, the next one first.
        self._planned = 0  # So many of the coming turns have their task.
        self._undelivered = False  # Whether the last result had samples but no batch.
        self._openings: dict[tuple[int, int], str] = {}

    def blocks(self) -> Blocks:
        try:
            while self._open:
                cycle = min(map(self._cycle, self._open))
                due = sorted(at for at in self._open if self._cycle(at) == cycle)
                self._due = collections.deque(due)
                self._due.rotate(-sum(self._marks[at][0] < self._turn for at in due))
                while self._due:
                    yield self._take()
                    if self._undelivered:
                        yield Block(np.zeros(1, np.int64))  # For `watched`: there were some.
                yield None
        finally:
            for at in range(len(self._waiting)):
                self._cancel(at)

    def _cycle(self, at: int) -> int:
        return self._marks[at][CYCLE] if self._plan.streams._shares is None else 0

    def _take(self) -> Block:
        route, at = self._route, self._due[0]
        self._top_up(route.engine.depth or 1)
        block = route.engine.result(self._waiting[at][0])
        self._waiting[at].popleft()
        route.tally.add(block)
        if not block.note:
            raise block.error or AssertionError("a lane gives a report or an error")
        report, cycle, lane = Report.of(block), self._cycle(at), self._marks[at][0]
        if report.before != self._marks[at]:
            raise read_differently(f"lane {lane} gave other rows when another worker took it over")
        for opening in report.openings:
            self._compare(*opening)
        self._marks[at] = report.after
        self._numbers[at] += 1
        self._undelivered = report.had_samples and not report.rows
        if report.ended:
            self._open.remove(at)
            self._cancel(at)
        if report.rows:
            self._turn = lane + 1
        if report.ended or self._cycle(at) != cycle:
            self._due.popleft()
            self._planned = 0
        elif report.rows:
            self._due.rotate(-1)
            self._planned -= 1
        else:
            self._planned = 0
        self._top_up(route.engine.depth)
        block.rows = np.frombuffer(report.rows, np.int64).copy()
        block.real, block.last = len(block.rows), not self._open
        block.after = self._turn, tuple(self._marks)
        return block

    def _top_up(self, depth: int) -> None:
        """Send the tasks of the next ``depth`` turns, as those will be if no lane ends."""
        engine, afresh = self._route.engine, not self._planned
        while self._due and self._planned < depth:
            ahead, turn = divmod(self._planned, len(self._due))
            at = self._due[turn]
            if len(self._waiting[at]) <= ahead:
                self._waiting[at].append(engine.submit(self._task(at, ahead), at))
            self._planned += 1
        if afresh:
            engine.flush()

    def _task(self, at: int, ahead: int) -> Task:
        plan, mark, number = self._plan, self._marks[at], self._numbers[at]
        lanes = plan.streams._lanes
        alone = len(self._marks) == 1 < lanes and not mark[PLACE]
        request = Request(
            self._reading,
            mark[0],
            mark,
            plan.batch_size,
            plan.window,
            plan.drop_last,
            plan.per_epoch is not None,
            (mark[0] + 1) % lanes if alone else None,
        )
        return Task(LANE_BATCH, 0, 0, NO_ROWS, range(0), number, number + ahead, payload=[*request])

    def _cancel(self, at: int) -> None:
        while self._waiting[at]:
            self._route.engine.cancel(self._waiting[at].pop())

    def _compare(self, corpus: int, lane: int, opening: str) -> None:
        for (other_corpus, other), known in self._openings.items():
            if (other_corpus, known) == (corpus, opening) and other != lane:
                name = type(self._plan.streams._corpora[corpus].given).__name__
                raise SourceError(
                    f"lanes {other} and {lane} of Streams open with the same rows, so {name} does "
                    "not split itself between workers, and every row would be repeated.\nIn its "
                    "__iter__, give only the share that torch's get_worker_info() names, by its id "
                    "and num_workers. Do not split it by rank, since Streams does that."
                )
        self._openings[corpus, lane] = opening
