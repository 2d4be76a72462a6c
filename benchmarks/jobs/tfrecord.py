"""TFRecord shards that TensorFlow wrote, shuffled and parsed.

tf.data shuffles the files and a window of records, batches, and then parses each batch with
`parse_example`. batchkit shuffles all the rows. Both check every checksum.
"""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from . import Job, Peer, Side, ours
from ._job import our_loader
from ._rows import digest

SHARDS = 16


class Shape(NamedTuple):
    rows: int
    batch: int
    window: int
    ids: int
    floats: int
    image: int


SHAPES = {
    "small": Shape(rows=200_000, batch=256, window=10_000, ids=26, floats=13, image=0),
    "tokens": Shape(rows=40_000, batch=64, window=10_000, ids=1024, floats=0, image=0),
    "large": Shape(rows=4096, batch=64, window=1000, ids=0, floats=4, image=110_000),
}


def write(folder: Path) -> None:
    for name, shape in SHAPES.items():
        (folder / name).mkdir(exist_ok=True)
        write_shards(folder / name, shape)


def write_shards(folder: Path, shape: Shape) -> None:
    import tensorflow as tf

    rng = np.random.default_rng(0)
    for shard in range(SHARDS):
        with tf.io.TFRecordWriter(f"{folder}/train.tfrecord-{shard:05}-of-{SHARDS:05}") as writer:
            for row in range(shard, shape.rows, SHARDS):
                example = tf.train.Example()
                features = example.features.feature
                features["label"].int64_list.value.append(row)
                if shape.ids:
                    ids = rng.integers(50_000, size=shape.ids)
                    features["ids"].int64_list.value.extend(ids.tolist())
                if shape.floats:
                    features["dense"].float_list.value.extend(rng.random(shape.floats).tolist())
                if shape.image:
                    features["image"].bytes_list.value.append(rng.bytes(shape.image))
                writer.write(example.SerializeToString())


def our_records(folder: Path, records: str, num_workers: int) -> Any:
    import batchkit as bk

    source = bk.sources.TFRecord(folder / records)
    return our_loader(source, SHAPES[records].batch, shuffle=True, num_workers=num_workers)


class TfData:
    def __init__(self, folder: Path, records: str, reads: str) -> None:
        import tensorflow as tf

        shape, auto = SHAPES[records], tf.data.AUTOTUNE
        features = {
            "dense": tf.io.FixedLenFeature([shape.floats], tf.float32),
            "ids": tf.io.FixedLenFeature([shape.ids], tf.int64),
            "image": tf.io.FixedLenFeature([min(shape.image, 1)], tf.string),
            "label": tf.io.FixedLenFeature([1], tf.int64),
        }
        features = {name: feature for name, feature in features.items() if feature.shape[0]}
        files = tf.data.Dataset.list_files(f"{folder}/{records}/*")
        if reads == "in turn":
            rows = tf.data.TFRecordDataset(files)
        elif reads == "interleaved":
            rows = files.interleave(tf.data.TFRecordDataset, cycle_length=4, block_length=16)
        else:
            rows = files.interleave(
                tf.data.TFRecordDataset, num_parallel_calls=auto, deterministic=False
            )
        self.batches = (
            rows.shuffle(shape.window)
            .batch(shape.batch)
            .map(lambda batch: tf.io.parse_example(batch, features), auto, deterministic=False)
            .prefetch(auto)
        )

    def __iter__(self) -> Iterator[dict[str, Any]]:
        for batch in self.batches:
            # In a list, the strings are not made Python's bytes, which a model would not need.
            yield {
                name: [batch[name]] if name == "image" else batch[name] for name in sorted(batch)
            }


def summary(batches: Iterable[Any]) -> str:
    def plain(batch: Any) -> dict[str, Any]:
        images = batch.get("image")
        if images and not isinstance(images[0], list):
            return {**batch, "image": images[0].numpy().tolist()}
        return dict(batch)

    return digest(map(plain, batches))


def job(records: str, about: str) -> Job:
    sides = [
        Side("tf.data", TfData, {"records": records, "reads": reads}, ("tensorflow",))
        for reads in ("in turn", "interleaved", "in parallel")
    ]
    return Job(
        f"tfrecord-{records}",
        f"TFRecord shards of {about}, shuffled and parsed, in batches of {SHAPES[records].batch}",
        ours(our_records, "google_crc32c", records=records),
        [Peer("tf.data with parse_example", 1, sides)],
        write,
        summary,
    )


JOBS = [
    job("small", "13 floats, 26 ids and a label"),
    job("tokens", "1,024 tokens"),
    job("large", "110 kB of bytes and a few numbers"),
]
