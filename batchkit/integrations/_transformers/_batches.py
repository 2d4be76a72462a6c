"""A loader's batches, as the Trainer expects those of its own DataLoader."""

from __future__ import annotations

import warnings
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from batchkit._core._batch import Batch
from batchkit._core._errors import CollateError, name_type
from batchkit._loader._door import Door
from batchkit._loader._loader import Loader
from batchkit.backends import TorchBatcher

from ._loader import KEY, CarriesRows, Rows

_LABELS = ("label", "label_ids")  # transformers' default collator calls these "labels".


class Batches:
    """Fields are dropped and renamed as the Trainer and its default collator would do it."""

    def __init__(self, loader: Loader, trainer: Any, *, resumed: bool) -> None:
        trainer._set_signature_columns_if_needed()
        self._loader, self._resumed = loader, resumed
        self._named: Collection[str] = set(trainer._signature_columns)
        self._drops = trainer.args.remove_unused_columns
        self._uses_cache = getattr(getattr(trainer.model, "config", None), "use_cache", False)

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
        door = Door(self._loader)
        for step, batch in enumerate(door.open(door.batcher(TorchBatcher))):
            inputs = self._inputs(batch)
            if not step and (fault := self._packing_fault(batch, inputs)):
                warnings.warn(
                    f"The documents of a packed row will attend to each other: {fault}",
                    stacklevel=2,
                )
            yield inputs

    def _inputs(self, batch: Any) -> dict[str, Any]:
        if not isinstance(batch, Batch):
            raise CollateError(
                f"the loader gave a {name_type(type(batch))}, but the Trainer needs the model's "
                "arguments by name.\nGive the loader samples that are dicts."
            )
        inputs = {name: batch[name] for name in batch if name in self._named or not self._drops}
        if not inputs:
            raise CollateError(
                f"the model takes none of the batch's fields, {list(batch)}.\n"
                "Give them the names of its arguments, as with bk.transforms.Rename."
            )
        for name in _LABELS:
            if name in inputs and "labels" not in inputs:
                inputs["labels"] = inputs.pop(name)
        return inputs

    def _packing_fault(self, batch: Batch, inputs: Mapping[str, Any]) -> str | None:
        positions = inputs.get("position_ids")
        if positions is None:
            lost = [name for name in batch if name in ("positions", "position_ids")]
            if lost and lost[0] not in self._named:
                return (
                    f"the model takes no field {lost[0]!r}.\nPass positions='position_ids' to "
                    "Packed, and use a model that reads them; or pass positions=None if the "
                    "documents may see each other."
                )
            return None
        mask = inputs.get("attention_mask")
        if positions.ndim != 2 or (mask is not None and mask.shape != positions.shape):
            return None
        # Padding has position 0 too, but never goes on to 1 inside the mask.
        restarts = (positions[:, 1:-1] == 0) & (positions[:, 2:] == 1)
        if mask is not None and (restarts & (mask[:, :-2] != 0)).any():
            return "models ignore their positions beside an attention_mask.\nLeave that field out."
        if mask is None and self._uses_cache and restarts.any():
            return "models ignore their positions while they cache.\nSet use_cache=False."
        return None


class TrackedBatches(Batches, CarriesRows):
    def _inputs(self, batch: Any) -> dict[str, Any]:
        return {**super()._inputs(batch), KEY: Rows(batch.indices, batch.valid)}
