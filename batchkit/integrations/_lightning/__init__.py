"""What Lightning does not tell a loader. Its loops are found among the callers.

For any other caller, nothing changes.
"""

from __future__ import annotations

from batchkit._core._errors import BackendError
from batchkit._loader._consumer import Consumer, Step
from batchkit._loader._handle import Handle

from ._callers import callers
from ._epochs import enter_epoch, prepare_fit
from ._follower import follower_of


def set_epoch(handle: Handle, told: int) -> None:
    """For ``sampler.set_epoch``."""
    loop = callers().get("fit_loop.on_advance_start")
    if loop is None:
        handle.set_epoch(told)
    else:
        enter_epoch(loop, handle)


def before_pass(handle: Handle) -> Consumer | None:
    """The consumer of a pass that Lightning is opening."""
    try:
        return _feed(handle)
    except BackendError as error:
        return _Refusal(error)


class _Refusal(Consumer):
    """Raises with the first batch. An error in ``iter`` is hidden by one in Lightning's exit."""

    def __init__(self, error: BackendError) -> None:
        self._error = error

    def took(self, step: Step) -> None:
        raise self._error


def _feed(handle: Handle) -> Consumer | None:
    found = callers()
    fetcher = found.get("fetchers.__iter__") or found.get("fetchers.__next__")
    loop = next((it for it in found.values() if hasattr(it, "trainer")), None)
    if loop is None or fetcher is None:
        return None
    if "fit_loop.setup_data" in found:
        prepare_fit(loop, handle)
    if type(fetcher).__name__ == "_DataLoaderIterDataFetcher":
        return None  # The user's step takes the batches itself.
    feed = follower_of(loop.trainer).feed(handle, loop, fetcher)
    if feed is not None and "fetchers.__iter__" in found:
        # Without a length, Lightning has read an epoch's first batch, and may now start again.
        held = feed.reached()
        if "training_epoch_loop.on_run_start" in found and held is not None and held.step == 0:
            handle.set_epoch(held.epoch)
        feed.waiting.clear()
    return feed
