"""A loader's batches, as the Trainer expects those of its own DataLoader."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from batchkit._core._batch import Batch
from batchkit._core._errors import CollateError, name_type
from batchkit._loader._handle import Handle
from batchkit._loader._loader import Loader
from batchkit.backends import TorchBatcher
from batchkit.backends._packed_rows import BOUNDS, LONGEST

from ._fitting import Fitting
from ._loader import KEY, CarriesRows, Rows
from ._uneven import Inputs, Unpadded

_LABELS = ("label", "label_ids")  # transformers' default collator calls these "labels".


class Batches:
    """Fields are dropped and renamed as the Trainer and its default collator would do it."""

    def __init__(self, loader: Loader, fitting: Fitting, *, resumed: bool) -> None:
        self._loader, self._fitting, self._resumed = loader, fitting, resumed

    @property
    def dataset(self) -> Any:
        return self._loader.dataset

    def __len__(self) -> int:
        return len(self._loader)

    def set_epoch(self, epoch: int) -> None:
        # After a resume, the Trainer counts the epochs of a loader with no length from 0 again.
        if not self._resumed:
            self._loader.set_epoch(epoch)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        handle, training = Handle(self._loader), Unpadded()
        with handle.fitted(self._fitting):
            for batch in handle.open(handle.batcher(TorchBatcher), consumer=training):
                inputs = Inputs(self._inputs(batch, handle.settings.index_field))
                # A batch sampler's batches are meant to differ in their rows, as ByLength's do.
                whole = handle.settings.batch_sampler is not None
                inputs.weight = min(training.real, 1) if whole else training.real
                yield inputs

    def _inputs(self, batch: Any, index: str | None) -> dict[str, Any]:
        if not isinstance(batch, Batch):
            raise CollateError(
                f"the loader gave a {name_type(type(batch))}, but the Trainer needs the model's "
                "arguments by name.\nGive the loader samples that are dicts."
            )
        inputs, fitting = dict(batch), self._fitting
        if index is not None and fitting.drops and index not in fitting.columns:
            del inputs[index]
        for name in _LABELS:
            if name in inputs and "labels" not in inputs:
                inputs["labels"] = inputs.pop(name)
        if getattr(inputs.get("use_cache"), "ndim", None) == 0:
            # DataParallel cannot scatter a tensor with no axis.
            inputs.update({k: inputs[k].item() for k in ("use_cache", *LONGEST) if k in inputs})
            if not fitting.takes_any:
                unnamed = {*BOUNDS, *LONGEST} - fitting.named
                inputs = {name: inputs[name] for name in inputs if name not in unnamed}
        elif fitting.caches and "position_ids" in inputs:  # A collator may have packed the rows.
            inputs["use_cache"] = False
        return inputs


class TrackedBatches(Batches, CarriesRows):
    def _inputs(self, batch: Any, index: str | None) -> dict[str, Any]:
        return {**super()._inputs(batch, index), KEY: Rows(batch.indices, batch.valid)}
