"""Samplers and streams that say that they hold one rank's share already."""

from __future__ import annotations

from numbers import Integral
from typing import Any

from batchkit._core._tree import class_names
from batchkit.sources._streams._interleave import Interleave

from ._shard import Split

_ACCELERATE = {"accelerate.BatchSamplerShard", "accelerate.IterableDatasetShard"}
_MOST_WRAPPERS = 8


def split_of_sampler(sampler: Any) -> Split | None:
    """Wrappers are looked through, if they keep the sampler under the name that torch's do."""
    for _ in range(_MOST_WRAPPERS):
        if sampler is None:
            break
        rank, ranks = getattr(sampler, "rank", None), getattr(sampler, "num_replicas", None)
        if split := _by_accelerate(sampler) or _split(sampler, rank, ranks):
            return split
        sampler = getattr(sampler, "sampler", getattr(sampler, "batch_sampler", None))
    return None


def split_of_stream(stream: Any) -> Split | None:
    if isinstance(stream, Interleave):
        return _of_all([split_of_stream(part) for part in stream._streams])
    if "datasets.IterableDataset" not in class_names(stream):
        return _by_accelerate(stream)
    # If this name moves, the dataset is treated as any stream is, whose opening ranks compare.
    config = getattr(stream, "_distributed", None)
    return _split(stream, getattr(config, "rank", None), getattr(config, "world_size", None))


def _of_all(splits: list[Split | None]) -> Split | None:
    if len({split and (split.rank, split.world_size) for split in splits}) > 1:
        raise ValueError(
            "the streams of this Interleave are not all split between the ranks alike, so rows "
            "would be lost or repeated.\nSplit none of them, and pass shard='auto'."
        )
    return splits[0] if splits else None


def _by_accelerate(value: Any) -> Split | None:
    if _ACCELERATE.isdisjoint(class_names(value)):
        return None
    return _split(value, value.process_index, value.num_processes)


def _split(value: Any, rank: Any, ranks: Any) -> Split | None:
    if not (isinstance(rank, Integral) and isinstance(ranks, Integral)) or int(ranks) < 2:
        return None
    return Split(int(rank), int(ranks), type(value).__name__)
