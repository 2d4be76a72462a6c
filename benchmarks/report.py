"""Markdown tables, and the tally of targets."""

import os
import platform
from collections.abc import Iterable, Sequence
from importlib import metadata
from pathlib import Path

import psutil

from .race import Result

LIBRARIES = (
    "batchkit", "numpy", "torch", "tensorflow", "tensorflow-cpu", "jax", "grain", "spdl", "gluonts",
    "pyarrow", "msgpack", "faiss-cpu",
)  # fmt: skip


class Report:
    def __init__(self) -> None:
        self.targets: list[tuple[str, str, str, str]] = []
        self.charted: dict[tuple[str, str], float] = {}  # For a job and a peer, the ratio.

    def text(self, text: str) -> None:
        print(text, end="\n\n", flush=True)

    def table(self, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
        cells = [list(header), *([str(cell) for cell in row] for row in rows)]
        widths = [max(map(len, column)) for column in zip(*cells)]
        cells.insert(1, ["-" * width for width in widths])
        self.text("\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in cells))

    def results(self, results: Sequence[Result], baseline: Result) -> None:
        header = ["", "settings", "batches/s", "range", "ratio", "CPU s/1,000 batches", "MB added"]
        rows = [
            [
                result.contender.name,
                ", ".join(f"{name}={value}" for name, value in result.contender.settings.items()),
                f"{result.rate:,.0f}",
                f"{min(result.rates):,.0f} to {max(result.rates):,.0f}",
                f"{result.rate / baseline.rate:.2f}x",
                f"{1000 * result.cpu_per_batch:.3f}",
                round(result.megabytes),
            ]
            for result in results
        ]
        self.table(header, rows)

    def target(self, what: str, goal: str, measured: str, met: bool) -> None:
        self.targets.append((what, goal, measured, "met" if met else "MISSED"))

    def at_least(self, what: str, goal: float, ours: Result, theirs: Result | None) -> None:
        self.ratio(what, goal, None if theirs is None else ours.rate / theirs.rate)

    def ratio(self, what: str, goal: float, ratio: float | None) -> None:
        """A ratio that is to reach ``goal``. None stands for a peer that is not installed."""
        if ratio is None:
            self.targets.append((what, f">= {goal:g}x", "", "peer not installed"))
        else:
            self.target(what, f">= {goal:g}x", f"{ratio:.2f}x", ratio >= goal)

    def machine(self) -> None:
        memory = psutil.virtual_memory().total / 1e9
        self.text(f"{_processor()}, {cores()} cores, {memory:.0f} GB, {platform.platform()}")
        versions = {each.name.lower().replace("_", "-"): each for each in metadata.distributions()}
        found = [f"{name} {versions[name].version}" for name in LIBRARIES if name in versions]
        self.text(", ".join([f"Python {platform.python_version()}", *found]))


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    for line in info.read_text().splitlines() if info.exists() else []:
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
