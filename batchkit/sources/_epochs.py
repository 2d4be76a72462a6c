"""Telling sources and samplers the epoch."""

from __future__ import annotations

import contextlib
import weakref
from typing import Any

from ._streams._dataset_shards import epoch_for

# The `epoch` attribute of each, as a loader last left it.
_left: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def pass_epoch(target: Any, epoch: int) -> None:
    set_epoch = getattr(target, "set_epoch", None)
    if callable(set_epoch):
        set_epoch(epoch_for(target, epoch))
        with contextlib.suppress(TypeError):
            _left[target] = getattr(target, "epoch", None)


def users_epoch(target: Any) -> int | None:
    """The epoch that the user has set on a source or sampler itself, as is the habit in torch."""
    epoch = getattr(target, "epoch", None) if hasattr(target, "set_epoch") else None
    with contextlib.suppress(TypeError):
        if type(epoch) is int and epoch >= 0 and epoch != _left.get(target, 0):
            return epoch
    return None
