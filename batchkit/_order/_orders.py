"""The order of the rows before they are dealt to ranks. It comes in runs, each an array."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from batchkit._core._errors import SourceError
from batchkit._core._tensors import Array
from batchkit._random._permutation import Permutation

from ._once import Once
from ._shard import Shard, Split
from ._shares import Share, shares, shares_of_batches, steps_of_batches

_RUN = 8192
_NOTED = 1024


def empty_cycle(what: str) -> SourceError:
    return SourceError(
        f"{what} is empty, so cycling it would never fill a batch.\nCheck what it is made from."
    )


class Ordering:
    """The base of what users pass as a sampler, or as ``shuffle``, to choose one of our orders."""

    def _order(self, seed: int, source: Any) -> Order:
        raise NotImplementedError


class Order:
    """Every row once, in turn or shuffled."""

    of_batches = False  # Whether each run is one batch.
    seeks = True  # Whether it starts anywhere at no cost.
    former = -1  # The last cycle that follows the rules of states of versions 1 and 2.
    once: Once | None = None  # Guards a user's iterable that the order is read from.
    inner: Any = None  # The user's object, which may have been told an epoch.
    split: Split | None = None  # The share that the user's sampler or stream says it holds.
    lends = True  # Whether a step may give up rows, so that the last one has some for every rank.
    step_items = 1  # The rows, or batches, that one step takes from it.

    def __init__(self, seed: int, shuffle: bool) -> None:
        self._seed = seed
        self._shuffle = shuffle
        self.name = "shuffled" if shuffle else "in turn"  # A state fits only the same name.
        self.openings: dict[int, int] = {}  # A checksum of each pass's first rows, if needed.
        # With ready batches: the rows of each rank in recent steps, by epoch, start and world size.
        self.dealt: dict[tuple[int | None, int, int], list[int]] = {}

    def splits_among(self, shard: Shard) -> int | None:
        """Among how many ranks the order itself splits the rows, if it may."""
        return None

    def fits(self, name: Any, *, between_steps: bool) -> bool:
        """Whether a state of the order ``name`` can be taken up. It may lie inside a step."""
        return bool(name == self.name)

    def follow(self, name: Any) -> None:
        """Go on as the run did that saved a state which ``fits``."""

    def agreed(self, shard: Shard) -> dict[str, Any]:
        """What must be the same on all ranks, though each finds it out for itself."""
        return {}

    def check(self, shard: Shard, size: int) -> None:
        """Refuse, or warn of, what would go badly if each rank took ``size`` rows at a time."""

    def borrows(self, epoch: int | None, shard: Shard) -> bool:
        """Whether the last step of ``epoch`` takes rows from the one before, in place of filler."""
        in_step = shard.even and shard.world_size > 1
        if not (self.lends and in_step) or epoch is None:
            return False
        # A run from an older state keeps its ready batches whole for good, as stored states pin.
        return self.former < 0 if self.of_batches else epoch > self.former

    def deal(
        self,
        length: int,
        epoch: int | None,
        start: int,
        size: int,
        shard: Shard,
        *,
        drop_last: bool,
        again: bool,
    ) -> Iterator[Share]:
        """A rank's ``size`` rows of each step of ``epoch``, or with None of the endless cycles."""
        self.step_items = size * shard.world_size
        if epoch is None:
            runs = self.cycled(length, start, again=again)
        else:
            runs = self.runs(length, epoch, start, again=again)
        world, borrows = shard.world_size, self.borrows(epoch, shard)
        if not self.of_batches:
            return shares(runs, start, size, shard, drop_last=drop_last, borrows=borrows)
        steps = steps_of_batches(runs, world, borrows=borrows)
        noted = self._noted(steps, epoch, start, world) if world > 1 else steps
        return shares_of_batches(noted, start, shard)

    def _noted(
        self, steps: Iterator[list[Array]], epoch: int | None, start: int, world: int
    ) -> Iterator[list[Array]]:
        for step in steps:
            sizes = [*map(len, step), *[0] * (world - len(step))]
            self.dealt.pop((epoch, start, world), None)
            self.dealt[epoch, start, world] = sizes
            if len(self.dealt) > _NOTED:
                del self.dealt[next(iter(self.dealt))]
            start += sum(sizes)
            yield step

    def after(self, start: int, items: int, epoch: int | None) -> int | None:
        """The position that many rows, or batches, after ``start``, if that can be computed.

        It lies in ``epoch``, or with None in the endless stream of cycles.
        """
        return None if self.of_batches else start + items

    def rows(self, length: int) -> int:
        """How many rows a pass over a source of that length has, if the order ``seeks``."""
        return length

    def latest_start(self, length: int, epoch: int, items: int) -> int:
        """A position after which fewer rows, or batches, are left than ``items``."""
        return self.rows(length) - items

    def cycles_of(self, places: Array, length: int) -> Array:
        """The cycle of each place in the endless stream, of those that have been dealt."""
        return places // max(self.rows(length), 1)

    def count(self, length: int) -> int | None:
        """How many rows, or batches, a pass has."""
        return self.rows(length)

    def left(self, length: int, epoch: int, start: int) -> int | None:
        """How many of them follow a position."""
        count = self.count(length)
        return None if count is None or (start and self.of_batches) else count - start

    def runs(self, length: int, epoch: int, start: int, *, again: bool = False) -> Iterator[Array]:
        """The order from a position on. With ``again``, it must be the one given before."""
        permutation = Permutation(length, self._seed, epoch) if self._shuffle else None
        for first in range(start, length, _RUN):
            positions = np.arange(first, min(first + _RUN, length), dtype=np.int64)
            yield positions if permutation is None else permutation(positions)

    def places(self, length: int, epoch: int, rows: Array) -> Array:
        """Where these rows lie in ``runs``, if the order ``seeks``; -1 if they are left out."""
        if not self._shuffle:
            return rows
        return Permutation(length, self._seed, epoch)(rows, backwards=True)

    def sightings(self, length: int, epoch: int, rows: Array, within: range) -> tuple[Array, Array]:
        """For each time that one of these rows lies ``within`` those places: which, and where."""
        places = self.places(length, epoch, rows)
        which = np.flatnonzero((places >= within.start) & (places < within.stop))
        return which, places[which]

    def items_before(self, places: Array, epoch: int | None) -> Array:
        """How many rows, or whole batches, lie before each place. ``epoch`` is as for ``after``."""
        return places

    def ranks_of(
        self, epoch: int | None, places: Array, starts: Array, counts: Array, shard: Shard
    ) -> Array:
        """Who is dealt each place, in a step of that start and that count of rows."""
        ranks: Array = (places - starts) % shard.world_size
        return ranks

    def cycled(self, length: int, start: int, *, again: bool = False) -> Iterator[Array]:
        rows = self.rows(length)
        if not rows:
            raise empty_cycle("the source")
        first, start = divmod(start, rows)
        for cycle in itertools.count(first):
            yield from self.runs(length, cycle, start if cycle == first else 0)
