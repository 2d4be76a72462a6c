"""Corpora, embeddings and quiet builds that the retrieval tests share."""

import functools
import random

import numpy as np

from batchkit.retrieval import ChunkIndex, build_dataset

build_index = functools.partial(ChunkIndex.build, progress=False)
build = functools.partial(build_dataset, progress=False)


def words(length, seed=0):
    draw = random.Random(seed)
    known = ["".join(draw.choices("aeioubdgklmnprst", k=draw.randint(2, 7))) for _ in range(300)]
    return " ".join(draw.choices(known, k=length // 2))[:length]


def by_place(chunks):
    """For the corpus np.arange(n): the nearest chunks are a sample's own, then those by it."""
    return np.array([[chunk[0]] for chunk in chunks], np.float32)


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}
