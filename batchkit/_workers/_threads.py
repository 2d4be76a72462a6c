"""Threads, for sources that wait on I/O."""

from __future__ import annotations

import collections
import contextlib
import sys
import threading
import traceback
from collections.abc import Iterator
from dataclasses import dataclass

from batchkit._collate._columns import samples_of
from batchkit._collate._snapshot import snapshot
from batchkit._core import _pulse
from batchkit._core._errors import WorkerError
from batchkit._pipeline._block import Block
from batchkit._pipeline._packing import assembled
from batchkit._pipeline._task import Task
from batchkit._random._global import this_thread

from ._engine import Engine, Pool, Setup, Ticket
from ._sizes import size_of


@dataclass(frozen=True)
class Threads(Pool):
    """Run ``num_workers`` threads in this process.

    The source and the transform must be safe to call from several threads. The global random
    generators are shared between threads, and so are not seeded: use ``bk.rng()``.

    >>> import batchkit as bk
    >>> with bk.Loader(range(4), 2, num_workers=8, pool=bk.Threads()) as loader:
    ...     [batch.tolist() for batch in loader]
    [[0, 1], [2, 3]]
    """

    def _engine(self, setup: Setup) -> Engine:
        return _ThreadEngine(setup)


class _ThreadEngine(Engine):
    """Has daemon threads, since a ThreadPoolExecutor's stuck thread would block Python's exit."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        lock = threading.RLock()
        self._work_changed = threading.Condition(lock)
        self._task_ended = threading.Condition(lock)
        self._queue: collections.deque[Ticket] = collections.deque()
        # The task of each thread that is at one. A thread whose dict is not this one is dismissed.
        self._running: dict[int, Ticket] = {}
        self._threads: list[threading.Thread] = []
        self._pausing = False

    def submit(self, task: Task, affinity: int | None = None) -> Ticket:
        ticket = Ticket(task, affinity)
        if task.samples is not None:
            ticket.size = size_of(task.samples[1])
            self._weigh(max(ticket.size, self._recent_size))
        with self._work_changed:
            for number in range(len(self._threads), self.workers):
                name, args = f"batchkit-{number}", (number, self._running)
                thread = threading.Thread(target=self._work, args=args, name=name, daemon=True)
                thread.start()
                self._threads.append(thread)
            self._open[ticket] = None
            self._queue.append(ticket)
            self._work_changed.notify_all()
        return ticket

    def paused(self) -> contextlib.AbstractContextManager[object]:
        return self._held() if self.setup.pipeline.takes_epoch else super().paused()

    @contextlib.contextmanager
    def _held(self) -> Iterator[None]:
        with self._task_ended:
            self._pausing = True
            try:
                self._task_ended.wait_for(lambda: not self._running, self.setup.timeout)
                yield
            finally:
                self._pausing = False
                self._work_changed.notify_all()

    def close(self) -> None:
        with self._work_changed:
            for ticket in (*self._queue, *self._running.values()):
                ticket.reply = WorkerError("the loader's threads were stopped.")
            self._queue.clear()
            self._running, self._threads = {}, []
            self._work_changed.notify_all()
            self._task_ended.notify_all()
        super().close()

    def _wait(self, ticket: Ticket, or_room: bool) -> bool:
        with self._task_ended:
            return super()._wait(ticket, or_room)

    def _hear(self, seconds: float = 0) -> None:
        if seconds:
            self._task_ended.wait(seconds)

    def _progress(self, ticket: Ticket) -> object:
        return _pulse.count, ticket in self._running.values()

    def _overdue(self, ticket: Ticket, seconds: float) -> None:
        try:
            super()._overdue(ticket, seconds)
        finally:
            self.close()  # A thread cannot be ended, so others take over from all of them.

    def _explain(self, ticket: Ticket) -> str:
        numbers = [number for number, other in self._running.items() if other is ticket]
        frames = sys._current_frames()
        for thread in [self._threads[number] for number in numbers or self._running]:
            if thread.ident in frames:
                stack = "".join(traceback.format_stack(frames[thread.ident])[3:])
                return f"The thread {thread.name} is here:\n{stack.rstrip()}"
        return ""

    def _start_again(self) -> None:
        if not self._open:
            return  # Threads share the source, so only what they have made ahead can be stale.
        with self._held():
            self.setup.pipeline.kept.clear()  # They may hold rows that are transformed already.
            for ticket in reversed(list(self._open)):
                if ticket.reply is not None:
                    ticket.reply = None
                    self._queue.appendleft(ticket)

    def _room(self) -> int:
        return max(self.workers + 1 - len(self._running) - len(self._queue), 0)

    def _collect(self, ticket: Ticket) -> Block:
        reply, ticket.reply = ticket.reply, b""
        if isinstance(reply, BaseException):
            raise reply
        assert isinstance(reply, Block)
        return reply

    def _next(self, number: int) -> Ticket | None:
        takes_epoch, spans = self.setup.pipeline.takes_epoch, self.setup.pipeline.spans_epochs
        for ticket in () if self._pausing or number >= self.workers else self._queue:
            # The threads share one source, which can be in only one epoch at a time.
            task, others = ticket.task, (other.task for other in self._running.values())
            if takes_epoch and any(
                other.epoch != task.epoch or spans(other) or spans(task) for other in others
            ):
                return None
            if ticket.affinity is None or ticket.affinity % self.workers == number:
                return ticket
        return None

    def _to_run(self, task: Task) -> Task:
        """A task may be done again, so a transform must not change the samples that it carries."""
        if task.samples is None or not self.setup.may_change:
            return task
        copies = snapshot(samples_of(assembled(*task.samples)), sys.maxsize)
        return task._replace(samples=(None, [copies], [False]))

    def _work(self, number: int, running: dict[int, Ticket]) -> None:
        pipeline = self.setup.pipeline
        this_thread.in_pool = True
        while True:
            outcome: Block | BaseException | None = None
            with self._work_changed:
                self._work_changed.wait_for(
                    lambda: running is not self._running or self._next(number)
                )
                ticket = self._next(number)
                if running is not self._running or ticket is None:
                    return
                self._queue.remove(ticket)
                self._work_changed.notify_all()
                if ticket.cancelled:
                    continue
                running[number] = ticket
                try:
                    pipeline.enter_epoch(ticket.task.epoch)
                except BaseException as error:
                    outcome = error
            try:
                if outcome is None:
                    outcome = pipeline.run(self._to_run(ticket.task), self.setup.arena)
                    ticket.size += size_of((outcome.batch, outcome.columns))
            except BaseException as error:
                outcome = error
            with self._work_changed:
                ticket.reply = outcome
                del running[number], ticket, outcome
                self._work_changed.notify_all()
                self._task_ended.notify_all()
