"""Shuffled batches from a table that is held as columns."""

from ..contenders import batchkit, numpy, tensorflow, torch
from ..race import fastest, race
from ..report import Report
from ..workloads import TABLE
from . import Options

TO_NUMPY = batchkit.loader("batchkit, inline", columns=True)
TO_TORCH = batchkit.loader("batchkit, inline", columns=True, backend="torch")
DEFAULT, SAMPLER = torch.columns("row by row"), torch.columns("BatchSampler")
TAKE, BRACKETS = numpy.columns("take"), numpy.columns("brackets")
CONTENDERS = [
    TO_NUMPY,
    TO_TORCH,
    batchkit.loader("batchkit, 2 workers", columns=True, num_workers=2),
    DEFAULT,
    SAMPLER,
    torch.columns("whole batches"),
    tensorflow.data("gather", 4),
    TAKE,
    BRACKETS,
]


def run(report: Report, options: Options) -> None:
    results = race(TABLE, CONTENDERS, options.pace)
    bare = fastest(results, [TAKE, BRACKETS])
    report.text("## Columns")
    report.text(f"{TABLE.about}. Ratios are to the faster kind of bare numpy indexing.")
    report.results(results, baseline=bare)
    if tensors := fastest(results, [TO_TORCH]):
        for peer, goal, how in ((DEFAULT, 30, "default DataLoader"), (SAMPLER, 10, "BatchSampler")):
            what = f"columns: batchkit / TensorDataset, {how}"
            report.at_least(what, goal, tensors, fastest(results, [peer]))
    report.at_least("columns: batchkit / bare numpy", 0.5, results[0], bare)
