"""The jobs of `benchmarks/gpu`, which take some minutes where there is a GPU."""

from pathlib import Path

from ..race import Pace
from ..report import Report
from . import Measurement


def on_a_gpu(report: Report, folder: Path, pace: Pace) -> None:
    from ..gpu._run import run

    run(report, folder)


JOBS = [Measurement("gpu", "keeping a GPU fed", on_a_gpu)]
