"""The check that a state's step is the one that its position leads to."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from batchkit._core._errors import StateError
from batchkit._order._position import Point, count_in, malformed
from batchkit._routes._route import Route

from . import _migrations


def uncounted(
    route: Route, at: Point, origin: Point | None, width: int, per_epoch: int | None
) -> int:
    """By how many steps of ``width`` a point's number is ahead of its mark, as far as is known."""
    if at.mark is None:
        return 0
    counts = origin is not None and origin[:2] <= at[:2] and (per_epoch or origin.epoch == at.epoch)
    start = origin if origin and counts else Point(0 if per_epoch else at.epoch)
    steps = route.steps_to(at, start, width)
    if steps is None:
        return 0
    return (at.epoch - start.epoch) * (per_epoch or 0) + at.step - start.step - steps


def check_step(
    state: Mapping[str, Any], route: Route, at: Point, origin: Point | None, per_epoch: int | None
) -> None:
    size, ranks = (count_in("steps", number) for number in state["steps"][:2])
    if not size * ranks:
        raise malformed("'steps' is malformed")
    ahead = uncounted(route, at, origin, size * ranks, per_epoch)
    # An old state does not tell if shard="auto" found another world size for some of its steps.
    if not ahead or (
        _migrations.is_old(state) and uncounted(route, at, origin, size, per_epoch) <= 0
    ):
        return
    mend = f"call loader.skip({ahead}) after loading" if ahead > 0 else "use loader.skip to move on"
    raise StateError(
        f"the state says step {at.step} of epoch {at.epoch}, but its position lies "
        f"{abs(ahead)} step(s) {'earlier' if ahead > 0 else 'later'}, so it has been edited. The "
        f"position alone decides which rows come next.\nLoad the state as it was saved, and {mend}."
    )
