"""Whole jobs. Each is defined in a file of `benchmarks/jobs`."""

import tempfile
from itertools import chain
from pathlib import Path

from ..jobs import by_file
from ..jobs._race import pace_of_jobs
from ..jobs._show import show
from ..report import Report
from . import Options


def run(report: Report, options: Options) -> None:
    report.text("## Jobs")
    report.text(
        "batchkit has its default settings. A figure is the median of rounds of whole epochs. A "
        "target compares our best side with the peer's best, round by round."
    )
    with tempfile.TemporaryDirectory() as data:
        show(
            report, chain.from_iterable(by_file().values()), Path(data), pace_of_jobs(options.quick)
        )
