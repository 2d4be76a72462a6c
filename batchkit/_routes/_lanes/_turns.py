"""The loader's half of ``Streams``: it takes whole batches from a rank's lanes in turn.

A lane that has come to its next cycle waits for the others, so that no stream is read twice before
another has been read once. Tasks are sent ahead for the coming turns. Each names the last mark that
the loader has taken and how many results lie between, so any worker can take a lane over.
"""

from __future__ import annotations

import collections
from typing import NamedTuple

import numpy as np

from batchkit._core._errors import SourceError
from batchkit._pipeline._block import NO_ROWS, Block
from batchkit._pipeline._packing import arrays_of, sliced
from batchkit._pipeline._task import Task
from batchkit._workers._queues import Queues
from batchkit.sources._streams._corpora import Deal
from batchkit.sources._streams._lane_rows import read_differently
from batchkit.sources._streams._streams import Streams

from .._drought import Drought
from .._route import Reading, Route, Steps
from ._worker import LaneMark, Report, Request, Shape

# Quick batches of a lane travel several to a task, within all of these limits.
_TOGETHER, _TASK_SECONDS, _TASK_BYTES, _ALL_LANES_BYTES = 16, 0.01, 1 << 20, 32 << 20
_DEALS = 64  # After so many shuffled cycles, a rank is taken to have had every stream.
_NO_PLACES = range(0)
_new = tuple.__new__  # Three times as quick as calling a named tuple's class.


class LanesMark(NamedTuple):
    turn: int  # The next batch is that of the first lane from this one on.
    lanes: tuple[LaneMark, ...]


