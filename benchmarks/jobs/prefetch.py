"""Whether the default look-ahead does as well as one that was tuned by hand."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from ..workloads import Sample
from . import Job, Peer, ours
from ._job import our_loader


def samples(count: int) -> list[Sample]:
    features = np.random.default_rng(0).random((count, 32), np.float32)
    return [{"features": values, "label": row} for row, values in enumerate(features)]


def cheap_batches(folder: Path, **settings: Any) -> Any:

    return our_loader(samples(1000 * 64), 64, shuffle=True, **settings)


def now_and_then_slow(sample: Sample) -> Sample:
    if sample["label"] % 400 == 0:
        time.sleep(0.25)
    return sample


def slow_rows(folder: Path, **settings: Any) -> Any:

    return our_loader(samples(3200), 32, shuffle=True, transform=now_and_then_slow, **settings)


def _against_tuned(name: str, about: str, start: Callable[..., Any], most_rounds: int) -> Job:
    tuned = Peer(
        "itself with prefetch_factor=16", 0.9, ours(start, workers=[2], prefetch_factor=16)
    )
    return Job(name, about, ours(start, workers=[2]), [tuned], most_rounds=most_rounds)


JOBS = [
    _against_tuned("prefetch-cheap", "batches of 64 small rows", cheap_batches, 15),
    _against_tuned("prefetch-slow-rows", "one row in 400 sleeps for 0.25 s", slow_rows, 3),
]
