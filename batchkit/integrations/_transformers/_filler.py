"""Finds the rows that samplers repeat so that every process has a batch."""

from __future__ import annotations

import collections
import copy
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from batchkit._core._errors import BackendError, name_rows


class Filler(int):
    """A row number that is a repeat. The type survives samplers and the way to a worker."""


class Proxy:
    """Stands in for an object, whose ``set_epoch`` and sizes accelerate reaches by attribute."""

    def __init__(self, wrapped: Any) -> None:
        self._wrapped = wrapped

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # Unpickling asks before there is a _wrapped.
            raise AttributeError(name)
        return getattr(self._wrapped, name)

    def __len__(self) -> int:
        return len(self._wrapped)


class MarkedSampler(Proxy):
    """The same batches of row numbers, with ``Filler`` for the repeats."""

    def __iter__(self) -> Iterator[list[int]]:
        return _marked(self._wrapped)


def _marked(batches: Any) -> Iterator[list[int]]:
    import torch
    from accelerate.data_loader import BatchSamplerShard
    from transformers import trainer_pt_utils

    if isinstance(batches, BatchSamplerShard):
        return _of_shard(batches)
    if isinstance(batches, trainer_pt_utils.BatchRebalanceSampler):
        return _of_rebalanced(batches)
    if isinstance(getattr(batches, "sampler", None), torch.utils.data.DistributedSampler):
        return _of_distributed(batches)
    unmarked: Iterable[list[int]] = batches
    return iter(unmarked)


def _mark(rows: Iterable[int], real: int) -> list[int]:
    return [row if place < real else Filler(row) for place, row in enumerate(rows)]


class _Tap(Proxy):
    """Notes the batches that a shard draws, before it pads them in place."""

    def __init__(self, wrapped: Any) -> None:
        super().__init__(wrapped)
        self.drawn: collections.deque[list[int]] = collections.deque()

    def __iter__(self) -> Iterator[list[int]]:
        for rows in _marked(self._wrapped):
            self.drawn.append(list(rows))
            yield rows


def _of_shard(shard: Any) -> Iterator[list[int]]:
    # Repeats cannot be told by value: a sampler may draw a row twice on purpose.
    shard = copy.copy(shard)
    tap = shard.batch_sampler = _Tap(shard.batch_sampler)
    rank, ranks = shard.process_index, shard.num_processes
    for rows in shard:
        if shard.split_batches:
            size = shard.batch_size // ranks
            real = tap.drawn.popleft()[rank * size : (rank + 1) * size]
        else:
            dealt = [tap.drawn.popleft() if tap.drawn else [] for _ in range(ranks)]
            real = dealt[rank]
        if list(rows[: len(real)]) != real:
            raise BackendError(
                f"track_rows cannot tell filler from real rows: accelerate gave process {rank} "
                f"{name_rows(rows)}, where {name_rows(real)} were due.\n"
                "If the sampler's batches differ in size, set its batch_size to None; otherwise "
                "install accelerate 1.16."
            )
        yield _mark(rows, len(real))


class _Seen(int):
    """A real row's number. A plain int would show that the marks were bypassed or dropped."""


def _of_rebalanced(sampler: Any) -> Iterator[list[int]]:
    # Padding is last only until the step's rows are sorted by length and dealt out.
    sampler = copy.copy(sampler)
    deal: Any = getattr(sampler, "_yield_global_batch", None)
    left = len(sampler.lengths)

    def mark_and_deal(rows: list[int]) -> Any:
        nonlocal left
        marked = _mark(map(_Seen, rows), left)
        left -= len(rows)
        return deal(marked)

    sampler._yield_global_batch = mark_and_deal
    for rows in sampler:
        if not all(isinstance(row, (_Seen, Filler)) for row in rows):
            raise BackendError(
                "track_rows cannot tell filler from real rows: BatchRebalanceSampler has changed.\n"
                "Choose another train_sampling_strategy, or install transformers 5.27."
            )
        yield rows


def _of_distributed(batches: Any) -> Iterator[list[int]]:
    sampler = batches.sampler
    places, count = itertools.count(sampler.rank, sampler.num_replicas), len(sampler.dataset)
    for rows in batches:
        yield [row if next(places) < count else Filler(row) for row in rows]
