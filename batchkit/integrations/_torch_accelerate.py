"""Telling accelerate where an epoch ends, as its own loaders do."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from batchkit._core._errors import BackendError, require
from batchkit._loader._loader import Loader


class _Epoch:
    """What accelerate reads from the loader that is being iterated."""

    end_of_dataloader = False
    # gather_for_metrics would cut rows off the end, and each rank's filler is at its own end.
    remainder = -1


def followed_by_accelerate(batches: Iterator[Any], loader: Loader) -> Iterator[Any]:
    """``batches``, such that ``accumulate`` steps the optimizer on the last of them."""
    state = require("accelerate.state", "A prepared DataLoader").GradientState()
    if not (hasattr(state, "_add_dataloader") and hasattr(state, "_remove_dataloader")):
        raise BackendError(
            "this version of accelerate cannot be told where an epoch ends.\n"
            "Leave the DataLoader out of accelerator.prepare: it needs no preparing."
        )
    epoch, progress = _Epoch(), loader._runner.progress
    state._add_dataloader(epoch)
    try:
        steps = None
        for batch in batches:
            steps = steps or _length(loader)
            epoch.end_of_dataloader = progress.at.finished or progress.at.step >= steps
            yield batch
    finally:
        state._remove_dataloader(epoch)


def _length(loader: Loader) -> float:
    try:
        return len(loader)
    except TypeError:
        return float("inf")
