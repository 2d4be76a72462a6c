"""Whole loaders, shuffled, each peer at the settings that won in the tuning section."""

from dataclasses import replace

from ..contenders import batchkit, grain, numpy, spdl, tensorflow, torch
from ..race import Contender, fastest, race
from ..report import Report
from ..workloads import Workload
from . import Options

WORKERS = batchkit.loader("batchkit, 2 workers", num_workers=2)
DEEP = batchkit.loader("batchkit, 2 workers, deep prefetch", num_workers=2, prefetch_factor=16)
INLINE = batchkit.loader("batchkit, inline")
THREADS = batchkit.loader("batchkit, 2 threads", num_workers=2, threads=True)

# How far batchkit's best setting is to lie ahead of any peer's best.
LEADS = {"image": 1.1, "series": 1.3, "tokens": 2.5}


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
    ]


def run(report: Report, options: Options) -> None:
    report.text("## Loaders")
    report.text(
        "Every loader shuffles the same list of samples and delivers batches in order, and the "
        "consumer reads from each page. Ratios are to the fastest peer with two worker processes. "
        '"Whole batches" means that the peer calls one hand-written function for each batch.'
    )
    for workload in options.workloads:
        ours = [WORKERS, DEEP, INLINE, *([THREADS] if workload.name == "image" else [])]
        peers = [*_multiprocess_peers(workload), _as_commonly_used(workload)]
        all_peers = [*peers, *_in_process_peers(workload)]
        results = race(workload, [*ours, *all_peers, numpy.loop()], options.pace)
        rival, best = fastest(results, peers), fastest(results, ours)
        report.text(f"### {workload.name}: {workload.about}")
        report.results(results, baseline=rival or results[0])
        if workload.name in LEADS:
            two = fastest(results, [WORKERS, DEEP])
            what = f"load {workload.name}: "
            report.at_least(what + "2 workers / fastest multiprocess peer", 8, two, rival)
            lead = LEADS[workload.name]
            report.at_least(
                what + "best / any peer's best", lead, best, fastest(results, all_peers)
            )
