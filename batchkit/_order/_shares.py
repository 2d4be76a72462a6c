"""Cutting an order into steps, and giving a rank its share of each.

Where the last step has too few rows for all ranks, it may borrow from the step before it. That
depends only on the rows that are left, so a resume between the two steps comes to the same batches.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from typing import TypeAlias

import numpy as np

from batchkit._core._errors import BatchkitError
from batchkit._core._tensors import Array

from ._length_plans import split
from ._shard import Shard

Places: TypeAlias = range | Array
# A task's rows, places, start, end and filler.
Share: TypeAlias = tuple[Array, Places, int, int, bool]


def cut(count: int, size: int, world: int, *, borrows: bool) -> tuple[int, list[int]]:
    """How many full steps that many rows make, and the rows in each of the steps after those."""
    width = size * world
    whole, rest = divmod(count, width)
    if borrows and whole and size > 1 and 0 < rest < world:
        # Every rank lends a row, so that only in the last step do the ranks' shapes differ.
        return whole - 1, [width - world, rest + world]
    return whole, [rest] if rest else []


def shares(
    runs: Iterator[Array], start: int, size: int, shard: Shard, *, drop_last: bool, borrows: bool
) -> Iterator[Share]:
    """Steps of ``size`` rows a rank, dealt out one row at a time."""
    rank, world = shard.rank, shard.world_size
    width = size * world
    # Until so many rows follow it, a step may have to lend.
    spare = world if borrows and size > 1 else 0
    held: list[Array] = []
    count = 0
    failure = None
    try:
        for run in runs:
            held.append(run)
            count += len(run)
            if count < width + spare:
                continue
            rows = np.concatenate(held) if len(held) > 1 else run
            whole = (count - spare) // width * width
            for at in range(0, whole, width):
                end = start + width
                own = rows[at + rank : at + width : world]
                yield own, range(start + rank, end, world), start, end, False
                start = end
            held, count = [rows[whole:]] if count > whole else [], count - whole
    except GeneratorExit:  # At exit, the module may have lost the name in the next clause.
        raise
    except BatchkitError as error:
        failure, drop_last, borrows = error, True, False  # A full step before it is still given.
    whole, short = cut(count, size, world, borrows=borrows)
    for taken in [width] * whole + ([] if drop_last else short):
        rows, end = np.concatenate(held), start + taken
        if rank < taken:
            yield rows[rank:taken:world], range(start + rank, end, world), start, end, False
        elif shard.even:
            yield rows[:1], range(start, start + 1), start, end, True
        held, start = [rows[taken:]], end
    if failure is not None:
        raise failure


def steps_of_batches(
    batches: Iterator[Array], world: int, *, borrows: bool
) -> Iterator[list[Array]]:
    """Steps of one ready batch a rank. To borrow, batches are split."""
    steps = iter(lambda: list(itertools.islice(batches, world)), [])
    if not borrows:
        yield from steps
        return
    before: list[Array] = []
    for step in steps:
        if len(step) < world:
            before, step = _spread(before, step, world)
        if before:
            yield before
        before = step
    if before:
        yield before


def _spread(before: list[Array], last: list[Array], world: int) -> tuple[list[Array], list[Array]]:
    """The last two steps, with a batch for every rank in each if their rows allow it."""
    for kept in range(len(before), min(len(before), len(last)) - 1, -1):
        first, second = before[:kept], before[kept:] + last
        if all(sum(map(len, step)) >= world for step in (first, second) if step):
            return first and _split(first, world), _split(second, world)
    return before, last


def _split(batches: list[Array], world: int) -> list[Array]:
    sizes = split(np.array([len(batch) for batch in batches]), world)
    return np.split(np.concatenate(batches), np.cumsum(sizes)[:-1])


def shares_of_batches(steps: Iterable[list[Array]], start: int, shard: Shard) -> Iterator[Share]:
    for step in steps:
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
