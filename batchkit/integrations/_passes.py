"""Passes of numpy batches, for frameworks that look at a batch before they train."""

from __future__ import annotations

from typing import Any

from batchkit._core._errors import SourceError
from batchkit._loader._consumer import Consumer
from batchkit._loader._handle import Handle
from batchkit._loader._pass import Pass
from batchkit.backends._numpy import NumpyBatcher

from ._loaders import length_of


def open_pass(handle: Handle, keep: int, consumer: Consumer, **options: bool) -> Pass:
    """A pass of numpy batches, whose first ``keep`` steps can be taken back."""
    return handle.open(NumpyBatcher(), keep=keep, consumer=consumer, **options)


def steps_in(handle: Handle, batches: Pass) -> int | None:
    """The steps of a pass, if that can be known. Its first batch must have been asked for."""
    # Not earlier: the source's length may depend on the epoch.
    if batches.first is None:
        return 0
    length = length_of(handle.loader)
    if length is None:
        return None
    return 1 if batches.first.finished else length - batches.first.step + 1


def look_ahead(
    handle: Handle, consumer: Consumer, *, moves_on: bool = False
) -> tuple[Any, int | None]:
    """The next pass's first batch, and its number of steps. The loader stays where it is."""
    batches = open_pass(handle, 1, consumer, moves_on=moves_on)
    try:
        return batches.peek(), steps_in(handle, batches)
    except StopIteration:
        return None, 0
    finally:
        batches.rewind()


def example(handle: Handle, consumer: Consumer) -> Any:
    """A batch to take shapes and dtypes from. The loader stays where it is."""
    # set_epoch may have asked for the rest of an epoch that was finished.
    batch, steps = look_ahead(handle, consumer, moves_on=True)
    if steps == 0:
        raise SourceError(
            "the loader's next pass has no batch to take shapes and dtypes from.\n"
            "Check that the source has rows, and with drop_last enough for one batch."
        )
    return batch


def is_loaded(handle: Handle) -> bool:
    """Whether the next pass goes on from a saved state, and so may be short or empty."""
    return handle.upcoming.step > 0
