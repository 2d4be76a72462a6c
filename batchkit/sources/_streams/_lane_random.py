"""The random generators that the streams of ``Streams`` hold.

Streams often agree on who reads what by shuffling the files alike and taking a slice each. So what
the user made alike stays alike: the copies of a torch dataset, and generators with equal seeds.
Every other generator draws differently in each stream.
"""

from __future__ import annotations

import collections
from collections.abc import Sequence
from typing import Any

from batchkit._random._global import this_thread
from batchkit._random._held import Held


class StreamHeld(Held):
    """Those of one stream, for one pass over it."""

    def __init__(self, stream: Any, *, first: bool, common: int | None, all_alike: bool) -> None:
        """``common`` is the key of what stays alike, and is the same for all streams."""
        vars(self).update(vars(Held.for_pass(stream, first=first)))
        self._common, self._all_alike = common, all_alike

    def seed(self, key: int) -> None:
        part = Held(None, self._rank)
        for entry in self._seeded:
            alike = self._all_alike or entry[1]  # Without a seed of the user's, that is empty.
            part._seeded = [entry]
            part.seed(self._common if alike and self._common is not None else key)

    def seed_copies(self, key: int, given: Any) -> None:
        """A pool's thread leaves the user's generators alone, but it may seed a lane's copies."""
        if this_thread.in_pool and self._seeded:
            theirs = _ids(given)
            self._seeded = [entry for entry in self._seeded if id(entry[2]) not in theirs]
            self.seed(key)


def sharing(streams: Sequence[Any]) -> list[bool]:
    """For each stream, whether it holds the very generator that another one does."""
    held = [_ids(stream) for stream in streams]
    holders = collections.Counter(one for own in held for one in own)
    return [any(holders[one] > 1 for one in own) for own in held]


def _ids(stream: Any) -> set[int]:
    return set(map(id, Held(stream)._all.values()))
