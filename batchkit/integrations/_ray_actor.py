"""The calls and tasks that one actor has under way."""

from __future__ import annotations

import collections
from dataclasses import dataclass
from time import perf_counter
from typing import Any

from batchkit._core._errors import WorkerError
from batchkit._workers._task import Task


@dataclass(eq=False)
class Ticket:
    task: Task
    data: bytes
    lane: int | None
    worker: Actor | None = None
    reply: bytes | WorkerError | None = None
    crashes: int = 0
    cancelled: bool = False


class Actor:
    """The loader's end of an actor, which is first placed on a machine and then made ready."""

    def __init__(self, handle: Any, kit: Any, threads: int, false_starts: int) -> None:
        self.handle = handle
        self.false_starts = false_starts  # Of those whose place it takes.
        self.born = perf_counter()
        self.node: str | None = None
        self.pid: int | None = None
        self.ready = False
        self.late = False
        self._calls = collections.deque([handle.locate.remote(), handle.load.remote(kit, threads)])
        self.sent: collections.deque[Ticket] = collections.deque()
        self.held: collections.deque[Ticket] = collections.deque()

    def load(self) -> int:
        return len(self.sent) + len(self.held)

    def next_reply(self) -> Any:
        return self._calls[0] if self._calls else None

    def give(self, ticket: Ticket) -> None:
        ticket.worker = self
        self.held.append(ticket)
        self._send()

    def receive(self, reply: Any) -> None:
        self._calls.popleft()
        if self.pid is None:
            self.node, self.pid = reply
            self.late = False
        elif not self.ready:
            self.ready = True
        else:
            self.sent.popleft().reply = reply
        self._send()

    def take_back(self) -> list[Ticket]:
        tickets = [*self.sent, *self.held]
        self.sent.clear()
        self.held.clear()
        return tickets

    def let_go(self) -> Any:
        """Give up the handle and the calls, which a ticket that is kept must not keep alive."""
        handle, self.handle = self.handle, None
        self._calls.clear()
        return handle

    def _send(self) -> None:
        while self.ready and self.held:
            # Ray replies in the background, so a crash can take finished tasks with it. Only a task
            # that runs alone can be blamed for one.
            if self.sent and (self.sent[0].crashes or self.held[0].crashes):
                return
            ticket = self.held.popleft()
            if not ticket.cancelled:
                self.sent.append(ticket)
                self._calls.append(self.handle.answer.remote(ticket.data))
