"""Telling accelerate where an epoch ends, and keeping its gathers to the real rows."""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from batchkit._core._errors import BackendError, require
from batchkit._loader._consumer import Consumer, Step
from batchkit._loader._handle import Handle
from batchkit.backends._batcher import Batcher
from batchkit.integrations._gathering import gather_unequal
from batchkit.integrations._loaders import length_of


class _Epoch(Consumer):
    """What accelerate reads from the loader that is being iterated."""

    end_of_dataloader = False
    # With a remainder, accelerate cuts rows off the end, and each rank's filler is at its own end.
    remainder = 0
    step: Step

    def __init__(self, batch_size: int | None) -> None:
        self.batch_size = batch_size

    def took(self, step: Step) -> None:
        self.step = step


class FollowedByAccelerate(Iterator[Any]):
    """A pass, such that ``accumulate`` steps the optimizer on its last batch.

    A generator would end at an error, and so lose the rest of the epoch for a caller that goes on.
    """

    def __init__(self, handle: Handle, batcher: Batcher) -> None:
        state = self._state = require("accelerate.state", "A prepared DataLoader").GradientState()
        if not (hasattr(state, "_add_dataloader") and hasattr(state, "_remove_dataloader")):
            raise BackendError(
                "this version of accelerate cannot be told where an epoch ends.\n"
                "Install accelerate 1.16, or upgrade batchkit."
            )
        settings = handle.settings
        self._handle = handle
        self._epoch = _Epoch(settings.batch_size if settings.batch_sampler is None else None)
        self._batches = handle.open(batcher, consumer=self._epoch)
        self._steps: float | None = None
        self._leave: Callable[[], object] = lambda: None

    def __next__(self) -> Any:
        try:
            batch = next(self._batches)
        except StopIteration:
            self._leave()
            raise
        if self._steps is None:
            self._steps = length_of(self._handle.loader) or math.inf
            self._state._add_dataloader(self._epoch)
            self._leave = weakref.finalize(self, self._state._remove_dataloader, self._epoch)
        at = self._handle.at
        self._epoch.end_of_dataloader = at.finished or at.step >= self._steps
        return batch


@functools.cache
def extend_gathers() -> None:
    """Let ``Accelerator`` gather unequal batches, and leave out a prepared loader's filler.

    A loader never meets the accelerator that prepares it, so this wraps the methods of the class.
    """
    accelerate = require("accelerate", "A prepared DataLoader")
    kind, apply = accelerate.Accelerator, accelerate.utils.recursively_apply
    plain_gather, plain_for_metrics = kind.gather, kind.gather_for_metrics

    @functools.wraps(plain_gather)
    def gather(self: Any, tensor: Any) -> Any:
        if self.num_processes == 1:
            return plain_gather(self, tensor)
        return gather_unequal(functools.partial(plain_gather, self), tensor)

    @functools.wraps(plain_for_metrics)
    def gather_for_metrics(self: Any, input_data: Any, use_gather_object: bool = False) -> Any:
        epoch = self.gradient_state.active_dataloader
        if isinstance(epoch, _Epoch):
            # The ranks must choose alike, and an emptied list would pass for one of tensors.
            try:
                apply(lambda leaf: leaf, input_data, error_on_other_type=True)
            except TypeError:
                use_gather_object = True
            if self.num_processes > 1 and not use_gather_object:
                input_data = apply(lambda leaf: leaf if leaf.ndim else leaf[None], input_data)
            if epoch.step.size != epoch.batch_size and _is_repeated(input_data, epoch.batch_size):
                input_data = input_data[: epoch.step.size]
            input_data = _real(input_data, epoch.step, use_gather_object)
        return plain_for_metrics(self, input_data, use_gather_object)

    kind.gather, kind.gather_for_metrics = gather, gather_for_metrics


def _real(value: Any, step: Step, objects: bool) -> Any:
    """``value`` without the entries of filler. Among ``objects``, a list has an entry a row."""
    if step.real == step.size:
        return value
    if isinstance(value, Mapping):
        kind: Any = type(value)
        return kind({key: _real(part, step, objects) for key, part in value.items()})
    if not isinstance(value, (list, tuple)):
        if not getattr(value, "ndim", 0):
            return value
    elif not objects or (type(value) is tuple and step.real and all(map(_is_column, value))):
        parts = (_real(part, step, objects) for part in value)
        return require("accelerate.utils", "accelerate").honor_type(value, parts)
    if step.real and len(value) not in (step.size, step.real, 1):
        raise BackendError(
            f"gather_for_metrics got {len(value)} entries for a batch of {step.size} rows, of "
            f"which {step.size - step.real} are filler, and cannot tell which to leave out.\n"
            "Leave out pad_last, or select by batch.valid and call accelerator.gather."
        )
    return value[: step.real]


def _is_repeated(value: Any, times: int | None) -> bool:
    """``loss.repeat(batch_size)``, which accelerate's examples leave it to cut to a short batch."""
    is_tensor = hasattr(value, "is_floating_point") and value.shape == (times,)
    return is_tensor and value.is_floating_point() and bool((value == value[0]).all())


def _is_column(value: Any) -> bool:
    return isinstance(value, list) or bool(getattr(value, "ndim", 0))
