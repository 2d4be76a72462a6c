"""Keeping workers in other processes at work, and replacing those that are lost.

A worker answers its tasks in order, so the head of its queue is the task that it died on. Tasks are
pure, so a new worker simply does that queue again. Only a task that keeps killing workers fails.
"""

from __future__ import annotations

import collections
import copy
from abc import ABC, abstractmethod
from collections.abc import Iterable
from time import perf_counter
from typing import Generic, NoReturn, TypeVar

from batchkit._core._errors import WorkerError, log
from batchkit._pipeline._block import Block
from batchkit._pipeline._task import Task
from batchkit.serde._classes import Classes

from ._engine import Engine, Setup, Ticket
from ._messages import Messages

# Starting a worker may mean importing a framework, which `timeout` is not meant to cover.
_STARTUP_SECONDS = 120.0
_FALSE_STARTS = 3
_MOMENT = 0.001  # Seconds.
INLINE_ADVICE = "To see why, run the same rows with num_workers=0."


class Worker(ABC):
    """The loader's end of one worker, which answers its tasks in the order given."""

    def __init__(self) -> None:
        self.pid: int | None = None
        self.ready = False
        self.beats = 0  # Signs of life in the middle of a task.
        self.false_starts = 0  # Of the workers whose place it takes.
        self.queue: collections.deque[Ticket] = collections.deque()  # Given and not answered.

    def backlog(self) -> tuple[int, int]:
        """Sorts first the worker that is likely to be free first."""
        queue = self.queue
        return (len(queue), queue[0].number) if queue else (0, 0)

    @abstractmethod
    def give(self, ticket: Ticket, now: bool) -> None:
        """Queue a task. Unless ``now``, it may be held back until the next flush or poll."""

    def read(self) -> bool:
        """Take in replies without waiting, where that is cheap. False if there were none."""
        return False

    def urge(self) -> None:  # noqa: B027
        """The loader is waiting for this worker."""

    @abstractmethod
    def suspects(self) -> list[Ticket]:
        """The tasks that the worker may be running."""

    @abstractmethod
    def stop(self) -> None:
        """Let the worker go. Its unanswered tasks stay in ``queue``."""

    def kill(self) -> None:
        """As ``stop``, for a worker that may be stuck."""
        self.stop()

    def take_back(self) -> list[Ticket]:
        tickets = list(self.queue)
        self.queue.clear()
        return tickets


_W = TypeVar("_W", bound=Worker)


