"""Loading states of versions 1 and 2.

Such a state finishes its epoch by the rules under which it was saved. ``plan.former`` says up to
which cycle those rules hold, and every later state of the run carries it on.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from batchkit._order._position import LARGEST, Mark, Point, count_in, plain
from batchkit._order._shard import Shard
from batchkit._order._task import BLOCK_ROWS
from batchkit._plan._block_plan import BlockPlan
from batchkit._plan._plan import Plan
from batchkit.sources._identity._former import former_fingerprints

_FOR_GOOD = LARGEST - 1


def is_old(state: Any) -> bool:
    return isinstance(state, Mapping) and state.get("version") in (1, 2)


def has_former_fingerprint(state: Any, source: Any) -> bool:
    """Whether this is an old state, and the source is the same by the rules of its time."""
    saved = state.get("source") if is_old(state) else None
    return isinstance(saved, str) and saved in former_fingerprints(source)


def split_once(state: Mapping[str, Any], plan: Plan, shard: Shard) -> Mapping[str, Any]:
    """An old loader split a ``DistributedSampler`` or the like again, and so lost rows.

    Its position counts the rows of that sampler or stream, and this loader takes all that follow.
    Among shuffled or filtered blocks there is no such position, so that state is refused.
    """
    split, steps = plan.order.split, plain(state["steps"])
    if not (
        is_old(state) and split and isinstance(steps, list) and steps[1:2] == [split.world_size]
    ):
        return state
    if not isinstance(plan, BlockPlan):
        return {**state, "sampler_ranks": plan.order.splits_among(shard)}
    if plan.window or not plan.counts_rows or plan.stream is None or state["origin"] is not None:
        return state
    position = state["position"]
    if position is not None:
        mark = plan.mark_at(Point(0, mark=plan.read_mark(position)))
        first = (split.rank + mark.cycle) % split.world_size
        blocks, last = divmod(first + max(mark.taken - 1, 0) * split.world_size, BLOCK_ROWS)
        position = Mark(mark.cycle, mark.start + blocks * BLOCK_ROWS, taken=last + 1)
    return {**state, "shard": [shard.rank, shard.world_size], "position": position}


def last_former_cycle(state: Mapping[str, Any], at: Point, plan: Plan) -> int:
    """The cycle that an old state is in. If that is not certain, the old rules hold for good."""
    if not is_old(state):
        version = state["version"]
        return count_in("version", version[1]) if isinstance(version, (list, tuple)) else -1
    if plan.per_epoch is None:
        return at.epoch
    size, ranks, per_epoch = (count_in("steps", number) for number in state["steps"])
    if isinstance(at.mark, Mark) and ranks == 1:
        return at.mark.cycle  # Several ranks may be in different cycles, and must agree.
    order = plan.order
    if type(at.mark) is int and order.seeks and not order.of_batches:
        end = at.mark + max(per_epoch - at.step, 0) * size * ranks
        return min(max(end - 1, 0) // max(order.rows(plan.length), 1), _FOR_GOOD)
    return _FOR_GOOD
