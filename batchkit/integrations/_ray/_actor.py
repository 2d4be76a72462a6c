"""The loader's end of one actor."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Callable
from time import perf_counter
from typing import Any

from batchkit._workers._engine import Ticket
from batchkit._workers._supervisor import Worker


class Actor(Worker):
    """It is first placed on a machine, and then made ready."""

    def __init__(self, handle: Any, kit: Any, threads: int, kill: Callable[[Any], None]) -> None:
        super().__init__()
        self.born = perf_counter()
        self.node: str | None = None
        self.late = False
        self._handle = handle
        self._kill = kill
        self._threads = threads
        self._calls = collections.deque([handle.locate.remote(), handle.load.remote(kit, threads)])
        self._next_kit: Any = None

    def send_kit(self, kit: Any) -> None:
        """The tasks that have not been sent yet are to run with this kit."""
        self._next_kit = kit

    def next_reply(self) -> Any:
        return self._calls[0] if self._calls else None

    def give(self, ticket: Ticket, now: bool) -> None:
        ticket.worker = self
        self.queue.append(ticket)
        self._send()

    def receive(self, reply: Any) -> None:
        self._calls.popleft()
        if self.pid is None:
            self.node, self.pid = reply
            self.late = False
        elif not self.ready:
            self.ready = True
        else:
            ticket = self.queue.popleft()
            ticket.reply = reply
            ticket.size += len(reply)
        self._send()

    def suspects(self) -> list[Ticket]:
        return list(itertools.islice(self.queue, len(self._calls) if self.ready else 0))

    def stop(self) -> None:
        # A ticket that is kept must not keep the handle and the calls alive.
        handle, self._handle = self._handle, None
        self._calls.clear()
        if handle is not None:
            self._kill(handle)

    def _send(self) -> None:
        queue = self.queue
        while self.ready and (sent := len(self._calls)) < len(queue):
            ticket = queue[sent]
            if ticket.cancelled:
                del queue[sent]
            elif self._next_kit is not None:
                if not sent:
                    self._calls.append(self._handle.load.remote(self._next_kit, self._threads))
                    self.ready, self._next_kit = False, None
                return
            # Ray replies in the background, so a crash can take finished tasks with it. Only a task
            # that runs alone can be blamed for one.
            elif sent and (queue[0].crashes or ticket.crashes):
                return
            else:
                self._calls.append(self._handle.answer.remote(ticket.data))
