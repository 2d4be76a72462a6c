"""One torch IterableDataset, given as it is to both loaders."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from .. import by_hand
from ..workloads import Sample
from . import Job, Peer, ours, torch_loader, torch_sides
from ._job import our_loader

# For each kind of row: the number of rows, their shape and dtype, and the batch size.
KINDS = {"floats": (25_600, (256,), np.float32, 128), "images": (1280, (3, 224, 224), np.uint8, 64)}


def stream(kind: str) -> Any:
    from torch.utils.data import IterableDataset, get_worker_info

    rows, shape, dtype, _ = KINDS[kind]
    values = np.random.default_rng(0).integers(256, size=(rows, *shape), dtype=np.uint8)
    values = values.astype(dtype, copy=False)

    class Stream(IterableDataset):
        def __iter__(self) -> Iterator[Sample]:
            worker = get_worker_info()
            for row in range(worker.id, rows, worker.num_workers) if worker else range(rows):
                yield {"x": values[row], "label": row}

    return Stream()


def our_stream(folder: Path, kind: str, num_workers: int) -> Any:

    return our_loader(stream(kind), KINDS[kind][-1], num_workers=num_workers)


def their_stream(folder: Path, kind: str, num_workers: int, collate: str = "numpy") -> Any:
    collate_fn = by_hand.stack if collate == "numpy" else None
    return torch_loader(stream(kind), KINDS[kind][-1], num_workers, collate_fn=collate_fn)


JOBS = [
    Job(
        "iterable-floats",
        "an IterableDataset of 256 floats and a label, in batches of 128",
        ours(our_stream, "torch", kind="floats"),
        [Peer("torch", 1, torch_sides(their_stream, kind="floats"))],
    ),
    Job(
        "iterable-images",
        "an IterableDataset of 3x224x224 images and a label, in batches of 64",
        ours(our_stream, "torch", kind="images"),
        [
            Peer(
                "torch",
                1,
                [
                    *torch_sides(their_stream, kind="images", workers=[0]),
                    # From workers, large batches travel faster as tensors than as pickled arrays.
                    *torch_sides(their_stream, kind="images", workers=[2], collate="default"),
                ],
            )
        ],
    ),
]
