"""What a pool is asked to do, and what it answers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from batchkit._core._errors import BatchkitError, name_rows
from batchkit._core._tensors import Array

BATCH = 0  # Read, transform and collate rows by number.
SHARD_BATCH = 1  # The same, for a rank that must have a row for this step.
BLOCK = 2  # Read and transform rows by number.
SAMPLES = 3  # Transform the samples in `payload`, which the loader read from a stream.
LANE = 4  # Read on in one of an Interleave's streams, and transform; `payload` is a Lane.


class Task(NamedTuple):
    """``rows[i]`` has the place ``place + i * stride`` in the order of ``cycle``."""

    kind: int
    epoch: int  # For the source's set_epoch.
    cycle: int
    place: int
    stride: int
    rows: Array
    payload: Any = None

    def describe(self) -> str:
        stream = f" of stream {self.payload[1]}" if self.kind == LANE else ""
        return name_rows(self.rows.tolist()) + stream


class Lane(NamedTuple):
    reading: int  # Tells one pass over the stream from another.
    stream: int
    start: int
    stop: int


class Block(NamedTuple):
    """The value of every task but a batch."""

    samples: list[list[Any]]  # For each row.
    emptied: int = -1  # The last transform that left a row with no samples.
    end: int | None = None  # Of a lane: its stream's length, once that is known.


@dataclass(slots=True)
class Result:
    value: Any = None
    failures: Mapping[int, BatchkitError] | None = None  # Bad samples, by place in the task's rows.
    error: BatchkitError | None = None  # What no max_errors can skip.
    rows: Sequence[int] | None = None  # The batch's rows, if they are not the task's.
    source: float = 0.0  # Seconds.
    transform: float = 0.0
    collate: float = 0.0
    transport: float = 0.0
