"""Worker processes, as the loader's process sees them."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import select
import signal
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import msgpack
import numpy as np

from batchkit._core._checks import true_or_false, whole_number
from batchkit._core._errors import SampleError, WorkerError, log
from batchkit._memory._lease import Leases
from batchkit._pipeline._block import Block

from . import _descriptors
from ._engine import BUDGET_PER_WORKER, Engine, Pool, Setup, Ticket
from ._launch import Template, why_fresh
from ._link import Link
from ._reach import files_among, libraries_of, objects_of
from ._shipment import Shipment
from ._shipping import Kit
from ._signals import SHOW_STACK
from ._supervisor import INLINE_ADVICE, Supervisor
from ._worker import REPLY

_TRIM_EVERY = 4  # Slots are trimmed at every fourth review of the engine's pace.


@dataclass(frozen=True)
class Processes(Pool):
    """Run ``num_workers`` processes. The default pool.

    ``start_method`` is ``"fork"``, or ``"spawn"`` or ``"forkserver"``, which both start afresh
    and get the code by cloudpickle; None forks where that is safe. ``init(worker_number)`` runs in
    each worker before its first task, and again whenever it is sent a changed pipeline. A task is
    redone after at most ``restarts`` crashes. With ``allow_pickle``, objects that
    [cannot travel otherwise](workers.md#what-can-travel) are pickled.

    Each pass sees the program as it is then: forked workers are forked anew, and fresh ones are
    sent what has changed. With ``persistent``, workers keep the source and the transforms of their
    first pass until the loader is closed, as with torch's ``persistent_workers``.

    Every worker is forked from one template process, which is made before a pass reads any row. So
    a worker that replaces another starts from the same data. On Linux, the default start method
    also forks if the source cannot be pickled. Inside ``init``, torch's ``get_worker_info()``
    describes the worker. While rows are read, it gives None.

    Workers keep JAX and TensorFlow on the CPU. To let them use a GPU, have ``init`` call
    ``jax.config.update("jax_platforms", "cuda")`` or ``tf.config.set_visible_devices``.

    A fresh worker unpickles the source and your functions itself, so they may start threads or
    CUDA. Workers share one copy of large arrays, and memory maps and ``Cached`` go by reference.
    It imports your own modules, which are those outside Python's library and ``site-packages``, and
    is then given the functions, globals and class attributes that your code uses there. A value
    that cannot be pickled, such as a lock, is the one that the import makes. It keeps what it has
    put into a cache until ``close()``, or until the environment or the working folder changes.
    Of Python and installed libraries it takes these settings, so set any others in ``init``:

    - the environment, the interpreter's flags and serde's registrations;
    - the recursion limit, the locale, the root logger's level, the filters for built-in warnings,
      and the defaults of ``decimal``, ``csv``, ``socket`` and ``tempfile``;
    - ``np.seterr``, torch's default dtype, matmul precision and deterministic mode, JAX's 64-bit
      mode, and Pillow's ``MAX_IMAGE_PIXELS`` and ``LOAD_TRUNCATED_IMAGES``.

    A forked worker inherits your open files. Those that are open only for writing keep their shared
    position, so workers can write to one log. On Linux, when your program closes such a file, a
    pipe, a socket or a deleted file, idle workers let go of it within a second.

    ``multiprocessing``'s managers, queues, locks, values and shared memory work in workers, and so
    do shared torch tensors. For fresh workers, make them with
    ``multiprocessing.get_context("spawn")``.

    >>> import batchkit as bk
    >>> with bk.Loader(range(4), 2, num_workers=1, pool=bk.Processes("spawn")) as loader:
    ...     [batch.tolist() for batch in loader]
    [[0, 1], [2, 3]]
    """

    start_method: Literal["fork", "spawn", "forkserver"] | None = None
    init: Callable[[int], object] | None = None
    restarts: int = 3
    allow_pickle: bool = False
    persistent: bool = False

    def __post_init__(self) -> None:
        if self.start_method not in (None, "fork", "spawn", "forkserver"):
            raise ValueError(
                f"start_method must be 'fork', 'spawn' or 'forkserver', not {self.start_method!r}."
            )
        if self.init is not None and not callable(self.init):
            raise TypeError(f"init must be a function of the worker's number, not {self.init!r}.")
        whole_number("restarts", self.restarts)
        true_or_false("persistent", self.persistent)

    def _engine(self, setup: Setup) -> Engine:
        return _ProcessEngine(setup, self)


class _ProcessEngine(Supervisor[Link]):
    def __init__(self, setup: Setup, pool: Processes) -> None:
        super().__init__(setup, restarts=pool.restarts, allow_pickle=pool.allow_pickle)
        self._pool = pool
        self._leases = Leases()
        self._keys = itertools.count()
        self._template: Template | None = None
        self._former: Template | None = None  # It has been told to end, and is not reaped yet.
        self._why_fresh: str | None = None
        self._shipment: Shipment | None = None  # What fresh workers have.
        self._reviews = 0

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
            with self.setup.first_uses.undone():
                objects = objects_of(self.setup.pipeline)
                names = libraries_of(objects)
                _descriptors.flush(files_among(objects))
                self._shipment = self._shipment or self._ship(names)
                self._template = Template(self._shipment or self._kit(), names)
            if self._former is not None:
                self._former.wait_for_workers()  # They may hold what new ones will open.

    def close(self) -> None:
        super().close()
        self._reap()

    def _reap(self) -> None:
        former, self._former = self._former, None
        if former is not None:
            former.end()

    def _kit(self) -> Kit:
        setup, pool = self.setup, self._pool
        budget = None if setup.prefetch else BUDGET_PER_WORKER
        dataset = setup.dataset if pool.init else None
        return Kit(setup.pipeline, pool.init, pool.allow_pickle, budget, dataset)

    def _ship(self, names: set[str]) -> Shipment | None:
        """None if workers are to be forked."""
        method, self._why_fresh = self._pool.start_method, None
        if why := why_fresh(method, names):
            try:
                shipment = Shipment(self._kit(), names)
            except WorkerError as error:
                if method is not None or sys.platform != "linux":
                    raise
                log.info("workers are forked although %s, since %s", why, str(error).split("\n")[0])
            else:
                self._why_fresh = why
                return shipment
        return None

    def _update(self) -> bool:
        sent, template = self._shipment, self._template
        if sent is None or template is None:
            return False
        with self.setup.first_uses.undone():
            shipment = self._ship(libraries_of(objects_of(self.setup.pipeline)))
            if shipment is None or not shipment.suits_workers_of(sent):
                return False
            if shipment.repeats(sent):
                return True
            descriptor = shipment.file.descriptor
        self._shipment = shipment
        template.channel.send(msgpack.packb(["kit", 0]), os.dup(descriptor))
        for link in self._crew:
            link.send_kit(descriptor)
        return True

    def _disconnect(self) -> None:
        template, self._template, self._shipment = self._template, None, None
        if template is not None:
            self._reap()
            self._former = template
            template.hang_up()  # It ends while the next one starts.

    def _launch(self, number: int) -> Link:
        self._connect()
        assert self._template is not None
        channel = self._template.channel
        return Link(channel, next(self._keys), number, self.workers, self._note())

    def _is_unreachable(self, error: BaseException) -> bool:
        return isinstance(error, OSError) and error.errno is not None

    def _review(self) -> None:
        super()._review()
        self._reap()
        self._reviews += 1
        if not self._reviews % _TRIM_EVERY:
            try:
                for link in self._crew:
                    link.trim(self._size)
            except BaseException as error:
                self._give_up(error)

    def _explain(self, ticket: Ticket) -> str:
        assert ticket.worker is not None
        pid = ticket.worker.pid
        where = "No worker has started for it."
        if pid is not None:
            where = f"Its worker (pid {pid}) is here:\n{self._stack_of(pid)}"
        if self._why_fresh:
            return f"{where}\nIf the code there is slow by nature, all is well.{self._note()}"
        return (
            f"{where}\nUnless the code there is slow by nature, it may be waiting for a lock or a "
            "thread of the program, which a forked worker inherits in a broken state. Then open "
            "such objects on first use, or pass pool=bk.Processes('spawn') or pool=bk.Threads()."
        )

    def _stack_of(self, pid: int) -> str:
        assert self._template is not None
        file = self._template.stacks.descriptor
        start = size = os.fstat(file).st_size
        with contextlib.suppress(OSError):
            os.kill(pid, SHOW_STACK)
        for _ in range(20):
            time.sleep(0.05)
            before, size = size, os.fstat(file).st_size
            if start < size == before:
                break
        text = os.pread(file, size - start, start).decode(errors="replace")
        # A forked worker's stack goes on through the program's, as that was at the fork.
        own = re.sub(r'(?m)^  File ".*_worker.py", line \d+ in serve\n(  .*\n)*', "", text)
        return own.strip() or "(It does not answer. It may be stopped, or be waiting for a disk.)"

    def _note(self) -> str:
        if self._why_fresh is None:
            return ""
        return (
            f"\nThe worker is a fresh process, since {self._why_fresh}. So it lacks what the "
            "program has set in installed libraries; set that in pool=bk.Processes(init=...)."
        )

    def _read(self, ticket: Ticket, reply: bytes) -> Block:
        """The result, whose arrays lease the slot, or are copies if the user keeps many."""
        slot, ticket.slot = ticket.slot, None
        (used,) = REPLY.unpack_from(reply)
        read, body = self._messages.read_result, reply[REPLY.size :]
        if slot is None:
            block = read(ticket.task, body)
        elif used and not self._leases.exhausted():
            block = read(ticket.task, body, slot.lend(used, self._leases))
        else:
            try:
                base = np.frombuffer(slot.memory[:used], np.uint8) if used else None
                block = read(ticket.task, body, base, copy=True)
            finally:
                slot.free(False)
        if self._why_fresh and (block.error or block.failures):
            for error in (block.error, *(failure for _, failure in block.failures)):
                if isinstance(error, SampleError):
                    error.args = (f"{error}{self._note()}",)
        return block

    def _poll(self, seconds: float) -> None:
        template = self._template
        if template is None:
            return
        poller = select.poll()
        links = {}
        for channel, link in [(template.channel, None), *((k.channel, k) for k in self._crew)]:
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

    def _hear_template(self, template: Template) -> None:
        for data, _ in template.channel.receive() or []:
            verb, key, value = msgpack.unpackb(data)
            if verb == "failed":
                raise WorkerError(value)
            for link in self._crew:
                if link.key == key and verb == "started":
                    link.pid = value
                elif link.key == key:
                    self._ended(link, value)
        if template.channel.ended:
            # The system kills the workers of a template that has ended.
            self._template = None
            code = template.end()
            if self._shipment is None and (self.setup.may_change or self._pool.persistent):
                raise WorkerError(
                    "the process that the workers are forked from was ended, and with it went the "
                    "source as this pass was reading it.\nIf you have not changed the source "
                    "since, ask for the batch again, and new workers will start."
                )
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
