"""Timing one call against another that does the same, in this process."""

import gc
import statistics
import time
from collections.abc import Callable, Iterable

from ..report import Report
from ._race import ratio

# What is done, the ratio to reach if there is one, our call and the peer's.
Case = tuple[str, float | None, Callable[[], object], Callable[[], object]]


def compare_calls(
    report: Report, job: str, peer: str, cases: Iterable[Case], rounds: int, repeats: int = 1
) -> None:
    def milliseconds(call: Callable[[], object]) -> float:
        gc.collect()  # A full collection takes as long as a round, and may always hit one side.
        start = time.process_time()
        for _ in range(repeats):
            call()
        return 1000 * (time.process_time() - start) / repeats

    table = []
    for name, goal, *calls in cases:
        ours, theirs = zip(*[list(map(milliseconds, calls)) for _ in range(rounds)])
        speed = ratio(theirs, ours)
        times = (f"{statistics.median(each):.2f}" for each in (ours, theirs))
        table.append([name, *times, f"{speed:.2f}x"])
        if goal is not None:
            report.ratio(f"{job}, {name}: batchkit / {peer}", goal, speed)
    report.table(["", "batchkit, CPU ms", f"{peer}, CPU ms", "ratio"], table)
