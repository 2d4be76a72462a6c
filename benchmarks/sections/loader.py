"""Whole loaders, shuffled, each peer at the settings that won in the tuning section."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from ..contenders import batchkit, grain, numpy, spdl, tensorflow, torch
from ..race import Contender, Result, race
from ..report import Report
from ..workloads import Workload
from . import Options

WORKERS = batchkit.loader("batchkit, 2 workers", num_workers=2)
DEEP = batchkit.loader("batchkit, 2 workers, deep prefetch", num_workers=2, prefetch_factor=16)
INLINE = batchkit.loader("batchkit, inline")

COLUMNS = [
    batchkit.loader("batchkit, inline", columns=True),
    batchkit.loader("batchkit, 2 workers", columns=True, num_workers=2),
    torch.columns("whole batches"),
    torch.columns("row by row"),
    tensorflow.data("gather", 4),
    numpy.columns("take"),
    numpy.columns("brackets"),
]


def _multiprocess_peers(workload: Workload) -> list[Contender]:
    # Fresh shared memory for each array, which torch and Grain use, pays only for large arrays.
    large = workload.name == "image"
    peers = [
        torch.processes("default" if large else "numpy", 8),
        grain.processes("whole batches", 8, shared_memory=large),
        spdl.processes("segment pool", 8),
    ]
    return [*peers, spdl.processes("queue", 8)] if workload.name == "series" else peers


def _as_commonly_used(workload: Workload) -> Contender:
    """Not torch's best, but what most people have: tensors made in the workers."""
    stock = torch.processes("numpy to tensors" if workload.name == "tokens" else "default", 2)
    return replace(stock, name="torch, 2 workers, untuned")


def _in_process_peers(workload: Workload) -> list[Contender]:
    # Threads help only where the copy, which lets go of the GIL, is most of the work.
    large = workload.name == "image"
    return [
        torch.inline("whole batches"),
        grain.threads("whole batches", 2, 8) if large else grain.threads("whole batches", 0, 0),
        spdl.threads(2 if large else 1, 8),
        tensorflow.data("parallel numpy_function", 0)
        if large
        else tensorflow.data("numpy_function", 4),
        numpy.loop(),
    ]


def _fastest(results: Iterable[Result], among: Sequence[Contender]) -> Result | None:
    chosen = [result for result in results if result.contender in among]
    return max(chosen, key=lambda result: result.rate, default=None)


def run(report: Report, options: Options) -> None:
    report.text("## Loaders")
    report.text(
        "Every loader shuffles the same list of samples and delivers batches in order, and the "
        "consumer reads from each page. Ratios are to the fastest peer with two worker processes. "
        '"Whole batches" means that the peer calls one hand-written function for each batch.'
    )
    for workload in options.workloads:
        peers = [*_multiprocess_peers(workload), _as_commonly_used(workload)]
        contenders = [WORKERS, DEEP, INLINE, *peers, *_in_process_peers(workload)]
        results = race(workload, contenders, options.pace)
        workers, deep, *_ = results
        rival = _fastest(results, peers)
        report.text(f"### {workload.name}: {workload.about}")
        report.results(results, baseline=rival or workers)
        if workload.name == "table":
            results = race(workload, COLUMNS, options.pace)
            report.text("### table, held as columns (ratios to bare numpy)")
            report.results(results, baseline=results[-2])
        else:
            for ours in (workers, deep):
                what = f"load {workload.name}: {ours.contender.name} / fastest multiprocess peer"
                report.at_least(what, 5, ours, rival)
