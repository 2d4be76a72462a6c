"""Worker processes, as the loader's process sees them."""

from __future__ import annotations

import collections
import itertools
import os
import select
from collections.abc import Callable
from dataclasses import dataclass
from time import perf_counter
from typing import Literal, NoReturn

import msgpack

from batchkit._core._checks import whole_number
from batchkit._core._errors import WorkerError
from batchkit._memory._lease import Leases
from batchkit.serde._classes import Classes

from ._channel import Channel
from ._crashes import crash_error, how_it_ended, log_restart
from ._engine import Engine, Pool, RemoteEngine, Setup
from ._launch import TemplateProcess
from ._link import Link, Ticket
from ._messages import Messages
from ._shipping import Kit
from ._task import Result, Task


@dataclass(frozen=True)
class Processes(Pool):
    """Run ``num_workers`` processes, which live until the loader is closed. The default pool.

    ``start_method`` is ``"fork"``, or ``"spawn"`` or ``"forkserver"``, which both start afresh
    and get the code by cloudpickle; None forks where that is safe. ``init(worker_number)`` runs in
    each new worker. A task is redone after at most ``restarts`` crashes. With ``allow_pickle``,
    values of types that serde does not know are pickled.
    """

    start_method: Literal["fork", "spawn", "forkserver"] | None = None
    init: Callable[[int], object] | None = None
    restarts: int = 3
    allow_pickle: bool = False

    def __post_init__(self) -> None:
        if self.start_method not in (None, "fork", "spawn", "forkserver"):
            raise ValueError(
                f"start_method must be 'fork', 'spawn' or 'forkserver', not {self.start_method!r}."
            )
        if self.init is not None and not callable(self.init):
            raise TypeError(f"init must be a function of the worker's number, not {self.init!r}.")
        whole_number("restarts", self.restarts)

    def _engine(self, setup: Setup) -> Engine:
        return _ProcessEngine(setup, self)


