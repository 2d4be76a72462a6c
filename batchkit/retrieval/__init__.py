"""Neighbours fetched ahead of training, for retrieval-augmented models."""

from ._build import build_dataset
from ._dataset import RetroDataset
from ._huggingface import HuggingFaceEncoder
from ._index import ChunkIndex
from ._ngrams import NgramEncoder

__all__ = ["ChunkIndex", "HuggingFaceEncoder", "NgramEncoder", "RetroDataset", "build_dataset"]
