"""Pre-training: rows cut from a file of tokens, and tokenising a corpus once."""

import json
import re
import shutil
import statistics
import time
from collections.abc import Generator, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ..fresh import Fresh
from ..race import Pace
from ..report import Report
from ..same_data import DifferentData
from . import Job, Measurement, Peer, Side, ours
from ._job import our_loader

BATCH, LENGTH = 64, 1024
ROWS = 400 * BATCH
WORDS = [f"word{number}" for number in range(20_000)]
IDS = {word: number for number, word in enumerate(WORDS)}


def write_tokens(folder: Path) -> None:
    tokens = np.random.default_rng(0).integers(50_257, size=ROWS * LENGTH + 1, dtype=np.uint16)
    tokens.tofile(folder / "tokens.bin")


def our_tokens(folder: Path, num_workers: int) -> Any:
    import batchkit as bk

    source = bk.sources.Tokens(folder / "tokens.bin", LENGTH, dtype="uint16", shift=True)
    return our_loader(source, BATCH, shuffle=True, num_workers=num_workers)


class ByHand:
    """One gather a batch, by a matrix of indices or from a view of all windows."""

    def __init__(self, folder: Path, by: str) -> None:
        self.tokens = np.asarray(np.memmap(folder / "tokens.bin", np.uint16, "r"))
        self.windows = sliding_window_view(self.tokens, LENGTH + 1) if by == "windows" else None
        self.rng = np.random.default_rng(0)

    def __iter__(self) -> Iterator[dict[str, np.ndarray]]:
        steps = np.arange(LENGTH + 1)
        for starts in self.rng.permutation(ROWS).reshape(-1, BATCH) * LENGTH:
            if self.windows is None:
                rows = self.tokens.take(starts[:, None] + steps)
            else:
                rows = self.windows[starts]
            yield {"input_ids": rows[:, :-1].astype("i8"), "targets": rows[:, 1:].astype("i8")}


def write_corpus(folder: Path) -> None:
    rng = np.random.default_rng(0)
    with open(folder / "corpus.jsonl", "w") as file:
        for length in rng.integers(200, 1800, size=4000):
            text = " ".join(WORDS[word] for word in rng.integers(len(WORDS), size=length))
            print(json.dumps({"text": text}), file=file)


def tokenise(row: dict[str, str]) -> dict[str, list[int]]:
    return {"input_ids": [IDS[word] for word in re.findall(r"\w+", row["text"].lower())]}


def build(folder: Path, workers: int) -> Generator[tuple[float, str], None, None]:
    """The seconds of a build, from nothing to a complete folder, and what it holds."""
    import batchkit as bk

    source, path = bk.sources.JsonLines(folder / "corpus.jsonl"), folder / f"cached-{workers}"
    shutil.rmtree(path, ignore_errors=True)
    start = time.perf_counter()
    cached = bk.sources.Cached(source, tokenise, path=path, num_workers=workers)
    yield time.perf_counter() - start, cached.fingerprint()


def build_cache(report: Report, folder: Path, pace: Pace) -> None:
    rounds: dict[int, list[tuple[float, str]]] = {1: [], 2: []}
    for _ in range(pace.rounds):
        for workers, results in rounds.items():
            with closing(Fresh(f"{workers} workers", build, folder, workers)) as side:
                results.append(next(side))
    if len({content for results in rounds.values() for _, content in results}) > 1:
        raise DifferentData("one worker and two have cached different rows")
    one, two = (statistics.median(seconds for seconds, _ in each) for each in rounds.values())
    report.table(["workers", "seconds"], [[1, f"{one:.2f}"], [2, f"{two:.2f}"]])
    report.ratio("cached-build: two workers / one", 1.7, one / two)


JOBS = [
    Job(
        "tokens",
        "a file of uint16 tokens, shuffled, in batches of 64 x 1,024 with shifted targets",
        ours(our_tokens),
        [
            Peer(
                "numpy by hand",
                1.0,
                [Side("numpy", ByHand, {"by": by}) for by in ("indices", "windows")],
            )
        ],
        write_tokens,
    ),
    Measurement(
        "cached-build",
        "tokenising 4,000 documents into a folder, on one worker and on two",
        build_cache,
        write_corpus,
    ),
]
