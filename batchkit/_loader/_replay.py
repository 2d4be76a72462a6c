"""Making one batch again."""

from __future__ import annotations

import contextlib
from typing import Any

from batchkit._core._errors import StateError
from batchkit._order._position import Point
from batchkit._pipeline._block import Block
from batchkit._routes._route import Reading
from batchkit._workers._engine import Inline
from batchkit.backends._batcher import Batcher

from ._delivery import delivered, finish
from ._runner import Runner
from ._stats import Tally


def replay(runner: Runner, epoch: int, step: int, batcher: Batcher) -> Any:
    route, pipeline = runner.route, runner.pipeline
    if runner.tracker.is_out_of_reach(epoch, step):
        raise StateError(
            f"step {step} of epoch {epoch} was made before the batch size or world size changed.\n"
            "Replay it with a loader that has the settings of that time."
        )
    runner.begin_pass()
    engine, tally = Inline(runner.engine.setup), Tally(pipeline.names())
    reading = Reading(engine, runner.shard(), tally, again=True, skips=True, goes_on=False)
    block = None
    if step < (route.per_epoch or step + 1):
        with runner.engine.paused(), runner.keeping_epoch():
            if route.source is not None:
                pipeline.enter_epoch(epoch)
            with runner.reading_here():
                block = _read_again(runner, reading, epoch, step)
    if block is not None:
        finish(block, pipeline, reading, runner.settings.index_field)
        if len(block.failures) > pipeline.max_errors:
            raise block.failures[pipeline.max_errors][1]
        if block.error is not None:
            raise block.error
    if block is None or not len(block.rows):
        raise StateError(
            f"epoch {epoch} has no batch at step {step}.\nPass a batch's own epoch and step."
        )
    return delivered(block, batcher, epoch, step)


def _read_again(runner: Runner, reading: Reading, epoch: int, step: int) -> Block | None:
    route = runner.route
    if (block := route.recall(reading, epoch, step)) is not None:
        return block
    if route.once is not None:
        route.once.check(StateError, using=False)
        runner.interrupt_passes()
    mark, skip = runner.tracker.locate(epoch, step)
    with contextlib.closing(route.steps(reading, Point(epoch, step, mark), skip)) as steps:
        return next(steps, None)
