"""Which steps and ranks deliver some rows."""

from __future__ import annotations

from typing import Any

import numpy as np

from batchkit._core._checks import row_numbers
from batchkit._core._errors import SourceError, StateError
from batchkit._core._tensors import Array
from batchkit._order._position import LARGEST, Point
from batchkit.sources._reader import reader_of

from ._runner import Runner
from ._skip import calculating, in_epoch


def find(runner: Runner, indices: Any, epoch: int) -> tuple[Array, Array]:
    route = calculating(runner, "find", "Look for the rows in each batch's indices.")
    tracker, shard = runner.tracker, runner.shard()
    since = tracker.recounted
    step = since.step if since is not None and since.epoch == epoch else 0
    if tracker.is_out_of_reach(epoch, step):
        raise StateError(
            f"epoch {epoch} was made before the batch size or world size changed.\n"
            "Ask a loader that has the settings of that time."
        )
    mark, skip = tracker.locate(epoch, step)
    if route.per_epoch and (route.after(mark, skip + route.per_epoch, shard, None) or 0) >= LARGEST:
        raise ValueError(f"epoch {epoch} lies beyond 2**62 rows, which a loader cannot count.")
    with in_epoch(runner, epoch):
        rows = row_numbers("indices", indices, route.length)
        found = route.find(rows, Point(epoch, step, mark), skip, shard)
    times = np.bincount(found.which, minlength=len(rows))
    if times.max(initial=0) > 1:
        often = f"epoch {epoch} delivers index {rows[times.argmax()]} {times.max()} times"
        if reader_of(route.source).rotates:
            raise SourceError(
                f"{often}, and each time it may stand for another row of the Mix.\nGive the Mix a "
                "length in place of the loader's batches_per_epoch."
            )
        if len(rows) > 1:
            raise ValueError(
                f"{often}.\nAsk for one index at a time, and find gives all its steps."
            )
        return found.steps, found.ranks
    steps, ranks = np.full((2, len(rows)), -1, np.int64)
    steps[found.which], ranks[found.which] = found.steps, found.ranks
    return steps, ranks
