"""What may be done to a Hugging Face ``IterableDataset`` without changing which rows it has.

Such a dataset is a tree of private stages, which are known here by name. A stage that is not known
is taken to depend on the positions of rows, so it is never split and never reshuffled.
"""

from __future__ import annotations

import contextlib
import contextvars
import copy
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from batchkit._core._errors import SourceError
from batchkit._core._torch_worker import as_no_torch_worker
from batchkit._core._tree import class_names

_CONCAT = "VerticallyConcatenatedMultiSourcesExamplesIterable"
_COUNTING = {"SkipExamplesIterable": "skip()", "TakeExamplesIterable": "take()"}
_MAPS = {"MappedExamplesIterable": "map", "FilteredExamplesIterable": "filter"}
_MIXES = {"CyclingMultiSourcesExamplesIterable", "RandomlyCyclingMultiSourcesExamplesIterable"}
_READERS = {"ExamplesIterable", "ArrowExamplesIterable", "SparkExamplesIterable"}
_PASSING = {
    *_MAPS,
    *_MIXES,
    _CONCAT,
    "BufferShuffledExamplesIterable",
    "FormattedExamplesIterable",
    "HorizontallyConcatenatedMultiSourcesExamplesIterable",
    "InterleavedShardsExamplesIterable",
    "RebatchedArrowExamplesIterable",
    "RepeatExamplesIterable",
    "SelectColumnsIterable",
}
_MOVED: Any = object()  # In place of an attribute that datasets has renamed.
_formerly = contextvars.ContextVar("formerly", default=False)


def is_dataset(value: Any) -> bool:
    return "datasets.IterableDataset" in class_names(value)


def count_shards(dataset: Any, name: str) -> int:
    if getattr(dataset, "_distributed", _MOVED):
        raise _split_twice(name)
    count: int = dataset.num_shards
    if not count:
        raise SourceError(f"the dataset in {name} has no shard.\nCheck what it is made from.")
    check_splits(dataset, name)
    return count


def check_splits(dataset: Any, name: str) -> None:
    """Raise unless the shards, each read by itself, give the rows of the whole."""
    for stage in _stages(_root(dataset), with_shards=2):
        if refusal := _refusal(stage):
            raise SourceError(
                f"the dataset in {name} uses {refusal[0]}, which would give other rows once its "
                f"shards are read apart.\n{refusal[1]}, or give the dataset itself to the loader, "
                "which reads it as one stream."
            )


def check_ranks(dataset: Any, name: str, rank: int, world: int) -> None:
    """Raise if a dataset of which this rank's lanes read a part is already this rank's share."""
    split = getattr(dataset, "_distributed", _MOVED)
    own = getattr(split, "rank", rank), getattr(split, "world_size", world)
    if world > 1 and split and own == (rank, world):
        raise _split_twice(name)


def check_same_shards(dataset: Any, name: str, with_shards: int = 2) -> None:
    """Raise if each rank would put the shards in an order of its own before they are dealt."""
    # datasets keeps copies of generators, and before numpy 2 a copy forgets its seed.
    if _is_seeded(copy.deepcopy(np.random.default_rng(0))):
        for stage in _stages(_root(dataset), with_shards=with_shards):
            shuffles = type(stage).__name__ == "BufferShuffledExamplesIterable"
            if shuffles and not _is_seeded(getattr(stage, "generator", None)):
                raise SourceError(
                    f"the dataset in {name} uses shuffle() without a seed, so each rank has an "
                    "order of its own, and rows would be lost or repeated.\nPass the same "
                    "seed= to shuffle() on all ranks."
                )


def epoch_for(target: Any, epoch: int) -> int:
    """What ``set_epoch`` is told. It is always 0 where another would move rows across a take."""
    if not epoch or _formerly.get() or not is_dataset(target):
        return epoch
    if target.epoch == epoch:  # The program has set that itself.
        return epoch
    stages = list(_stages(_root(target)))
    # skip and take keep their shards in order, but a concatenation takes those apart regardless.
    joined = any(type(stage).__name__ == _CONCAT for stage in stages)
    for stage in filter(_counts, stages):
        in_order = type(stage).__name__ in _COUNTING and not joined
        if not in_order and getattr(stage, "num_shards", 2) > 1:
            return 0
        if any(hasattr(inner, "generator") or not _is_known(inner) for inner in _stages(stage)):
            return 0
    return epoch


@contextlib.contextmanager
def epochs_as_formerly(formerly: bool) -> Iterator[None]:
    """With True, every dataset is told the true epoch, as it was when an old state was saved."""
    token = _formerly.set(formerly)
    try:
        yield
    finally:
        _formerly.reset(token)


