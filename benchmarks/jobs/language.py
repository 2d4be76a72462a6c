"""Pre-training: rows cut from tokens, packed rows, and tokenising a corpus once."""

import functools
import itertools
import json
import re
import shutil
import statistics
import time
from collections.abc import Callable, Generator, Iterator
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
from ._rows import consume, digest

TOKENS = 400 * 64 * 1024
MOST_BATCHES = 2000
PACKED_LENGTH = 2048
WORDS = [f"word{number}" for number in range(20_000)]
IDS = {word: number for number, word in enumerate(WORDS)}


def write_tokens(folder: Path) -> None:
    tokens = np.random.default_rng(0).integers(50_257, size=TOKENS + 1, dtype=np.uint16)
    tokens.tofile(folder / "tokens.bin")


def our_tokens(folder: Path, num_workers: int) -> Any:
    import batchkit as bk

    source = bk.sources.Tokens(folder / "tokens.bin", 1024, dtype="uint16", shift=True)
    return our_loader(source, 64, shuffle=True, num_workers=num_workers)


def file_by_hand(folder: Path, by: str) -> "ByHand":
    return ByHand(np.asarray(np.memmap(folder / "tokens.bin", np.uint16, "r")), 64, 1024, by)


class ByHand:
    """One gather a batch, by a matrix of indices or from a view of all windows."""

    def __init__(self, tokens: np.ndarray, batch: int, length: int, by: str = "windows") -> None:
        self.tokens, self.batch, self.length = tokens, batch, length
        self.windows = sliding_window_view(tokens, length + 1) if by == "windows" else None
        self.rng = np.random.default_rng(0)

    def __iter__(self) -> Iterator[dict[str, np.ndarray]]:
        steps, count = np.arange(self.length + 1), len(self.tokens) // self.length
        for starts in self.rng.permutation(count).reshape(-1, self.batch) * self.length:
            if self.windows is None:
                rows = self.tokens.take(starts[:, None] + steps)
            else:
                rows = self.windows[starts]
            yield {"input_ids": rows[:, :-1].astype("i8"), "targets": rows[:, 1:].astype("i8")}


def speedup(peer: Callable[[], object], own: Callable[[], object], pace: Pace) -> float:
    """By the median processor time of a few alternating calls."""

    def seconds(call: Callable[[], object]) -> float:
        start = time.process_time()
        call()
        return time.process_time() - start

    rounds = [(seconds(peer), seconds(own)) for _ in range(min(pace.rounds, 5))]
    theirs, mine = map(statistics.median, zip(*rounds))
    return theirs / mine


def epochs_speedup(peer: Any, own: Any, pace: Pace) -> float:
    if digest(peer) != digest(own):
        raise DifferentData("numpy and batchkit give different rows")
    return speedup(lambda: sum(map(consume, peer)), lambda: sum(map(consume, own)), pace)


def shifted_shapes(report: Report, folder: Path, pace: Pace) -> None:
    import batchkit as bk

    tokens = np.fromfile(folder / "tokens.bin", np.uint16, (1 << 23) + 1)
    for length, batch in itertools.product((128, 2048), (1, 32, 4096)):
        some = tokens[: MOST_BATCHES * batch * length + 1]
        loader = bk.Loader(bk.sources.Tokens(some, length, shift=True), batch, shuffle=True)
        ratio = epochs_speedup(ByHand(some, batch, length), loader, pace)
        report.ratio(f"tokens-shapes: {batch} x {length} / sliding window", 1.0, ratio)


def documents(count: int, mean: int) -> Any:
    """A table in chunks of 1,000 rows, as Hugging Face's `map` writes them."""
    import pyarrow as pa

    rng = np.random.default_rng(0)
    offsets = np.append(0, rng.integers(1, 2 * mean, size=count).cumsum()).astype(np.int32)
    ids = pa.ListArray.from_arrays(offsets, rng.integers(50_257, size=offsets[-1], dtype=np.int32))
    return pa.Table.from_batches(pa.table({"ids": ids, "text": ["text"] * count}).to_batches(1000))