class Supervisor(Engine, Generic[_W]):
    """The engine of every pool whose workers can die. The pool says how they are reached."""

    def __init__(self, setup: Setup, *, restarts: int, allow_pickle: bool) -> None:
        super().__init__(setup)
        self._restarts = restarts
        self._messages = Messages(Classes(in_worker=False), allow_pickle=allow_pickle)
        self._crew: list[_W] = []
        self._chosen: _W  # The worker that got the last task.
        self._to_follow = 0  # How many more tasks that worker is to get before they are all sent.

    @abstractmethod
    def _connect(self) -> None:
        """Fix the source and the transforms as new workers will get them, unless that is done."""

    @abstractmethod
    def _disconnect(self) -> None: ...

    @abstractmethod
    def _launch(self, number: int) -> _W: ...

    @abstractmethod
    def _poll(self, seconds: float) -> None:
        """Wait at most so long for news. Note replies in tickets, and report to ``_lost``."""

    @abstractmethod
    def _read(self, ticket: Ticket, reply: bytes) -> Block: ...

    @abstractmethod
    def _is_unreachable(self, error: BaseException) -> bool:
        """Whether the error comes from the pool's way of reaching its workers."""

    @abstractmethod
    def _update(self) -> bool:
        """Bring the workers up to date with the program. False if that takes new ones."""

    def start(self) -> None:
        super().start()
        self._connect()

    def submit(self, task: Task, affinity: int | None = None) -> Ticket:
        ticket = Ticket(task, affinity, self._messages.write_task(self.setup.pipeline, task))
        if ticket.size > self._recent_size:
            self._weigh(ticket.size)
        self._open[ticket] = None
        try:
            if self._to_follow and affinity is None:
                self._to_follow -= 1
            else:
                if len(self._crew) != self._workers:
                    self._resize()
                self._chosen = self._choose(affinity)
                self._to_follow = self._together - 1 if affinity is None else 0
            self._chosen.give(ticket, not self._to_follow)
        except BaseException as error:
            self._give_up(error)
        return ticket

    def close(self) -> None:
        for ticket in list(self._open):
            ticket.reply = ticket.reply or WorkerError(
                f"the worker for {self._describe(ticket)} was stopped, by an earlier error or "
                "from outside.\nAsk for the batch again, and new workers will start.",
                ticket.task.rows,
            )
        self._dismiss()
        super().close()

    def _dismiss(self) -> None:
        crew, self._crew, self._to_follow = self._crew, [], 0
        for worker in crew:
            worker.stop()
            worker.take_back()
        self._disconnect()

    def _give_up(self, error: BaseException) -> NoReturn:
        """After Ctrl-C, say, a message may be half read; new workers are the safe way on."""
        self.close()
        if self._is_unreachable(error):
            raise WorkerError(f"the loader cannot reach its workers: {error}.") from error
        raise error

    def _choose(self, affinity: int | None) -> _W:
        crew = self._crew
        return min(crew, key=Worker.backlog) if affinity is None else crew[affinity % len(crew)]

    def _hand_out(self, tickets: Iterable[Ticket]) -> None:
        for ticket in tickets:
            self._give_again(ticket, self._choose(ticket.affinity))

    def _give_again(self, ticket: Ticket, worker: _W) -> None:
        if not ticket.cancelled:
            ticket.data = ticket.data or self._messages.write_task(self.setup.pipeline, ticket.task)
            ticket.size = 2 * len(ticket.data)
            worker.give(ticket, True)

    def _resize(self) -> None:
        while len(self._crew) < self._workers:
            self._crew.append(self._launch(len(self._crew)))
        while len(self._crew) > self._workers:
            worker = self._crew.pop()
            worker.stop()
            self._hand_out(worker.take_back())

    def _collect(self, ticket: Ticket) -> Block:
        reply = ticket.reply
        if not isinstance(reply, bytes):
            assert isinstance(reply, BaseException)
            raise reply
        start = perf_counter()
        result = self._read(ticket, reply)
        result.transport += perf_counter() - start
        return result

    def _hear(self, seconds: float = 0) -> None:
        try:
            self._poll(seconds)
        except BaseException as error:
            self._give_up(error)

    def _room(self) -> int:
        loads = [len(worker.queue) for worker in self._crew if worker.ready]
        return sum(self._queued - load for load in loads if load < 2)

    def _wait(self, ticket: Ticket, or_room: bool) -> bool:
        try:
            ticket.worker.read()  # Mostly the reply has come, and one read finds it.
            if ticket.reply is None:
                self._poll(_MOMENT)  # Or it comes before a clock is worth starting.
            return ticket.reply is not None or super()._wait(ticket, or_room)
        except BaseException as error:
            self._give_up(error)

    def _progress(self, ticket: Ticket) -> object:
        worker = ticket.worker
        worker.urge()
        return worker, worker.ready, worker.beats, worker.queue[0]

    def _patience(self, ticket: Ticket) -> float:
        timeout = super()._patience(ticket)
        return timeout if ticket.worker.ready else max(timeout, _STARTUP_SECONDS)

    def _is_abandoned(self, ticket: Ticket) -> bool:
        worker = ticket.worker
        return bool(worker.ready and worker.queue[0].cancelled)

    def _overdue(self, ticket: Ticket, seconds: float) -> None:
        worker = ticket.worker
        if not worker.ready:
            raise WorkerError(
                f"no worker was ready for {self._describe(ticket)} after {seconds:.0f} s.\n"
                f"{self._explain(ticket)}",
                ticket.task.rows,
            )
        if not self._is_abandoned(ticket):
            super()._overdue(worker.queue[0], seconds)
        self._replace(worker)

    def _start_again(self) -> None:
        tickets = list(self._open)
        try:
            if self._update():
                self._disown(tickets)
            else:
                self._dismiss()
                self._connect()
            for ticket in tickets:
                ticket.reply = ticket.slot = None
            if tickets:
                self._resize()
                self._hand_out(tickets)
        except BaseException as error:
            self._give_up(error)

    def _disown(self, tickets: list[Ticket]) -> None:
        """Leave what workers have made of these tasks, or are yet to make, to cancelled twins."""
        self._to_follow = 0
        for ticket in tickets:
            twin = copy.copy(ticket)
            twin.cancel()
            if ticket.reply is None and ticket.worker is not None:
                queue = ticket.worker.queue
                queue[queue.index(ticket)] = twin

    def _lost(self, worker: _W, how: str, advice: str, signal: int | None = None) -> None:
        """Replace a worker that has died, and give up on a task that keeps killing them."""
        if not worker.ready and worker.false_starts >= max(self._restarts, _FALSE_STARTS):
            raise WorkerError(
                f"workers could not start: they keep ending before they are ready, and the last "
                f"{how}.\n{advice}",
                signal=signal,
            )
        for ticket in worker.suspects():
            ticket.crashes += 1
            if ticket.crashes > self._restarts:
                worker.queue.remove(ticket)
                times = f", as on all {ticket.crashes} tries" if ticket.crashes > 1 else ""
                what = f"the worker for {self._describe(ticket)} {how}{times}.\n{advice}"
                ticket.reply = WorkerError(what, ticket.task.rows, signal)
        log.warning(
            "worker %d (pid %s) %s; a new one takes its place and redoes %d task(s)",
            *(self._crew.index(worker), worker.pid, how, len(worker.queue)),
        )
        self._replace(worker)

    def _replace(self, worker: _W) -> None:
        number = self._crew.index(worker)
        worker.kill()
        self._to_follow = 0
        successor = self._crew[number] = self._launch(number)
        successor.false_starts = 0 if worker.ready else worker.false_starts + 1
        for ticket in worker.take_back():
            self._give_again(ticket, successor)