class Turns:
    """The lanes go by their number among those of the rank."""

    def __init__(self, route: Route, reading: Reading, deal: Deal, mark: LanesMark) -> None:
        self._route, self._reading, self._queues = route, reading, Queues(reading.engine)
        self._streams: Streams = route.dataset
        self._deal = deal[1:]  # The pipeline has the seed, which may be too large for a message.
        self._shape = Shape(route.batch_size, route.window, route.drop_last, bool(route.per_epoch))
        self._turn, self._marks = mark.turn, list(mark.lanes)
        self._numbers = [0] * len(mark.lanes)  # Of each lane's next result.
        self._ahead = [0] * len(mark.lanes)  # Its results from there on that have been asked for.
        self._ready = [collections.deque[tuple[Block, Report]]() for _ in mark.lanes]
        self._open = set(range(len(mark.lanes)))
        self._due = collections.deque[int]()  # The lanes of this cycle, the next one first.
        self._together = 1  # Batches in a task. It changes none of them.
        self._may_join = reading.engine.setup.workers and not reading.engine.setup.prefetch
        self._openings: dict[tuple[int, int], int] = {}  # The lane, by corpus and opening.

    def steps(self, *, begun: bool) -> Steps:
        """The steps, and blocks that only report bad rows."""
        streams, marks, cycling = self._streams, self._marks, self._shape.cycles
        enough = self._reading.shard.world_size
        if enough > 1 and cycling:
            enough = max(streams._lanes, _DEALS * streams._shuffle)
        drought = Drought(self._route.pipeline.ops, enough, cycling=cycling, begun=begun)
        with self._queues:
            for at in self._open:
                self._queues.open(at)
            while self._open:
                cycle = min(map(self._cycle, self._open))
                due = sorted(at for at in self._open if self._cycle(at) == cycle)
                self._due = collections.deque(due)
                self._due.rotate(-sum(marks[at].lane < self._turn for at in due))
                # Only a round that is a whole cycle of every lane shows an empty source.
                whole = len(due) == len(self._open)
                whole = whole and not any(marks[at].is_inside or marks[at].rows for at in due)
                while self._due:
                    # A variable would hold on to the block, and so to its slot.
                    if (step := [self._take(drought)])[0].real or step[0].failures:
                        yield step.pop()
                if whole or not cycling:
                    drought.end_cycle()

    def _cycle(self, at: int) -> int:
        return self._marks[at].place[1] if self._streams._shares is None else 0

    def _take(self, drought: Drought) -> Block:
        at = self._due[0]
        if not self._ready[at]:
            self._fetch(at)
        block, report = self._ready[at].popleft()
        cycle, lane = self._cycle(at), self._marks[at].lane
        if report.before != self._marks[at]:
            raise read_differently(f"lane {lane} gave other rows when another worker took it over")
        for opening in report.openings:
            self._compare(*opening)
        self._marks[at] = _new(LaneMark, report.after)
        self._numbers[at] += 1
        self._ahead[at] -= 1
        drought.saw(report.entries, report.read, report.emptied)
        if report.rows:
            self._turn = lane + 1
        if report.ended:
            self._open.remove(at)
            self._queues.cancel(at)
        if report.ended or self._cycle(at) != cycle:
            self._due.popleft()
        elif report.rows:
            self._due.rotate(-1)
        block.rows = np.frombuffer(report.rows, np.int64).copy()
        block.real, block.last = len(block.rows), not self._open
        block.after = _new(LanesMark, (self._turn, tuple(self._marks)))
        return block

    def _fetch(self, at: int) -> None:
        """Wait for the lane's next task, and keep each of its results."""
        if not self._queues[at]:
            self._submit(at)
            self._top_up()
        block = self._queues.take(at)[1]
        self._reading.tally.add(block)
        if block.note is None:
            raise block.error or AssertionError("a lane gives a report or an error")
        reports = [_new(Report, report) for report in block.note[0]]
        if self._may_join and (block.batch is not None or block.columns is not None):
            self._together = self._fitting(block, len(reports)) if block.note[1] else 1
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

    def _fitting(self, block: Block, batches: int) -> int:
        """How many batches a task should make, after one that has packed so many."""
        size = sum([array.nbytes for array in arrays_of(block.batch)]) // batches or 1
        seconds = block.source / batches
        room = min(_TASK_BYTES, _ALL_LANES_BYTES // len(self._marks)) // size
        # One slow task may only mean that the machine was busy, or that a file was opened.
        in_time = max(int(_TASK_SECONDS / (seconds + 1e-9)), self._together - 1)
        return max(min(_TOGETHER, room, in_time), 1)

    def _top_up(self) -> None:
        """Send tasks for the coming turns, as those will be if no lane ends."""
        depth, due = self._reading.engine.depth, self._due
        if depth:
            # The lanes' tasks come due one right after the other, so each lane should have one.
            depth = max(depth // self._together, min(depth, len(due)))
            for _ in range(depth - sum(len(self._queues[at]) for at in due)):
                self._submit(min(due, key=self._ahead.__getitem__))

    def _submit(self, at: int) -> None:
        mark, number, lanes = self._marks[at], self._numbers[at], self._streams._lanes
        alone = len(self._marks) == 1 < lanes and not mark.rows
        neighbour = (mark.lane + 1) % lanes if alone else None
        results = 1 if self._together == 1 or mark.is_inside else self._together
        note = Request(self._queues.key, mark, results, neighbour, self._shape, self._deal)
        end = number + self._ahead[at]
        self._queues.put(at, Task(0, 0, NO_ROWS, _NO_PLACES, number, end, note=note))
        self._ahead[at] += results

    def _compare(self, corpus: int, lane: int, opening: int) -> None:
        other = self._openings.setdefault((corpus, opening), lane)
        if other != lane:
            name = type(self._streams._corpora[corpus].given).__name__
            raise SourceError(
                f"lanes {other} and {lane} of Streams open with the same rows, so {name} does not "
                "split itself between workers, and every row would be repeated.\nIn its __iter__, "
                "give only the share that torch's get_worker_info() names, by its id and "
                "num_workers. Do not split it by rank, since Streams does that."
            )
        if len(self._openings) > 2 * self._streams._count:  # Each cycle brings new ones.
            del self._openings[next(iter(self._openings))]
