"""What a loader needs of a running pool, and the pool that is no pool."""

from __future__ import annotations

import collections
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator
from contextlib import AbstractContextManager, nullcontext
from time import perf_counter
from typing import Any, NamedTuple

from batchkit._core._errors import BatchkitError, WorkerError
from batchkit._core._global_random import OwnGlobals
from batchkit._memory._arena import Arena

from ._job import Job
from ._task import Result, Task

# Starting a worker may mean importing a framework, which `timeout` is not meant to cover.
_STARTUP_SECONDS = 120.0


class Setup(NamedTuple):
    job: Job
    arena: Arena  # For batches that are collated in the loader's process.
    workers: int
    prefetch: int
    timeout: float | None


class Pool(ABC):
    """A kind of worker, with its options. It holds no worker itself, so loaders can share one."""

    @abstractmethod
    def _engine(self, setup: Setup) -> Engine: ...


class Engine(ABC):
    """Runs tasks for one loader. Tasks of one ``lane`` run in one worker, in the order given."""

    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self.workers = setup.workers

    @property
    def depth(self) -> int:
        """How many tasks should be under way."""
        return self.workers * self.setup.prefetch

    def start(self) -> None:  # noqa: B027
        """Called before any row is read. It may be called again, also after ``close``."""

    @abstractmethod
    def submit(self, task: Task, lane: int | None = None) -> Any:
        """Begin a task, and give a ticket for it."""

    @abstractmethod
    def result(self, ticket: Any) -> Result: ...

    def cancel(self, ticket: Any) -> None:  # noqa: B027
        """The ticket's result will not be asked for. This may be called at any time, by the GC."""

    def flush(self) -> None:  # noqa: B027
        """No more tasks follow for now, so hold none back."""

    def paused(self) -> AbstractContextManager[object]:
        """Inside ``with``, this process may change the source's epoch: no task is using it."""
        return nullcontext()

    def pids(self) -> list[int]:
        return []

    def close(self) -> None:  # noqa: B027
        """End the workers. Open tickets are void."""

    def in_order(self, tasks: Iterator[Task | None]) -> Generator[Any, None, None]:
        """Each task with its result, as a pair. A None among the tasks comes out as it is.

        An error in making a task is raised in that task's turn.
        """
        waiting: collections.deque[tuple[Task, Any] | None] = collections.deque()
        more = True
        failure = None

        def top_up(depth: int) -> None:
            nonlocal more, failure
            try:
                while more and len(waiting) < depth:
                    task = next(tasks)
                    waiting.append(task and (task, self.submit(task)))
            except StopIteration:
                more = False
                self.flush()
            except BatchkitError as error:
                more, failure = False, error

        try:
            while True:
                if not waiting:
                    top_up(self.depth or 1)
                    if not waiting:
                        break
                # Nothing here may hold on to a result, or its slot would stay leased.
                done = [waiting[0] and (waiting[0][0], self.result(waiting[0][1]))]
                waiting.popleft()
                top_up(self.depth)
                yield done.pop()
            if failure is not None:
                raise failure
        finally:
            for _, ticket in filter(None, waiting):
                self.cancel(ticket)

    def timed_out(self, task: Task) -> WorkerError:
        return WorkerError(
            f"no worker finished {task.describe()} within timeout={self.setup.timeout} s.\n"
            "Look for what blocks there, or raise the timeout.",
            task.rows,
        )


class RemoteEngine(Engine):
    """Has no thread of its own: it hears from its workers when the loader asks for something.

    A ticket has a ``reply``, which is None until it comes, and a ``worker``, which has ``ready``.
    """

    @abstractmethod
    def _poll(self, seconds: float) -> None: ...

    @abstractmethod
    def _overdue(self, ticket: Any, seconds: float) -> None:
        """Raise, or replace the worker if what blocks it is a task of an abandoned pass."""

    def _wait(self, ticket: Any) -> None:
        timeout = self.setup.timeout
        since = perf_counter()
        while ticket.reply is None:
            worker = ticket.worker
            was_ready = worker.ready
            left = 1.0
            if timeout is not None:
                left = since + (timeout if was_ready else max(timeout, _STARTUP_SECONDS))
                left -= perf_counter()
            self._poll(min(max(left, 0), 1.0))
            if ticket.worker is not worker or worker.ready != was_ready:
                since = perf_counter()
            elif left <= 0 and ticket.reply is None:
                self._overdue(ticket, perf_counter() - since)
                since = perf_counter()


class Inline(Engine):
    """Runs each task when its result is asked for."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup._replace(workers=0))

    def submit(self, task: Task, lane: int | None = None) -> Task:
        return task

    def result(self, ticket: Task) -> Result:
        job = self.setup.job
        if not job.runs_user_code:
            return job.run(ticket, self.setup.arena)
        with OwnGlobals(job.global_key(ticket)):
            return job.run(ticket, self.setup.arena)

    def in_order(self, tasks: Iterator[Task | None]) -> Generator[Any, None, None]:
        return (task and (task, self.result(task)) for task in tasks)
