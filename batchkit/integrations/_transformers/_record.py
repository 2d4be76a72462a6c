"""What a callback is told about a micro-batch."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

Phase = Literal["train", "eval", "predict"]


@dataclass(frozen=True, eq=False, kw_only=True)
class Record:
    """One micro-batch in one process. Arrays are numpy copies with one entry a row.

    16-bit floats become float32. ``loss`` includes filler, and for a model that takes
    ``num_items_in_batch`` it is the micro-batch's share of the step. ``start_logits`` and
    ``end_logits`` are stacked on a last axis of ``logits``.
    """

    phase: Phase
    """``"train"``, ``"eval"`` or ``"predict"``."""
    split: str
    """``"train"``, or the prefix of the metrics, which tells several datasets apart."""
    step: int
    """How many optimizer steps the weights had taken."""
    rank: int
    """The process, which sees only its own micro-batches."""
    indices: NDArray[np.int64]
    """Rows of the dataset that the Trainer was given."""
    valid: NDArray[np.bool_]
    """False for filler, which repeats a row so that all processes have work."""
    loss: float | None
    """The Trainer's loss for the whole micro-batch."""
    logits: NDArray[Any] | None
    """The model's logits, or None if its output has none."""
    labels: NDArray[Any] | None
    """The batch's labels, or None if it has none."""
    embeddings: NDArray[Any] | None
    """The output of the module that ``track_rows`` was given, or None."""
