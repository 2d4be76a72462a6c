"""Every setting that was tried for each peer. The winners are those of the loader section."""

from itertools import product

from ..contenders import grain, spdl, tensorflow, torch
from ..race import Contender, race
from ..report import Report
from ..workloads import Workload
from . import Options


def _settings(workload: Workload) -> list[list[Contender]]:
    # Neither torch's nor Grain's own collate can pad.
    own = [] if workload.name == "tokens" else ["default"]
    collates = [*own, "numpy", "whole batches"]
    transports = ["queue", "segment pool", "ring buffer", "process pool"]
    sources = ["from_generator", "numpy_function", "parallel numpy_function"]
    return [
        [torch.processes(*each) for each in product([*collates, "numpy to tensors"], [2, 8])],
        [grain.processes(collate, 8, True) for collate in collates],
        [grain.processes("whole batches", *each) for each in [(2, True), (2, False), (8, False)]],
        [spdl.processes(*each) for each in product(transports, [2, 8])],
        [torch.inline(collate) for collate in collates],
        [grain.threads(collate, 0, 0) for collate in collates],
        [grain.threads("whole batches", *each) for each in product([1, 2], [2, 8])],
        [spdl.threads(*each) for each in product([1, 2], [2, 8])],
        [tensorflow.data(*each) for each in product(sources, [0, 4])],
    ]


def run(report: Report, options: Options) -> None:
    report.text("## Settings of the peers")
    for workload in options.workloads:
        report.text(f"### {workload.name}: {workload.about}")
        for heat in _settings(workload):
            if results := race(workload, heat, options.pace):
                report.results(results, baseline=max(results, key=lambda result: result.rate))
