"""Making one batch again."""

from __future__ import annotations

import contextlib
from typing import Any

from batchkit._core._errors import StateError
from batchkit._order._position import Point
from batchkit._pipeline._block import Block
from batchkit._workers._engine import Inline
from batchkit.backends._batcher import Batcher

from ._reading import delivered, finish
from ._route import Route
from ._runner import Runner
from ._stats import Tally
from ._steps import as_step, steps_from


def replay(runner: Runner, epoch: int, step: int, batcher: Batcher) -> Any:
    plan, pipeline = runner.plan, runner.pipeline
    if runner.tracker.is_out_of_reach(epoch, step):
        raise StateError(
            f"step {step} of epoch {epoch} was made before the batch size or world size changed.\n"
            "Replay it with a loader that has the settings of that time."
        )
    runner.begin_pass()
    engine, tally = Inline(runner.engine.setup), Tally(pipeline.names())
    route = Route(
        plan, pipeline, engine, runner.shard(), tally, again=True, skips=True, goes_on=False
    )
    block = None
    if step < (plan.per_epoch or step + 1):
        with runner.engine.paused(), runner.keeping_epoch():
            if plan.source is not None:
                pipeline.enter_epoch(epoch)
            with runner.reading_here():
                block = _read_again(runner, route, epoch, step)
    if block is not None and len(block.failures) > pipeline.max_errors:
        raise block.failures[pipeline.max_errors][1]
    if block is not None:
        finish(block, route, runner.settings.index_field)
        if block.error is not None:
            raise block.error
    if block is None or not len(block.rows):
        raise StateError(
            f"epoch {epoch} has no batch at step {step}.\nPass a batch's own epoch and step."
        )
    return delivered(block, batcher, epoch, step)


def _read_again(runner: Runner, route: Route, epoch: int, step: int) -> Block | None:
    task = route.plan.recall(epoch, step, route.shard)
    if task is not None:
        return as_step(route, task, route.engine.result(route.engine.submit(task)))
    if route.plan.once is not None:
        route.plan.once.check(StateError, using=False)
        runner.interrupt_passes()
    mark, skip = runner.tracker.locate(epoch, step)
    with contextlib.closing(steps_from(route, Point(epoch, step, mark), skip)) as steps:
        return next(steps, None)
