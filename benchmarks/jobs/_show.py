"""Run jobs, and print their tables."""

from collections.abc import Iterable
from pathlib import Path

from ..race import Pace
from ..report import Report
from ._job import Job, Measurement
from ._race import Timing, race, ratio


def folder_for(job: Job | Measurement, data: Path) -> Path:
    """A folder in `data` that holds the job's files. Those of an earlier run are used again."""
    folder = data / (f"{job.write.__module__}.{job.write.__name__}" if job.write else job.name)
    written = folder.with_name(f"{folder.name}.written")
    folder.mkdir(parents=True, exist_ok=True)
    if job.write and not written.exists():
        job.write(folder)
        written.touch()
    return folder


def show(report: Report, jobs: Iterable[Job | Measurement], data: Path, pace: Pace) -> None:
    for job in jobs:
        report.text(f"### {job.name}: {job.about}")
        if isinstance(job, Measurement):
            job.run(report, folder_for(job, data), pace)
        else:
            _show_race(report, job, race(job, folder_for(job, data), pace))


def _show_race(report: Report, job: Job, groups: list[list[Timing]]) -> None:
    best, *theirs = (max(group, key=lambda each: each.rate, default=None) for group in groups)
    rows = [
        [
            timing.side,
            f"{timing.rate:,.0f}",
            f"{min(timing.rates):,.0f} to {max(timing.rates):,.0f}",
            f"{1e6 * timing.cpu_per_row:,.2f}",
            f"{ratio(best.rates, timing.rates):.2f}x" if best else "",
        ]
        for group in groups
        for timing in group
    ]
    report.table(["", "rows/s", "range", "CPU µs/row", "our best to this"], rows)
    for peer, timing in zip(job.peers, theirs):
        measured = ratio(best.rates, timing.rates) if best and timing else None
        if measured:
            report.charted[job.name, peer.name] = measured
        if peer.goal is not None:
            report.ratio(f"{job.name}: batchkit / {peer.name}", peer.goal, measured)
