"""Makes the Trainer's own DataLoader carry row numbers inside each batch."""

from __future__ import annotations

import copy
from collections.abc import Iterator, MutableMapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from batchkit._core._errors import CollateError, SourceError, name_rows, name_type

from ._filler import Filler, MarkedSampler, Proxy

# A key, because the Trainer rebuilds batches and so drops attributes.
KEY = "_batchkit_rows"


@dataclass(eq=False)
class Rows:
    """Neither a tensor nor a container, so pinning and device moves pass it on as it is."""

    indices: NDArray[np.int64]
    valid: NDArray[np.bool_]


class _Dataset(Proxy):
    def __getitem__(self, row: Any) -> Any:
        return self._wrapped[row]

    def __getitems__(self, rows: list[int]) -> tuple[Any, Rows]:
        if not all(hasattr(row, "__index__") for row in rows):
            raise SourceError(
                f"track_rows needs row numbers, but the sampler gave {rows[:3]!r}.\n"
                "Use a sampler that yields integers."
            )
        numbers = [int(row) for row in rows]
        many = getattr(self._wrapped, "__getitems__", None)
        samples = many(numbers) if many else [self._wrapped[row] for row in numbers]
        if isinstance(samples, list) and len(samples) != len(numbers):
            raise SourceError(
                f"the dataset gave {len(samples)} samples for {name_rows(numbers)}.\n"
                "track_rows needs one for each row: filter the dataset before training."
            )
        valid = [not isinstance(row, Filler) for row in rows]
        return samples, Rows(np.array(numbers, np.int64), np.array(valid, bool))


@dataclass
class _Collator:
    collate: Any

    def __call__(self, fetched: tuple[Any, Rows]) -> Any:
        samples, rows = fetched
        batch = self.collate(samples)
        if not isinstance(batch, MutableMapping):
            raise CollateError(
                f"the data collator made a {name_type(type(batch))} of {name_rows(rows.indices)}, "
                "and track_rows needs a mapping.\nReturn a dict of the model's arguments."
            )
        batch = copy.copy(batch)  # A collator may hand out one dict again and again.
        batch[KEY] = rows
        return batch


class _Plain(Proxy):
    """A loader that carries rows, as the user's code expects it: without them."""

    def __iter__(self) -> Iterator[Any]:
        for batch in self._wrapped:
            del batch[KEY]
            yield batch


class CarriesRows:
    """The base of a loader that puts ``KEY`` in its batches itself."""


def for_user(loader: Any) -> Any:
    dataset = getattr(loader, "dataset", None)
    carries = isinstance(dataset, _Dataset) or isinstance(loader, CarriesRows)
    return _Plain(loader) if carries and type(loader) is not _Plain else loader


def refuse_stream(dataset: Any, what: str) -> None:
    import torch

    if isinstance(dataset, torch.utils.data.IterableDataset):
        raise SourceError(
            f"track_rows needs row numbers, but {what} is a stream ({name_type(type(dataset))}).\n"
            "Give the Trainer a dataset with __len__ and __getitem__, such as a datasets.Dataset."
        )


def carry_rows(loader: Any, what: str) -> Any:
    """Change a finished loader in place, so columns, sampler and seeds stay the Trainer's."""
    import torch
    from accelerate.data_loader import DataLoaderDispatcher

    if isinstance(loader, CarriesRows):
        return loader
    if type(loader) is _Plain:  # The Trainer keeps loaders with persistent workers.
        return loader._wrapped
    plain = torch.utils.data.DataLoader
    base = getattr(loader, "base_dataloader", loader)
    if getattr(type(base), "__iter__", None) is not plain.__iter__:
        raise SourceError(
            f"track_rows cannot see which rows the loader of {what} reads: it is a "
            f"{name_type(type(base))}.\nLet the Trainer build it, or use torch's own DataLoader."
        )
    if isinstance(base.dataset, _Dataset):
        return loader
    refuse_stream(base.dataset, what)
    if issubclass(type(loader), DataLoaderDispatcher):
        raise SourceError(
            f"track_rows cannot follow the rows of {what} when one process reads for all.\n"
            "Take dispatch_batches out of accelerator_config."
        )
    if base.batch_sampler is None:
        raise SourceError(
            f"track_rows cannot see the rows in a batch of {what}: its loader has batch_size=None."
            "\nGive the DataLoader a batch_size or a batch_sampler."
        )
    # DataLoader refuses these as assignments. Workers that already run hold the bare dataset.
    vars(base).update(
        dataset=_Dataset(base.dataset),
        collate_fn=_Collator(base.collate_fn),
        batch_sampler=MarkedSampler(base.batch_sampler),
        _iterator=None,
    )
    return loader
