"""That moving in a run, and finding rows in it, take no longer for a longer run."""

import functools
import time
from collections.abc import Callable
from typing import Any

import numpy as np

import batchkit as bk

from ..report import Report
from . import Options

_SIZES = 10**6, 10**11
_PIECES, _BATCH, _WORLD, _ASKED = 1000, 32, 8, 16


class _Rows(bk.sources.Source):
    def __init__(self, count: int) -> None:
        self._count = count

    def __len__(self) -> int:
        return self._count

    def read(self, rows: Any, empty: Any) -> Any:
        return {"row": rows}

    def pieces(self) -> Any:
        return np.full(_PIECES, self._count // _PIECES)


def _calls(count: int) -> dict[str, Callable[[], object]]:
    shard, rows = bk.Shard(0, _WORLD), np.arange(_ASKED) * (count // 2 // _ASKED)
    halves = {"a": _Rows(count // 2), "b": _Rows(count // 2)}
    mix = bk.sources.Mix(halves, {"a": 3, "b": 1}, length=count).then(count // 2, {"a": 1, "b": 1})
    loaders = {
        "shuffled": bk.Loader(_Rows(count), _BATCH, shuffle=True, shard=shard),
        "ByFile": bk.Loader(_Rows(count), _BATCH, shuffle=bk.ByFile(), shard=shard),
        "a Mix": (mixed := bk.Loader(mix, _BATCH, shard=shard)),
    }
    calls: dict[str, Callable[[], object]] = {}
    for name, loader in loaders.items():
        calls[f"skip 2.5 epochs: {name}"] = functools.partial(loader.skip, len(loader) * 5 // 2)
        calls[f"find {_ASKED} rows: {name}"] = functools.partial(loader.find, rows, 3)
    calls[f"find {_ASKED} rows: a Mix's source"] = lambda: mixed.find(mix.find("b", rows, 3), 3)
    calls["used"] = lambda: mix.used(3 * count)
    return calls


def _seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def run(report: Report, options: Options) -> None:
    report.text("## Skipping and finding steps")
    small, large = map(_calls, _SIZES)
    times = {}
    for name in small:
        rounds = range(5 * options.pace.rounds)
        times[name] = np.median([(_seconds(small[name]), _seconds(large[name])) for _ in rounds], 0)
    report.table(
        ["", "ms at 10^6 rows", "ms at 10^11 rows"],
        [(name, *(f"{1e3 * one:.2f}" for one in both)) for name, both in times.items()],
    )
    slowest = min(few / many for few, many in times.values())
    report.ratio("skip, find and used: 10^11 rows / 10^6 rows", 0.5, slowest)
