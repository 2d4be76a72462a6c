"""One torch IterableDataset that splits itself by worker, given to Streams and to torch."""

from pathlib import Path
from typing import Any

from . import Job, Peer, ours, torch_sides
from ._job import our_loader
from .iterable import KINDS, stream, their_stream


def our_lanes(folder: Path, kind: str, num_workers: int) -> Any:
    import batchkit as bk

    return our_loader(bk.sources.Streams(stream(kind)), KINDS[kind][-1], num_workers=num_workers)


def both_collations(kind: str, workers: list[int]) -> list[Any]:
    """Small batches are quicker as numpy arrays, and large ones travel faster as tensors."""
    return [
        side
        for collate in ("numpy", "default")
        for side in torch_sides(their_stream, kind=kind, workers=workers, collate=collate)
    ]


JOBS = [
    Job(
        "streams-floats",
        "Streams of an IterableDataset of 256 floats and a label, in batches of 128",
        ours(our_lanes, "torch", workers=[2], kind="floats"),
        [Peer("torch", 1.1, both_collations("floats", [0, 2]))],
    ),
    Job(
        "streams-images",
        "Streams of an IterableDataset of 3x224x224 images and a label, in batches of 64",
        ours(our_lanes, "torch", workers=[2], kind="images"),
        [Peer("torch's two workers", 3, both_collations("images", [2]))],
    ),
]
