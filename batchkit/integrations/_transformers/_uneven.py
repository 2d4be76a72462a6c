"""Steps in which the processes have unequal numbers of rows, or one has only filler."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from batchkit._loader._consumer import Consumer, Step
from batchkit.integrations._gathering import gather_unequal


class Unpadded(Consumer):
    """Switches ``pad_last`` off, since a loss would count its rows."""

    takes_filler = False
    real = 0  # Of the latest batch.

    def took(self, step: Step) -> None:
        self.real = step.real


class Inputs(dict[str, Any]):
    """A batch. One with no real row is run too, since the other processes wait for gradients."""

    weight = 1  # Among the batches of its step; 0 if it is filler.
    _labels: dict[str, Any]

    def hide_labels(self) -> None:
        """The Trainer divides the loss by the count of all processes' labels that are not -100."""
        import torch

        names = [name for name in ("labels", "shift_labels") if torch.is_tensor(self.get(name))]
        self._labels = {name: self[name] for name in names}
        for name in names:
            self[name] = torch.full_like(self[name], -100, dtype=torch.int64)

    def show_labels(self) -> None:
        """A mean over no labels would be NaN."""
        self.update(self._labels)


def weighed_step(trainer: Any, step: Callable[[], Any], weight: int, *, counted: bool) -> Any:
    """Run a training step. ``counted`` says that the Trainer has counted all processes' labels."""
    import torch

    accelerator, factor = trainer.accelerator, min(weight, 1)
    is_share = trainer.loss_is_scaled_for_ga
    if is_share is None:  # As Trainer.training_step decides it.
        takes_count = trainer.model_accepts_loss_kwargs and counted
        is_share = takes_count or trainer.compute_loss_func is not None
    if not is_share:
        # The processes' means are averaged, so a row of a short batch would weigh more.
        weights = accelerator.gather(torch.tensor([float(weight)], device=accelerator.device))
        factor = weight / weights.mean() if weight else 0
    gather, backward = accelerator.gather, accelerator.backward
    with _replaced(
        accelerator,
        gather=functools.partial(gather_unequal, gather),  # TRL gathers a value for each row.
        backward=lambda loss, **options: backward(loss * factor, **options),
    ):
        return step() * factor


@contextlib.contextmanager
def _replaced(accelerator: Any, **methods: Any) -> Iterator[None]:
    own = vars(accelerator)
    before = {name: own[name] for name in methods if name in own}
    own.update(methods)
    try:
        yield
    finally:
        for name in methods:
            own.pop(name, None)
        own.update(before)
