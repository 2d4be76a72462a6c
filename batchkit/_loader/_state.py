"""A loader's position as plain JSON, and the checks that it belongs to the loader at hand."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from batchkit._core._errors import StateError
from batchkit._plan._shard import Shard

from ._block_feed import Mark
from ._progress import Point, Progress
from ._settings import Settings

VERSION = 1
_LARGEST = 2**62


class Identity(NamedTuple):
    """The loader that a state is saved from or loaded into."""

    settings: Settings
    shard: Shard
    source: str
    length: int | None

    def fixed(self) -> dict[str, Any]:
        """What the order of the rows depends on, and so may not change."""
        settings = self.settings
        order = "sampler" if settings.has_sampler else "shuffled" if settings.shuffle else "in turn"
        return {
            "rows": self.length,
            "source": self.source,
            "seed": settings.seed,
            "order": order,
            "shuffle_window": settings.shuffle_window,
            "cycles": settings.batches_per_epoch is not None,
            "tasks": "blocks" if settings.in_blocks else "batches",
            "shard": [self.shard.rank, self.shard.world_size] if settings.in_blocks else None,
        }

    def steps(self) -> list[int | None]:
        """What may change, and with it the rows that a step's number stands for."""
        return [self.settings.batch_size, self.shard.world_size, self.settings.batches_per_epoch]


def save(progress: Progress, identity: Identity) -> dict[str, Any]:
    at, origin = progress.at, progress.origin
    shared = identity.shard.world_size > 1 and not identity.settings.in_blocks
    return {
        "version": VERSION,
        "epoch": at.epoch,
        "step": at.step,
        "position": _plain(at.mark),
        "finished": at.finished,
        # Each rank skips other rows, and all must save the same state.
        "skipped": 0 if shared else at.skipped,
        "steps": identity.steps(),
        "origin": origin and [origin.epoch, origin.step, _plain(origin.mark)],
        **identity.fixed(),
    }


def _plain(mark: Any) -> Any:
    return list(mark) if isinstance(mark, tuple) else mark


def load(state: Any, identity: Identity) -> tuple[Point, Point | None]:
    """The point that a state stands for, and the origin from which its steps are counted."""
    if not isinstance(state, Mapping) or "version" not in state:
        raise _malformed("it has no version")
    if state["version"] != VERSION:
        raise StateError(
            f"the state has version {state['version']!r:.40}, and this batchkit reads version "
            f"{VERSION}.\nUpgrade batchkit."
        )
    fixed = identity.fixed()
    for key in (*fixed, "epoch", "step", "position", "finished", "skipped", "steps", "origin"):
        if key not in state:
            raise _malformed(f"it has no {key!r}")
    for key, value in fixed.items():
        if _plain(state[key]) != value and not (key == "source" and state[key] is None):
            raise _mismatch(key, state[key], value)
    if not isinstance(state["finished"], bool):
        raise _malformed("'finished' is not a bool")
    point = _point([state["epoch"], state["step"], state["position"]], identity)._replace(
        finished=state["finished"], skipped=_count(state["skipped"])
    )
    if point.step and point.mark is None:
        raise _malformed("it has a step but no position")
    if not isinstance(state["steps"], (list, tuple)) or len(state["steps"]) != 3:
        raise _malformed("'steps' is malformed")
    origin = None if state["origin"] is None else _point(state["origin"], identity)
    if _plain(state["steps"]) == identity.steps():
        return point, origin
    per_epoch = identity.settings.batches_per_epoch
    if per_epoch is not None and (point.finished or point.step >= per_epoch):
        point = point._replace(step=per_epoch, finished=True)
    return point, None if point.mark is None else point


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
        "cycles": "Pass batches_per_epoch to both loaders or to neither.",
        "tasks": "Use the same kind of source and transform.",
    }
    return StateError(
        f"the state was saved with {key}={saved!r:.100}, but this loader has {key}={own!r}, so "
        f"rows would be lost or repeated.\n{mends.get(key, 'Make the loader as it was then.')}"
    )