class _ProcessEngine(RemoteEngine):
    def __init__(self, setup: Setup, pool: Processes) -> None:
        super().__init__(setup)
        self._pool = pool
        self._messages = Messages(Classes(in_worker=False), allow_pickle=pool.allow_pickle)
        self._leases = Leases()
        self._keys = itertools.count()
        self._template: TemplateProcess | None = None
        self._links: list[Link] = []
        self._false_starts = 0
        # Sending tasks a few at a time saves system calls, where enough others are under way.
        self._together = max(1, setup.prefetch // 4)

    def start(self) -> None:
        if self._template is None:
            if not hasattr(os, "fork"):
                raise WorkerError("worker processes need Linux or macOS.\nPass pool=bk.Threads().")
            kit = Kit(self.setup.job, self._pool.init, self._pool.allow_pickle, {})
            self._template = TemplateProcess(kit, self._pool.start_method)

    def submit(self, task: Task, lane: int | None = None) -> Ticket:
        ticket = Ticket(task, self._messages.write_task(task))
        try:
            if len(self._links) != self.workers:
                self._resize()
            links = self._links
            link = min(links, key=Link.load) if lane is None else links[lane % len(links)]
            link.give(ticket, self._together)
        except BaseException as error:
            self._give_up(error)
        return ticket

    def flush(self) -> None:
        try:
            for link in self._links:
                link.channel.flush()
        except BaseException as error:
            self._give_up(error)

    def result(self, ticket: Ticket) -> Result:
        if ticket.reply is None:
            try:
                ticket.worker.read()
                self._wait(ticket)
            except BaseException as error:
                self._give_up(error)
        start = perf_counter()
        result = ticket.collect(self._messages, self._leases)
        result.transport += perf_counter() - start
        return result

    def cancel(self, ticket: Ticket) -> None:
        ticket.cancel()

    def pids(self) -> list[int]:
        while any(link.pid is None for link in self._links):
            self._poll(0.1)
        return [link.pid for link in self._links if link.pid is not None]

    def close(self) -> None:
        links, self._links = self._links, []
        template, self._template = self._template, None
        self._false_starts = 0
        for link in links:
            for ticket in link.close():
                ticket.reply = WorkerError("the loader's workers were stopped.", ticket.task.rows)
        if template is not None:
            template.end()

    def _give_up(self, error: BaseException) -> NoReturn:
        """After Ctrl-C, say, a message may be half read; new workers are the safe way on."""
        self.close()
        if isinstance(error, OSError) and error.errno is not None:
            raise WorkerError(f"the loader cannot reach its workers: {error}.") from error
        raise error

    def _resize(self) -> None:
        while len(self._links) < self.workers:
            self._links.append(self._launch(len(self._links)))
        while len(self._links) > self.workers:
            self._redo(self._links.pop().close())

    def _launch(self, number: int) -> Link:
        self.start()
        assert self._template is not None
        channel, theirs = Channel.pair()
        link = Link(next(self._keys), channel)
        self._template.channel.send(msgpack.packb(["start", link.key, number]), theirs)
        return link

    def _redo(self, tickets: collections.deque[Ticket], link: Link | None = None) -> None:
        for ticket in tickets:
            if not ticket.cancelled:
                (link or min(self._links, key=Link.load)).give(ticket, 1)

    def _overdue(self, ticket: Ticket, seconds: float) -> None:
        blocking = ticket.worker.queue[0]
        if not blocking.cancelled:
            raise self.timed_out(blocking.task)
        self._replace(self._links.index(ticket.worker))

    def _poll(self, seconds: float) -> None:
        template = self._template
        if template is None:
            return
        poller = select.poll()
        links = {}
        for channel, link in [(template.channel, None), *((k.channel, k) for k in self._links)]:
            if not channel.ended:
                if channel.outbox:
                    channel.flush()
                links[channel.descriptor] = link
                poller.register(
                    channel.descriptor, select.POLLIN | bool(channel.outbox) * select.POLLOUT
                )
        ready = [links[descriptor] for descriptor, _ in poller.poll(seconds * 1000)]
        for link in ready:
            if link is not None:
                link.read()
        if None in ready and template is self._template:
            self._hear(template)

    def _hear(self, template: TemplateProcess) -> None:
        for data, _ in template.channel.receive() or []:
            verb, key, value = msgpack.unpackb(data)
            for number, link in enumerate(self._links):
                if link.key == key and verb == "started":
                    link.pid = value
                elif link.key == key:
                    self._recover(number, value)
        if template.channel.ended:
            # It takes its workers with it.
            self._template = None
            code = template.end()
            for number in range(len(self._links)):
                self._recover(number, code)

    def _recover(self, number: int, code: int | None) -> None:
        link = self._links[number]
        while link.read():  # What it finished is good.
            pass
        how = how_it_ended(code)
        self._false_starts = 0 if link.ready else self._false_starts + 1
        if self._false_starts > (self._pool.restarts + 3) * len(self._links):
            raise crash_error(
                f"workers keep ending before they are ready: the last {how}", [], code
            )
        blamed = link.queue[0] if link.ready and link.queue else None
        if blamed is not None and not blamed.cancelled:
            blamed.crashes += 1
            if blamed.crashes > self._pool.restarts:
                task = link.queue.popleft().task
                times = f", as on all {blamed.crashes} tries" if blamed.crashes > 1 else ""
                what = f"the worker for {task.describe()} {how}{times}"
                blamed.reply = crash_error(what, task.rows, code)
        log_restart(f"worker {number} (pid {link.pid}) {how}", link.queue)
        self._replace(number)

    def _replace(self, number: int) -> None:
        old = self._links[number]
        self._links[number] = self._launch(number)
        assert self._template is not None
        self._template.channel.send(msgpack.packb(["kill", old.key]))
        self._redo(old.close(), self._links[number])