def ends_by_hand(table: Any, order: np.ndarray | None) -> np.ndarray:
    import pyarrow.compute as pc

    lengths = pc.list_value_length(table["ids"]).to_numpy()
    return np.cumsum(lengths if order is None else lengths[order], dtype=np.int64)


def make_tokens(report: Report, folder: Path, pace: Pace) -> None:
    import datasets

    import batchkit as bk

    table = documents(1_000_000, 10)
    whole, dataset = table.combine_chunks(), datasets.Dataset(table, fingerprint="documents")
    order = np.random.default_rng(0).permutation(len(table))
    kept = np.flatnonzero(order % 2)
    for name, (source, stored, rows) in {
        "a table": (whole, whole, None),
        "a table in chunks": (table, table, None),
        "a slice of those": (table.slice(500), table.slice(500), None),
        "a Dataset": (dataset, table, None),
        "a shuffled Dataset": (dataset.select(order), table, order),
        "a filtered Dataset": (dataset.select(kept), table, kept),
    }.items():
        peer = functools.partial(ends_by_hand, stored, rows)
        own = functools.partial(bk.sources.Tokens, source, 1, field="ids")
        if len(own()) != peer()[-1]:
            raise DifferentData(f"Tokens has miscounted {name}")
        report.ratio(f"tokens-make: {name} / reading its offsets", 0.2, speedup(peer, own, pace))


class PackedByHand:
    """Three assignments for each document, by a plan that is given."""

    def __init__(self, sequences: list[np.ndarray], plan: list[list[int]], batch: int) -> None:
        self.sequences, self.plan, self.batch = sequences, plan, batch
        self.rng = np.random.default_rng(0)

    def __iter__(self) -> Iterator[dict[str, np.ndarray]]:
        order, steps = self.rng.permutation(len(self.plan)).tolist(), np.arange(PACKED_LENGTH)
        for first in range(0, len(order), self.batch):
            rows = order[first : first + self.batch]
            ids = np.zeros((len(rows), PACKED_LENGTH), np.int32)
            segments, positions = np.zeros((2, *ids.shape), np.int64)
            for at, row in enumerate(rows):
                start = 0
                for segment, number in enumerate(self.plan[row], 1):
                    sequence = self.sequences[number]
                    stop = start + len(sequence)
                    ids[at, start:stop] = sequence
                    segments[at, start:stop] = segment
                    positions[at, start:stop] = steps[: stop - start]
                    start = stop
            yield {"ids": ids, "segment_ids": segments, "positions": positions}


def read_packed(report: Report, folder: Path, pace: Pace) -> None:
    import batchkit as bk

    table = documents(20_000, 200)
    sequences = list(table["ids"].to_numpy())
    for name, source in {"a list": [{"ids": ids} for ids in sequences], "a table": table}.items():
        packed = bk.text.Packed(source, PACKED_LENGTH, field="ids")
        plan = [rows.tolist() for rows in packed.locate(range(len(packed)))]
        for batch in 1, 32, 1024:
            loader = bk.Loader(packed, batch, shuffle=True)
            ratio = epochs_speedup(PackedByHand(sequences, plan, batch), loader, pace)
            report.ratio(f"packed: {batch} rows of {name} / a numpy loop", 1.0, ratio)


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
                [Side("numpy", file_by_hand, {"by": by}) for by in ("indices", "windows")],
            )
        ],
        write_tokens,
    ),
    Measurement(
        "tokens-shapes",
        "shuffled rows with shifted targets, short and long, in batches of 1, 32 and 4,096",
        shifted_shapes,
        write_tokens,
    ),
    Measurement("tokens-make", "making Tokens of a million documents in Arrow", make_tokens),
    Measurement("packed", "packed rows of 2,048 tokens, from documents of about 200", read_packed),
    Measurement(
        "cached-build",
        "tokenising 4,000 documents into a folder, on one worker and on two",
        build_cache,
        write_corpus,
    ),
]
