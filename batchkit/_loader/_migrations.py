"""Loading states of versions 1 and 2.

Such a state finishes its epoch by the rules under which it was saved. ``plan.former`` says up to
which cycle those rules hold, and every later state of the run carries it on.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from batchkit._plan._plan import Plan
from batchkit._plan._position import LARGEST, Mark, Point, count_in
from batchkit.sources._fingerprint import fingerprint, with_folders

_FOR_GOOD = LARGEST - 1


def is_old(state: Any) -> bool:
    return isinstance(state, Mapping) and state.get("version") in (1, 2)


def former_fingerprints(source: Any) -> list[str]:
    """What an old state may hold. At first, a Hugging Face dataset's files had their folder."""
    token = with_folders.set(True)
    try:
        first = fingerprint(source)
    finally:
        with_folders.reset(token)
    return [first, fingerprint(source)]


def last_former_cycle(state: Mapping[str, Any], at: Point, plan: Plan) -> int:
    """The cycle that an old state is in. If that is not certain, the old rules hold for good."""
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
