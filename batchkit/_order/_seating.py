"""Which rows of a step of ``ByFile`` a rank gets.

Ranks that can read the same pieces at no cost sit at one *table*. A step is sorted by lane only to
cut it into a run for each table. A table's rows go back into their own order, in which the lanes
take turns, and are cut into a run for each rank from a place that changes with every step.

A rank needs to know only its own table, so machines may differ in size.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from batchkit._core._tensors import Array
from batchkit._random import _mixing
from batchkit.sources._reader import family, parts_of, reader_of

from ._shard import Shard


def is_fetched(source: Any) -> bool:
    """Whether any pieces come through a cache. Those of a user's own source may do so."""
    for member in family(source):
        if not parts_of(member) and (pieces := reader_of(member).piece_map()):
            if not pieces.stores and pieces.counts.max(initial=0) > 1:
                return True
            if any(held.is_remote or held.limit is not None for _, held in pieces.stores):
                return True
    return False


def table_of(shard: Shard, *, fetched: bool) -> range:
    if not fetched:
        return range(shard.world_size)
    return shard.machine or range(shard.rank, shard.rank + 1)


def seen_from(shard: Shard, table: range) -> dict[str, list[int]]:
    """The table of a rank, and of each neighbour that it takes to sit there too."""
    near = (shard.rank - 1, shard.rank, shard.rank + 1)
    return {f"machine {rank}": [table.start, table.stop] for rank in near if rank in table}


def share_of(count: int, ranks: range, world: int) -> range:
    """The run that these ranks take of a step of ``count`` rows. Earlier ranks take any extra."""
    each, more = divmod(count, world)
    return range(*(rank * each + min(rank, more) for rank in (ranks.start, ranks.stop)))


def seats(starts: Array, own: range, table: range) -> Array:
    """For the steps that start there, a line each: which of the table's rows are a rank's own."""
    turns = _mixing.hashed(starts.astype(np.uint64)) % np.uint64(len(table))
    ats: Array = turns.astype(np.int64)[:, None] + (np.arange(own.start, own.stop) - table.start)
    ats[ats >= len(table)] -= len(table)
    return ats
