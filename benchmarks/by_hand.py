"""What a careful user writes in numpy to get the most out of another loader."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, repeat
from struct import pack_into
from typing import Any

import numpy as np

from .workloads import Sample

Arrays = dict[str, Any]
Collate = Callable[[Sequence[Sample]], Arrays]

# Longer than any run. Loaders that index their source need a length.
ENDLESS = 2**31 - 2


def stack(samples: Sequence[Sample]) -> Arrays:
    return {name: _column([sample[name] for sample in samples]) for name in samples[0]}


def _column(values: list[Any]) -> np.ndarray:
    if isinstance(values[0], np.ndarray):
        # Faster than np.array or np.stack on many small rows.
        return np.concatenate(values).reshape(len(values), *values[0].shape)
    return np.array(values)


def pad_in_a_loop(samples: Sequence[Sample]) -> Arrays:
    rows = [sample["tokens"] for sample in samples]
    padded = np.zeros((len(rows), max(map(len, rows))), np.int64)
    for place, row in enumerate(rows):
        padded[place, : len(row)] = row
    return {"tokens": padded}


def pad_with_struct(samples: Sequence[Sample]) -> Arrays:
    rows = [sample["tokens"] for sample in samples]
    padded = np.zeros((len(rows), max(map(len, rows))), np.int64)
    memory, stride = padded.data, padded.strides[0]
    for place, row in enumerate(rows):
        pack_into(f"{len(row)}q", memory, place * stride, *row)
    return {"tokens": padded}


def collate_for(dataset: Sequence[Sample]) -> Collate:
    return pad_with_struct if "tokens" in dataset[0] else stack


def epochs(loader: Iterable[Any]) -> Iterator[Any]:
    return chain.from_iterable(repeat(loader))


class Order:
    """The rows of each step, shuffled anew for every epoch."""

    def __init__(self, rows: int, batch_size: int) -> None:
        self.rows, self.batch_size = rows, batch_size
        self._current = (-1, np.arange(0))

    def __getitem__(self, step: int) -> np.ndarray:
        epoch, place = divmod(int(step), self.rows // self.batch_size)
        # Read once, since threads at an epoch's edge replace it under each other.
        known, order = self._current
        if known != epoch:
            order = np.random.default_rng(epoch).permutation(self.rows)
            self._current = (epoch, order)
        return order[place * self.batch_size : (place + 1) * self.batch_size]


class Batches:
    """A whole batch for each step number, which spares a peer all its overhead for each row."""

    def __init__(self, dataset: Sequence[Sample], batch_size: int) -> None:
        self.dataset = dataset
        self.order = Order(len(dataset), batch_size)
        self.collate = collate_for(dataset)

    def __len__(self) -> int:
        return ENDLESS

    def __getitem__(self, step: int) -> Arrays:
        dataset = self.dataset
        return self.collate([dataset[row] for row in self.order[step].tolist()])
