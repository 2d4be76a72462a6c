"""What a loader's collation does under a Trainer. It runs in the workers, on numpy."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from batchkit._collate._columns import samples_of
from batchkit._collate._snapshot import snapshot
from batchkit._core._errors import BackendError, CollateError, name_type
from batchkit._core._tensors import Array
from batchkit._pipeline._block import Block
from batchkit._pipeline._pipeline import Pipeline

_POSITIONS = ("position_ids", "positions")


class Fitting:
    """Takes unused columns out before collation, and keeps the documents of packed rows apart."""

    def __init__(self, trainer: Any) -> None:
        import transformers

        trainer._set_signature_columns_if_needed()
        if getattr(trainer, "_signature_columns", None) is None:
            raise BackendError(
                f"use_loader cannot tell which columns {name_type(type(trainer))} uses in "
                f"transformers {transformers.__version__}.\nInstall transformers 5.27."
            )
        # The Trainer may have been given the model inside a wrapper, such as PEFT's.
        model = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
        model = model.get_base_model() if hasattr(model, "get_base_model") else model
        parameters = inspect.signature(model.forward).parameters.values()
        self.named = frozenset(parameter.name for parameter in parameters)
        self.takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
        self.drops = bool(trainer.args.remove_unused_columns)
        self.columns = frozenset(trainer._signature_columns)
        config = getattr(model, "config", None)
        self.caches = "use_cache" in self.named and bool(getattr(config, "use_cache", False))
        self._model = type(model).__name__
        self._pretrained = isinstance(model, transformers.PreTrainedModel)

    def __call__(self, pipeline: Pipeline, block: Block, collate: Callable[[], None]) -> None:
        columns: Any = block.columns
        rows = columns if isinstance(columns, list) else [columns]
        if not all(isinstance(row, Mapping) for row in rows):
            return collate()
        packed, unused = _is_packed(columns), set[Any]()
        if self.drops and pipeline.collate_fn is not None:
            block.columns = [_Used(row, self.columns) for row in samples_of(columns)]
        elif self.drops:
            # TRL names what its collator reads, but here the samples go straight to the model.
            unused = {key for row in rows for key in row} - self.columns - self.named
            is_named = all(path and "*" not in path for path in pipeline.rules)
            if pipeline.batch_transform is None and is_named:
                early = unused - {str(path).partition(".")[0] for path in pipeline.rules}
                kept = [_without(row, early) for row in rows] if early else rows
                if not kept[0]:
                    raise _unused_by_model(rows[0])
                block.columns = kept if isinstance(columns, list) else kept[0]
                unused -= early
        collate()
        if isinstance(block.batch, Mapping):
            batch = _without(block.batch, unused)
            if not batch:
                raise _unused_by_model(block.batch)
            block.batch = self._apart(batch) if packed else batch

    def _apart(self, batch: dict[Any, Any]) -> dict[Any, Any]:
        if np.ndim(batch.get("attention_mask", ())) > 2 or "segment_ids" in self.named:
            return batch
        taken = self.named.intersection(batch, _POSITIONS)
        if "position_ids" in taken and "use_cache" in self.named:
            positions, labels = batch["position_ids"], batch.get("labels")
            if type(labels) is np.ndarray and labels.shape == np.shape(positions):
                batch["labels"] = np.where(positions == 0, np.int64(-100), labels)
            return {**batch, "use_cache": np.array(False)}
        if taken and not self._pretrained:
            return batch
        if {"position_ids", "use_cache"} <= self.named:
            raise CollateError(
                f"the documents of a packed row would attend to each other: {self._model} gets no "
                f"position_ids, only {list(batch)}.\nLeave out Packed's positions= and the "
                "loader's collate_fn. If the documents may see each other, pass positions=None."
            )
        raise CollateError(
            f"{self._model} cannot keep the documents of a packed row apart by their positions.\n"
            "Batch them with bk.ByLength instead. If they may see each other, pass positions=None "
            "to Packed."
        )


def _unused_by_model(fields: Any) -> CollateError:
    return CollateError(
        f"the model takes none of the fields {list(fields)}.\n"
        "Give them the names of its arguments, as with bk.transforms.Rename."
    )


class _Used(dict[Any, Any]):
    """A sample's used columns. A collator that asks for another by name gets that too."""

    def __init__(self, sample: Mapping[Any, Any], used: frozenset[str]) -> None:
        super().__init__((key, sample[key]) for key in sample if key in used)
        self._unused = {key: sample[key] for key in sample if key not in used}

    def __missing__(self, key: Any) -> Any:
        return snapshot(self._unused[key])

    def get(self, key: Any, default: Any = None, /) -> Any:
        return self[key] if key in self or key in self._unused else default

    def pop(self, key: Any, /, *default: Any) -> Any:
        if key in self._unused and key not in self:
            return snapshot(self._unused.pop(key))
        return super().pop(key, *default)


def _without(fields: Mapping[Any, Any], keys: set[Any]) -> dict[Any, Any]:
    return {key: fields[key] for key in fields if key not in keys}


def _is_packed(columns: Any) -> bool:
    """Whether some row's positions start again, or have ``Packed``'s mark beside them."""
    if not isinstance(columns, list):
        names = [name for name in (*_POSITIONS, "attention_mask", "use_cache") if name in columns]
        if not any(name in columns for name in _POSITIONS):
            return False
        columns = samples_of({name: columns[name] for name in names})
    return any(_restarts(row, name) for row in columns for name in _POSITIONS if name in row)


def _restarts(row: Mapping[Any, Any], name: str) -> bool:
    if "use_cache" in row and not row["use_cache"]:
        return True
    try:
        positions: Array = np.asarray(row[name])
    except ValueError:  # Ragged, and so some other column of that name.
        return False
    if positions.ndim != 1 or positions.dtype.kind not in "iu":
        return False
    if np.shape(mask := row.get("attention_mask", 0)) == positions.shape:
        positions = positions[np.not_equal(mask, 0)]
    counts = (positions[1:] == positions[:-1] + 1) | (positions[1:] == 0)
    return bool(counts.all() and (positions[1:] == 0).any())
