"""What every contender gets: a list of samples, ready in memory, made from a fixed seed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

Sample = dict[str, Any]

SERIES_FIELDS = {
    "past_target": (96,),
    "past_observed": (96,),
    "past_time_feat": (96, 4),
    "future_target": (24,),
    "future_observed": (24,),
    "future_time_feat": (24, 4),
    "static_feat": (2,),
}


@dataclass(frozen=True)
class Workload:
    name: str
    about: str
    make: Callable[[int], Sequence[Sample]]
    batch_size: int
    steps: int

    def dataset(self) -> Sequence[Sample]:
        return self.make(self.batch_size * self.steps)


def images(rows: int) -> list[Sample]:
    # 2,048 images (308 MB) overflow a cache. Beyond that they recur under new labels, so that an
    # epoch is long while a dozen contenders still fit in memory side by side.
    shape = (min(rows, 2048), 3, 224, 224)
    words = np.random.PCG64(0).random_raw(int(np.prod(shape)) // 8)
    pool = list(words.view(np.uint8).reshape(shape))
    return [{"image": pool[row % len(pool)], "label": row} for row in range(rows)]


def series(rows: int) -> list[Sample]:
    rng = np.random.default_rng(0)
    return [
        {name: rng.random(shape, np.float32) for name, shape in SERIES_FIELDS.items()}
        for _ in range(rows)
    ]


def tokens(rows: int) -> list[Sample]:
    rng = np.random.default_rng(0)
    return [{"tokens": rng.integers(1, 50_000, n).tolist()} for n in rng.integers(8, 257, rows)]


def table(rows: int) -> list[Sample]:
    features = np.random.default_rng(0).random((rows, 32), np.float32)
    return [{"features": values, "label": row} for row, values in enumerate(features)]


IMAGE = Workload("image", "64 x uint8 3x224x224 and a label", images, 64, 128)
SERIES = Workload("series", "64 x seven small float32 fields", series, 64, 256)
TOKENS = Workload("tokens", "128 lists of 8 to 256 ints, padded", tokens, 128, 128)
TABLE = Workload("table", "1,024 x 32 float32 and a label", table, 1024, 128)
WORKLOADS = (IMAGE, SERIES, TOKENS, TABLE)
