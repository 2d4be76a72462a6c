"""Cutting an order into steps, and giving a rank its share of each."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from batchkit._core._tensors import Array

from ._shard import Shard


class Share(NamedTuple):
    """One rank's part of a step: ``rows[i]`` has the place ``place + i * stride`` in the order."""

    rows: Array
    place: int
    stride: int
    end: int  # The place where the next step starts.
    borrowed: bool  # The rank has no row of its own; this one is for filler.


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
            yield Share(
                rows[at + rank : at + width : world], start + rank, world, start + width, False
            )
            start += width
        held, count = [rows[whole:]], count - whole
    if count and not drop_last:
        rows = np.concatenate(held)
        if rank < count:
            yield Share(rows[rank::world], start + rank, world, start + count, False)
        elif shard.even:
            yield Share(rows[:1], start, world, start + count, True)


def shares_of_batches(batches: Iterator[Array], start: int, shard: Shard) -> Iterator[Share]:
    """Steps of one ready batch a rank."""
    while step := list(itertools.islice(batches, shard.world_size)):
        *places, end = itertools.accumulate(map(len, step), initial=start)
        if shard.rank < len(step):
            yield Share(step[shard.rank], places[shard.rank], 1, end, False)
        elif shard.even:
            yield Share(step[0][:1], start, 1, end, True)
        start = end


def count_steps(count: int, size: int, shard: Shard, drop_last: bool) -> int:
    whole, rest = divmod(count, size * shard.world_size)
    return whole + (not drop_last and rest > (0 if shard.even else shard.rank))
