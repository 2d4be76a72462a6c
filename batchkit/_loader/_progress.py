"""Where a loader is in its stream, and how to find any other step."""

from __future__ import annotations

import collections
from typing import Any, NamedTuple

REMEMBERED = 1024


class Point(NamedTuple):
    """The moment before step ``step`` of an epoch.

    ``mark`` is what a feed needs to go on from there: with a task for each batch the number of
    rows delivered, with blocks a place in a window. None is the very start.
    """

    epoch: int
    step: int = 0
    mark: Any = None
    finished: bool = False  # The epoch is known to have no further step.
    skipped: int = 0


class Progress:
    def __init__(self, batches_per_epoch: int | None) -> None:
        self._per_epoch = batches_per_epoch
        self.at = Point(0)  # After the last batch delivered.
        self.upcoming = self.at  # Where the next pass starts.
        self.pinned = False  # set_epoch has asked for the upcoming epoch, even if it is finished.
        # Where the batch size or world size last changed. Earlier steps cannot be found.
        self.origin: Point | None = None
        self._loaded: Point | None = None
        self.resuming = False  # The loaded point's epoch has not been run to its end since.
        self.recent: collections.deque[Point] = collections.deque(maxlen=REMEMBERED)

    def set_epoch(self, epoch: int) -> None:
        if self.upcoming.epoch != epoch:
            loaded = self._loaded if self.resuming else None
            self.upcoming = loaded if loaded is not None and loaded.epoch == epoch else Point(epoch)
        self.at, self.pinned = self.upcoming, True

    def load(self, point: Point, origin: Point | None) -> None:
        self.at = self.upcoming = self._loaded = point
        self.origin, self.pinned, self.resuming = origin, False, True
        self.recent.clear()

    def begin(self, point: Point) -> bool:
        """A pass starts at ``point``. True if that is before the origin: all is counted anew."""
        anew = self.precedes_origin(point.epoch, point.step)
        if anew:
            self.origin = self._loaded = None
            self.recent.clear()
        return anew

    def precedes_origin(self, epoch: int, step: int) -> bool:
        origin = self.origin
        if origin is None or (self._per_epoch is None and epoch > origin.epoch):
            return False
        return self.distance(origin, epoch, step) < 0

    def distance(self, start: Point, epoch: int, step: int) -> int:
        """How many steps lie between; -1 if there is no way from the one to the other."""
        if self._per_epoch is None:
            return step - start.step if epoch == start.epoch else -1
        return (epoch - start.epoch) * self._per_epoch + step - start.step

    def locate(self, epoch: int, step: int) -> tuple[Any, int]:
        """The nearest known mark before a step, and how many steps to pass over from there."""
        first = Point(epoch if self._per_epoch is None else 0)
        best = None, self.distance(first, epoch, step)
        known = (self.origin, self._loaded, *self.recent) if best[1] else ()
        for point in known:
            if point is not None and point.mark is not None:
                distance = self.distance(point, epoch, step)
                if 0 <= distance <= best[1] or (point is self.origin and distance >= 0):
                    best = point.mark, distance
        return best
