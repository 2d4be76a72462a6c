"""What a pass starts with, and comparing that while its steps go by."""

from __future__ import annotations

import contextlib
import itertools
import re
import zlib
from typing import Any

from batchkit._core._errors import BatchkitError
from batchkit._core._tree import class_names
from batchkit._order._agreement import Agreement, Opening, compare_with_twin
from batchkit._order._board import has_board
from batchkit._order._position import Mark, Point
from batchkit._order._sampler import SamplerOrder
from batchkit._order._twin import twin_of
from batchkit._plan._block_plan import BlockPlan
from batchkit._plan._lane_plan import LanePlan
from batchkit._plan._plan import Plan

from ._blocks import reader_of
from ._route import Route, Steps

_STREAM_ROWS = 64  # Those of a stream's digests that are among so many rows are compared.
_TWIN_ROWS = 17
_DATASET_ROWS = 8
_RARE = 1024  # After this many steps, a neighbour that has left no note is not looked for again.


def agreed(steps: Steps, route: Route, agreement: Agreement, at: Point) -> Steps:
    """The same steps, or an error once it shows that other ranks split another order."""
    plan, shard = route.plan, route.shard
    cycle, world, board = plan._cycle_at(at), shard.world_size, has_board(shard)
    unheard = {(shard.rank - 1) % world, (shard.rank + 1) % world} if board else set()
    with contextlib.closing(steps):
        twin = {} if agreement.tried else _of_twin(route, agreement, cycle, board=board)
        fixed = _of_settings(plan, agreement.dataset) if board else {}
        for count in itertools.count():
            step = list(itertools.islice(steps, 1))  # No variable may hold on to its memory.
            last = not step or step[0].last or at.step + count + 1 == plan.per_epoch
            if last or not count & (count - 1):
                opening = {**fixed, **_of_rows(plan, cycle)}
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


def _of_settings(plan: Plan, dataset: Any) -> Opening:
    opening: Opening = {"seed": plan.seed if plan.order._shuffle else None}
    if isinstance(plan, LanePlan):
        opening |= plan.first_rows
    if "datasets.Dataset" in class_names(dataset):
        # Unlike an IterableDataset, it does not say that split_dataset_by_node has cut it.
        rows = dataset.with_format("arrow")[:_DATASET_ROWS].to_pylist()
        text = re.sub(r"/[^'\"]*/", "/", ascii(rows))  # Each machine may have its own folders.
        opening["dataset"] = [len(dataset), zlib.crc32(text.encode())]
    return opening


def _of_rows(plan: Plan, cycle: int) -> Opening:
    if isinstance(plan, BlockPlan) and plan.stream is not None:
        digests = plan.digests.before(Mark(cycle, _STREAM_ROWS), plan.at_once)
        return {f"stream {stream} {row}": digest for stream, row, digest in digests}
    return _of_sampler(plan.order, cycle) if isinstance(plan.order, SamplerOrder) else {}


def _of_sampler(order: SamplerOrder, cycle: int) -> Opening:
    name = "batch_sampler" if order.of_batches else "sampler"
    return {name: order.openings[cycle]} if cycle in order.openings else {}


def _of_twin(route: Route, agreement: Agreement, cycle: int, *, board: bool) -> Opening:
    """The opening of a copy. The original may count its passes, and so is opened only once."""
    plan, order = route.plan, route.plan.order
    if plan.once is None or plan.once.one_shot:
        return {}
    if isinstance(order, SamplerOrder):
        if order.is_settled or (twin := twin_of(order, agreement.dataset)) is None:
            return {}
        twin.openings.clear()
        with contextlib.suppress(BatchkitError):  # The original will raise it too.
            next(twin.runs(plan.length, cycle, 0), None)
        return _of_sampler(twin, cycle)
    # Opening a stream may take long, which is not worth it where the ranks can compare.
    if board or route.skips or route.pipeline.source is not None:
        return {}
    if (stream := twin_of(plan.once, None)) is None:
        return {}
    reader = reader_of(stream, plan, cycle)
    reader.read(0, _TWIN_ROWS, range(0))
    return {f"stream 0 {row}": digest for row, digest in reader.take_digests().items()}
