"""Noticing that transforms leave no sample, which would otherwise be waited on for ever."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

from batchkit._core._errors import SourceError, log
from batchkit._order._orders import empty_cycle
from batchkit._order._position import Mark
from batchkit._plan._block_plan import BlockPlan
from batchkit.transforms._chain import Op

from ._route import Blocks

# A random filter on a tiny source may pass nothing in a cycle by chance, but not for this long.
_IDLE_ROWS = 1000
_IDLE_DRAWS = 4096  # For a transform that is known to be random.
_LONG_DROUGHT = 100_000


def watched(blocks: Blocks, plan: BlockPlan, ops: Sequence[Op], mark: Mark, world: int) -> Blocks:
    """The same blocks, and an error once whole cycles have left no sample."""
    rows = cycles = drought = 0
    emptied = -1
    excused = mark != Mark(mark.cycle)  # Only a whole cycle counts.
    with contextlib.closing(blocks):
        for block in blocks:
            if block is None:
                cycles, drought = cycles + 1, 0
                if excused:
                    rows, cycles, emptied, excused = 0, 0, -1, False
                elif _is_hopeless(plan, ops, rows, cycles >= world):
                    raise _left_nothing(ops[emptied]) if rows else empty_cycle("the source")
            elif len(block.rows):
                drought, excused = 0, True
            else:
                # An endless stream has no cycle that could end.
                if drought < _LONG_DROUGHT <= drought + block.read:
                    log.warning(
                        "the transform %r has left no sample of the last %d rows",
                        ops[block.emptied],
                        drought + block.read,
                    )
                drought, rows = drought + block.read, rows + block.read
                emptied = max(emptied, block.emptied)
            yield block


def _is_hopeless(plan: BlockPlan, ops: Sequence[Op], rows: int, seen_all: bool) -> bool:
    """``seen_all`` says that there have been enough cycles for this rank to have had every row."""
    cycling = plan.per_epoch is not None
    if not rows:
        return cycling and seen_all
    if any(op._by_chance for op in ops):
        return rows >= _IDLE_DRAWS
    return (seen_all and rows >= _IDLE_ROWS) if cycling else (seen_all or rows >= _IDLE_ROWS)


def _left_nothing(op: Op) -> SourceError:
    return SourceError(
        f"the transform {op!r} left no sample of any row in a whole pass over the source.\n"
        "Check its condition against the data."
    )
