"""What Lightning does not tell a loader, and a resume depends on.

Its fit loop is found among the callers, and only read. For any other caller nothing changes.
"""

from __future__ import annotations

import functools
import math
import sys
from types import FrameType
from typing import Any

from batchkit._core._errors import log
from batchkit._core._versions import warn_if_old
from batchkit._loader._door import Door
from batchkit._plan._position import Point

_PACKAGES = ("batchkit.", "lightning.", "lightning_fabric.", "pytorch_lightning.")
# The module, the class and a name that must be in its code or among its methods.
_HOOKS = (
    ("fit_loop", "_FitLoop", "setup_data"),
    ("fit_loop", "_FitLoop", "on_advance_start"),
    ("fit_loop", "_FitLoop", "on_save_checkpoint"),
    ("training_epoch_loop", "_TrainingEpochLoop", "on_run_start"),
    ("fetchers", "_PrefetchDataFetcher", "__next__"),
)


@functools.cache
def _check_hooks(package: str) -> None:
    for module, name, method in _HOOKS:
        cls = getattr(sys.modules.get(f"{package}.loops.{module}"), name, None)
        if not hasattr(cls, method):
            log.warning(
                "this version of Lightning has no %s.%s, through which a loader follows its fit "
                "loop, so a resume may repeat or skip batches.\nInstall Lightning 2.6, or save "
                "and load loader.state_dict() in a callback of your own.",
                name,
                method,
            )
            return


def _fit_loop_in(method: str) -> Any:
    """Lightning's fit loop, if this call comes from that method with no user's code between."""
    frame: FrameType | None = sys._getframe()
    while frame and (module := str(frame.f_globals.get("__name__"))).startswith(_PACKAGES):
        if module.startswith(("lightning.pytorch.", "pytorch_lightning.")):
            _check_hooks("lightning.pytorch" if module[0] == "l" else "pytorch_lightning")
        if f"{module}.{frame.f_code.co_name}".endswith(f".loops.{method}"):
            trainer = frame.f_locals["self"].trainer
            if trainer.ckpt_path is not None:
                warn_if_old(module.partition(".")[0], "this resume may train for an extra epoch")
            return trainer.fit_loop
        frame = frame.f_back
    return None


def _held(loop: Any, door: Door) -> Point | None:
    """The point after the batch that Lightning holds in advance, where a loader has no length."""
    held = getattr(getattr(loop, "_data_fetcher", None), "batches", None)
    return door.latest if held else None


def set_epoch(door: Door, told: int) -> None:
    """For ``sampler.set_epoch``."""
    loop = _fit_loop_in("fit_loop.on_advance_start")
    if loop is None:
        door.set_epoch(told)
    elif math.isfinite(loop.trainer.num_training_batches):  # Else the pass may have begun.
        # With max_steps, a resume enters an ended epoch again, and tells samplers the next.
        door.set_epoch(loop.trainer.current_epoch)


def before_pass(door: Door) -> None:
    """A loader with no length is read before it is told the epoch, and maybe in vain."""
    loop = _fit_loop_in("fit_loop.setup_data")
    if loop is not None and not door.resuming:
        door.set_epoch(loop.epoch_progress.current.processed)
    held = _held(_fit_loop_in("training_epoch_loop.on_run_start"), door)
    if held is not None and held.step == 1:
        door.set_epoch(held.epoch)


def holds_a_batch(door: Door) -> bool:
    """Whether a checkpoint is being saved before the latest batch has been trained on."""
    return _held(_fit_loop_in("fit_loop.on_save_checkpoint"), door) is not None
