"""Making one batch again."""

from __future__ import annotations

import contextlib
from typing import Any

from batchkit._core._errors import StateError
from batchkit._workers._engine import Inline
from batchkit.backends._batcher import Batcher

from ._feed import Delivery, Route
from ._finish import finish
from ._runner import Runner
from ._stats import Tally


def replay(runner: Runner, epoch: int, step: int, batcher: Batcher) -> Any:
    feed, settings, progress = runner.feed, runner.settings, runner.progress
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
        route = Route(epoch, step, mark, skip, runner.shard(), engine, Tally(), again=True)
        with runner.visiting(epoch):
            delivery = feed.recall(route) or _read_again(runner, route)
    if delivery is not None and len(delivery.failures) > settings.max_errors:
        raise delivery.failures[settings.max_errors][1]
    if delivery is not None and delivery.error is not None:
        raise delivery.error
    if delivery is None or delivery.make is None:
        raise StateError(
            f"epoch {epoch} has no batch at step {step}.\nPass a batch's own epoch and step."
        )
    return finish(delivery, settings, batcher, epoch, step)[1]


def _read_again(runner: Runner, route: Route) -> Delivery | None:
    if runner.feed.once is not None:
        runner.feed.once.check(StateError, using=False)
        # A sampler or a stream may keep its place in its own object, which a pass under way
        # shares. So that pass finds its position anew.
        runner.generation = object()
    with contextlib.closing(runner.feed.deliveries(route)) as deliveries:
        return next(deliveries, None)
