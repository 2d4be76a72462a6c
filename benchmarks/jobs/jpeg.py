"""Training on JPEG files: a random crop to 224 pixels and a flip, on two workers.

The peers are written as their own tutorials write them. Only Pillow's and DALI's resizing
antialiases, as ours does: OpenCV and tf.data get their quickest bilinear filter.
"""

import importlib.util
import io
import math
import random
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from . import Job, Peer, Side, ours, torch_loader
from ._job import our_loader
from ._rows import fields

BATCH = 32
SIDE = 224
SCALE, RATIO = (0.08, 1.0), (3 / 4, 4 / 3)
PHOTOGRAPHS = [
    "astronaut.png", "chelsea.png", "coffee.png", "hubble_deep_field.jpg", "ihc.png",
    "motorcycle_left.png", "motorcycle_right.png", "rocket.jpg",
]  # fmt: skip


def write_photographs(folder: Path, size: tuple[int, int], quality: int, count: int) -> None:
    import skimage.data
    from PIL import Image, ImageOps

    for name in PHOTOGRAPHS:
        photograph = Image.open(Path(skimage.data.__file__).with_name(name)).convert("RGB")
        file = io.BytesIO()
        ImageOps.fit(photograph, size, Image.LANCZOS).save(file, "JPEG", quality=quality)
        label = folder / "files" / Path(name).stem
        label.mkdir(parents=True, exist_ok=True)
        for copy in range(count // len(PHOTOGRAPHS)):
            (label / f"{copy}.jpg").write_bytes(file.getvalue())


def write_small(folder: Path) -> None:
    write_photographs(folder, (500, 375), 96, 24 * BATCH)


def write_large(folder: Path) -> None:
    write_photographs(folder, (1600, 1200), 90, 24 * BATCH)


def our_files(folder: Path, num_workers: int, cached: bool = False) -> Any:
    import batchkit as bk

    source: Any = bk.sources.Folder(folder / "files")
    if cached:
        shrink = bk.images.Decode("data", 256)
        source = bk.sources.Cached(source, shrink, path=folder / "cache", num_workers=num_workers)
    decode = bk.images.Decode("data", SIDE, crop="random", flip=True)
    return our_loader(source, BATCH, shuffle=True, transform=decode, num_workers=num_workers)


def listing(folder: Path) -> tuple[list[str], list[int]]:
    paths = sorted((folder / "files").glob("*/*.jpg"))
    classes = sorted({path.parent for path in paths})
    return list(map(str, paths)), [classes.index(path.parent) for path in paths]


def random_box(height: int, width: int, scale: Any = SCALE) -> tuple[int, int, int, int]:
    """Left, top, right and bottom."""
    for _ in range(10):
        area = height * width * random.uniform(*scale)
        aspect = math.exp(random.uniform(*map(math.log, RATIO)))
        rows, columns = round(math.sqrt(area / aspect)), round(math.sqrt(area * aspect))
        if rows <= height and columns <= width:
            top, left = random.randint(0, height - rows), random.randint(0, width - columns)
            return left, top, left + columns, top + rows
    return 0, 0, width, height


def with_pillow(path: str) -> np.ndarray:
    """What torchvision's ImageFolder, RandomResizedCrop and RandomHorizontalFlip do."""
    from PIL import Image

    image = Image.open(path).convert("RGB")
    image = image.crop(random_box(image.height, image.width)).resize((SIDE, SIDE), Image.BILINEAR)
    return np.array(image.transpose(Image.FLIP_LEFT_RIGHT) if random.random() < 0.5 else image)


def with_opencv(path: str) -> np.ndarray:
    import cv2

    cv2.setNumThreads(0)
    image = cv2.imread(path, cv2.IMREAD_COLOR_RGB)
    left, top, right, bottom = random_box(*image.shape[:2])
    image = cv2.resize(image[top:bottom, left:right], (SIDE, SIDE))
    return cv2.flip(image, 1) if random.random() < 0.5 else image


class Files:
    def __init__(self, folder: Path, read: Any) -> None:
        self.paths, self.labels = listing(folder)
        self.read = read

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, row: int) -> dict[str, Any]:
        return {"data": self.read(self.paths[row]), "label": self.labels[row]}


def torch_with_pillow(folder: Path, num_workers: int) -> Any:
    return torch_loader(Files(folder, with_pillow), BATCH, num_workers, shuffle=True)


