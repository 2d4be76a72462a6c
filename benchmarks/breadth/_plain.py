"""Loaders by hand: a function that makes a whole batch, inside torch's DataLoader."""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from ._case import Setting


def _same(batch: Any) -> Any:
    return batch


def _loader(dataset: Any, workers: int, **options: Any) -> DataLoader:
    if workers:
        options |= {"num_workers": workers, "persistent_workers": True, "prefetch_factor": 8}
    return DataLoader(dataset, None, collate_fn=_same, **options)


class Order:
    """The rows of each batch from the step `start` on. A shuffle is new in each epoch."""

    def __init__(self, rows: int, batch: int, shuffle: bool = True, start: int = 0) -> None:
        self.rows, self.batch, self.shuffle, self.start, self.epoch = rows, batch, shuffle, start, 0

    def __iter__(self) -> Iterator[np.ndarray]:
        self.epoch += 1
        order = np.arange(self.rows)
        if self.shuffle:
            np.random.default_rng(self.epoch).shuffle(order)
        starts = range(self.start * self.batch, self.rows, self.batch)
        return (order[start : start + self.batch] for start in starts)


class _Batches:
    def __init__(self, make: Callable[[np.ndarray], Any]) -> None:
        self.make = make

    def __getitem__(self, rows: np.ndarray) -> Any:
        return self.make(rows)


def by_rows(
    make: Callable[[np.ndarray], Any], order: Iterable[Any], workers: int = 0
) -> DataLoader:
    return _loader(_Batches(make), workers, sampler=order)


class _Stream(IterableDataset):
    def __init__(
        self, share: Callable[[int, int], Iterator[Any]], batch: int, collate: Any
    ) -> None:
        self.share, self.batch, self.collate = share, batch, collate

    def __iter__(self) -> Iterator[Any]:
        worker = get_worker_info()
        samples = self.share(worker.id, worker.num_workers) if worker else self.share(0, 1)
        return map(self.collate, iter(lambda: list(islice(samples, self.batch)), []))


def by_stream(
    share: Callable[[int, int], Iterator[Any]], batch: int, collate: Any, workers: int = 0
) -> DataLoader:
    """`share(worker, workers)` gives the samples of one worker."""
    return _loader(_Stream(share, batch, collate), workers)


def our_loader(setting: Setting, source: Any, batch: int, workers: int = 0, **options: Any) -> Any:
    """A loader whose workers persist, as the plain side's do, until the case ends."""
    import batchkit as bk

    pool = bk.Processes(persistent=True) if workers else None
    loader = bk.Loader(source, batch, num_workers=workers, pool=pool, backend="numpy", **options)
    return setting.stack.enter_context(loader)
