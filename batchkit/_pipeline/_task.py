"""What a worker is asked to do."""

from __future__ import annotations

from typing import Any, NamedTuple

from batchkit._core._tensors import Array
from batchkit._order._shares import Places

from ._packing import PackerOutput

# Where a task is not a batch, rows go in spans of this many for each rank. Saved states count in
# spans, and the global generators are seeded for each, so the number must never change.
SPAN_ROWS = 32


class Task(NamedTuple):
    """One rank's rows among the positions from ``start`` to ``end`` of a cycle's order."""

    epoch: int  # For the source's set_epoch.
    cycle: int
    rows: Array
    places: Places  # Of each row in the unsharded order. They key its random draws.
    start: int
    end: int
    filler: bool = False  # The rank has no row of its own for this step, and borrows this one.
    even: bool = False  # Other ranks take this step, so this one must have a row for it.
    last: bool = False  # No step of the epoch can follow.
    note: Any = None  # Plain values, from one half of a route to the other.
    samples: PackerOutput | None = None  # Those of the rows, if the loader has read them.