def torch_with_opencv(folder: Path, num_workers: int) -> Any:
    return torch_loader(Files(folder, with_opencv), BATCH, num_workers, shuffle=True)


def tf_data(folder: Path, num_workers: int) -> Any:
    import tensorflow as tf

    def read(path: Any, label: Any) -> dict[str, Any]:
        data = tf.io.read_file(path)
        start, extent, _ = tf.image.sample_distorted_bounding_box(
            tf.io.extract_jpeg_shape(data),
            tf.zeros([1, 0, 4]),
            min_object_covered=0,
            aspect_ratio_range=RATIO,
            area_range=SCALE,
            max_attempts=10,
            use_image_if_no_bounding_boxes=True,
        )
        image = tf.io.decode_and_crop_jpeg(data, tf.concat([start[:2], extent[:2]], 0), channels=3)
        image = tf.cast(tf.image.resize(image, (SIDE, SIDE)), tf.uint8)
        return {"data": tf.image.random_flip_left_right(image), "label": label}

    paths, labels = listing(folder)
    rows = tf.data.Dataset.from_tensor_slices((paths, labels)).shuffle(len(paths))
    return rows.map(read, num_workers, deterministic=False).batch(BATCH).prefetch(2)


class Dali:
    def __init__(self, folder: Path, num_workers: int) -> None:
        from nvidia.dali import fn, pipeline_def

        @pipeline_def(batch_size=BATCH, num_threads=num_workers, device_id=None)
        def pipeline() -> Any:
            data, label = fn.readers.file(files=paths, labels=labels, shuffle_after_epoch=True)
            image = fn.decoders.image_random_crop(
                data, random_area=SCALE, random_aspect_ratio=RATIO, device="cpu"
            )
            image = fn.resize(image, size=(SIDE, SIDE))
            return fn.flip(image, horizontal=fn.random.coin_flip()), label

        paths, labels = listing(folder)
        self.batches, self.pipeline = len(paths) // BATCH, pipeline()

    def __iter__(self) -> Iterator[dict[str, np.ndarray]]:
        for _ in range(self.batches):
            images, labels = self.pipeline.run()
            yield {"data": images.as_array(), "label": labels.as_array()[:, 0]}


class DaliSide(Side):
    def installed(self) -> bool:
        """Other packages share the name `nvidia`."""
        return super().installed() and importlib.util.find_spec("nvidia.dali") is not None


def summary(batches: Iterable[Any]) -> object:
    """The crops are random, so this compares the labels, the layout, and which colour leads."""
    labels, layouts, colours = [], set(), np.zeros(3)
    for batch in map(fields, batches):
        labels += batch["label"].tolist()
        layouts.add((batch["data"].dtype.name, batch["data"].shape))
        colours += batch["data"][:, ::8, ::8].mean(axis=(0, 1, 2))
    return np.bincount(labels).tolist(), layouts, colours.argsort().tolist()


TWO = {"num_workers": 2}
NEEDS = ("simplejpeg", "PIL")
PILLOW = [Side("torch with Pillow", torch_with_pillow, TWO, ("torch", "PIL"))]
QUICKEST = [
    Side("tf.data", tf_data, TWO, ("tensorflow",)),
    Side("torch with OpenCV", torch_with_opencv, TWO, ("torch", "cv2")),
    DaliSide("DALI on the CPU", Dali, TWO, ("nvidia.dali",)),
]


def jobs(size: str, write: Any, pillow: float, quickest: float, cached: float) -> list[Job]:
    return [
        Job(
            f"jpeg-{size}",
            f"JPEG files of {size} pixels, each cropped at random to 224 and flipped",
            ours(our_files, *NEEDS, workers=[2]),
            [
                Peer("torch with Pillow", pillow, PILLOW),
                Peer("the fastest of tf.data, OpenCV and DALI", quickest, QUICKEST),
            ],
            write,
            summary,
            most_rounds=5,
        ),
        Job(
            f"jpeg-{size}-cached",
            "the same, from pictures that Cached(path=) has decoded and shrunk to a side of 256",
            ours(our_files, *NEEDS, workers=[2], cached=True),
            [Peer("torch with Pillow", cached, PILLOW)],
            write,
            summary,
            most_rounds=5,
        ),
    ]


JOBS = [*jobs("500x375", write_small, 2, 1, 8), *jobs("1600x1200", write_large, 4, 1.5, 40)]
