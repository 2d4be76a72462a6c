"""What it costs that each pass sees the program as it is then."""

import statistics
import tempfile
import time
from collections.abc import Callable, Generator, Iterable
from contextlib import ExitStack, closing
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from ..fresh import Fresh
from ..report import Report
from . import Options

_BATCH, _SHORT, _LONG = 32, 256, 100_000
_PASSES = 5  # In a round.
Rounds = Generator[Any, None, None]


class _Short:
    def __len__(self) -> int:
        return _SHORT

    def __getitem__(self, row: int) -> Any:
        return np.full(16, row, "float32")


def _seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def _check(loader: Iterable[Any]) -> None:
    assert [row for batch in loader for row in batch[:, 0].tolist()] == list(range(_SHORT))


def _short_passes(library: str, anew: bool) -> Rounds:
    from torch.utils.data import DataLoader

    import batchkit as bk

    def make() -> Any:
        if library == "torch":
            return DataLoader(_Short(), _BATCH, num_workers=2)
        return bk.Loader(_Short(), _BATCH, num_workers=2, backend="torch")

    kept = make()
    while True:
        # A loader that is dropped has ended its workers when that returns.
        yield [_seconds(lambda: _check(make() if anew else kept)) for _ in range(_PASSES)]


def _first_batches(case: str) -> Rounds:
    import jax  # noqa: F401

    import batchkit as bk

    rows = [{"label": row % 10, "x": np.full(16, row, "float32")} for row in range(_LONG)]
    with bk.Loader(rows, _BATCH, num_workers=2, backend="numpy") as loader:
        while True:
            if case == "new":
                loader.close()
            rows[0]["label"] += case == "changed"
            yield [_seconds(lambda: next(iter(loader)))]


def _file_passes(persistent: bool) -> Rounds:
    import batchkit as bk

    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "rows.jsonl")).write_text('{"x": 1}\n' * _SHORT)
        pool = bk.Processes(persistent=persistent)
        with bk.Loader(bk.sources.JsonLines(path), _BATCH, num_workers=2, pool=pool) as loader:
            while True:
                yield [_seconds(lambda: list(loader)) for _ in range(10 * _PASSES)]


def _race(
    report: Report, options: Options, what: str, steps: Any, sides: dict[str, tuple[Any, ...]]
) -> list[float]:
    with ExitStack() as stack:
        runs = [stack.enter_context(closing(Fresh(n, steps, *args))) for n, args in sides.items()]
        _, *rounds = [[next(each) for each in runs] for _ in range(2 * options.pace.rounds + 1)]
    times = [statistics.median(one for part in own for one in part) for own in zip(*rounds)]
    report.table([what, "ms"], [(name, f"{1e3 * own:,.1f}") for name, own in zip(sides, times)])
    return times


def run(report: Report, options: Options) -> None:
    report.text("## The start of a pass")
    if find_spec("torch"):
        sides = {
            "torch": ("torch", False),
            "batchkit": ("batchkit", False),
            "batchkit, a new loader for each pass": ("batchkit", True),
        }
        what = "a pass of 8 batches on two forked workers"
        theirs, ours, anew = _race(report, options, what, _short_passes, sides)
        report.ratio("a short pass: batchkit / torch", 1, theirs / ours)
        report.ratio("a short pass of a new loader: batchkit / torch", 1, theirs / anew)
    if find_spec("jax"):
        cases = {"new workers": ("new",), "the same list": ("same",), "a changed one": ("changed",)}
        what = "the first batch of 100,000 rows, with JAX imported"
        _, same, _ = _race(report, options, what, _first_batches, cases)
        what = "the first batch of an unchanged list"
        report.target(what, "<= 500 ms", f"{1e3 * same:.0f} ms", same <= 0.5)
    pools = {"the default": (False,), "persistent=True": (True,)}
    default, kept = _race(report, options, "a pass of 8 batches from a file", _file_passes, pools)
    report.ratio("a pass over a file: the default / persistent workers", 0.9, kept / default)
