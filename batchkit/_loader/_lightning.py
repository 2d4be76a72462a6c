"""Noticing the one way in which Lightning loses a loader's position."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Sized

from ._progress import Progress


def warn_if_read_ahead(loader: Sized, progress: Progress) -> None:
    """For ``sampler.set_epoch``, which Lightning calls just after it has read a first batch."""
    if len(progress.recent) != 1 or progress.at is not progress.recent[0] or progress.at.finished:
        return
    if "lightning.pytorch" not in sys.modules and "pytorch_lightning" not in sys.modules:
        return
    try:
        len(loader)
    except TypeError:
        warnings.warn(
            "Lightning reads a loader that has no length one batch ahead, and before it sets the "
            "epoch, so a resumed run would skip a batch or repeat the first epoch's order.\n"
            "To resume exactly, pass batches_per_epoch= to the Loader.",
            stacklevel=3,
        )
