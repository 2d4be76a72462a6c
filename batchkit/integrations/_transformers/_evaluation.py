"""Evaluation and prediction on a loader, which a subclass of Trainer gives in place of its own."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from batchkit._loader._handle import Handle
from batchkit._loader._loader import Loader
from batchkit.backends import TorchBatcher
from batchkit.integrations._gathering import gather_unequal

from ._uneven import Unpadded


def loader_in(dataloader: Any) -> Loader | None:
    from batchkit.integrations._torch._dataloader import DataLoader

    if type(dataloader) is DataLoader:
        return dataloader._loader
    return dataloader if type(dataloader) is Loader else None


class Evaluation:
    """The loader's batches, and the gather that goes with them."""

    def __init__(self, loader: Loader, accelerator: Any) -> None:
        self._loader, self._accelerator = loader, accelerator
        self._latest = Unpadded()
        self.dataset = loader.dataset
        self.loss_is_next = False

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        handle = Handle(self._loader)
        return handle.open(handle.batcher(TorchBatcher), consumer=self._latest)

    def gather(self, values: Any) -> Any:
        from accelerate.utils import recursively_apply

        real = self._latest.real
        if self.loss_is_next:
            # The Trainer has repeated the batch's loss for as many rows as it expected.
            values, self.loss_is_next = values.mean().repeat(real), False
        elif not real:
            values = recursively_apply(lambda part: part.reshape(-1, *part.shape[1:])[:0], values)
        return gather_unequal(self._accelerator.gather, values)
