"""Running a loader's tasks in order, as far ahead of the loop as it needs.

An engine knows nothing of what a task means: it hands each to ``Pipeline.run``, so no pool can
change a batch. It keeps a queue that lasts the loop some milliseconds, looks further ahead behind a
slow task, and holds both within a budget of bytes.
"""

from __future__ import annotations

import collections
import itertools
import math
import os
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from time import perf_counter
from typing import TYPE_CHECKING, Any, NamedTuple

from batchkit._core._errors import BatchkitError, WorkerError, log
from batchkit._memory._arena import Arena
from batchkit._pipeline._block import Block
from batchkit._pipeline._pipeline import Pipeline
from batchkit._pipeline._task import Task
from batchkit._random._global import OwnGlobals

from ._reach import FirstUses
from ._shipping import Kit, pack

if TYPE_CHECKING:
    from batchkit._memory._slots import SlotView

# With `prefetch_factor` left alone, each worker has from _FEW to _MANY tasks queued, which is to
# be enough for _QUEUED_SECONDS of the loop. While the loop waits for a slow task, the workers go on
# to further ones, until _MOST are under way for each worker.
_FEW, _MANY, _MOST = 2, 16, 48
_QUEUED_SECONDS = 0.02
# A long queue of large results would gain nothing, and each new slot costs its page faults.
_QUEUED_BYTES = 24 << 20
# The tasks under way and their results must also fit into the larger of these budgets, in bytes.
_BUDGET, BUDGET_PER_WORKER = 256 << 20, 64 << 20
_REVIEW_EVERY = 16  # After so many results, the engine adapts to the loop's pace.
_ASK_SECONDS = 0.001  # While results are in stock, the workers are heard at most this often.
_TICK_SECONDS = 0.25  # A wait looks at its clock this often.
_QUICK_SECONDS = 0.004  # A loop that takes results faster than this gets its tasks sent in groups.
_STALL_SECONDS = 20.0  # A wait this long is explained in the log.

ticket_numbers = itertools.count()


class Setup(NamedTuple):
    pipeline: Pipeline
    arena: Arena  # For batches that are collated in the loader's process.
    workers: int
    prefetch: int | None  # Tasks under way for each worker; None leaves that to the engine.
    timeout: float | None
    dataset: Any  # As the user gave it.
    first_uses: FirstUses
    may_change: bool  # Whether each pass must see the program anew.
    holds_streams: bool  # Whether workers keep streams open from one pass to the next.


class Pool(ABC):
    """A kind of worker, with its options. It holds no worker itself, so loaders can share one."""

    persistent = False

    @abstractmethod
    def _engine(self, setup: Setup) -> Engine: ...


class Ticket:
    """A task that was submitted. Each pool uses the fields that it needs."""

    __slots__ = (
        "affinity", "cancelled", "crashes", "data", "number", "reply", "size", "slot", "task",
        "worker",
    )  # fmt: skip

    def __init__(self, task: Task, affinity: int | None = None, data: bytes = b"") -> None:
        self.task = task
        self.affinity = affinity
        self.number = next(ticket_numbers)
        self.data = data  # The task as it travels to another process, until it is sent.
        self.size = 2 * len(data)  # The bytes that the task and, once known, its result take.
        self.worker: Any = None
        self.slot: SlotView | None = None
        self.reply: bytes | Block | BaseException | None = None
        self.crashes = 0
        self.cancelled = False

    def cancel(self) -> None:
        self.cancelled = True
        if self.reply is not None:  # Until then, the worker may be writing to the slot.
            slot, self.slot = self.slot, None
            if slot is not None:
                slot.free(False)


