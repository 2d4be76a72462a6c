"""What every contender gets: a list of samples, ready in memory, made from a fixed seed."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from .fresh import Failed

Sample = dict[str, Any]

LEAST_CHARACTERS = 20_000  # A batch of RETRO samples.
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


def made_up_text(length: int = 1_100_000) -> str:
    """Words of random syllables, as unevenly used as real ones."""
    rng = np.random.default_rng(0)
    syllables = [first + vowel for first in "bcdfghklmnprstvw" for vowel in "aeiou"]
    words = ["".join(rng.choice(syllables, rng.integers(1, 4))) for _ in range(10_000)]
    shares = 1 / np.arange(3, len(words) + 3)
    drawn = rng.choice(words, length // 3, p=shares / shares.sum())
    gaps = rng.choice([" ", ", ", ".\n"], len(drawn), p=[0.8, 0.1, 0.1])
    return "".join(np.char.add(drawn, gaps))[:length]


def named_text() -> tuple[str, str]:
    """The UTF-8 file that BATCHKIT_BENCH_TEXT names, or else a made-up text, after its name."""
    path = os.environ.get("BATCHKIT_BENCH_TEXT")
    if not path:
        return "a made-up text", made_up_text()
    try:
        text = Path(path).read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise Failed(f"BATCHKIT_BENCH_TEXT must name a UTF-8 text: {path}: {error}") from error
    if len(text) < LEAST_CHARACTERS:
        raise Failed(f"{path} has {len(text):,} characters; {LEAST_CHARACTERS:,} are needed")
    return Path(path).name, text


IMAGE = Workload("image", "64 x uint8 3x224x224 and a label", images, 64, 128)
SERIES = Workload("series", "64 x seven small float32 fields", series, 64, 256)
TOKENS = Workload("tokens", "128 lists of 8 to 256 ints, padded", tokens, 128, 128)
TABLE = Workload("table", "1,024 x 32 float32 and a label", table, 1024, 128)
WORKLOADS = (IMAGE, SERIES, TOKENS, TABLE)
