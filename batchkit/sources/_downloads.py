"""The loader's end of fetching ahead: it says which rows will come, and how far it has got.

Each reading has a ``Downloads`` of its own, so loaders that share a source do not disturb each
other. It numbers the rows of its tasks from 0, and ``_files/_ahead.py`` knows only these places.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import os
import sys
from collections.abc import Callable, Generator, Iterator
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

import numpy as np

from batchkit._core._tensors import Array

from ._combined import in_epoch
from ._reader import reader_of

if TYPE_CHECKING:
    from batchkit._files import Ahead, Pieces

# Rows are announced in runs, one run before they are read. The first runs are short, for a quick
# start. Later ones grow until they hold enough tasks for a download to end in time.
_FIRST_ROWS = 8192
_MOST_ROWS = 1 << 18
_ENOUGH_TASKS = 256


class _HasRows(Protocol):
    @property
    def rows(self) -> Array: ...

    @property
    def epoch(self) -> int: ...


_Task = TypeVar("_Task", bound=_HasRows)
_Result = TypeVar("_Result", bound=tuple[_HasRows, Any] | None)


class Downloads:
    """Without ``far_ahead``, no task is taken before it is wanted, as a user's sampler needs."""

    def __init__(self, source: Any, *, far_ahead: bool) -> None:
        self._source = source
        self._far_ahead = far_ahead
        self._pid = os.getpid()
        self._aheads: dict[Pieces, Ahead] = {}
        self._announced = self._sent = self._done = 0
        self._next_first = self._next_last = math.inf

    def announced(self, tasks: Iterator[_Task]) -> Iterator[_Task]:
        """The same tasks. One that is taken from here counts as sent to a worker."""
        for task in self._held_back(tasks):
            self._sent += len(task.rows)
            if self._sent > self._next_first:
                self._tell()
            yield task

    def followed(self, results: Generator[_Result, None, None]) -> Generator[_Result, None, None]:
        """The same results, each a task with its block, or None. Their end stops the fetching."""
        try:
            with contextlib.closing(results):
                yield from map(self._finished, results)
        finally:
            self.stop()

    def stop(self, at_exit: Callable[[], bool] = sys.is_finalizing) -> None:
        # While Python shuts down, a lock may be held by a thread that is gone.
        if not at_exit() and self._pid == os.getpid():
            for ahead in list(self._aheads.values()):
                ahead.stop()

    def _finished(self, result: _Result) -> _Result:
        if result is not None:
            self._done += len(result[0].rows)
            if self._done > self._next_last:
                self._tell()
        return result

    def _held_back(self, tasks: Iterator[_Task]) -> Iterator[_Task]:
        held: list[_Task] = []
        rows, due, run = 0, 0, _FIRST_ROWS
        for task in tasks:
            held.append(task)
            rows += len(task.rows)
            if not self._far_ahead or rows >= run:
                self._expect(held[due:])
                if due and len(held) - due < _ENOUGH_TASKS:
                    run = min(2 * run, _MOST_ROWS)
                due = due if self._far_ahead else len(held)
                yield from held[:due]
                del held[:due]
                rows, due = 0, len(held)
        if rows:
            self._expect(held[due:])
        yield from held

    def _expect(self, tasks: list[_Task]) -> None:
        if self._pid != os.getpid():  # A forked process has neither the threads nor the pins.
            self._pid, self._aheads = os.getpid(), {}
        # With batches_per_epoch they may lie in a Mix's next epoch, where it has other rows.
        for epoch, run in itertools.groupby(tasks, lambda task: task.epoch):
            rows = np.concatenate([task.rows for task in run])
            places = np.arange(self._announced, self._announced + len(rows))
            self._announced += len(rows)
            source = in_epoch(self._source, epoch)
            for pieces, numbers, at in reader_of(source).needs(rows, places):
                if ahead := self._aheads.get(pieces) or pieces.ahead():
                    self._aheads[pieces] = ahead
                    ahead.expect(numbers, at)
        self._tell()

    def _tell(self) -> None:
        aheads = self._aheads.values() if self._pid == os.getpid() else ()
        for ahead in aheads:
            ahead.reach(self._done, self._sent)
        self._next_first = min((ahead.next_first for ahead in aheads), default=math.inf)
        self._next_last = min((ahead.next_last for ahead in aheads), default=math.inf)
