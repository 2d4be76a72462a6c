"""What a pass starts with, and comparing that while its steps go by."""

from __future__ import annotations

import contextlib
import itertools
import re
import zlib
from typing import Any

from batchkit._core._tree import class_names
from batchkit._order._agreement import Agreement, Opening, compare_with_twin
from batchkit._order._board import has_board
from batchkit._order._position import Point
from batchkit._routes._route import Reading, Route, Steps

_DATASET_ROWS = 8
_RARE = 1024  # After this many steps, a neighbour that has left no note is not looked for again.


def agreed(steps: Steps, route: Route, reading: Reading, agreement: Agreement, at: Point) -> Steps:
    """The same steps, or an error once it shows that other ranks split another order."""
    shard = reading.shard
    cycle, world, board = route.cycle_at(at), shard.world_size, has_board(shard)
    unheard = {(shard.rank - 1) % world, (shard.rank + 1) % world} if board else set()
    with contextlib.closing(steps):
        tries = not (agreement.tried or route.once is None or route.once.one_shot)
        twin = route.twins_opening(reading, cycle, board=board) if tries else {}
        fixed = route.fixed_opening(shard) | _of_dataset(agreement.dataset) if board else {}
        for count in itertools.count():
            step = list(itertools.islice(steps, 1))  # No variable may hold on to its memory.
            last = not step or step[0].last or at.step + count + 1 == route.per_epoch
            if last or not count & (count - 1):
                opening = {**fixed, **route.opening(cycle)}
                compare_with_twin(opening, twin)
                agreement.tried |= last or twin.keys() <= opening.keys()
                # One rank alone may well look at a first batch, so that leaves no note.
                if board and (count or last):
                    agreement.post(cycle, opening, shard)
                unheard = {r for r in unheard if not agreement.compare(cycle, opening, shard, r)}
            if not step:
                return
            yield step.pop()
            if (count and agreement.tried and not unheard) or count == _RARE:
                break
        yield from steps


def _of_dataset(dataset: Any) -> Opening:
    if "datasets.Dataset" in class_names(dataset):
        # Unlike an IterableDataset, it does not say that split_dataset_by_node has cut it.
        rows = dataset.with_format("arrow")[:_DATASET_ROWS].to_pylist()
        text = re.sub(r"/[^'\"]*/", "/", ascii(rows))  # Each machine may have its own folders.
        return {"dataset": [len(dataset), zlib.crc32(text.encode())]}
    return {}
