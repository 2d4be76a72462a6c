"""What Lightning does not tell a loader, and a resume depends on.

Its fit loop is found among the callers, and only read. For any other caller nothing changes.
"""

from __future__ import annotations

import copy
import math
import sys
from types import FrameType
from typing import Any

from ._progress import Point, Progress

_PACKAGES = ("batchkit.", "lightning.", "lightning_fabric.", "pytorch_lightning.")


def _fit_loop_in(method: str) -> Any:
    """Lightning's fit loop, if this call comes from that method with no user's code between."""
    frame: FrameType | None = sys._getframe()
    while frame and (module := str(frame.f_globals.get("__name__"))).startswith(_PACKAGES):
        if f"{module}.{frame.f_code.co_name}".endswith(f".loops.{method}"):
            return frame.f_locals["self"].trainer.fit_loop
        frame = frame.f_back
    return None


def _held(loop: Any, progress: Progress) -> Point | None:
    """The point after the batch that Lightning holds in advance, where a loader has no length."""
    held = getattr(getattr(loop, "_data_fetcher", None), "batches", None)
    return progress.recent[-1] if held and progress.recent else None


def set_epoch(progress: Progress, told: int) -> None:
    """For ``sampler.set_epoch``."""
    loop = _fit_loop_in("fit_loop.on_advance_start")
    if loop is None:
        progress.set_epoch(told)
    elif math.isfinite(loop.trainer.num_training_batches):  # Else the pass may have begun.
        # With max_steps, a resume enters an ended epoch again, and tells samplers the next.
        progress.set_epoch(loop.trainer.current_epoch)


def before_pass(progress: Progress) -> None:
    """A loader with no length is read before it is told the epoch, and maybe in vain."""
    loop = _fit_loop_in("fit_loop.setup_data")
    if loop is not None and not progress.resuming:
        progress.set_epoch(loop.epoch_progress.current.processed)
    held = _held(_fit_loop_in("training_epoch_loop.on_run_start"), progress)
    if held is not None and held.step == 1:
        progress.set_epoch(held.epoch)


def as_trained(progress: Progress) -> Progress:
    """The position to save: without a batch that has not been trained on."""
    held = _held(_fit_loop_in("fit_loop.on_save_checkpoint"), progress)
    if held is None:
        return progress
    known = filter(None, (*reversed(progress.recent), progress._loaded))
    before = (at for at in known if (at.epoch, at.step) == (held.epoch, held.step - 1))
    behind = copy.copy(progress)
    behind.at = next(before, Point(held.epoch))
    return behind
