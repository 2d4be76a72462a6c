"""``Tracker``: where a loader is in its stream of batches. Nothing else writes the position.

It keeps two points: the one after the last batch, which a state saves, and the one where the next
pass starts. It also remembers recent marks, so that a replay need not read from the start.

A skip is like loading the state that its steps would have led to. If a pass under way then takes it
up, all but the position is put back, as if that pass had delivered those steps.
"""

from __future__ import annotations

import collections
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from batchkit._order._position import Point
from batchkit._order._shard import Shard
from batchkit._routes._route import REMEMBERED, Route

from . import _state
from ._consumer import Consumer
from ._edited import uncounted

Memento: TypeAlias = tuple[Point, Point, bool, bool, Point | None, Point | None, bool]


class Skip(NamedTuple):
    """One or more skips with no batch between them."""

    before: Memento
    epoch: int  # The first that has no batch left before `to`.
    to: Point


class Tracker:
    def __init__(self, route: Route) -> None:
        self._route = route
        self.consumer: Consumer | None = None  # Of the latest batch, unless the loader has moved.
        self.last_skip: Skip | None = None  # A pass under way follows when this changes.
        self._at = Point(0)
        self._begun: Point | None = None  # The start of a pass that has delivered nothing yet.
        self._upcoming = self._at
        self._pinned = False
        self._resuming = False
        self._recounted: Point | None = None
        self._loaded: Point | None = None
        self._has_looked = False  # Whether a look at the loaded position has been taken back.
        self._recent: collections.deque[Point] = collections.deque(maxlen=REMEMBERED)

    @property
    def at(self) -> Point:
        """After the last batch that was delivered."""
        return self._at

    @property
    def upcoming(self) -> Point:
        """Where the next pass starts. A loaded epoch is not left before its end."""
        loaded, at, once = self._loaded, self._at, self._route.once
        if not (self._resuming and loaded and at.epoch == loaded.epoch < self._upcoming.epoch):
            return self._upcoming
        # Only once, or a loop that takes one batch from each pass would never get on.
        is_look = at.step == loaded.step + 1 and not self._has_looked
        return loaded if is_look and not (once and once.one_shot) else at

    @property
    def pinned(self) -> bool:
        """Whether ``set_epoch`` has asked for the upcoming epoch, even if that is finished."""
        return self._pinned

    @property
    def resuming(self) -> bool:
        """Whether a state was loaded, and its epoch has not been run to its end since."""
        return self._resuming

    @property
    def recounted(self) -> Point | None:
        """Where the batch size or world size last changed. Earlier steps cannot be found."""
        return self._recounted

    @property
    def latest(self) -> Point | None:
        """After the last batch that was delivered, even if the epoch has been set since."""
        return self._recent[-1] if self._recent else None

    def is_loaded(self, at: Point) -> bool:
        """Whether a point is that of the state that was loaded last."""
        return self._loaded is not None and at[:2] == self._loaded[:2]

    def set_epoch(self, epoch: int) -> None:
        self.consumer = self._begun = None
        if self._is_skipped(epoch):
            self._upcoming, self._pinned = Point(epoch, finished=True), True
            return
        if self._resuming and self._loaded and self._loaded.epoch == epoch:
            self._upcoming = self._loaded
        elif self._upcoming.epoch != epoch:
            self._upcoming = Point(epoch)
        self._at, self._pinned = self._upcoming, True

    def begin(self) -> Point:
        """Where a new pass starts. If that is before ``recounted``, steps count from 0 again."""
        start = self.upcoming
        self._has_looked |= start is not self._upcoming
        self._upcoming = start
        if not self._is_skipped(start.epoch):
            self._begun = start
            self._count_from(start)
        return start

    def _count_from(self, start: Point) -> None:
        if self.is_out_of_reach(start.epoch, start.step):
            self._recounted = self._loaded = None
            self._recent.clear()
            self._route.forget()

    def next_step(self) -> Point:
        """Where a skip starts: after the last batch, or at the one that a new pass failed on."""
        at = self._begun or self._at
        at = Point(at.epoch + 1) if at.finished else at
        self._count_from(at)
        return at

    def skip(self, to: Point) -> None:
        asked = self._upcoming.epoch if self._pinned else None
        first = self._open_skip or Skip(self.memento(), (self._begun or self._at).epoch, to)
        self.last_skip = first._replace(to=to)
        self._stand_at(to)
        if asked is not None:
            self.set_epoch(asked)  # Or the loop's next set_epoch would repeat this pass.

    def take_up_skip(self) -> None:
        """The pass that was under way goes on after the skipped steps."""
        if (skip := self._open_skip) is not None:
            self.rewind(skip.before)
            self._at = skip.to
            self._recent.append(skip.to)

    @property
    def _open_skip(self) -> Skip | None:
        """The last skip, if nothing has moved the loader since."""
        skip = self.last_skip
        return skip if skip and self._at is self._loaded is skip.to else None

    def _is_skipped(self, epoch: int) -> bool:
        skip = self._open_skip
        return skip is not None and skip.epoch <= epoch < skip.to.epoch

    def commit(self, at: Point, start: Point | None) -> None:
        """A batch is delivered. ``start`` is what ``begin`` gave, if this is its pass's first."""
        if start is not None:
            self._leave(start, at)
        if at.finished:
            self._resuming = False
        self._at = at
        self._recent.append(at)

    def end(self, at: Point, start: Point | None) -> None:
        """A pass has no further batch. ``start`` is what ``begin`` gave, if it had none at all."""
        if start is not None and self._loaded and self._is_skipped(at.epoch):
            self._upcoming, self._pinned = self._loaded, False
            return
        self._resuming = False
        if start is not None:
            # A rank with no batch in this epoch must still move on with the others.
            self._leave(start, at)
        elif self._at is self.latest:
            self._at = at._replace(finished=True)

    def run_out(self, at: Point) -> Point:
        """The loaded epoch turns out to have no batch left. The result is where to go on."""
        if self._is_skipped(at.epoch):
            return self._at
        self._resuming = False
        return Point(at.epoch + 1)

    def _leave(self, start: Point, at: Point) -> None:
        self._begun = None
        if self._upcoming is start:
            self._upcoming, self._pinned = Point(at.epoch + 1), False

    def memento(self) -> Memento:
        """What ``rewind`` takes."""
        return (
            self._at, self._upcoming, self._pinned, self._resuming,
            self._recounted, self._loaded, self._has_looked,
        )  # fmt: skip

    def rewind(self, memento: Memento) -> None:
        """Take back whatever has been committed since ``memento``."""
        self._at, self._upcoming, self._pinned, self._resuming = memento[:4]
        self._recounted, self._loaded, self._has_looked = memento[4:]
        self._begun = None

    def save(
        self, shard: Shard, rows: int | None, source: Callable[[Point], Any]
    ) -> dict[str, Any]:
        """The state, which leaves out what a consumer has read ahead."""
        at = (self.consumer and self.consumer.reached()) or self._at
        if at.finished and at is self.latest:  # The loop has not asked for another batch yet.
            within = at._replace(finished=False)
            at = within if self._route.others_may_go_on(within, shard) else at
        if at.mark is None and self._route.per_epoch is not None:
            # In an endless stream, an epoch's start needs a position too.
            mark, skip = self.locate(at.epoch, at.step)
            at = at._replace(mark=self._route.after(mark, skip, shard, None) if skip else mark)
        origin, width = self._recounted, self._route.batch_size * shard.world_size
        if uncounted(self._route, at, origin, width, self._route.per_epoch):
            origin = at  # A process group has been joined or left since some of its steps.
        return _state.write(at, origin, self._route, shard, rows, source(at))

    def load(self, point: Point, recounted: Point | None) -> None:
        self._recounted = recounted
        self._stand_at(point)
        self._recent.clear()
        self._route.forget()

    def _stand_at(self, point: Point) -> None:
        self._at = self._upcoming = self._loaded = point
        self.consumer = self._begun = None
        self._pinned, self._resuming, self._has_looked = False, True, False

    def is_out_of_reach(self, epoch: int, step: int) -> bool:
        """Whether a step was made before the batch size or the world size changed."""
        since = self._recounted
        if since is None or (self._route.per_epoch is None and epoch > since.epoch):
            return False
        return self.distance(since, epoch, step) < 0

    def distance(self, start: Point, epoch: int, step: int) -> int:
        """How many steps lie between; below 0 if there is no way from the one to the other."""
        per_epoch = self._route.per_epoch
        if per_epoch is None:
            return step - start.step if epoch == start.epoch else -1
        return (epoch - start.epoch) * per_epoch + step - start.step

    def locate(self, epoch: int, step: int) -> tuple[Any, int]:
        """The nearest known mark before a step, and how many steps to pass over from there."""
        first = Point(epoch if self._route.per_epoch is None else 0)
        best: tuple[Any, int] = None, self.distance(first, epoch, step)
        known = (self._recounted, self._loaded, *self._recent) if best[1] else ()
        for point in known:
            if point is not None and point.mark is not None:
                distance = self.distance(point, epoch, step)
                if 0 <= distance <= best[1] or (point is self._recounted and distance >= 0):
                    best = point.mark, distance
        return best