class Engine(ABC):
    """Runs tasks for one loader. Those of equal ``affinity`` run in one worker, in order.

    It has no thread of its own: it hears from its workers when the loader asks for something.
    ``depth`` is how many tasks should be under way at present.
    """

    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self._queued = setup.prefetch or _FEW  # Tasks for each worker.
        self._quick = False  # Whether the loop takes results so fast that their handling counts.
        self._reach = 0  # How far ahead slow tasks have lately made the engine look.
        self._size = self._recent_size = 0  # Of the largest task of late, with its result.
        self._until_review = _REVIEW_EVERY
        self._reviewed = perf_counter()
        self._open: dict[Ticket, None] = {}  # Submitted, and neither asked for nor cancelled.
        self._digest: bytes | None = None
        self._has_stalled = False
        self.workers = setup.workers

    @property
    def workers(self) -> int:
        return self._workers

    @workers.setter
    def workers(self, count: int) -> None:
        self._workers = count
        self._set_depth()

    def start(self) -> None:
        """Called before a pass reads any row. It may be called again, also after ``close``.

        Tasks that are open were begun for the program as it was, and so are done again.
        """
        if self.setup.may_change and not self._streams_go_on():
            self._start_again()

    @abstractmethod
    def submit(self, task: Task, affinity: int | None = None) -> Ticket:
        """Begin a task."""

    def result(self, ticket: Ticket) -> Block:
        """Wait for a task. Each ticket is either asked for or cancelled, once."""
        if ticket.reply is None:
            self._wait(ticket, False)
        self._open.pop(ticket, None)
        result = self._collect(ticket)
        if ticket.size > self._recent_size:
            self._weigh(ticket.size)
        self._until_review -= 1
        if not self._until_review:
            self._review()
        return result

    def cancel(self, ticket: Ticket) -> None:
        """The ticket's result will not be asked for. This may be called at any time, by the GC."""
        self._open.pop(ticket, None)
        ticket.cancel()

    def flush(self) -> None:  # noqa: B027
        """No more tasks follow for now, so hold none back."""

    def paused(self) -> AbstractContextManager[object]:
        """Inside ``with``, the loader may read rows or change the source's epoch in this process.

        No task is using the source meanwhile.
        """
        return nullcontext()

    def enter_epoch(self, epoch: int) -> None:
        """Tell the source in this process the epoch."""
        pipeline = self.setup.pipeline
        if pipeline.takes_epoch and epoch != pipeline.epoch:
            with self.paused():
                pipeline.enter_epoch(epoch)

    def pids(self) -> list[int]:
        return []

    def close(self) -> None:
        """End the workers. Open tickets are void."""
        self._open.clear()
        self._digest = None
        self.setup.arena.release()

    def map(
        self, tasks: Iterator[Task | None], cap: int | None = None
    ) -> Generator[tuple[Task, Block] | None, None, None]:
        """Each task with its result, as a pair. A None among the tasks comes out as it is.

        An error in making a task is raised in that task's turn. ``cap`` is for tasks that should
        not be made far ahead: unless the user has chosen a ``prefetch_factor``, at most that many
        are under way for each worker.
        """
        waiting: collections.deque[Ticket | None] = collections.deque()
        cap = None if self.setup.prefetch else cap
        more = True
        failure = None
        asked = 0.0

        def top_up(depth: int) -> None:
            nonlocal more, failure
            if cap is not None:
                depth = min(depth, cap * self._workers or 1)
            try:
                for count in range(len(waiting), depth if more else 0):
                    if count >= self._limit:  # A task may have proved larger than was thought.
                        break
                    task = next(tasks)
                    waiting.append(task and self.submit(task))
            except StopIteration:
                more = False
                self.flush()
            except BatchkitError as error:
                more, failure = False, error

        def may_grow() -> bool:
            capped = cap is not None and len(waiting) >= cap * self._workers
            return more and not capped and len(waiting) < self._limit

        try:
            while True:
                if not waiting:
                    top_up(self.depth or 1)
                    if not waiting:
                        break
                head = waiting[0]
                while head is not None and head.reply is None and not self._wait(head, may_grow()):
                    top_up(len(waiting) + self._room())
                    self._reach = max(self._reach, len(waiting))
                # Nothing here may hold on to a result, or its slot would stay leased.
                done = [None if head is None else (head.task, self.result(head))]
                del head
                waiting.popleft()
                count = len(waiting)
                if count <= self._refill_at or cap is not None:
                    top_up(self.depth)
                # A loop that has waited once keeps a stock of results for the next slow task.
                stocks = self._reach > self.depth and count < self._reach
                if stocks and more and perf_counter() > asked + _ASK_SECONDS:
                    self._hear()
                    top_up(min(self._reach, len(waiting) + self._room()))
                    asked = perf_counter()
                yield done.pop()
            if failure is not None:
                raise failure
        finally:
            for ticket in filter(None, waiting):
                self.cancel(ticket)

    @abstractmethod
    def _collect(self, ticket: Ticket) -> Block:
        """The result of a ticket that has been waited for."""

    def _wait(self, ticket: Ticket, or_room: bool) -> bool:
        """Wait for the ticket. With ``or_room``, give False as soon as a worker has room."""
        watched, waited = None, 0.0
        while ticket.reply is None:
            if (now := self._progress(ticket)) != watched:
                watched, waited = now, 0.0
            left = self._patience(ticket) - waited
            if left <= 0 or (waited >= _STALL_SECONDS and self._is_abandoned(ticket)):
                self._overdue(ticket, waited)
                continue
            if waited >= _STALL_SECONDS and not self._has_stalled:
                self._has_stalled = True
                log.warning(
                    "the loader has waited %.0f s for %s, and goes on waiting.\n%s",
                    *(waited, self._describe(ticket), self._explain(ticket)),
                )
            began, seconds = perf_counter(), min(left, _TICK_SECONDS)
            self._hear(seconds)
            # If that took much longer, the whole job was stopped, and the worker with it.
            waited += min(perf_counter() - began, seconds + _TICK_SECONDS)
            if or_room and ticket.reply is None and self._room():
                return False
        return True

    def _hear(self, seconds: float = 0) -> None:  # noqa: B027
        """Take in the replies that have come, and wait at most so long for the first."""

    def _progress(self, ticket: Ticket) -> object:
        """What changes whenever the ticket's worker gets on, which restarts the clock."""
        return None

    def _patience(self, ticket: Ticket) -> float:
        return self.setup.timeout or math.inf

    def _is_abandoned(self, ticket: Ticket) -> bool:
        """Whether the ticket waits behind a task whose result nobody wants."""
        return False

    def _overdue(self, ticket: Ticket, seconds: float) -> None:
        raise WorkerError(
            f"no worker finished {self._describe(ticket)} within timeout={self.setup.timeout} s.\n"
            f"Look for what blocks there, or raise the timeout.\n{self._explain(ticket)}",
            ticket.task.rows,
        )

    def _describe(self, ticket: Ticket) -> str:
        return self.setup.pipeline.describe(ticket.task)

    def _explain(self, ticket: Ticket) -> str:
        """Where the ticket's worker is, and what may free it."""
        return ""

    def _streams_go_on(self) -> bool:
        """Whether open streams are left alone, since the pipeline's pickle is as it was.

        Opening one again means reading it up to its place, which takes longer in each epoch.
        """
        if not self.setup.holds_streams:
            return False
        before, self._digest = self._digest, None
        with suppress(WorkerError), self.setup.first_uses.undone():
            packed = pack(Kit(self.setup.pipeline), same_machine=True)
            self._digest = packed.digest() + repr(os.environ).encode()
        return before is not None and before == self._digest

    def _start_again(self) -> None:  # noqa: B027
        """Do the open tasks again, with the source and the transforms as they are now."""

    def _room(self) -> int:
        """How many more tasks are wanted by the workers that are about to run out."""
        return 0

    def _weigh(self, size: int) -> None:
        self._recent_size = size
        if size > self._size:
            self._size = size
            self._set_depth()

    def _review(self) -> None:
        """Follow the loop's pace and the results' size. What has grown shrinks only slowly."""
        before, self._reviewed = self._reviewed, perf_counter()
        self._until_review = _REVIEW_EVERY
        self._size, self._recent_size = max(self._recent_size, self._size // 2), 0
        pace = (self._reviewed - before) / _REVIEW_EVERY
        self._quick = pace < _QUICK_SECONDS
        if self.setup.prefetch is None and self._workers:
            wanted = math.ceil(_QUEUED_SECONDS / (pace * self._workers + 1e-9))
            wanted = min(max(wanted, self._queued * 3 // 4), _QUEUED_BYTES // (self._size or 1))
            self._queued = max(min(wanted, _MANY), _FEW)
            self._reach = max(self._reach - 1, 0)
        self._set_depth()

    def _set_depth(self) -> None:
        """``depth`` tasks are kept under way, and behind a slow task as many as ``_limit``."""
        workers = self._workers
        self.depth = self._limit = workers * self._queued
        if self.setup.prefetch is None and workers:
            fitting = max(_BUDGET, BUDGET_PER_WORKER * workers) // (self._size or 1)
            # With fewer than this, a worker would stand idle.
            self._limit = max(min(fitting, workers * _MOST), workers + 1)
            self.depth = min(self.depth, self._limit)
        self._limit = self._limit or 1
        self._reach = min(self._reach, self._limit)
        # Quick tasks go to a worker a few at a time, which saves system calls.
        self._together = max(self.depth // (4 * workers), 1) if self._quick and workers else 1
        self._refill_at = self.depth - self._together


class Inline(Engine):
    """Runs each task when its result is asked for."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup._replace(workers=0, may_change=False))

    def submit(self, task: Task, affinity: int | None = None) -> Ticket:
        return Ticket(task)

    def map(
        self, tasks: Iterator[Task | None], cap: int | None = None
    ) -> Generator[tuple[Task, Block] | None, None, None]:
        return (task and (task, self.run(task)) for task in tasks)

    def run(self, task: Task) -> Block:
        pipeline = self.setup.pipeline
        if not pipeline.needs_seeds:
            return pipeline.run(task, self.setup.arena)
        with OwnGlobals(key := pipeline.global_key(task)):
            return pipeline.run(task, self.setup.arena, key)

    def _collect(self, ticket: Ticket) -> Block:
        return self.run(ticket.task)

    result = _collect  # There is nothing to wait for, and no pace to follow.
