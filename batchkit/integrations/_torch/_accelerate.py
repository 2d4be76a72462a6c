"""Telling accelerate where an epoch ends, as its own loaders do."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from batchkit._core._errors import BackendError, require
from batchkit._loader._door import Door
from batchkit.integrations._loaders import length_of


class _Epoch:
    """What accelerate reads from the loader that is being iterated."""

    end_of_dataloader = False
    # gather_for_metrics would cut rows off the end, and each rank's filler is at its own end.
    remainder = -1


class FollowedByAccelerate(Iterator[Any]):
    """``batches``, such that ``accumulate`` steps the optimizer on the last of them.

    A generator would end at an error, and so lose the rest of the epoch for a caller that goes on.
    """

    def __init__(self, batches: Iterator[Any], door: Door) -> None:
        state = self._state = require("accelerate.state", "A prepared DataLoader").GradientState()
        if not (hasattr(state, "_add_dataloader") and hasattr(state, "_remove_dataloader")):
            raise BackendError(
                "this version of accelerate cannot be told where an epoch ends.\n"
                "Leave the DataLoader out of accelerator.prepare: it needs no preparing."
            )
        self._batches, self._door = batches, door
        self._epoch = _Epoch()
        self._steps: float | None = None
        self._leave: Callable[[], object] = lambda: None

    def __next__(self) -> Any:
        try:
            batch = next(self._batches)
        except StopIteration:
            self._leave()
            raise
        if self._steps is None:
            self._steps = length_of(self._door.loader) or math.inf
            self._state._add_dataloader(self._epoch)
            self._leave = weakref.finalize(self, self._state._remove_dataloader, self._epoch)
        at = self._door.at
        self._epoch.end_of_dataloader = at.finished or at.step >= self._steps
        return batch
