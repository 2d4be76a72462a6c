"""What the consumer itself waits for: `next()` when the batch is ready, and the import."""

import compileall
import statistics
import subprocess
import sys
import time
from collections.abc import Generator
from contextlib import ExitStack, closing
from dataclasses import replace
from importlib.util import find_spec
from itertools import islice

from .. import same_data
from ..contenders import batchkit, torch
from ..fresh import Fresh
from ..race import Contender
from ..report import Report
from ..workloads import SERIES, Sample, series
from . import Options

# As long as the slower loader's workers need to have the next batch ready.
_STEP_SECONDS = 0.01
_STEPS = 25
_IMPORTS = {
    "import numpy": "import numpy",
    "import batchkit": "import batchkit",
    "import batchkit, and use a Loader": "import batchkit; next(iter(batchkit.Loader([0])))",
}


def _eight_fields(rows: int) -> list[Sample]:
    return [{**sample, "label": row} for row, sample in enumerate(series(rows))]


WORKLOAD = replace(SERIES, make=_eight_fields, steps=64)


def _waits(contender: Contender) -> Generator[object, None, None]:
    started = contender.start(WORKLOAD.dataset(), WORKLOAD.batch_size, **contender.settings)
    with closing(started) as batches:
        yield same_data.digest(islice(batches, WORKLOAD.steps))
        while True:
            waits = []
            for _ in range(_STEPS):
                # A training step keeps the core awake, which sleeping would not.
                until = time.perf_counter() + _STEP_SECONDS
                while (start := time.perf_counter()) < until:
                    pass
                batch = next(batches)
                waits.append(time.perf_counter() - start)
                del batch
            yield waits


def _next(report: Report, options: Options) -> None:
    contenders = [
        batchkit.loader("batchkit, 2 workers", num_workers=2, backend="torch"),
        replace(torch.processes("default", 2), name="torch, 2 workers, default collate"),
        replace(
            torch.processes("numpy", 2),
            name="torch, 2 workers, numpy collate",
            start=torch.load_then_convert,
        ),
    ]
    if not all(contender.installed() for contender in contenders):
        return
    with ExitStack() as stack:
        runs = [stack.enter_context(closing(Fresh(c.name, _waits, c))) for c in contenders]
        for each in runs:
            same_data.require(each.name, next(each), same_data.expected(WORKLOAD))
        rounds = [[next(each) for each in runs] for _ in range(options.pace.rounds)]
    waits = [statistics.median(wait for part in own for wait in part) for own in zip(*rounds)]
    report.text("The median time in `next()` for a ready torch batch of eight fields:")
    report.table(["", "µs"], [(c.name, f"{1e6 * wait:,.0f}") for c, wait in zip(contenders, waits)])
    for peer, wait in zip(contenders[1:], waits[1:]):
        report.ratio(f"time in next(): {peer.name} / batchkit", 15, wait / waits[0])


def _seconds(code: str) -> float:
    timed = f"from time import perf_counter as now; start = now(); {code}; print(now() - start)"
    return float(subprocess.check_output([sys.executable, "-c", timed]))


def _imports(report: Report, options: Options) -> None:
    # pip has done this for numpy, but does not for an editable install.
    compileall.compile_dir(find_spec("batchkit").submodule_search_locations[0], quiet=1)
    rounds = [
        [_seconds(code) for code in _IMPORTS.values()] for _ in range(3 * options.pace.rounds)
    ]
    times = [statistics.median(own) for own in zip(*rounds)]
    report.table(
        ["in a new interpreter", "ms", "ratio"],
        [
            (name, f"{1e3 * own:.0f}", f"{own / times[0]:.2f}x")
            for name, own in zip(_IMPORTS, times)
        ],
    )
    ratio = times[1] / times[0]
    report.target("import batchkit / import numpy", "<= 1.5x", f"{ratio:.2f}x", ratio <= 1.5)


def run(report: Report, options: Options) -> None:
    report.text("## Latency")
    _next(report, options)
    _imports(report, options)
