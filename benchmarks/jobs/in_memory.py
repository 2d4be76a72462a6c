"""Samples that lie in memory, with a little Python work for each: tensors, crops and a filter."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .. import by_hand
from ..workloads import Sample
from . import Job, Peer, ours, torch_loader, torch_sides
from ._job import our_loader

BATCH = 128
ROWS = 100 * BATCH
SIDE = 32


def digits() -> list[tuple[Any, int]]:
    import torch

    images = np.random.default_rng(0).random((ROWS, 1, 28, 28), np.float32)
    return [(image, row % 10) for row, image in enumerate(torch.from_numpy(images))]


def our_tensors(folder: Path, num_workers: int) -> Any:

    return our_loader(digits(), BATCH, shuffle=True, backend="torch", num_workers=num_workers)


def their_tensors(folder: Path, num_workers: int) -> Any:
    return torch_loader(digits(), BATCH, num_workers, shuffle=True)


def pictures() -> np.ndarray:
    """Two channels hold each pixel's place, so that a crop shows where it was taken."""
    images = np.random.default_rng(0).integers(256, size=(ROWS // 2, SIDE, SIDE, 3), dtype=np.uint8)
    images[..., 0], images[..., 1] = np.indices((SIDE, SIDE))
    return images


def labelled_pictures() -> list[Sample]:
    return [{"image": image, "label": row} for row, image in enumerate(pictures())]


class Crop(NamedTuple):
    """A square of `size`, from the image with `margin` zeros around it."""

    size: int
    margin: int

    def framed(self, image: np.ndarray) -> np.ndarray:
        around = self.margin, self.margin
        return np.pad(image, (around, around, (0, 0))) if self.margin else image

    def at_random(self, sample: Sample, rng: np.random.Generator) -> Sample:
        image = self.framed(sample["image"])
        top, left = rng.integers(len(image) - self.size + 1, size=2)
        image = image[top : top + self.size, left : left + self.size]
        return {"image": image[:, ::-1] if rng.random() < 0.5 else image, "label": sample["label"]}

    def check(self, batches: Iterable[Sample]) -> tuple[list[int], int]:
        """The sides draw different crops. Give the rows that are true crops, and how many kinds."""
        images, rows, kinds, middle = pictures(), [], set(), self.size // 2
        for batch in batches:
            for image, row in zip(batch["image"], batch["label"].tolist()):
                step = 1 if image[middle, middle, 1] < image[middle, middle + 1, 1] else -1
                image = image[:, ::step]
                top, left = (int(at) + self.margin - middle for at in image[middle, middle, :2])
                true = self.framed(images[row])[top : top + self.size, left : left + self.size]
                if np.array_equal(image, true):
                    rows.append(row)
                    kinds.add((top, left, step))
        return sorted(rows), len(kinds)


CROPS = {"padded": Crop(32, 4), "view": Crop(28, 0)}


def our_crops(folder: Path, crop: str, num_workers: int) -> Any:
    import batchkit as bk

    def augment(sample: Sample) -> Sample:
        return CROPS[crop].at_random(sample, bk.rng())

    samples = labelled_pictures()
    return our_loader(samples, BATCH, shuffle=True, transform=augment, num_workers=num_workers)


class Augmented:
    def __init__(self, crop: str) -> None:
        self.samples, self.crop = labelled_pictures(), crop
        self.seed(0)

    def seed(self, worker: int) -> None:
        self.rng = np.random.default_rng(worker)

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, row: int) -> Sample:
        return CROPS[self.crop].at_random(self.samples[row], self.rng)


def their_crops(folder: Path, crop: str, num_workers: int) -> Any:
    dataset = Augmented(crop)
    options = {"shuffle": True, "collate_fn": by_hand.stack, "worker_init_fn": dataset.seed}
    return torch_loader(dataset, BATCH, num_workers, **options)


def records() -> list[Sample]:
    features = np.random.default_rng(0).random((4 * ROWS, 64), np.float32)
    return [{"features": values, "label": row} for row, values in enumerate(features)]


def is_wanted(sample: Sample) -> bool:
    return sample["label"] % 5 != 0


def our_filter(folder: Path, num_workers: int) -> Any:
    import batchkit as bk

    wanted = bk.transforms.Filter(is_wanted)
    return our_loader(records(), BATCH, shuffle=True, transform=wanted, num_workers=num_workers)


def their_filter(folder: Path, num_workers: int) -> Any:
    """An iterable dataset, since that is how torch's batches stay full after a filter."""
    from torch.utils.data import IterableDataset, get_worker_info

    class Filtered(IterableDataset):
        samples, epoch = records(), 0

        def __iter__(self) -> Iterator[Sample]:
            self.epoch += 1
            order = np.random.default_rng(self.epoch).permutation(len(self.samples))
            if worker := get_worker_info():
                order = order[worker.id :: worker.num_workers]
            return filter(is_wanted, map(self.samples.__getitem__, order.tolist()))

    return torch_loader(Filtered(), BATCH, num_workers, collate_fn=by_hand.stack)


JOBS = [
    Job(
        "tensors",
        "rows of a 1x28x28 torch tensor and a label, in batches of 128",
        ours(our_tensors, "torch"),
        [Peer("torch with default_collate", 1.2, torch_sides(their_tensors))],
    ),
    Job(
        "crop-and-flip",
        "32x32 images, padded by 4, cropped to 32x32 and flipped at random, in batches of 128",
        ours(our_crops, crop="padded"),
        [Peer("torch", 1.4, torch_sides(their_crops, crop="padded"))],
        check=CROPS["padded"].check,
    ),
    Job(
        "crop-view",
        "the same with a 28x28 crop and no padding, where the transform only makes a view",
        ours(our_crops, crop="view"),
        [Peer("torch", 1.4, torch_sides(their_crops, crop="view"))],
        check=CROPS["view"].check,
    ),
    Job(
        "filter",
        "a shuffled list of 64 floats and a label, of which a filter keeps 80%",
        ours(our_filter),
        [Peer("torch", 1, torch_sides(their_filter))],
    ),
]
