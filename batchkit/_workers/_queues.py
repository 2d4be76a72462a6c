"""Scheduling for streams that stay open in a worker from one task to the next.

``Engine.map`` serves a single line of tasks, which any worker may take. Here each stream has a line
of its own, which goes to one worker, and the route says which line gets the next task.
"""

from __future__ import annotations

import collections
import itertools
import os
import sys
from collections.abc import Callable

from batchkit._pipeline._block import Block
from batchkit._pipeline._task import Task

from ._engine import Engine, Ticket

_numbers = itertools.count()
_live: set[int] = set()  # Workers keep the streams of these readings open, and of no others.


class Queues(dict[int, collections.deque[Ticket]]):
    """One reading's tasks under way, by stream. Leaving its ``with`` gives the reading up."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._number = engine, next(_numbers)

    def __enter__(self) -> Queues:
        _live.add(self._number)
        return self

    def __exit__(self, *error: object, at_exit: Callable[[], bool] = sys.is_finalizing) -> None:
        if not at_exit():  # By then the workers have ended, and modules are being emptied.
            _live.discard(self._number)
            self._engine.setup.pipeline.kept.pop((os.getpid(), self._number), None)
            for stream in self:
                self.cancel(stream)

    @property
    def key(self) -> tuple[int, list[int]]:
        """What a task must give to ``Pipeline.open_streams``."""
        return self._number, sorted(_live)

    def open(self, stream: int) -> None:
        self[stream] = collections.deque()

    def put(self, stream: int, task: Task) -> None:
        self[stream].append(self._engine.submit(task, stream))

    def take(self, stream: int) -> tuple[Task, Block]:
        """Wait for a stream's oldest task."""
        block = self._engine.result(self[stream][0])
        return self[stream].popleft().task, block

    def cancel(self, stream: int) -> None:
        while self[stream]:
            self._engine.cancel(self[stream].pop())
