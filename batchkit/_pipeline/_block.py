"""``Block``: some rows on their way to the training loop."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from batchkit._collate._columns import Columns
from batchkit._core._errors import BatchkitError
from batchkit._core._tensors import Array

NO_ROWS = np.empty(0, np.int64)


class Failed(NamedTuple):
    """Stands where a bad row's samples would, so that it surfaces at the step it belongs to."""

    error: BatchkitError


@dataclass(slots=True, eq=False)
class Block:
    """What a task gives, and what a step is made of.

    Its entries are in ``columns`` until they are collated, and then in ``batch``. A list of samples
    is the plainest kind of columns.
    """

    rows: Array  # The source row of each entry.
    columns: Columns | None = None
    batch: Any = None
    real: int = 0  # The rows of a batch that are not filler.
    failures: Sequence[tuple[int, BatchkitError]] = ()  # The bad rows, each with its error.
    order: list[int] | None = None  # Of ``rows`` in the batch, if collate_fn has sorted them.
    error: BaseException | None = None  # One that max_errors cannot skip. It follows the entries.
    unshared: bool = False  # Its arrays were made for it alone, and so may become a batch's.
    note: Any = None  # Plain values, from one half of a route to the other.

    # As a step.
    after: Any = None  # The mark from which to go on after it.
    last: bool = False  # No step of the epoch can follow.
    aligned: bool = True  # The batch's rows are ``rows``, one for one.
    ready: bool = False  # It has its filler and its index field.
    sent: Callable[[], Any] | None = None  # Receives the batch, if that is on its way to a device.

    # Seconds.
    source: float = 0.0
    transform: float = 0.0
    collate: float = 0.0
    transport: float = 0.0
    op_seconds: Sequence[float] = ()  # Each transform's part, if there are several.
