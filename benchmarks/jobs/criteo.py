"""A table of Criteo's shape: 13 counts with nulls, and 26 strings that are hashed to buckets.

Every side shuffles the whole table. batchkit hashes a row group once, in the first epoch, which is
not timed. Two peers fill and hash each batch, and the third does so once for the whole table.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from . import Job, Peer, Side, ours, torch_loader, torch_sides
from ._job import our_loader
from ._rows import digest, fields

BATCH = 4096
ROWS = 50 * BATCH
BUCKETS = 1_000_000
COUNTS = [f"I{number}" for number in range(1, 14)]
STRINGS = [f"C{number}" for number in range(1, 27)]


def write_clicks(folder: Path) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    rng = np.random.default_rng(0)
    words = pa.array([f"{word:08x}" for word in rng.integers(2**32, size=100_000).tolist()])
    columns = {"label": pa.array(rng.integers(2, size=ROWS, dtype=np.int32))}
    for name in COUNTS:
        counts = rng.geometric(0.01, ROWS).astype(np.int32)
        columns[name] = pa.array(counts, mask=rng.random(ROWS) < rng.choice([0.01, 0.05, 0.4]))
    for name in STRINGS:
        codes = rng.zipf(1.2, ROWS) % rng.choice([10, 1000, len(words)])
        is_null = rng.random(ROWS) < rng.choice([0, 0.03, 0.4])
        columns[name] = words.take(pa.array(codes, mask=is_null))
    pq.write_table(pa.table(columns), folder / "clicks.parquet", row_group_size=ROWS // 2)


def our_clicks(folder: Path, num_workers: int) -> Any:
    import batchkit as bk

    source = bk.sources.Arrow(folder / "clicks.parquet")
    rules = {"I*": bk.Stack("float32", missing=0), "C*": bk.Hash(BUCKETS)}
    return our_loader(
        source, BATCH, shuffle=True, fields=rules, backend="torch", num_workers=num_workers
    )


class Shuffled:
    def __init__(self) -> None:
        self.rng = np.random.default_rng(0)

    def __iter__(self) -> Iterator[np.ndarray]:
        return iter(self.rng.permutation(ROWS).reshape(-1, BATCH))


def prepared(frame: Any) -> Any:
    import polars as pl

    strings = pl.col(STRINGS)
    return frame.select(
        "label",
        pl.col(COUNTS).fill_null(0).cast(pl.Float32),
        ((strings.hash() % (BUCKETS - 1) + 1) * strings.is_not_null()).cast(pl.Int64),
    )


class WithPolars:
    def __init__(self, folder: Path) -> None:
        self.path, self.frame = folder / "clicks.parquet", None

    def __getitem__(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        import polars as pl

        if self.frame is None:  # In the worker, since polars' threads do not survive a fork.
            self.frame = pl.read_parquet(self.path).rechunk()
        return {
            column.name: column.to_numpy(writable=True) for column in prepared(self.frame[rows])
        }


class HashedOnce:
    """Matrices in memory, in which a row's values lie side by side and so cost few cache misses."""

    def __init__(self, folder: Path) -> None:
        self.path, self.matrices = folder / "clicks.parquet", None

    def __getitem__(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        import polars as pl

        if self.matrices is None:
            frame = prepared(pl.read_parquet(self.path))
            parts = (
                frame.select("label"),
                frame.select(COUNTS),
                frame.select(STRINGS).cast(pl.Int32),
            )
            self.matrices = [part.to_numpy(order="c") for part in parts]
        labels, counts, buckets = (matrix.take(rows, 0).T for matrix in self.matrices)
        columns = *labels, *counts.copy(), *buckets.astype(np.int64, order="C")
        return dict(zip(["label", *COUNTS, *STRINGS], columns))


class WithArrow:
    """pyarrow has no hash of its own. Criteo's strings are 8 bytes long, so numpy can mix them."""

    def __init__(self, folder: Path) -> None:
        import pyarrow.parquet as pq

        self.table = pq.read_table(folder / "clicks.parquet").combine_chunks().to_batches()[0]

    def __getitem__(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        taken = self.table.take(rows)
        batch = {"label": taken["label"].to_numpy().copy()}
        for name in COUNTS:
            batch[name] = taken[name].fill_null(0).to_numpy().astype(np.float32)
        for name in STRINGS:
            column, buckets = taken[name], np.zeros(len(rows), np.int64)
            words = np.frombuffer(column.buffers()[2], np.uint64, len(rows) - column.null_count)
            mixed = (words * np.uint64(0x9E3779B97F4A7C15) >> 20) % (BUCKETS - 1) + 1
            buckets[column.is_valid().to_numpy(zero_copy_only=False)] = mixed
            batch[name] = buckets
        return batch


def with_polars(folder: Path, num_workers: int) -> Any:
    return torch_loader(WithPolars(folder), None, num_workers, sampler=Shuffled())


def hashed_once(folder: Path, num_workers: int) -> Any:
    return torch_loader(HashedOnce(folder), None, num_workers, sampler=Shuffled())


def with_arrow(folder: Path, num_workers: int) -> Any:
    return torch_loader(WithArrow(folder), None, num_workers, sampler=Shuffled())


def same_but_for_the_hash(batches: Iterable[Any]) -> str:
    """Each side has its own hash, so of a string's bucket only what kind it is can be compared."""
    return digest(
        {
            name: np.digitize(column, [0, 1, BUCKETS]) if name in STRINGS else column
            for name, column in fields(batch).items()
        }
        for batch in batches
    )


def by_hand(start: Any, library: str, name: str = "") -> list[Side]:
    return [
        replace(side, name=f"{name or library} in torch") for side in torch_sides(start, library)
    ]


JOBS = [
    Job(
        "criteo",
        "13 integers with nulls and 26 hashed strings from Parquet, shuffled, in batches of 4,096",
        ours(our_clicks, "pyarrow", "torch"),
        [
            Peer("polars by hand", 2, by_hand(with_polars, "polars")),
            Peer("pyarrow by hand", 2, by_hand(with_arrow, "pyarrow")),
            Peer("hashed once into numpy", None, by_hand(hashed_once, "polars", "hashed once")),
        ],
        write_clicks,
        same_but_for_the_hash,
        most_rounds=5,
    )
]
