"""From a plan to its steps: the one way by which every pass and replay gets its batches."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Iterator

from batchkit._order._position import Point
from batchkit._order._task import Task
from batchkit._pipeline._block import Block
from batchkit._plan._block_plan import BlockPlan
from batchkit._plan._lane_plan import LanePlan

from ._blocks import blocks_from
from ._lanes import lane_steps
from ._openings import agreed
from ._regroup import regroup
from ._route import Route, Steps

_HOPELESS = 1000  # Bad rows in a row, after which no further step is waited for.


def steps_from(route: Route, at: Point, skip: int) -> Steps:
    """The steps from ``at`` on, which lies ``skip`` steps after ``at.mark``.

    They go to the end of the epoch, or with ``batches_per_epoch`` on through all epochs.
    """
    steps, agreement = _steps(route, at, skip), route.plan.agreement
    if agreement is None or route.shard.world_size == 1 or not route.goes_on:
        return steps
    return agreed(steps, route, agreement, at)


def _steps(route: Route, at: Point, skip: int) -> Steps:
    plan = route.plan
    if not isinstance(plan, BlockPlan):
        tasks = plan.tasks(at, skip, route.shard, again=route.again)
        with contextlib.closing(route.run(route.announced(tasks))) as done:
            # A loop's variable would hold on to each block, and so to its slot.
            yield from itertools.starmap(functools.partial(as_step, route), filter(None, done))
        return
    if isinstance(plan, LanePlan):
        with contextlib.closing(lane_steps(route, plan, at)) as steps:
            pass_over(route, steps, skip)
            yield from steps
        return
    mark = plan.mark_at(at)
    with contextlib.closing(blocks_from(route, plan, mark)) as blocks:
        steps = regroup(blocks, plan, mark, route.shard.rank, route.pipeline.max_errors)
        pass_over(route, steps, skip)
        yield from steps


def as_step(route: Route, task: Task, block: Block) -> Block:
    route.tally.add(block)
    block.after, block.last = task.end, task.last
    return block


def is_step(route: Route, block: Block) -> bool:
    """False for a block that only reports bad rows, whose place later rows will take."""
    return route.plan.makes_batches or len(block.rows) > 0


def pass_over(route: Route, steps: Iterator[Block], count: int) -> None:
    failed = 0
    while count and (block := next(steps, None)) is not None:
        if is_step(route, block):
            count, failed = count - 1, 0
        elif (failed := failed + len(block.failures)) > route.pipeline.max_errors + _HOPELESS:
            raise block.failures[-1][1]