def whole_copy(dataset: Any) -> Any:
    """``copy.copy`` would keep the epoch in memory that all processes share."""
    whole = dataset.shard(1, 0)
    whole.set_epoch(dataset.epoch)
    if _has_counting_stage(dataset):  # shard() takes a concatenation apart.
        whole._ex_iterable = _copied(dataset._ex_iterable)
    return whole


def one_shard(dataset: Any, count: int, number: int) -> Any:
    shard = dataset.shard(count, number)
    # shuffle() reads several shards side by side in threads, and after Parquet files it waits five
    # seconds for those to end. A single shard gives the same rows without that stage.
    for stage in _stages(_root(shard)):
        inner: Any = getattr(stage, "ex_iterable", None)
        if type(inner).__name__ == "InterleavedShardsExamplesIterable" and inner.num_shards == 1:
            stage.ex_iterable = inner.ex_iterable
    return shard


def rows_of(dataset: Any) -> Iterator[Any]:
    """In any of torch's workers, even the only one, a dataset would shuffle with another seed."""
    rows: Iterator[Any] = iter(dataset)  # It asks for the worker when its first row is read.
    if _formerly.get() or not _has_counting_stage(dataset):
        return rows
    with as_no_torch_worker():
        return itertools.chain(list(itertools.islice(rows, 1)), rows)


def _refusal(stage: Any) -> tuple[str, str] | None:
    """How the user made a stage that does not work row by row, and what to do in its place."""
    kind = type(stage).__name__
    if not _is_known(stage):
        return f"the unknown stage {kind}", "Pass a list with a dataset for each file"
    if kind in _COUNTING:
        return _COUNTING[kind], "Hold out whole files, or choose rows by their values with filter()"
    if _counts(stage):
        made = f"{_MAPS[kind]}(with_indices=True)"
        made += " or add_column()" * (_MAPS[kind] == "map")
        return made, "Number the rows with the loader's index_field="
    if kind in _MAPS and getattr(stage, "drop_last_batch", _MOVED):
        return "drop_last_batch=True", "Leave that out"
    if kind in _MAPS and getattr(stage, "batched", _MOVED):
        whole = (getattr(stage, "batch_size", None) or 0) <= 0
        return (f"{_MAPS[kind]}(batch_size=None)", "Give it a batch_size") if whole else None
    if kind == "RepeatExamplesIterable" and getattr(stage, "num_times", None) is None:
        return "repeat(None)", "Pass batches_per_epoch= to the loader in its place"
    strategy = getattr(stage, "stopping_strategy", None)
    if kind in _MIXES and strategy != "all_exhausted_without_replacement":
        return "interleave_datasets()", "Mix with Streams([first, second], weights=[...])"
    return None


def _split_twice(name: str) -> SourceError:
    return SourceError(
        f"the dataset in {name} has been split between ranks already, so rows would be "
        "lost.\nLeave out split_dataset_by_node, and give the loader shard='auto'."
    )


def _is_known(stage: Any) -> bool:
    kind = type(stage).__name__
    return kind in _READERS or ((kind in _PASSING or kind in _COUNTING) and bool(_inner(stage)))


def _counts(stage: Any) -> bool:
    """Whether what a stage does with a row may depend on how many came before it."""
    kind = type(stage).__name__
    numbers = kind in _MAPS and getattr(stage, "with_indices", _MOVED)
    return bool(numbers) or kind in _COUNTING or not _is_known(stage)


def _has_counting_stage(dataset: Any) -> bool:
    return any(map(_counts, _stages(_root(dataset))))


def _is_seeded(generator: Any) -> bool:
    """The operating system gives 128 bits, which nobody types as a seed."""
    sequence = getattr(getattr(generator, "bit_generator", None), "seed_seq", None)
    entropy = getattr(sequence, "entropy", None)
    return entropy is not None and not (type(entropy) is int and entropy >> 64)


def _root(dataset: Any) -> Any:
    return getattr(dataset, "_ex_iterable", _MOVED)


def _inner(stage: Any) -> list[Any]:
    single = [stage.ex_iterable] if hasattr(stage, "ex_iterable") else []
    return list(getattr(stage, "ex_iterables", single))


def _stages(stage: Any, with_shards: int = 0) -> Iterator[Any]:
    """A stage and those beneath it, down to where there are fewer shards than ``with_shards``."""
    if not with_shards or getattr(stage, "num_shards", with_shards) >= with_shards:
        yield stage
        for inner in _inner(stage):
            yield from _stages(inner, with_shards)


def _copied(stage: Any) -> Any:
    twin = copy.copy(stage)
    if hasattr(stage, "ex_iterables"):
        twin.ex_iterables = list(map(_copied, stage.ex_iterables))
    elif hasattr(stage, "ex_iterable"):
        twin.ex_iterable = _copied(stage.ex_iterable)
    return twin
