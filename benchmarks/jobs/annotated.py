"""Pictures whose crop is not the whole job: with masks and boxes, and as several views."""

import json
import os
import random
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from . import Job, Peer, Side, ours, torch_loader
from ._job import our_loader
from .jpeg import NEEDS, TWO, Files, random_box, write_photographs

os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # Importing it would ask PyPI for a newer version.

BATCH, SIDE, SCALE = 16, 512, (0.3, 1.0)
WIDTH, HEIGHT, OBJECTS = 640, 480, 7  # As in COCO.
LEVELS = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
VIEWS = {"large": (2, 224, (0.32, 1.0)), "small": (8, 96, (0.05, 0.32))}  # As in DINOv2.


def write_scenes(folder: Path) -> None:
    from PIL import Image, ImageDraw

    write_photographs(folder, (WIDTH, HEIGHT), 92, 20 * BATCH)
    rng, rows = np.random.default_rng(0), []
    for path in sorted(folder.glob("files/*/*.jpg")):
        starts = rng.integers(0, (WIDTH - 40, HEIGHT - 40), (OBJECTS, 2))
        ends = np.minimum(starts + rng.integers(30, 300, (OBJECTS, 2)), (WIDTH, HEIGHT))
        boxes, classes = np.hstack([starts, ends]).tolist(), rng.integers(1, 9, OBJECTS).tolist()
        mask = Image.new("L", (WIDTH, HEIGHT))
        for box, label in zip(boxes, classes):
            ImageDraw.Draw(mask).ellipse(box, label)
        mask.save(path.with_suffix(".png"))
        files = {"image": str(path), "mask": str(path.with_suffix(".png"))}
        rows.append({**files, "boxes": boxes, "classes": classes})
    (folder / "scenes.json").write_text(json.dumps(rows))


def our_scenes(folder: Path, num_workers: int) -> Any:
    import batchkit as bk

    drawn = {"masks": "mask", "boxes": "boxes", "per_box": "classes"}
    decode = bk.images.Decode(
        "image", SIDE, crop="random", scale=SCALE, flip=True, channels_first=True, **drawn, **LEVELS
    )
    rows = json.loads((folder / "scenes.json").read_text())
    fields = {"boxes": bk.Pad(length=OBJECTS), "classes": bk.Pad(length=OBJECTS)}
    return our_loader(
        rows, BATCH, shuffle=True, transform=decode, fields=fields, num_workers=num_workers
    )


class Scenes:
    """OpenCV reads the files, as albumentations advises, and its filter does not antialias."""

    def __init__(self, folder: Path) -> None:
        import albumentations as A
        import cv2

        cv2.setNumThreads(0)
        self.rows = json.loads((folder / "scenes.json").read_text())
        steps = [
            A.RandomResizedCrop((SIDE, SIDE), SCALE),
            A.HorizontalFlip(),
            A.Normalize(**LEVELS),
        ]
        self.augment = A.Compose(steps, A.BboxParams("pascal_voc", ["classes"]))

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, at: int) -> dict[str, Any]:
        import cv2
        import torch

        row = self.rows[at]
        made = self.augment(
            image=cv2.imread(row["image"], cv2.IMREAD_COLOR_RGB),
            mask=cv2.imread(row["mask"], cv2.IMREAD_UNCHANGED),
            bboxes=np.float32(row["boxes"]),
            classes=row["classes"],
        )
        boxes, classes = np.zeros((OBJECTS, 4), np.float32), np.zeros(OBJECTS, np.int64)
        count = len(made["bboxes"])
        boxes[:count], classes[:count] = made["bboxes"], made["classes"]
        image = torch.from_numpy(made["image"]).permute(2, 0, 1)
        return {"image": image, "mask": made["mask"], "boxes": boxes, "classes": classes}


def torch_with_albumentations(folder: Path, num_workers: int) -> Any:
    return torch_loader(Scenes(folder), BATCH, num_workers, shuffle=True)


def write_for_views(folder: Path) -> None:
    write_photographs(folder, (500, 375), 96, 24 * BATCH)


def our_views(folder: Path, num_workers: int) -> Any:
    import batchkit as bk

    large, small = (
        bk.images.Decode(
            "data",
            side,
            crop="random",
            scale=scale,
            flip=True,
            views=count,
            to=name,
            interpolation="bicubic",
        )
        for name, (count, side, scale) in VIEWS.items()
    )
    source, chain = bk.sources.Folder(folder / "files"), large + small
    return our_loader(source, BATCH, shuffle=True, transform=chain, num_workers=num_workers)


class Views(Files):
    """The file is decoded once, and each view is what RandomResizedCrop and a flip make of it."""

    def __getitem__(self, row: int) -> dict[str, Any]:
        from PIL import Image

        image, sample = Image.open(self.paths[row]), {"label": self.labels[row]}
        for name, (count, side, scale) in VIEWS.items():
            sample[name] = views = np.empty((count, side, side, 3), np.uint8)
            for view in views:
                box = random_box(image.height, image.width, scale)
                crop = image.resize((side, side), Image.BICUBIC, box)
                view[...] = crop.transpose(Image.FLIP_LEFT_RIGHT) if random.random() < 0.5 else crop
        return sample


def torch_with_pillow(folder: Path, num_workers: int) -> Any:
    return torch_loader(Views(folder, None), BATCH, num_workers, shuffle=True)


def summary(batches: Iterable[Any]) -> object:
    """The crops are random, so this compares the layouts, and the classes that the masks hold."""
    count, layouts, classes = 0, set(), set()
    for batch in batches:
        arrays = {name: np.asarray(batch[name]) for name in batch if name != "path"}
        layouts |= {(name, array.dtype.name, array.shape) for name, array in arrays.items()}
        classes |= set(np.unique(arrays.get("mask", arrays.get("label"))).tolist())
        count += 1
    return count, sorted(layouts), sorted(classes)


ALBUMENTATIONS = Side(
    "torch with albumentations", torch_with_albumentations, TWO, ("torch", "cv2", "albumentations")
)
PILLOW = Side("torch with Pillow", torch_with_pillow, TWO, ("torch", "PIL"))
JOBS = [
    Job(
        "masks-and-boxes",
        "JPEG files of 640x480 with a PNG mask and 7 boxes, cropped to 512, flipped and normalised",
        ours(our_scenes, *NEEDS, workers=[2]),
        [Peer(ALBUMENTATIONS.name, 2, [ALBUMENTATIONS])],
        write_scenes,
        summary,
        most_rounds=5,
    ),
    Job(
        "views",
        "JPEG files of 500x375 pixels, each as two bicubic views of 224 and eight of 96",
        ours(our_views, *NEEDS, workers=[2]),
        [Peer(PILLOW.name, 2.5, [PILLOW])],
        write_for_views,
        summary,
        most_rounds=5,
    ),
]
