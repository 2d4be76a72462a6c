from collections.abc import Generator, Sequence
from functools import partial
from typing import Any

from .. import by_hand
from ..race import Contender
from ..workloads import Sample


def load(
    dataset: Sequence[Sample], batch_size: int, collate: str, **settings: Any
) -> Generator[Any, None, None]:
    from torch.utils.data import DataLoader

    if settings.get("num_workers"):
        settings["persistent_workers"] = True
    if collate == "whole batches":
        batches = by_hand.Batches(dataset, batch_size)
        loader = DataLoader(batches, batch_size=None, collate_fn=_unchanged, **settings)
    else:
        collate_fn = {
            "default": None,
            "numpy": by_hand.collate_for(dataset),
            "numpy to tensors": partial(_to_tensors, by_hand.collate_for(dataset)),
        }[collate]
        loader = DataLoader(dataset, batch_size, shuffle=True, collate_fn=collate_fn, **settings)
    yield from by_hand.epochs(loader)


def load_then_convert(*args: Any, **settings: Any) -> Generator[Any, None, None]:
    """Small arrays travel faster pickled than as tensors in shared memory."""
    import torch

    for batch in load(*args, **settings):
        yield {name: torch.from_numpy(array) for name, array in batch.items()}


def load_columns(
    dataset: Sequence[Sample], batch_size: int, index: str
) -> Generator[Any, None, None]:
    import torch
    from torch.utils.data import BatchSampler, DataLoader, RandomSampler, TensorDataset

    columns = by_hand.stack(dataset)
    tensors = TensorDataset(*map(torch.from_numpy, columns.values()))
    if index == "row by row":
        loader = DataLoader(tensors, batch_size, shuffle=True)
    elif index == "BatchSampler":
        batches = BatchSampler(RandomSampler(tensors), batch_size, drop_last=False)
        loader = DataLoader(tensors, batch_size=None, sampler=batches)
    else:
        order = by_hand.Order(len(dataset), batch_size)
        sampler = (torch.from_numpy(order[step]) for step in range(by_hand.ENDLESS))
        loader = DataLoader(tensors, batch_size=None, sampler=sampler, collate_fn=_unchanged)
    for batch in by_hand.epochs(loader):
        yield dict(zip(columns, batch))


def _unchanged(batch: Any) -> Any:
    return batch


def _to_tensors(collate: by_hand.Collate, samples: Sequence[Sample]) -> dict[str, Any]:
    import torch

    return {name: torch.from_numpy(array) for name, array in collate(samples).items()}


def processes(collate: str, prefetch_factor: int) -> Contender:
    settings = {"collate": collate, "num_workers": 2, "prefetch_factor": prefetch_factor}
    return Contender("torch, 2 workers", load, settings, ("torch",), 2 * prefetch_factor)


def inline(collate: str) -> Contender:
    return Contender("torch, 0 workers", load, {"collate": collate}, ("torch",))


def columns(index: str) -> Contender:
    return Contender("torch TensorDataset", load_columns, {"index": index}, ("torch",))
