"""Keeping a training loader's epoch and Lightning's together, also through a resume."""

from __future__ import annotations

import math
from typing import Any

from batchkit._core._errors import StateError
from batchkit._loader._handle import Handle
from batchkit.integrations._loaders import length_of

from ._callers import private


def prepare_fit(loop: Any, handle: Handle) -> None:
    """A loader with no length is read before it is told the epoch."""
    progress = private(loop, "epoch_progress")
    if _resumes_within_an_epoch(loop):
        _reopen_epoch(loop, handle)
    elif handle.resuming and _resumes_after_fit(loop):
        # Lightning would end the next epoch after one step. From an epoch's end it goes on well.
        progress.current.completed -= 1
        progress.total.completed -= 1
    if not handle.resuming:
        handle.set_epoch(_epoch(loop, handle, progress.current.processed))


def enter_epoch(loop: Any, handle: Handle) -> None:
    """For ``sampler.set_epoch``, whose argument is one too many where an ended epoch is resumed."""
    batches = loop.trainer.num_training_batches
    if math.isinf(batches):
        return  # The pass has begun.
    combined, passes = private(loop, "_combined_loader"), 1
    if len(combined.flattened) > 1 and private(combined, "_mode") == "max_size_cycle":
        if handle.resuming and _resumes_within_an_epoch(loop):
            return
        # Each pass over a shorter loader is an epoch of its own, with another order.
        passes = math.ceil(batches / (length_of(handle.loader) or batches))
    handle.set_epoch(_epoch(loop, handle, loop.trainer.current_epoch * passes))
    if len(combined.flattened) == 1:
        _follow_length(loop, length_of(handle.loader))


def _follow_length(loop: Any, steps: int | None) -> None:
    """Lightning would cut all epochs to the length of one that resumed with smaller steps."""
    trainer = loop.trainer
    whole = isinstance(trainer.limit_train_batches, float) and trainer.limit_train_batches == 1
    if steps and whole and steps != private(loop, "max_batches"):
        loop.max_batches, loop._combined_loader.limits = steps, [steps]
        if isinstance(trainer.val_check_interval, float) and private(trainer, "val_check_batch"):
            trainer.val_check_batch = max(1, int(steps * trainer.val_check_interval))


def count_as_running(loop: Any, epoch: int) -> None:
    """Set Lightning's counts to what they are in the middle of an epoch."""
    progress = private(loop, "epoch_progress")
    earlier = progress.total.completed - progress.current.completed
    for counts, done in ((progress.current, epoch), (progress.total, epoch + earlier)):
        counts.ready = counts.started = done + 1
        counts.processed = counts.completed = done


def _epoch(loop: Any, handle: Handle, epoch: int) -> int:
    # Lightning cannot turn the shuffling off, and one epoch's order gives the same batches too.
    return 0 if loop.trainer.overfit_batches and handle.shuffles else epoch


def _resumes_within_an_epoch(loop: Any) -> bool:
    batches = private(loop, "epoch_loop.batch_progress")
    loaded = private(loop, "_loaded_from_state_dict")
    return bool(loaded and batches.current.processed and not batches.is_last_batch)


def _resumes_after_fit(loop: Any) -> bool:
    counts = private(loop, "epoch_progress.total")
    ended = counts.ready == counts.completed and loop.epoch_loop.batch_progress.is_last_batch
    return bool(loop.restarting and ended and private(loop, "_loaded_from_state_dict"))


def _reopen_epoch(loop: Any, handle: Handle) -> None:
    """Lightning counts an epoch as ended when max_steps, max_time or a callback cuts it short."""
    counts, combined = private(loop, "epoch_progress.current"), private(loop, "_combined_loader")
    if counts.started > counts.processed:
        return
    try:
        private(combined, "_load_state_dicts")(private(loop, "_combined_loader_states_to_load"))
    except (StateError, RuntimeError):
        return  # The training goes on with other loaders, and so with a new epoch.
    if not handle.resuming:
        return
    loop._combined_loader_states_to_load = []
    # Where Lightning had lost count before it saved, the epoch that ran was not counted as begun.
    uncounted = len(combined.flattened) == 1 and handle.upcoming.epoch == counts.started
    count_as_running(loop, counts.started - (not uncounted))
    loop.restarting = True
