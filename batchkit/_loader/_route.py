"""What is needed to read a loader's blocks."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator
from typing import NamedTuple, TypeAlias

import numpy as np

from batchkit._core._tensors import Array
from batchkit._order._shard import Shard
from batchkit._order._task import Task
from batchkit._pipeline._block import NO_ROWS, Block
from batchkit._pipeline._pipeline import Pipeline
from batchkit._plan._plan import Plan
from batchkit._workers._engine import Engine
from batchkit.sources._reader import cached_pieces, reader_of

from ._stats import Tally

Steps: TypeAlias = Generator[Block, None, None]
# None stands for the end of a cycle.
Blocks: TypeAlias = Generator[Block | None, None, None]

# Rows are announced in runs, one run before they are read. The first runs are short, for a quick
# start. Later ones grow until they hold enough tasks for a download to end in time.
_FIRST_ROWS = 8192
_MOST_ROWS = 1 << 18
_ENOUGH_TASKS = 256


class Route(NamedTuple):
    """All that stays the same for one reading."""

    plan: Plan
    pipeline: Pipeline
    engine: Engine
    shard: Shard
    tally: Tally
    again: bool  # The rows before the start were delivered, so a sampler must repeat them.
    skips: bool  # Rows are passed over to find the start, whether they were delivered or not.
    goes_on: bool  # False for a replay, which wants one step only.

    def run(self, tasks: Iterator[Task | None]) -> Generator[tuple[Task, Block] | None, None, None]:
        """Each task with its block, in order."""
        once = self.plan.once
        # The loop may be steering a sampler, and what is read of a generator cannot be put back.
        near = once is not None and (self.plan.source is not None or once.one_shot)
        return self.engine.map(tasks, 2 if near else None)

    def announced(self, tasks: Iterator[Task]) -> Iterator[Task]:
        """The same tasks. A source that fetches files is told of their rows well in advance."""
        source = self.plan.source
        expect = reader_of(source).expect if self.goes_on and cached_pieces(source) else None
        if expect is None:
            return tasks
        return _announced(tasks, expect, far_ahead=self.plan.order.seeks)


def _announced(
    tasks: Iterator[Task], expect: Callable[[Array], None], *, far_ahead: bool
) -> Iterator[Task]:
    expect(NO_ROWS)  # What was announced before will not be read.
    held: list[Task] = []
    rows, due, run = 0, 0, _FIRST_ROWS
    for task in tasks:
        held.append(task)
        rows += len(task.rows)
        if not far_ahead or rows >= run:
            expect(np.concatenate([task.rows for task in held[due:]]))
            if due and len(held) - due < _ENOUGH_TASKS:
                run = min(2 * run, _MOST_ROWS)
            due = due if far_ahead else len(held)
            yield from held[:due]
            del held[:due]
            rows, due = 0, len(held)
    if rows:
        expect(np.concatenate([task.rows for task in held[due:]]))
    yield from held
