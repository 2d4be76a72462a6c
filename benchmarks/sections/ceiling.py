"""How many batches the loader's own process can take in, however many workers there are.

The workers sleep in place of computing, so that a few cores can stand in for a large machine.
"""

import multiprocessing
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from itertools import islice
from typing import Any

import numpy as np

from ..report import Report
from . import Options

WORKERS = (1, 2, 8, 32)
BATCH = 64
WAIT = 0.002  # Seconds for each batch.


class Waiting:
    """Batches of 64 rows of 256 floats and a label, which take time and hardly any work."""

    values = np.random.default_rng(0).random((BATCH, 256), np.float32)

    def __len__(self) -> int:
        return 10**8

    def read(self, rows: Any, empty: Any = None) -> dict[str, np.ndarray]:
        time.sleep(WAIT)
        return {"x": self.values, "label": np.asarray(rows)}


class ByBatch(Waiting):
    __getitem__ = Waiting.read


def _ours(workers: int) -> Any:
    import batchkit as bk

    class Source(Waiting, bk.sources.Source):
        pass

    return bk.Loader(Source(), BATCH, num_workers=workers, backend="torch")


def _theirs(workers: int) -> Any:
    from torch.utils.data import DataLoader

    warnings.filterwarnings("ignore", "This DataLoader will create")
    batches = (range(start, start + BATCH) for start in range(0, len(Waiting()), BATCH))
    # Arrays of this size travel faster pickled than as tensors in shared memory.
    options = {"collate_fn": dict, "num_workers": workers, "prefetch_factor": 8}
    return DataLoader(ByBatch(), None, sampler=batches, **options)


def _measure(make: Any, workers: int, seconds: float) -> tuple[float, float]:
    """Batches a second, and the CPU seconds of all this process's threads for each."""
    batches = iter(make(workers))
    for step, batch in enumerate(islice(batches, 20 * workers)):
        assert batch["label"][0] == step * BATCH and batch["x"].shape == Waiting.values.shape
    count, start, cpu = 0, time.perf_counter(), time.process_time()
    while time.perf_counter() < start + seconds:
        count += sum(1 for _ in islice(batches, 50))
    return count / (time.perf_counter() - start), (time.process_time() - cpu) / count


def _in_a_process(make: Any, workers: int, seconds: float) -> tuple[float, float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
        return process.submit(_measure, make, workers, seconds).result()


def run(report: Report, options: Options) -> None:
    report.text("## Ceiling")
    report.text(
        f"Workers wait {WAIT * 1000:g} ms for each batch of 64 kB. The loader's process is "
        "saturated at one batch for each stretch of its CPU time."
    )
    rows, seconds = [], 0.5 if options.quick else 2
    for workers in WORKERS:
        row: list[object] = [workers, f"{workers / WAIT:,.0f}"]
        rounds = [
            [_in_a_process(make, workers, seconds) for make in (_ours, _theirs)]
            for _ in range(options.pace.rounds)
        ]
        for rate, cpu in np.median(rounds, axis=0):
            row += [f"{rate:,.0f}", f"{cpu * 1e6:.0f}", f"{1 / cpu:,.0f}"]
        rows.append(row)
    each = ["batches/s", "µs of CPU a batch", "saturates at"]
    header = [f"{name}: {what}" for name in ("batchkit", "torch") for what in each]
    report.table(["workers", "ideal batches/s", *header], rows)
