"""What a worker is asked to do."""

from __future__ import annotations

from typing import Any, NamedTuple, TypeAlias

import numpy as np

from batchkit._core._errors import name_rows
from batchkit._core._tensors import Array

BATCH = 0  # Read, transform and collate rows by number. `_told.py` may give it a payload.
SHARD_BATCH = 1  # The same, for a rank that must have a row for this step.
BLOCK = 2  # Read and transform rows by number.
SAMPLES = 3  # Transform the samples in `payload`, which the loader has read from a stream.
INTERLEAVED = (
    4  # Read on in one stream of an Interleave, and transform. `payload` is (reading, stream).
)
LANE_BATCH = 5  # Make the next batch of a lane of Streams. `payload` is its `Request`.

# A rank's rows in a block. Saved states and the draws of the global generators depend on it.
BLOCK_ROWS = 32

Places: TypeAlias = range | Array


class Task(NamedTuple):
    """One rank's rows among the positions from ``start`` to ``end`` of a cycle's order.

    A task that is not a batch holds one block, or several that follow each other.
    """

    kind: int
    epoch: int  # For the source's set_epoch.
    cycle: int
    rows: Array
    places: Places  # Of each row in the unsharded order. They key its random draws.
    start: int
    end: int
    filler: bool = False  # The rank has no row of its own for this step, and borrows this one.
    last: bool = False  # No step of the epoch can follow.
    payload: Any = None  # Each kind of task above says what it has here.

    @property
    def spans_epochs(self) -> bool:
        """Whether the source is told another epoch in the middle of the task."""
        return self.kind <= SHARD_BATCH and self.payload is not None and len(self.payload[1]) > 1

    def describe(self) -> str:
        if self.kind == LANE_BATCH:
            return f"a batch of lane {self.payload[1]}"
        stream = f" of stream {self.payload[1]}" if self.kind == INTERLEAVED else ""
        return name_rows(self.rows.tolist() or range(self.start, self.end)) + stream


def joined(tasks: list[Task]) -> Task:
    """Blocks that follow each other, as one task."""
    first, last = tasks[0], tasks[-1]
    if len(tasks) == 1:
        return first
    places: Places
    if isinstance(first.places, range) and isinstance(last.places, range):
        places = range(first.places.start, last.places.stop, first.places.step)
    else:
        places = np.concatenate([task.places for task in tasks])
    rows = np.concatenate([task.rows for task in tasks])
    return Task(first.kind, first.epoch, first.cycle, rows, places, first.start, last.end)
