"""What Keras has taken from a pass: how far it has trained, and steps that it must not count."""

from __future__ import annotations

import collections
import inspect
from collections.abc import Iterator
from types import FrameType
from typing import Any

from batchkit._core._errors import BackendError, StateError
from batchkit._loader._consumer import Consumer, Step
from batchkit._loader._handle import Handle
from batchkit._order._position import Point
from batchkit._order._shard import joined_jax, joined_torch


def callers() -> Iterator[FrameType]:
    """Keras' own frames on the stack, innermost first."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_globals.get("__name__", "").startswith("keras."):
            yield frame
        frame = frame.f_back


def called_by(*methods: str) -> bool:
    return any(frame.f_code.co_name in methods for frame in callers())


class Feed(Consumer):
    """``run`` is Keras' epoch iterator, which reads ahead under a strategy or on an accelerator."""

    takes_filler = False

    def __init__(self, run: Any = None, most_ahead: int = 1) -> None:
        self.steps: collections.deque[Step] = collections.deque(maxlen=most_ahead)
        self._run, self._taken = run, 0

    def took(self, step: Step) -> None:
        self.steps.append(step)
        self._taken += 1

    def end_of_epoch(self) -> None:
        # With steps_per_epoch, the pass may go on. Keras counts from 0 again where it does not.
        if self._run is not None and not 0 < self._run._steps_seen < self._taken:
            self._run = None

    def reached(self) -> Point | None:
        if self._run is None:
            return None
        ahead = self._taken - self._run._steps_seen
        if any(frame.f_code.co_name.endswith("_batch_begin") for frame in callers()):
            ahead += self._run.steps_per_execution
        if ahead > len(self.steps):
            raise StateError(
                f"Keras has read {ahead} batches that it has not trained on, so this state would "
                "lose rows.\nSave the loader's state in on_epoch_end."
            )
        return self.steps[-ahead].before if ahead > 0 else None


def ranks_must_agree(keras: Any) -> str | None:
    """What all processes must have at each step: a ``"batch"``, its ``"size"``, or None."""
    backend, spread = keras.backend.backend(), keras.distribution.distribution() is not None
    if backend == "jax" and spread and joined_jax():
        return "size"
    if backend == "torch" and joined_torch():
        # In a group, Keras reduces the gradients and the metrics at every step.
        return "batch" if spread or not called_by("predict") else None
    return None


def check_ranks(handle: Handle, step: Step, agree_on: str) -> None:
    """Every rank raises at the same step, so none is left waiting."""
    counts = handle.real_rows(step.before.epoch, step.before.step) or [step.real]
    if min(counts) == 0 or (agree_on == "size" and min(counts) != max(counts)):
        raise BackendError(
            f"the ranks have {counts} rows at step {step.before.step}, and Keras could take that "
            "step on all of them only by counting filler.\nPass drop_last=True or "
            "batches_per_epoch. To evaluate on every row, pass shard=False."
        )
