"""Making one batch again."""

from __future__ import annotations

import contextlib
from typing import Any

from batchkit._core._errors import StateError
from batchkit._workers._engine import Inline
from batchkit.backends._batcher import Batcher

from ._feed import Route
from ._finish import finish
from ._runner import Runner
from ._stats import Tally


def replay(runner: Runner, epoch: int, step: int, batcher: Batcher) -> Any:
    feed, settings, progress = runner.feed, runner.settings, runner.progress
    if feed.once is not None:
        feed.once.check(StateError, using=False)
    if progress.precedes_origin(epoch, step):
        raise StateError(
            f"step {step} of epoch {epoch} was made before the batch size or world size changed.\n"
            "Replay it with a loader that has the settings of that time."
        )
    runner.engine.start()  # Workers must not inherit what reading a row opens here.
    delivery = None
    if step < (settings.batches_per_epoch or step + 1):
        mark, skip = progress.locate(epoch, step)
        engine = Inline(runner.engine.setup)
        route = Route(epoch, step, mark, skip, runner.shard(), engine, Tally())
        with runner.visiting(epoch), contextlib.closing(feed.deliveries(route)) as deliveries:
            delivery = next(deliveries, None)
    if delivery is not None and len(delivery.failures) > settings.max_errors:
        raise delivery.failures[settings.max_errors][1]
    if delivery is not None and delivery.error is not None:
        raise delivery.error
    if delivery is None or delivery.make is None:
        raise StateError(
            f"epoch {epoch} has no batch at step {step}.\nPass a batch's own epoch and step."
        )
    return finish(delivery, settings, batcher, epoch, step)[1]
