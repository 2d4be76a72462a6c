"""What a source's ``set_epoch`` is told.

A source may put its rows in another order there. With ``batches_per_epoch`` it is therefore told
the cycle, which is what holds every row once, and one batch may have rows of several.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from batchkit._core._tensors import Array
from batchkit._order._position import Mark, Point
from batchkit._order._task import Places, Task
from batchkit.sources._reader import reader_of

if TYPE_CHECKING:
    from ._plan import Plan


def is_told_cycles(plan: Plan) -> bool:
    return plan.per_epoch is not None and reader_of(plan.source).heeds_epoch


def told_at(plan: Plan, at: Point) -> int:
    """What the source was told for the last row before a point."""
    if not is_told_cycles(plan):
        return 0 if plan.per_epoch else at.epoch
    if isinstance(at.mark, int):
        return int(_told(plan, range(max(at.mark, 1))[-1:], plan.length, at.epoch)[0])
    return at.mark.cycle if isinstance(at.mark, Mark) else 0


def with_cycles(plan: Plan, task: Task, length: int) -> Task:
    """A batch's task, whose payload says what the source is to be told for each run of its rows."""
    told = _told(plan, task.places, length, task.epoch)
    stops = [*(np.flatnonzero(told[1:] != told[:-1]) + 1).tolist(), len(told)]
    runs = [[stop, int(told[stop - 1])] for stop in stops]
    return task._replace(epoch=runs[0][1], payload=[length, runs])


def _told(plan: Plan, places: Places, length: int, epoch: int) -> Array:
    if isinstance(places, range):
        places = np.arange(places.start, places.stop, places.step, dtype=np.int64)
    cycles = plan.order.cycles_of(places, length)
    return np.where(cycles > plan.former, cycles, epoch)
