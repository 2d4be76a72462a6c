"""Worker processes, as the loader's process sees them."""

from __future__ import annotations

import itertools
import os
import select
import signal
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import msgpack
import numpy as np

from batchkit._core._checks import whole_number
from batchkit._core._errors import WorkerError
from batchkit._memory._lease import Leases
from batchkit._pipeline._block import Block

from ._channel import Channel
from ._engine import Engine, Pool, Setup, Ticket
from ._launch import launch_template
from ._link import Link
from ._shipping import Kit
from ._supervisor import INLINE_ADVICE, Supervisor
from ._worker import REPLY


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


class _ProcessEngine(Supervisor[Link]):
    def __init__(self, setup: Setup, pool: Processes) -> None:
        super().__init__(setup, restarts=pool.restarts, allow_pickle=pool.allow_pickle)
        self._pool = pool
        self._leases = Leases()
        self._keys = itertools.count()
        self._template: Channel | None = None
        self._end_template: Callable[[], int | None] = lambda: None

    def flush(self) -> None:
        try:
            for link in self._crew:
                link.channel.flush()
        except BaseException as error:
            self._give_up(error)

    def pids(self) -> list[int]:
        try:
            while any(link.pid is None for link in self._crew):
                self._poll(0.1)
        except BaseException as error:
            self._give_up(error)
        return [link.pid for link in self._crew if link.pid is not None]

    def _connect(self) -> None:
        if self._template is None:
            if not hasattr(os, "fork"):
                raise WorkerError("worker processes need Linux or macOS.\nPass pool=bk.Threads().")
            kit = Kit(self.setup.pipeline, self._pool.init, self._pool.allow_pickle, {})
            self._template, self._end_template = launch_template(kit, self._pool.start_method)

    def _disconnect(self) -> None:
        template, self._template = self._template, None
        if template is not None:
            self._end_template()

    def _launch(self, number: int) -> Link:
        self._connect()
        assert self._template is not None
        return Link(self._template, next(self._keys), number)

    def _is_unreachable(self, error: BaseException) -> bool:
        return isinstance(error, OSError) and error.errno is not None

    def _wait(self, ticket: Ticket, or_room: bool) -> bool:
        try:
            # Mostly the reply has come, and one read finds it.
            ticket.worker.read()  # type: ignore[union-attr]
        except BaseException as error:
            self._give_up(error)
        return ticket.reply is not None or super()._wait(ticket, or_room)

    def _read(self, ticket: Ticket, reply: bytes) -> Block:
        """The result, whose arrays lease the slot, or are copies if the user keeps many."""
        slot, ticket.slot = ticket.slot, None
        (used,) = REPLY.unpack_from(reply)
        read, body = self._messages.read_result, reply[REPLY.size :]
        if slot is None:
            return read(ticket.task, body)
        if used and not self._leases.exhausted():
            return read(ticket.task, body, self._leases.lend(slot.memory[:used], slot.free))
        try:
            base = np.frombuffer(slot.memory[:used], np.uint8) if used else None
            return read(ticket.task, body, base, copy=True)
        finally:
            slot.free(False)

    def _poll(self, seconds: float) -> None:
        template = self._template
        if template is None:
            return
        poller = select.poll()
        links = {}
        for channel, link in [(template, None), *((k.channel, k) for k in self._crew)]:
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
            self._hear_template(template)

    def _hear_template(self, template: Channel) -> None:
        for data, _ in template.receive() or []:
            verb, key, value = msgpack.unpackb(data)
            for link in self._crew:
                if link.key == key and verb == "started":
                    link.pid = value
                elif link.key == key:
                    self._ended(link, value)
        if template.ended:
            # It takes its workers with it.
            self._template = None
            code = self._end_template()
            for link in list(self._crew):
                self._ended(link, code)

    def _ended(self, link: Link, code: int | None) -> None:
        while link.read():  # What it finished is good.
            pass
        if code is None or code >= 0:
            self._lost(link, "ended" if code is None else f"exited with code {code}", INLINE_ADVICE)
            return
        name = {known.value: known.name for known in signal.Signals}.get(-code, f"signal {-code}")
        advice = INLINE_ADVICE
        if -code == signal.SIGKILL:
            advice = "The system may be out of memory: try fewer workers or smaller batches."
        self._lost(link, f"was killed by {name}", advice, -code)
