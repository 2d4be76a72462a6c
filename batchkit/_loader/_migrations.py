"""Loading states of versions 1 and 2.

Such a state finishes its epoch by the rules under which it was saved. ``route.former`` says up to
which cycle those rules hold, and every later state of the run carries it on.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from batchkit._order._position import LARGEST, Point, count_in, plain
from batchkit._order._shard import Shard
from batchkit._routes._route import Route
from batchkit.sources._identity._former import former_fingerprints

_FOR_GOOD = LARGEST - 1


def is_old(state: Any) -> bool:
    return isinstance(state, Mapping) and state.get("version") in (1, 2)


def began_earlier(state: Mapping[str, Any]) -> bool:
    """Whether this is an old state, or one of a run that went on from an old one."""
    return is_old(state) or isinstance(state["version"], (list, tuple))


def has_former_fingerprint(state: Any, source: Any) -> bool:
    """Whether this is an old state, and the source is the same by the rules of its time."""
    saved = state.get("source") if is_old(state) else None
    return isinstance(saved, str) and saved in former_fingerprints(source)


def orders_of_mixtures(state: Mapping[str, Any]) -> list[bool]:
    """Whether a state's mixtures began in the order of the first release: the answers to try.

    They keep that order until they are changed, and the source's fingerprint tells which it is.
    """
    return [began_earlier(state), not began_earlier(state)]


def split_once(state: Mapping[str, Any], route: Route, shard: Shard) -> Mapping[str, Any]:
    """An old loader split a ``DistributedSampler`` or the like again, and so lost rows.

    Its position counts the rows of that sampler or stream, and this loader takes all that follow.
    Among shuffled or filtered blocks there is no such position, so that state is refused.
    """
    split, steps = route.order.split, plain(state["steps"])
    if not (
        is_old(state) and split and isinstance(steps, list) and steps[1:2] == [split.world_size]
    ):
        return state
    return route.split_once(state, shard, split)


def last_former_cycle(state: Mapping[str, Any], at: Point, route: Route) -> int:
    """The cycle that an old state is in. If that is not certain, the old rules hold for good."""
    if not is_old(state):
        version = state["version"]
        return count_in("version", version[1]) if isinstance(version, (list, tuple)) else -1
    if route.per_epoch is None:
        return at.epoch
    size, ranks, per_epoch = (count_in("steps", number) for number in state["steps"])
    cycle = route.last_cycle(at, size, ranks, per_epoch)
    return _FOR_GOOD if cycle is None else min(cycle, _FOR_GOOD)
