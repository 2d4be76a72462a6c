"""The shards of a Hugging Face ``IterableDataset``, each as a stream.

Such a dataset is a tree of private stages. They are found by name, and any that a release of
datasets lacks is simply not found.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from batchkit._core._errors import SourceError, log

_COUNTING = {"SkipExamplesIterable", "TakeExamplesIterable"}
_UNEVEN = {"first_exhausted", "all_exhausted"}


def count_shards(dataset: Any, name: str) -> int:
    """Also says what would go wrong if the dataset were split."""
    if getattr(dataset, "_distributed", None):
        raise SourceError(
            f"the dataset in {name} has been split between ranks already, so rows would be "
            "lost.\nLeave out split_dataset_by_node, and give the loader shard='auto'."
        )
    # The name was n_shards before datasets 3.1.
    count: int = dataset.num_shards if hasattr(dataset, "num_shards") else dataset.n_shards
    if not count:
        raise SourceError(f"the dataset in {name} has no shard.\nCheck what it is made from.")
    stages = list(_stages(dataset._ex_iterable)) if count > 1 else []
    if {type(stage).__name__ for stage in stages} & _COUNTING:
        log.warning(
            "the dataset in %s uses skip() or take(), which datasets spreads over the shards once "
            "they are split. They then choose other rows than the first, so rows that were held "
            "out may be trained on.\nHold out whole files, or use filter().",
            name,
        )
    if any(getattr(stage, "with_indices", False) for stage in stages):
        log.warning(
            "the dataset in %s uses with_indices=True, and once it is split, those indices start "
            "at 0 in each shard.\nFor numbers that are unique, use the batch's indices.",
            name,
        )
    if {getattr(stage, "stopping_strategy", None) for stage in stages} & _UNEVEN:
        log.warning(
            "the dataset in %s comes from interleave_datasets, whose stopping_strategy applies to "
            "each shard once they are split, so more rows may be left out or repeated.\nTo mix "
            "corpora, pass Streams([first, second], weights=[...]).",
            name,
        )
    return count


def one_shard(dataset: Any, count: int, number: int) -> Any:
    shard = dataset.shard(count, number)
    # shuffle() reads several shards side by side in threads, and after Parquet files it waits five
    # seconds for those to end. A single shard gives the same rows without that stage.
    for stage in _stages(shard._ex_iterable):
        inner: Any = getattr(stage, "ex_iterable", None)
        if type(inner).__name__ == "InterleavedShardsExamplesIterable" and inner.num_shards == 1:
            stage.ex_iterable = inner.ex_iterable
    return shard


def _stages(stage: Any) -> Iterator[Any]:
    yield stage
    single = [stage.ex_iterable] if hasattr(stage, "ex_iterable") else []
    for inner in getattr(stage, "ex_iterables", single):
        yield from _stages(inner)
