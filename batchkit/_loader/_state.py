"""A loader's position as plain JSON, and the checks that it belongs to the loader at hand."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from batchkit._core._errors import StateError
from batchkit._plan._orders import Order
from batchkit._plan._sampler import SamplerOrder
from batchkit._plan._shard import Shard, group_size

from ._block_feed import Mark
from ._progress import Point, Progress
from ._settings import Settings

VERSION = 2
_LARGEST = 2**62


class Identity(NamedTuple):
    """The loader that a state is saved from or loaded into."""

    settings: Settings
    shard: Shard
    source: str
    length: int | None
    order: Order

    def sampler_ranks(self) -> int | None:
        """Among how many ranks a user's sampler splits the rows, if it may."""
        if not isinstance(self.order, SamplerOrder) or self.shard.world_size > 1:
            return None
        ranks = getattr(self.order.inner, "num_replicas", None) or group_size()
        return ranks if type(ranks) is int and ranks > 1 else None

    def fixed(self) -> dict[str, Any]:
        """What the order of the rows depends on, and so may not change."""
        settings = self.settings
        return {
            "rows": self.length,
            "source": self.source,
            "seed": settings.seed,
            "order": self.order.name,
            "sampler_ranks": self.sampler_ranks(),
            "shuffle_window": settings.shuffle_window,
            "cycles": settings.batches_per_epoch is not None,
            "tasks": "blocks" if settings.in_blocks else "batches",
            "shard": [self.shard.rank, self.shard.world_size] if settings.in_blocks else None,
            "version": self.order.version,
        }

    def steps(self) -> list[int | None]:
        """What may change, and with it the rows that a step's number stands for."""
        return [self.settings.batch_size, self.shard.world_size, self.settings.batches_per_epoch]


def save(progress: Progress, identity: Identity) -> dict[str, Any]:
    at, origin = _marked(progress, identity), progress.origin
    shared = identity.shard.world_size > 1 and not identity.settings.in_blocks
    return {
        "epoch": at.epoch,
        "step": at.step,
        "position": _plain(at.mark),
        "finished": at.finished,
        # Each rank skips other rows, and all must save the same state.
        "skipped": 0 if shared else at.skipped,
        "opening": _opening(at, identity),
        "steps": identity.steps(),
        "origin": origin and [origin.epoch, origin.step, _plain(origin.mark)],
        **identity.fixed(),
    }


def _marked(progress: Progress, identity: Identity) -> Point:
    """Where the loader is; in an endless stream, an epoch's start needs a position too."""
    at, settings = progress.at, identity.settings
    if at.mark is not None or settings.batches_per_epoch is None:
        return at
    mark, skip = progress.locate(at.epoch, at.step)
    if skip and not settings.in_blocks:
        items = skip * settings.batch_size * identity.shard.world_size
        return at._replace(mark=identity.order.after(mark or 0, items, None))
    return at if skip else at._replace(mark=mark)


def _sampled_cycle(at: Point, identity: Identity) -> int:
    """The pass over the sampler that a resume from ``at`` runs first."""
    if isinstance(at.mark, Mark):
        return at.mark.cycle
    return at.epoch if identity.settings.batches_per_epoch is None else 0


def _opening(at: Point, identity: Identity) -> int | None:
    order = identity.order
    # Samplers that split the rows open differently on each rank, and all must save the same state.
    if not isinstance(order, SamplerOrder) or at.mark is None or identity.sampler_ranks():
        return None
    return order.openings.get(_sampled_cycle(at, identity))


def _plain(mark: Any) -> Any:
    return list(mark) if isinstance(mark, tuple) else mark


