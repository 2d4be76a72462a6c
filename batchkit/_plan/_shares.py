"""Cutting an order into steps, and giving a rank its share of each."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import TypeAlias

import numpy as np

from batchkit._core._tensors import Array

from ._shard import Shard
from ._task import Places

# A task's rows, places, start, end and filler.
Share: TypeAlias = tuple[Array, Places, int, int, bool]


def shares(
    runs: Iterator[Array], start: int, size: int, shard: Shard, drop_last: bool
) -> Iterator[Share]:
    """Steps of ``size`` rows a rank, dealt out one row at a time."""
    rank, world = shard.rank, shard.world_size
    width = size * world
    held: list[Array] = []
    count = 0
    for run in runs:
        held.append(run)
        count += len(run)
        if count < width:
            continue
        rows = np.concatenate(held) if len(held) > 1 else run
        whole = count - count % width
        for at in range(0, whole, width):
            end = start + width
            own = rows[at + rank : at + width : world]
            yield own, range(start + rank, end, world), start, end, False
            start = end
        held, count = [rows[whole:]] if count > whole else [], count - whole
    if count and not drop_last:
        rows, end = np.concatenate(held), start + count
        if rank < count:
            yield rows[rank::world], range(start + rank, end, world), start, end, False
        elif shard.even:
            yield rows[:1], range(start, start + 1), start, end, True


def shares_of_batches(batches: Iterator[Array], start: int, shard: Shard) -> Iterator[Share]:
    """Steps of one ready batch a rank."""
    while step := list(itertools.islice(batches, shard.world_size)):
        edges = list(itertools.accumulate(map(len, step), initial=start))
        rank, end = shard.rank, edges[-1]
        if rank < len(step):
            yield step[rank], range(edges[rank], edges[rank + 1]), start, end, False
        elif shard.even:
            yield step[0][:1], range(start, start + 1), start, end, True
        start = end


def count_steps(count: int, size: int, shard: Shard, drop_last: bool) -> int:
    whole, rest = divmod(count, size * shard.world_size)
    return whole + (not drop_last and rest > (0 if shard.even else shard.rank))
