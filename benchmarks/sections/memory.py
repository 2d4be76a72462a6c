"""Whether a long run leaks memory or descriptors."""

from collections.abc import Generator
from contextlib import closing
from itertools import islice

from ..contenders import batchkit
from ..fresh import Fresh
from ..race import touch
from ..report import Report
from ..usage import Tree
from ..workloads import SERIES
from . import Options

CHECKPOINTS = 5

# Over the 80,000 batches after the first checkpoint, a leak of 25 bytes each exceeds this.
FLAT_MEGABYTES = 2


def _watch(total: int) -> Generator[tuple[int, float, int], None, None]:
    stride = total // CHECKPOINTS
    with closing(batchkit.load(SERIES.dataset(), SERIES.batch_size, num_workers=2)) as batches:
        for done in range(stride, total + 1, stride):
            for batch in islice(batches, stride):
                touch(batch)
            tree = Tree()
            yield done, tree.megabytes(), tree.descriptors()


def run(report: Report, options: Options) -> None:
    total = 10_000 if options.quick else 100_000
    with closing(Fresh("the long run", _watch, total)) as watch:
        marks = [next(watch) for _ in range(CHECKPOINTS)]
    report.text("## Memory over a long run")
    report.text("The series workload with two workers: all processes, the dataset included.")
    report.table(["batches", "MB", "descriptors"], [(f"{n:,}", f"{m:.1f}", d) for n, m, d in marks])
    _, megabytes, descriptors = zip(*marks)
    growth, opened = max(megabytes) - megabytes[0], max(descriptors) - descriptors[0]
    what = f"over {total:,} batches"
    flat = growth < FLAT_MEGABYTES
    report.target(f"memory {what}", f"< +{FLAT_MEGABYTES} MB", f"{growth:+.1f} MB", flat)
    report.target(f"descriptors {what}", "+0", f"{opened:+}", opened == 0)
