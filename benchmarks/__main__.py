"""Run batchkit and its peers in turn, check that they deliver the same data, and print Markdown."""

import argparse
import importlib
import sys
import time

from . import chart
from .fresh import Failed
from .report import Report
from .same_data import DifferentData
from .sections import Options
from .workloads import WORKLOADS

SECTIONS = [
    "jobs", "collate", "loader", "columns", "backends", "latency", "memory", "workers", "starts",
    "steps", "ceiling", "scaling", "timeseries", "loops", "text", "retrieval", "ops", "tuning",
]  # fmt: skip


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "sections",
        nargs="*",
        metavar="section",
        help=f"{', '.join(SECTIONS)} (default: all but tuning, which is long)",
    )
    parser.add_argument("--quick", action="store_true", help="shorter runs, with rougher figures")
    parser.add_argument(
        "--only",
        action="append",
        choices=[workload.name for workload in WORKLOADS],
        help="only this workload in collate, loader and tuning; may be repeated",
    )
    parser.add_argument("--chart", metavar="FILE", help="draw the jobs into this image")
    args = parser.parse_intermixed_args()
    if unknown := [name for name in args.sections if name not in SECTIONS]:
        parser.error(f"unknown section {unknown[0]!r}; choose from {', '.join(SECTIONS)}")
    default = ["collate", "loader"] if args.only else [s for s in SECTIONS if s != "tuning"]
    chosen = tuple(each for each in WORKLOADS if not args.only or each.name in args.only)

    start, report = time.monotonic(), Report()
    report.text("# Benchmarks")
    report.machine()
    report.text(
        "Each line ran in a process of its own, and what it delivered was checked. "
        "Batches/s is the median of interleaved rounds. CPU time and memory (PSS) cover the "
        "process and its workers; MB added leaves out the dataset and the library's import."
    )
    try:
        for name in args.sections or default:
            section = importlib.import_module(f".sections.{name}", __package__)
            section.run(report, Options(chosen, args.quick))
    except (DifferentData, Failed) as error:
        sys.exit(f"error: {error}")
    if report.targets:
        report.text("## Targets")
        report.table(["", "target", "measured", "result"], report.targets)
    if args.chart and report.charted:
        chart.draw(report.charted, args.chart)
    report.text(f"The run took {time.monotonic() - start:.0f} s.")


if __name__ == "__main__":
    main()
