"""The same rows of 8 to 256 tokens, shuffled and padded, from three kinds of storage."""

import json
import mmap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from .. import by_hand
from ..workloads import Sample
from . import Job, Peer, Side, ours, torch_loader, torch_sides
from ._job import our_loader

BATCH = 128
ROWS = 100 * BATCH


def write_rows(folder: Path) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    rng = np.random.default_rng(0)
    rows = [rng.integers(1, 50_000, length).tolist() for length in rng.integers(8, 257, ROWS)]
    (folder / "rows.jsonl").write_text("".join(json.dumps({"tokens": row}) + "\n" for row in rows))
    table = pa.table({"tokens": pa.array(rows, pa.list_(pa.int32()))})
    pq.write_table(table, folder / "rows.parquet")
    with pa.ipc.new_stream(folder / "rows.arrow", table.schema) as file:
        file.write_table(table, max_chunksize=1000)  # As Hugging Face writes its own files.


def hugging_face(folder: Path) -> Any:
    import datasets

    return datasets.Dataset.from_file(str(folder / "rows.arrow"))


def our_rows(folder: Path, storage: str, num_workers: int) -> Any:
    import batchkit as bk

    if storage == "datasets":
        source = hugging_face(folder)
    elif storage == "jsonl":
        source = bk.sources.JsonLines(folder / "rows.jsonl")
    else:
        source = bk.sources.Arrow(folder / "rows.parquet")
    padded = {"tokens": bk.Pad(0)}
    return our_loader(source, BATCH, shuffle=True, fields=padded, num_workers=num_workers)


def pad_arrays(samples: list[Sample]) -> by_hand.Arrays:
    rows = [sample["tokens"] for sample in samples]
    return _masked(np.concatenate(rows), np.array(list(map(len, rows))))


def _masked(values: np.ndarray, lengths: np.ndarray) -> by_hand.Arrays:
    mask = np.arange(lengths.max()) < lengths[:, None]
    padded = np.zeros(mask.shape, values.dtype)
    padded[mask] = values
    return {"tokens": padded}


def their_dataset(folder: Path, rows_as: str, num_workers: int) -> Any:
    dataset, collate = hugging_face(folder), by_hand.pad_with_struct
    if rows_as == "numpy":
        dataset, collate = dataset.with_format("numpy"), pad_arrays
    return torch_loader(dataset, BATCH, num_workers, shuffle=True, collate_fn=collate)


class Lines:
    def __init__(self, path: Path) -> None:
        import msgspec

        self.decode = msgspec.json.Decoder().decode
        with path.open("rb") as file:
            self.data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            self.starts = [0, *np.cumsum(list(map(len, file))).tolist()]

    def __len__(self) -> int:
        return len(self.starts) - 1

    def __getitem__(self, row: int) -> Sample:
        return self.decode(self.data[self.starts[row] : self.starts[row + 1]])


def their_lines(folder: Path, num_workers: int) -> Any:
    lines, collate = Lines(folder / "rows.jsonl"), by_hand.pad_with_struct
    return torch_loader(lines, BATCH, num_workers, shuffle=True, collate_fn=collate)


class TakeAndAssign:
    def __init__(self, folder: Path) -> None:
        import pyarrow.parquet as pq

        self.tokens = pq.read_table(folder / "rows.parquet")["tokens"].combine_chunks()
        self.rng = np.random.default_rng(0)

    def __iter__(self) -> Iterator[by_hand.Arrays]:
        for rows in self.rng.permutation(ROWS).reshape(-1, BATCH):
            taken = self.tokens.take(rows)
            yield _masked(taken.values.to_numpy(), np.diff(taken.offsets.to_numpy()))


JOBS = [
    Job(
        "padded-datasets",
        "a Hugging Face Dataset of 8 to 256 tokens a row, shuffled and padded, in batches of 128",
        ours(our_rows, "datasets", storage="datasets"),
        [
            Peer(
                "torch",
                10,
                [
                    *torch_sides(their_dataset, "datasets", rows_as="lists", workers=[2]),
                    *torch_sides(their_dataset, "datasets", rows_as="numpy"),
                ],
            )
        ],
        write_rows,
    ),
    Job(
        "padded-json-lines",
        "the same rows in JSON Lines",
        ours(our_rows, storage="jsonl"),
        [Peer("torch with msgspec", 2, torch_sides(their_lines, "msgspec"))],
        write_rows,
    ),
    Job(
        "padded-parquet",
        "the same rows in Parquet",
        ours(our_rows, "pyarrow", storage="parquet"),
        [Peer("a table in memory", 2, [Side("take and a masked assignment", TakeAndAssign)])],
        write_rows,
    ),
]
