"""Run some of the jobs alone, to tune them."""

import argparse
import cProfile
import pstats
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from ..fresh import Failed
from ..report import Report
from ..same_data import DifferentData
from . import Job, by_file
from ._race import epochs, pace_of_jobs
from ._show import folder_for, show


def with_workers(job: Job, count: int) -> Job:
    def kept(sides):
        return [side for side in sides if side.settings.get("num_workers", count) == count]

    peers = [replace(peer, sides=kept(peer.sides)) for peer in job.peers]
    return replace(job, ours=kept(job.ours), peers=peers)


def profile(job: Job, data: Path) -> None:
    for side in job.ours:
        loader = side.start(folder_for(job, data), **side.settings)
        epochs(loader, 0)
        with cProfile.Profile() as profiler:
            rows, *_ = epochs(loader, 1)
        print(f"{job.name}: {side}: {rows:,} rows")
        pstats.Stats(profiler).sort_stats("tottime").print_stats(20)


def main() -> None:
    files = by_file()
    named = {**files, **{job.name: [job] for jobs in files.values() for job in jobs}}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.jobs", description=__doc__)
    parser.add_argument("names", nargs="+", choices=named, help="jobs, or whole files of them")
    parser.add_argument("--quick", action="store_true", help="shorter runs, with rougher figures")
    parser.add_argument("--workers", type=int, help="only the sides with this many workers")
    parser.add_argument("--ours", action="store_true", help="leave the peers out")
    parser.add_argument("--profile", action="store_true", help="profile our sides' own process")
    parser.add_argument("--data", type=Path, help="keep the jobs' files in this folder, for reuse")
    args = parser.parse_args()

    report = Report()
    with tempfile.TemporaryDirectory() as temporary:
        data = (args.data or Path(temporary)).resolve()
        for job in (job for name in args.names for job in named[name]):
            if isinstance(job, Job):
                job = replace(job, peers=[]) if args.ours else job
                job = job if args.workers is None else with_workers(job, args.workers)
                if args.profile:
                    profile(job, data)
                    continue
            try:
                show(report, [job], data, pace_of_jobs(args.quick))
            except (DifferentData, Failed) as error:
                sys.exit(f"error: {error}")
    if report.targets:
        report.table(["", "target", "measured", "result"], report.targets)


if __name__ == "__main__":
    main()
