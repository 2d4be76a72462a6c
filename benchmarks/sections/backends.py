"""Images through two workers, into each framework, and beside the least that they can cost."""

from dataclasses import replace

import numpy as np

from ..contenders import batchkit, numpy
from ..race import fastest, race
from ..report import Report
from ..workloads import IMAGE, Sample, images
from . import Options

LOADERS = {
    name: batchkit.loader("batchkit, 2 workers", num_workers=2, backend=name)
    for name in ("numpy", "torch", "tensorflow", "jax")
}


def _images(rows: int) -> list[Sample]:
    # JAX would narrow an int64 label, and so fail the check that all deliver the same data.
    return [{**sample, "label": np.int32(sample["label"])} for sample in images(rows)]


def run(report: Report, options: Options) -> None:
    workload = replace(IMAGE, make=_images, steps=64)
    results = race(workload, [numpy.memcpy(), *LOADERS.values()], options.pace)
    ours = {name: fastest(results, [loader]) for name, loader in LOADERS.items()}
    report.text("## Backends")
    report.text(f"{IMAGE.about}. Ratios are to one memcpy of a batch that is not in cache.")
    report.results(results, baseline=results[0])
    report.at_least("image: 2 workers / memcpy", 0.8, ours["numpy"], results[0])
    for name in ("tensorflow", "jax"):
        if ours[name]:
            report.at_least(f"image: {name} output / torch output", 0.8, ours[name], ours["torch"])
