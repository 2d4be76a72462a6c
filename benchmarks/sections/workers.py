"""Whether workers pay when samples are costly, and whether "auto" finds the right number."""

import timeit
from dataclasses import replace
from functools import partial

from ..contenders import batchkit
from ..race import race
from ..report import Report
from ..workloads import SERIES, Sample, Workload, series
from . import Options


def _work(turns: int) -> int:
    total = 0
    for turn in range(turns):
        total ^= turn
    return total


class Costly:
    def __init__(self, rows: int, turns: int) -> None:
        self.samples, self.turns = series(rows), turns

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, row: int) -> Sample:
        _work(self.turns)
        return self.samples[row]


def _turns_in_a_millisecond() -> int:
    turns = 20_000
    return round(turns * 1e-3 / min(timeit.repeat(partial(_work, turns), number=1, repeat=100)))


def run(report: Report, options: Options) -> None:
    make = partial(Costly, turns=_turns_in_a_millisecond())
    costly = Workload("costly", "8 series samples, 1 ms of Python work for each", make, 8, 128)
    cheap = replace(SERIES, name="cheap")
    contenders = [batchkit.loader("batchkit", num_workers=count) for count in (0, 1, 2, "auto")]
    # Longer, so that "auto" has settled and a round holds many costly batches.
    pace = replace(options.pace, seconds=2 * options.pace.seconds, warm_up=1.0)
    report.text("## Workers")
    for workload in (cheap, costly):
        results = race(workload, contenders, pace)
        inline, one, two, auto = results
        report.text(f"### {workload.name}: {workload.about}")
        report.results(results, baseline=inline)
        if workload is costly:
            report.at_least("costly samples: 2 workers / inline", 1.7, two, inline)
        best = max(inline, one, two, key=lambda result: result.rate)
        report.at_least(f'{workload.name} samples: "auto" / best fixed setting', 0.8, auto, best)
