"""Time each side of a job in a process of its own, one after another, since they share a device."""

import statistics
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ..fresh import Fresh
from ..race import Pace
from ..report import Report, cores
from ..usage import Tree


@dataclass(frozen=True)
class Setting:
    device: str
    tiny: bool
    folder: Path
    pace: Pace

    def size(self, full: int, tiny: int) -> int:
        return tiny if self.tiny else full

    def workers(self, wanted: int) -> int:
        return min(wanted, self.size(cores(), 1))


@dataclass(frozen=True)
class Job:
    """A side is called with the setting, and gives batches without end. They are dicts of tensors.

    `step(setting)` gives what is done with each. Our best side is to reach a peer's speed times its
    goal, unless that is None.
    """

    name: str
    about: str
    ours: Mapping[str, Callable[[Setting], Iterable[Any]]]
    peers: Sequence[tuple[str, float | None, Callable[[Setting], Iterable[Any]]]]
    step: Callable[[Setting], Callable[[Any], object]] | None = None
    write: Callable[[Setting], object] | None = None
    unit: str = "rows"


class Timing(NamedTuple):
    rate: float
    waited: float  # Seconds in each `next()`.
    cores: float


def show(report: Report, job: Job, setting: Setting) -> None:
    report.text(f"### {job.name}: {job.about}")
    if job.write is not None:
        job.write(setting)
    sides = {**job.ours, **{name: side for name, _, side in job.peers}}
    timings = {}
    for name, side in sides.items():
        with closing(Fresh(name, timed, job, side, setting)) as run:
            timings[name] = next(run)
    best = max(timings[name].rate for name in job.ours)
    rows = [
        [name, f"{rate:,.0f}", f"{1e6 * waited:,.0f}", f"{used:.1f}", f"{best / rate:.2f}x"]
        for name, (rate, waited, used) in timings.items()
    ]
    report.table(["", f"{job.unit}/s", "µs in next()", "cores", "our best to this"], rows)
    for name, goal, _ in job.peers:
        if goal is not None and not setting.tiny:
            report.ratio(f"{job.name}: batchkit / {name}", goal, best / timings[name].rate)


def timed(job: Job, side: Callable[[Setting], Iterable[Any]], setting: Setting) -> Iterator[Timing]:
    batches, pace = iter(side(setting)), setting.pace
    first = next(batches)
    rows = len(next(iter(first.values()))) if job.unit == "rows" else 1
    step = job.step(setting) if job.step else len
    step(first)  # It may compile or tune its kernels.

    def run(seconds: float) -> Timing:
        _wait(setting)
        cpu, count, waited, began = Tree().cpu_seconds(), 0, 0.0, time.perf_counter()
        while not count or time.perf_counter() - began < seconds:
            asked = time.perf_counter()
            batch = next(batches)
            waited += time.perf_counter() - asked
            step(batch)
            count += 1
        _wait(setting)
        spent = time.perf_counter() - began
        return Timing(count * rows / spent, waited / count, (Tree().cpu_seconds() - cpu) / spent)

    run(pace.warm_up)  # It also uses up the batches that were made during the first step.
    rounds = [run(pace.seconds) for _ in range(pace.rounds)]
    yield Timing(*map(statistics.median, zip(*rounds)))


def _wait(setting: Setting) -> None:
    """JAX has no such call, so its steps wait for their own results."""
    if setting.device == "cuda" and "torch" in sys.modules:
        sys.modules["torch"].cuda.synchronize()
