"""Threads, for sources that wait on I/O."""

from __future__ import annotations

import collections
import contextlib
import threading
from collections.abc import Iterator
from dataclasses import dataclass

from batchkit._core._errors import WorkerError
from batchkit._core._global_random import this_thread

from ._engine import Engine, Pool, Setup
from ._task import Result, Task


@dataclass(frozen=True)
class Threads(Pool):
    """Run ``num_workers`` threads in this process.

    The source and the transform must be safe to call from several threads. The global random
    generators are shared between threads, and so are not seeded: use ``bk.rng()``.
    """

    def _engine(self, setup: Setup) -> Engine:
        return _ThreadEngine(setup)


class _Ticket:
    def __init__(self, task: Task, worker: int | None) -> None:
        self.task = task
        self.worker = worker
        self.cancelled = False
        self.done = threading.Event()
        self.outcome: Result | BaseException | None = None


class _Crew:
    """One set of threads. A ThreadPoolExecutor's stuck thread would block Python's exit."""

    def __init__(self, setup: Setup) -> None:
        self.changed = threading.Condition()
        self.queue: collections.deque[_Ticket] = collections.deque()
        self.dismissed = self.pausing = False
        self.running: list[int] = []  # The epochs of the tasks under way.
        self._setup = setup
        for number in range(setup.workers):
            name = f"batchkit-{number}"
            threading.Thread(target=self._work, args=(number,), name=name, daemon=True).start()

    def _next(self, number: int) -> _Ticket | None:
        job = self._setup.job
        for ticket in () if self.pausing else self.queue:
            # The threads share one source, which can be in only one epoch at a time.
            if job.takes_epoch and any(epoch != ticket.task.epoch for epoch in self.running):
                return None
            if ticket.worker in (None, number):
                return ticket
        return None

    def _work(self, number: int) -> None:
        job = self._setup.job
        this_thread.in_pool = True
        while True:
            with self.changed:
                self.changed.wait_for(lambda: self.dismissed or self._next(number))
                ticket = self._next(number)
                if self.dismissed or ticket is None:
                    return
                self.queue.remove(ticket)
                self.changed.notify_all()
                if ticket.cancelled:
                    continue
                self.running.append(ticket.task.epoch)
                try:
                    job.enter_epoch(ticket.task.epoch)
                except BaseException as error:
                    ticket.outcome = error
            try:
                ticket.outcome = ticket.outcome or job.run(ticket.task, self._setup.arena)
            except BaseException as error:
                ticket.outcome = error
            ticket.done.set()
            with self.changed:
                self.running.remove(ticket.task.epoch)
                self.changed.notify_all()
            del ticket


class _ThreadEngine(Engine):
    _crew: _Crew | None = None

    def submit(self, task: Task, lane: int | None = None) -> _Ticket:
        crew = self._crew = self._crew or _Crew(self.setup)
        ticket = _Ticket(task, None if lane is None else lane % self.setup.workers)
        with crew.changed:
            crew.queue.append(ticket)
            crew.changed.notify_all()
        return ticket

    def result(self, ticket: _Ticket) -> Result:
        if not ticket.done.wait(self.setup.timeout):
            self.close()  # A thread cannot be ended, so others take over from all of them.
            raise self.timed_out(ticket.task)
        if not isinstance(ticket.outcome, Result):
            raise ticket.outcome or WorkerError("the loader's threads were stopped.")
        return ticket.outcome

    def cancel(self, ticket: _Ticket) -> None:
        ticket.cancelled = True

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        crew = self._crew
        if crew is None or not self.setup.job.takes_epoch:
            yield
            return
        with crew.changed:
            crew.pausing = True
            try:
                crew.changed.wait_for(lambda: not crew.running, self.setup.timeout)
                yield
            finally:
                crew.pausing = False
                crew.changed.notify_all()

    def close(self) -> None:
        crew, self._crew = self._crew, None
        if crew is not None:
            with crew.changed:
                crew.dismissed = True
                for ticket in crew.queue:
                    ticket.done.set()
                crew.changed.notify_all()
