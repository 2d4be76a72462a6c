"""Check and time the sides of a job, each in a process of its own, in interleaved rounds."""

import gc
import importlib
import operator
import statistics
import time
from collections.abc import Generator, Iterable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..fresh import Fresh
from ..race import Pace, Round
from ..same_data import DifferentData
from ..usage import Tree
from ._job import Job, Side
from ._rows import consume

# After two rounds, a side that has not reached this share of its group's best is timed no further.
_HOPELESS = 0.4


def pace_of_jobs(quick: bool) -> Pace:
    """Rounds are short, so that the sides of one round meet the machine at the same speed."""
    return Pace(rounds=3 if quick else 15, seconds=0.1)


def ratio(ours: Sequence[float], theirs: Sequence[float]) -> float:
    """The median of the ratios in each round, which a drift in the machine's speed hardly moves."""
    return statistics.median(map(operator.truediv, ours, theirs))


@dataclass
class Timing:
    """Here a round counts rows, not batches."""

    side: Side
    rounds: list[Round] = field(default_factory=list)

    @property
    def rates(self) -> list[float]:
        return [rows / seconds for rows, seconds, _ in self.rounds]

    @property
    def rate(self) -> float:
        return statistics.median(self.rates)

    @property
    def cpu_per_row(self) -> float:
        return sum(cpu for *_, cpu in self.rounds) / sum(rows for rows, *_ in self.rounds)


def race(job: Job, folder: Path, pace: Pace) -> list[list[Timing]]:
    """The timings of our sides, and then those of each peer's."""
    groups = [
        [Timing(side) for side in sides if side.installed()]
        for sides in [job.ours, *(peer.sides for peer in job.peers)]
    ]
    with ExitStack() as stack:
        entered = []
        for group in groups:
            for timing in group:
                run = Fresh(str(timing.side), _run, timing.side, job.check, folder, pace.seconds)
                entered.append((timing, group, stack.enter_context(closing(run))))
        _require_the_same(job, [run for *_, run in entered])
        for number in range(min(pace.rounds, job.most_rounds)):
            for timing, group, run in entered:
                if number < 2 or max(timing.rates) > _HOPELESS * max(each.rate for each in group):
                    timing.rounds.append(next(run))
    return groups


def _require_the_same(job: Job, runs: Sequence[Fresh]) -> None:
    delivered = [next(run) for run in runs]
    for run, theirs in zip(runs, delivered):
        if theirs != delivered[0]:
            raise DifferentData(
                f"the sides of {job.name} deliver different data.\n"
                f"{runs[0].name}: {delivered[0]!s:.500}\n{run.name}: {theirs!s:.500}"
            )


def _run(side: Side, check: Any, folder: Path, seconds: float) -> Generator[Any, None, None]:
    for module in side.needs:
        importlib.import_module(module)
    loader = side.start(folder, **side.settings)
    # Otherwise each full collection walks the dataset, at a cost to those who allocate most.
    gc.freeze()
    yield check(iter(loader))
    while True:
        yield epochs(loader, seconds)


def epochs(loader: Iterable[Any], seconds: float) -> Round:
    """Time whole epochs, so that no batch is counted that was prepared before the clock started."""
    tree = Tree()
    rows, cpu, start = 0, tree.cpu_seconds(), time.perf_counter()
    while True:
        rows += sum(map(consume, loader))
        if (elapsed := time.perf_counter() - start) >= seconds:
            return Round(rows, elapsed, tree.cpu_seconds() - cpu)
