"""A loader's position as plain JSON, and the checks that it belongs to the loader at hand."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from typing import Any

from batchkit._core._errors import StateError
from batchkit._order._position import Point, count_in, malformed, plain, shown
from batchkit._order._shard import Shard
from batchkit._routes._route import Route

from . import _migrations
from ._edited import check_step

NEWEST = 3
# A resume that must read this many steps to find its place would not end in any useful time.
_FARTHEST = 10**9
_MOVING = ("epoch", "step", "position", "finished", "skipped", "steps", "origin", "opening")
_MENDS = {
    "rows": "Resume on the same data, or start an epoch afresh with set_epoch.",
    "shard": "With a stream, Filter, FlatMap or shuffle_window, each rank needs its own state, "
    "and the world size cannot change. Only bk.sources.Streams can go on with another.",
    "sampler_ranks": "To change the number of ranks, use shard='auto' in place of the sampler.",
    "cycles": "Pass batches_per_epoch to both loaders or to neither.",
    "tasks": "Use the same kind of source and transform.",
}


def write(
    at: Point, recounted: Point | None, route: Route, shard: Shard, rows: int | None, source: Any
) -> dict[str, Any]:
    shared = shard.world_size > 1 and route.shares_state
    return {
        # A new key would make torch.distributed.checkpoint refuse older checkpoints.
        "version": NEWEST if route.former < 0 else [NEWEST, route.former],
        "epoch": at.epoch,
        "step": at.step,
        "position": route.write_mark(at.mark),
        "finished": at.finished,
        # Each rank skips other rows, and all must save the same state.
        "skipped": 0 if shared else at.skipped,
        **route.evidence(at, shard),
        "steps": route.step_sizes(shard),
        "origin": recounted and [recounted.epoch, recounted.step, route.write_mark(recounted.mark)],
        "rows": rows,
        "source": source,
        **route.fixed(shard),
    }


def among(states: Any, route: Route, shard: Shard) -> Mapping[str, Any]:
    """This rank's state, from a list of those that all ranks saved."""
    if isinstance(states, (str, bytes, os.PathLike)):
        raise StateError(
            f"this is not a loader's state, but a {type(states).__name__}.\n"
            "Pass the dict that loader.state_dict() gave. json.loads makes it again from JSON text."
        )
    if not isinstance(states, (list, tuple)) or not states:
        raise malformed("it has no version")
    for state in states:
        _check_form(state, route.fixed(shard))
    # A field with rare noise may have counted on one rank, and not on another.
    probed = [state["source"] for state in states if isinstance(state["source"], (list, tuple))]
    if len(probed) == len(states) and route.shares_state:
        states = [{**state, "source": probed[0]} for state in states]
    return route.among(states, shard)


def read(
    state: Any,
    route: Route,
    shard: Shard,
    rows: int | None,
    check_source: Callable[[Mapping[str, Any], Point], None],
    advise: Callable[[Mapping[str, Any], str], str],
) -> tuple[Point, Point | None]:
    """The point that a state stands for, and the one from which its steps are counted."""
    state = _matching(state, route, shard, rows, advise)
    if not isinstance(state["finished"], bool):
        raise malformed("'finished' is not a bool")
    point = _point([state["epoch"], state["step"], state["position"]], route)._replace(
        finished=state["finished"], skipped=count_in("skipped", state["skipped"])
    )
    if point.step and point.mark is None and route.per_epoch is None:
        raise malformed("it has a step but no position")
    per_epoch = _steps_per_epoch(state)
    if per_epoch is not None and point.step >= per_epoch:
        # An epoch ends on reaching its last step, so from there or beyond it would never end.
        if point.step > per_epoch:
            raise malformed("its step is beyond the end of an epoch")
        point = point._replace(finished=True)
    recounted = None if state["origin"] is None else _point(state["origin"], route)
    check_step(state, route, point, recounted, per_epoch)
    if plain(state["steps"]) != route.step_sizes(shard):
        point = recounted = _recounted(point, route)
    _check_reach(point, route)
    former = _migrations.last_former_cycle(state, point, route)
    before, route.order.former = route.order.former, former
    try:
        check_source(state, point)
    except BaseException:
        route.order.former = before
        raise
    route.trust(point, state)
    route.order.follow(state["order"])
    return point, recounted


def _check_form(state: Any, fixed: Mapping[str, Any]) -> None:
    if not isinstance(state, Mapping) or "version" not in state:
        raise malformed("it has no version")
    version = plain(state["version"])
    is_carried = isinstance(version, list) and len(version) == 2 and version[0] == NEWEST
    if not is_carried and version not in range(1, NEWEST + 1):
        raise StateError(
            f"the state has version {shown(state['version'])}, and this batchkit reads up to "
            f"version {NEWEST}.\nUpgrade batchkit."
        )
    for key in (*fixed, *_MOVING, "rows", "source"):
        if key not in state:
            raise malformed(f"it has no {key!r}")


def _matching(
    state: Any,
    route: Route,
    shard: Shard,
    rows: int | None,
    advise: Callable[[Mapping[str, Any], str], str],
) -> Mapping[str, Any]:
    fixed = {"rows": rows, **route.fixed(shard)}
    _check_form(state, fixed)
    own = route.own_state(_migrations.split_once(state, route, shard), shard)
    if route.order.fits(own["order"], between_steps=route.shares_state or shard.world_size == 1):
        del fixed["order"]
    for key, value in fixed.items():
        if plain(own[key]) != value:
            raise StateError(
                f"the state was saved with {key}={shown(own[key])}, but this loader has "
                f"{key}={value!r}, so rows would be lost or repeated.\n"
                + advise(own, key)
                + _MENDS.get(key, "Make the loader as it was then.")
            )
    return own


def _steps_per_epoch(state: Mapping[str, Any]) -> int | None:
    """The ``batches_per_epoch`` of the loader that saved the state."""
    steps = state["steps"]
    if not isinstance(steps, (list, tuple)) or len(steps) != 3:
        raise malformed("'steps' is malformed")
    return count_in("steps", steps[2]) if state["cycles"] else None


def _recounted(point: Point, route: Route) -> Point:
    """A point from which steps of another size are counted."""
    if route.per_epoch is None:
        return point
    if point.mark is None and (point.epoch or point.step):
        raise StateError(
            f"the state was saved before the loader had read as far as epoch {point.epoch}, so "
            "only the same batch size, world size and batches_per_epoch lead there.\n"
            "Resume with those, or from a state that was saved after a batch."
        )
    ended = point.finished or point.step >= route.per_epoch
    return point._replace(step=route.per_epoch, finished=True) if ended else point


def _check_reach(point: Point, route: Route) -> None:
    if route.per_epoch is None or point.mark is not None or (route.seeks and route.order.seeks):
        return
    steps = point.epoch * route.per_epoch + point.step
    if steps >= _FARTHEST:
        raise StateError(
            f"the state's 'epoch' is {point.epoch} and it has no 'position', so the loader would "
            f"have to read {steps:,} steps to get there; the limit is {_FARTHEST:,}.\n"
            "Resume from a state that this rank saved after a batch."
        )


def _point(parts: Any, route: Route) -> Point:
    if not isinstance(parts, (list, tuple)) or len(parts) != 3:
        raise malformed("its origin is malformed")
    epoch, step, saved = parts
    mark = None if saved is None else route.read_mark(saved)
    return Point(count_in("epoch", epoch), count_in("step", step), mark)
