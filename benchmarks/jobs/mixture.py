"""Pre-training on a mixture of token files."""

import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from ..race import Pace
from ..report import Report
from . import Job, Measurement, Peer, Side, ours, torch_loader
from ._job import our_loader

LENGTH, FILES, ROWS_IN_A_FILE = 2048, 1000, 16
ROWS = 8192  # Of an epoch.


def write(folder: Path) -> None:
    rng = np.random.default_rng(0)
    for number in range(FILES):
        rows = ROWS_IN_A_FILE * (32 if number < 30 else 1)
        rng.integers(50_257, size=rows * LENGTH, dtype=np.uint16).tofile(folder / f"{number}.bin")


def weights(count: int) -> np.ndarray:
    return 1 / np.arange(1, count + 1) ** 0.5


def mapped(folder: Path, count: int) -> list[np.ndarray]:
    files = (np.memmap(folder / f"{number}.bin", np.uint16, "r") for number in range(count))
    return [np.asarray(tokens).reshape(-1, LENGTH) for tokens in files]


def our_mix(
    folder: Path, sources: int, batch: int, num_workers: int, backend: str, shift: bool = False
) -> Any:
    from batchkit.sources import Mix, Tokens

    options = {"dtype": "uint16", "shift": shift}
    parts = [Tokens(folder / f"{number}.bin", LENGTH, **options) for number in range(sources)]
    mix = Mix(parts, weights(sources), length=ROWS)
    return our_loader(mix, batch, num_workers=num_workers, backend=backend)


class Bare:
    """It draws each row's source and place beforehand, so rows repeat and nothing can resume."""

    def __init__(self, folder: Path, sources: int, batch: int) -> None:
        self.arrays, self.batch = mapped(folder, sources), batch
        self.shares = weights(sources) / weights(sources).sum()
        self.lengths = np.array([len(rows) for rows in self.arrays])
        self.rng = np.random.default_rng(0)

    def __iter__(self) -> Iterator[dict[str, np.ndarray]]:
        sources = self.rng.choice(len(self.arrays), (ROWS // self.batch, self.batch), p=self.shares)
        for numbers, rows in zip(
            sources.tolist(), self.rng.integers(self.lengths[sources]).tolist()
        ):
            tokens = np.empty((self.batch, LENGTH), np.int64)
            for at, (number, row) in enumerate(zip(numbers, rows)):
                tokens[at] = self.arrays[number][row]
            yield {"input_ids": tokens}


class Rows:
    """The least that a row can cost: no documents, targets, masks or positions."""

    index_split = SimpleNamespace(name="train")

    def __init__(self, rows: np.ndarray, number: int) -> None:
        import torch

        self.rows, self.unique_identifiers, self.tensor = rows, {"file": number}, torch.from_numpy
        self.order = np.random.default_rng(number).permutation(ROWS) % len(rows)

    def __len__(self) -> int:
        return ROWS

    def __getitem__(self, row: int) -> dict[str, Any]:
        return {"input_ids": self.tensor(self.rows[self.order[row]].astype(np.int64))}


def blended(folder: Path, sources: int, batch: int) -> Any:
    from megatron.core.datasets.blended_dataset import BlendedDataset

    parts = [Rows(rows, number) for number, rows in enumerate(mapped(folder, sources))]
    config = SimpleNamespace(path_to_cache=None, defer_npy_index_mmap=False)
    return torch_loader(BlendedDataset(parts, weights(sources).tolist(), ROWS, config), batch, 0)


def megatron(folder: Path, sources: int, batch: int) -> Any:
    """BlendedDataset over GPTDatasets, with every option off that costs time."""
    import torch
    from megatron.core.datasets.blended_dataset import BlendedDataset
    from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
    from megatron.core.datasets.indexed_dataset import IndexedDataset, IndexedDatasetBuilder
    from megatron.core.datasets.utils import Split

    (own := folder / f"megatron-{batch}").mkdir(exist_ok=True)
    config = GPTDatasetConfig(
        random_seed=0,
        sequence_length=LENGTH,
        tokenizer=SimpleNamespace(vocab_size=50_257, eod=0, pad=-1, unique_identifiers="none"),
        reset_position_ids=False,
        reset_attention_mask=False,
        eod_mask_loss=False,
        create_attention_mask=False,
    )
    parts = []
    for number, rows in enumerate(mapped(folder, sources)):
        path = str(own / str(number))
        builder = IndexedDatasetBuilder(f"{path}.bin", np.uint16)
        builder.add_document(torch.from_numpy(rows.astype(np.int64).ravel()), [rows.size])
        builder.finalize(f"{path}.idx")
        documents = np.zeros(1, np.int32)
        parts.append(GPTDataset(IndexedDataset(path), path, documents, ROWS, Split.train, config))
    return torch_loader(BlendedDataset(parts, weights(sources).tolist(), ROWS, config), batch, 0)


def shapes(batches: Any) -> object:
    """The sides draw different rows, so only their number and form can be compared."""
    return [
        tuple(batch["input_ids" if "input_ids" in batch else "tokens"].shape) for batch in batches
    ]


def against_a_bare_loop(sources: int, goal: float) -> Job:
    settings = {"sources": sources, "batch": 8}
    return Job(
        f"mix-{sources}",
        f"a Mix of {sources:,} token files, in batches of 8 x 2,048 without workers",
        ours(our_mix, workers=[0], backend="numpy", **settings),
        [Peer("a bare loop that keeps no order", goal, [Side("numpy", Bare, settings)])],
        write,
        shapes,
    )


def against_megatron(batch: int) -> Job:
    settings = {"sources": 30, "batch": batch}
    needs = ("torch", "megatron.core.datasets.blended_dataset")
    return Job(
        f"mix-batch-{batch}",
        f"a Mix of 30 token files, in torch batches of {batch} x 2,048 with targets",
        ours(our_mix, "torch", workers=[0], backend="torch", shift=True, **settings),
        [
            Peer("Megatron's BlendedDataset", 2.0, [Side("megatron", megatron, settings, needs)]),
            Peer(
                "BlendedDataset over bare arrays", None, [Side("blended", blended, settings, needs)]
            ),
        ],
        write,
        shapes,
    )


def at_scale(report: Report, folder: Path, pace: Pace) -> None:
    from batchkit.sources import Mix

    def milliseconds(work: Any) -> str:
        times = []
        for _ in range(pace.rounds):
            start = time.process_time()
            work()
            times.append(time.process_time() - start)
        return f"{1000 * statistics.median(times):.2f}"

    many = [range(1000)] * 10_000
    table = [
        [
            "make a Mix of 10,000, and read a row",
            milliseconds(lambda: Mix(many, weights(10_000))[0]),
        ]
    ]
    for rows in 10**6, 10**11:
        mix = Mix([range(rows // 30)] * 30, weights(30), length=rows).then(rows // 2, [1] * 30)
        table.append([f"used, at {rows:,} rows", milliseconds(lambda m=mix: m.used(len(m)))])
        table.append([f"find, at {rows:,} rows", milliseconds(lambda m=mix: m.find(3, [7], 0))])
    report.table(["", "ms"], table)


JOBS = [
    against_a_bare_loop(30, 0.3),
    against_a_bare_loop(1000, 0.15),
    *map(against_megatron, (1, 8, 32)),
    Measurement(
        "mix-scale", "making a Mix of many sources, and finding rows in a long run", at_scale
    ),
]
