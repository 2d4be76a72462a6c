"""Neighbours fetched ahead of training, for retrieval-augmented models."""

from batchkit._core._names import publish as _publish

from ._build import build_dataset
from ._dataset import RetroDataset
from ._huggingface import HuggingFaceEncoder
from ._index import ChunkIndex
from ._ngrams import NgramEncoder

__all__ = ["ChunkIndex", "HuggingFaceEncoder", "NgramEncoder", "RetroDataset", "build_dataset"]
_publish(globals())
