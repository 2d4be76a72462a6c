"""From rows to the steps and ranks that have them: ``Order.deal`` backwards.

The order inverts its permutation, which gives each row's place. Steps take a fixed number of rows,
or of whole batches, so the step follows by division, except where the last step borrows.
"""

from __future__ import annotations

import itertools
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from batchkit._core._tensors import Array

from ._orders import Order
from ._shard import Shard
from ._shares import cut


class Found(NamedTuple):
    """Each time that one of the rows is dealt."""

    which: Array  # The row's place among those that were asked for.
    steps: Array
    ranks: Array


class Stretch(NamedTuple):
    """Some steps from a position on, in ``epoch`` or with None in the endless cycles."""

    order: Order
    length: int
    epoch: int | None
    start: int
    steps: int
    size: int
    shard: Shard

    def find(self, rows: Array) -> Found:
        """The steps count from the start of the stretch."""
        order, start, each = self.order, self.start, self.order.rows(self.length)
        stop = self._start_of(self.steps)
        found = [Found(*np.zeros((3, 0), np.int64))]
        for lap in range(start // each, -(-stop // each)) if self.epoch is None else [0]:
            cycle = lap if self.epoch is None else self.epoch
            within = range(max(start - lap * each, 0), stop - lap * each)
            which, own = order.sightings(self.length, cycle, rows, within)
            places = own + lap * each
            steps, ranks = (self._of_batches if order.of_batches else self._of_rows)(places)
            found.append(Found(which, steps, ranks))
        return Found(*map(np.concatenate, zip(*found)))

    def _start_of(self, step: int) -> int:
        """As if no step borrowed."""
        start = self.order.after(self.start, step * self.size * self.shard.world_size, self.epoch)
        assert start is not None
        return start

    def _of_rows(self, places: Array) -> tuple[Array, Array]:
        world = self.shard.world_size
        width = self.size * world
        steps = (places - self.start) // width
        starts, counts = self.start + steps * width, np.full_like(steps, width)
        if self.epoch is not None:
            left = self.order.rows(self.length) - self.start
            borrows = self.order.borrows(self.epoch, self.shard)
            whole, short = cut(left, self.size, world, borrows=borrows)
            edges = itertools.accumulate(short, initial=self.start + whole * width)
            for step, first, count in zip(itertools.count(whole), edges, short):
                own = places >= first
                steps[own], starts[own], counts[own] = step, first, count
        if world == 1:
            return steps, np.zeros_like(steps)
        return steps, self.order.ranks_of(self.epoch, places, starts, counts, self.shard)

    def _of_batches(self, places: Array) -> tuple[Array, Array]:
        order, world = self.order, self.shard.world_size
        if not len(places):
            return places, places
        batches = order.items_before(np.append(self.start, places), self.epoch)
        steps, ranks = (batches[1:] - batches[0]) // world, np.zeros_like(places)
        if world == 1:
            return steps, ranks
        borrows = order.borrows(self.epoch, self.shard)
        # The last two steps may share out their rows anew, so they are dealt together.
        firsts = np.minimum(steps, max(self.steps - 2, 0)) if borrows else steps.copy()
        for first in np.unique(firsts).tolist():
            own, start = np.flatnonzero(firsts == first), self._start_of(first)
            for rank in range(world):
                shard = Shard(rank, world, self.shard.even)
                if rank in (self.shard.machine or ()):
                    shard = replace(self.shard, rank=rank)
                shares = order.deal(
                    self.length, self.epoch, start, 1, shard, drop_last=False, again=True
                )
                for step, (_, taken, _, _, filler) in zip(range(first, first + 2), shares):
                    if not filler:
                        theirs = own[(places[own] >= taken[0]) & (places[own] <= taken[-1])]
                        steps[theirs], ranks[theirs] = step, rank
        return steps, ranks
