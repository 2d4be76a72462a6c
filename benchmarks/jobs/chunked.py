"""A compressed zarr array, shuffled by row. Each epoch starts with nothing decoded."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from . import Job, Peer, ours, torch_loader, torch_sides

BATCH = 64
ROWS = 64 * BATCH
SHAPE = 32, 32, 3
# The rows in a chunk, and the goal. torch decodes a chunk once for each of its rows.
CHUNKS = {"zarr": (128, 20), "zarr-small-chunks": (8, 2), "zarr-large-chunks": (1024, 20)}


def write_arrays(folder: Path) -> None:
    import zarr

    images = np.random.default_rng(0).integers(64, size=(ROWS, *SHAPE), dtype=np.uint8)
    for name, (rows, _) in CHUNKS.items():
        zarr.create_array(folder / name, data=images, chunks=(rows, *SHAPE))


def opened(path: Path) -> Any:
    import zarr

    return zarr.open_array(path, mode="r")


class FirstEpochs:
    """A new source for each epoch, since a later epoch of one source decodes nothing."""

    def __init__(self, folder: Path, array: str, num_workers: int) -> None:
        self.array, self.workers = opened(folder / array), num_workers

    def __iter__(self) -> Iterator[Any]:
        import batchkit as bk

        source = bk.sources.Chunked({"image": self.array})
        options = {"shuffle": True, "backend": "torch", "num_workers": self.workers}
        with bk.Loader(source, BATCH, **options) as loader:
            yield from loader


class ByRow:
    def __init__(self, path: Path) -> None:
        self.array = opened(path)

    def __len__(self) -> int:
        return ROWS

    def __getitem__(self, row: int) -> dict[str, np.ndarray]:
        return {"image": self.array[row]}


class ByBatch(ByRow):
    def __getitems__(self, rows: list[int]) -> list[dict[str, np.ndarray]]:
        return [{"image": image} for image in self.array.oindex[rows]]


def theirs(folder: Path, array: str, by: str, num_workers: int) -> Any:
    dataset = {"row": ByRow, "batch": ByBatch}[by](folder / array)
    return torch_loader(dataset, BATCH, num_workers, shuffle=True)


JOBS = [
    Job(
        name,
        f"32x32 images in zstd chunks of {rows} rows, shuffled, in batches of 64; a first epoch",
        ours(FirstEpochs, "zarr", "torch", array=name),
        [
            Peer("torch", goal, torch_sides(theirs, "zarr", array=name, by="row")),
            Peer("torch with __getitems__", 2, torch_sides(theirs, "zarr", array=name, by="batch")),
        ],
        write_arrays,
        most_rounds=3,
    )
    for name, (rows, goal) in CHUNKS.items()
]