def load(state: Any, identity: Identity) -> tuple[Point, Point | None]:
    """The point that a state stands for, and the origin from which its steps are counted."""
    if not isinstance(state, Mapping) or "version" not in state:
        raise _malformed("it has no version")
    if state["version"] not in range(1, VERSION + 1):
        raise StateError(
            f"the state has version {state['version']!r:.40}, and this batchkit reads up to "
            f"version {VERSION}.\nUpgrade batchkit."
        )
    fixed = identity.fixed()
    for key in (
        *fixed,
        "epoch",
        "step",
        "position",
        "finished",
        "skipped",
        "steps",
        "origin",
        "opening",
    ):
        if key not in state:
            raise _malformed(f"it has no {key!r}")
    if _of_a_rank_in_step(state, identity):
        # Lightning and accelerate keep one rank's state. Its step leads here, from the start.
        state = {**state, "shard": fixed["shard"], "position": None, "opening": None, "skipped": 0}
    for key, value in fixed.items():
        if _plain(state[key]) != value and not (key == "source" and state[key] is None):
            raise _mismatch(key, state[key], value)
    if not isinstance(state["finished"], bool):
        raise _malformed("'finished' is not a bool")
    point = _point([state["epoch"], state["step"], state["position"]], identity)._replace(
        finished=state["finished"], skipped=_count(state["skipped"])
    )
    if point.step and point.mark is None and identity.settings.batches_per_epoch is None:
        raise _malformed("it has a step but no position")
    per_epoch = _steps_per_epoch(state)
    if per_epoch is not None and point.step >= per_epoch:
        # An epoch ends on reaching its last step, so from there or beyond it would never end.
        if point.step > per_epoch:
            raise _malformed("its step is beyond the end of an epoch")
        point = point._replace(finished=True)
    origin = None if state["origin"] is None else _point(state["origin"], identity)
    opening = None if state["opening"] is None else _count(state["opening"])
    if _plain(state["steps"]) != identity.steps():
        point = origin = _recounted(point, identity)
    if opening is not None and isinstance(identity.order, SamplerOrder):
        identity.order.openings[_sampled_cycle(point, identity)] = opening
    return point, origin


def _steps_per_epoch(state: Mapping[str, Any]) -> int | None:
    """The ``batches_per_epoch`` of the loader that saved the state."""
    steps = state["steps"]
    if not isinstance(steps, (list, tuple)) or len(steps) != 3:
        raise _malformed("'steps' is malformed")
    return _count(steps[2]) if state["cycles"] else None


def _of_a_rank_in_step(state: Mapping[str, Any], identity: Identity) -> bool:
    """Whether another rank saved the state, and all ranks have always taken the same steps."""
    shard, saved = identity.shard, _plain(state["shard"])
    return (
        identity.settings.in_blocks
        and identity.settings.batches_per_epoch is not None
        and isinstance(saved, list)
        and saved[1:] == [shard.world_size]
        and saved[0] in range(shard.world_size)
        and saved[0] != shard.rank
        and state["origin"] is None
        and _plain(state["steps"]) == identity.steps()
    )


def _recounted(point: Point, identity: Identity) -> Point:
    """A point as the origin of steps of another size."""
    per_epoch = identity.settings.batches_per_epoch
    if per_epoch is None:
        return point
    if point.mark is None and (point.epoch or point.step):
        raise StateError(
            f"the state was saved before the loader had read as far as epoch {point.epoch}, so "
            "only the same batch size, world size and batches_per_epoch lead there.\n"
            "Resume with those, or from a state that was saved after a batch."
        )
    ended = point.finished or point.step >= per_epoch
    return point._replace(step=per_epoch, finished=True) if ended else point


def _point(parts: Any, identity: Identity) -> Point:
    if not isinstance(parts, (list, tuple)) or len(parts) != 3:
        raise _malformed("its origin is malformed")
    epoch, step, mark = parts
    settings = identity.settings
    if mark is not None and settings.in_blocks:
        if not isinstance(mark, (list, tuple)) or len(mark) != len(Mark._fields):
            raise _malformed("its position is malformed")
        mark = Mark(*map(_count, mark))
    elif mark is not None:
        bounded = not settings.has_sampler and settings.batches_per_epoch is None
        if _count(mark) > (identity.length or 0) and bounded:
            raise _malformed("its position is beyond the last row")
    return Point(_count(epoch), _count(step), mark)


def _count(value: Any) -> int:
    if type(value) is not int or not 0 <= value < _LARGEST:
        raise _malformed(f"{value!r:.40} is not a count")
    return value


def _malformed(why: str) -> StateError:
    return StateError(
        f"this is not a loader's state: {why}.\nPass what loader.state_dict() gave, unchanged."
    )


def _mismatch(key: str, saved: Any, own: Any) -> StateError:
    mends = {
        "source": "If these are the same rows in another form, set state['source'] = None.",
        "rows": "Resume on the same data, or start an epoch afresh with set_epoch.",
        "shard": "With a stream, Filter, FlatMap or shuffle_window, each rank needs its own state, "
        "and the world size cannot change.",
        "sampler_ranks": "To change the number of ranks, use shard='auto' in place of the sampler.",
        "cycles": "Pass batches_per_epoch to both loaders or to neither.",
        "tasks": "Use the same kind of source and transform.",
    }
    return StateError(
        f"the state was saved with {key}={saved!r:.100}, but this loader has {key}={own!r}, so "
        f"rows would be lost or repeated.\n{mends.get(key, 'Make the loader as it was then.')}"
    )
