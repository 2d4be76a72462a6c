"""Run jobs, if there is a device for them."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path

from ..fresh import Fresh
from ..race import Pace
from ..report import Report
from ._jobs import JOBS
from ._timing import Setting, show


def _devices() -> Iterator[tuple[str | None, bool]]:
    """The name of torch's GPU, and whether JAX has one."""
    import torch

    if not torch.cuda.is_available():
        yield None, False
    try:
        import jax

        has_jax = jax.default_backend() == "gpu"
    except ImportError:
        has_jax = False
    yield torch.cuda.get_device_name(), has_jax


def run(
    report: Report,
    folder: Path,
    names: Sequence[str] = (),
    device: str = "cuda",
    tiny: bool = False,
) -> None:
    has_jax = True
    if device == "cuda":
        with closing(Fresh("The search for a GPU", _devices)) as search:
            name, has_jax = next(search)
        if name is None:
            report.text("torch finds no GPU, so these jobs were not run.")
            return
        report.text(f"The device is one {name}.")
    pace = Pace(1, 0.05, 0) if tiny else Pace(rounds=3, seconds=1.5, warm_up=3)
    for job in JOBS:
        if names and job.name not in names:
            continue
        if has_jax or not job.name.startswith(("jax", "convert")):
            show(report, job, Setting(device, tiny, folder, pace))
        else:
            report.text(f"JAX finds no GPU, so {job.name} was not run.")
