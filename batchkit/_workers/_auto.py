"""``num_workers="auto"``: trying more workers for as long as that helps."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from time import perf_counter

from batchkit._core._errors import SerdeError, WorkerError, log
from batchkit._order._shard import ranks_on_machine
from batchkit._pipeline._block import Block
from batchkit._pipeline._task import Task

from ._engine import Engine, Inline, Pool, Setup, Ticket, ticket_numbers

_TRIAL_SECONDS = 0.1
_TRIAL_TASKS = 4  # For each worker.
_WORTHWHILE = 1.1
_WARM_UP_TASKS = 2
_INLINE = b"inline"  # In place of a reply: the task is to run when its result is asked for.


def cpu_quota(root: Path = Path("/")) -> int:
    """The CPUs that this process may use: its affinity, within every cgroup's limit above it."""
    affinity = getattr(os, "sched_getaffinity", None)
    limits = [len(affinity(0)) if affinity else os.cpu_count() or 1]
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        own = Path(path.lstrip("/"))
        for group in (own, *own.parents):
            folder = root / "sys/fs/cgroup" / controllers / group
            words = _text(folder / "cpu.max").split() or [
                _text(folder / name).strip() for name in ("cpu.cfs_quota_us", "cpu.cfs_period_us")
            ]
            if all(word.isdigit() for word in words):
                limits.append(math.ceil(int(words[0]) / int(words[1])))
    # torchrun starts this many loaders on the machine.
    return max(1, min(limits) // (ranks_on_machine() or 1))


def _text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


class Auto(Engine):
    """Times the whole loop, consumer included, inline and then with 2, 4, ... workers."""

    def __init__(self, setup: Setup, pool: Pool) -> None:
        self.settled = False
        super().__init__(setup)
        quota = cpu_quota()
        self._inline = Inline(setup)
        self._pooled = pool._engine(setup._replace(workers=quota))
        counts = sorted({min(2**power, quota) for power in range(1, quota.bit_length() + 1)})
        # Inline, nothing can time out, and no worker's init has run.
        self._untried = counts if setup.timeout or getattr(pool, "init", None) else [0, *counts]
        self._best = (math.inf, 0)
        self._doubted = self._closed = False
        self._try(self._untried.pop(0))

    def _try(self, workers: int) -> None:
        self.workers = workers
        self._pooled.workers = workers or self._pooled.workers
        self._trial = next(ticket_numbers)  # Earlier tickets are no measure of this trial.
        self._warming = _WARM_UP_TASKS + self.depth
        self._seconds, self._tasks, self._rows = 0.0, 0, 0
        self._last: float | None = None

    def _settle(self, workers: int, why: str) -> None:
        self.settled = True
        self._try(workers)
        log.info("num_workers='auto' settles on %d: %s", workers, why)

    def start(self) -> None:
        self._last = None  # What happened between two passes is no measure of either.
        if self.workers or not self.settled:
            try:
                self._pooled.start()
            except WorkerError as error:
                self._settle(0, str(error))

    def submit(self, task: Task, affinity: int | None = None) -> Ticket:
        if self.workers:
            try:
                ticket = self._pooled.submit(task, affinity)
            except SerdeError as error:
                self._settle(0, str(error))
            else:
                if ticket.size > self._recent_size:
                    self._weigh(ticket.size)
                return ticket
        ticket = Ticket(task)
        ticket.reply = _INLINE
        return ticket

    def _wait(self, ticket: Ticket, or_room: bool) -> bool:
        return not self.workers or self._pooled._wait(ticket, or_room)

    def _hear(self, seconds: float = 0) -> None:
        self._pooled._hear(seconds)

    def _room(self) -> int:
        return self._pooled._room()

    def _set_depth(self) -> None:
        if not self.settled:  # A trial measures workers, so all else stays as it is.
            self._queued = self.setup.prefetch or 2
        super()._set_depth()
        if not self.settled:
            self._limit, self._reach = self.depth or 1, 0

    def _collect(self, ticket: Ticket) -> Block:
        result = None
        if ticket.reply is not _INLINE and self.workers:
            try:
                result = self._pooled.result(ticket)
                if isinstance(result.error, SerdeError):
                    raise result.error
            except SerdeError as error:
                self._settle(0, str(error))
                result = None
        else:
            self._pooled.cancel(ticket)
        if result is None:
            if self.settled and not self.workers and not self._closed:
                with self._pooled.paused():  # Threads may still be at cancelled tasks.
                    self._pooled.close()
                self._closed = True
            # The pause costs time of its own, so it ends before a trial's measuring begins.
            with self._reading_here(ticket.task) if self._warming else nullcontext():
                result = self._inline.run(ticket.task)
        if not self.settled and ticket.number > self._trial:
            self._measure(len(ticket.task.rows) or 1)
        return result

    @contextmanager
    def _reading_here(self, task: Task) -> Iterator[None]:
        if self._closed:
            yield
            return
        with self._pooled.paused():
            self._inline.enter_epoch(task.epoch)
            with self.setup.first_uses.noting():
                yield

    def _measure(self, rows: int) -> None:
        now = perf_counter()
        if self._warming:
            self._warming -= 1
        elif self._last is not None:
            self._seconds += now - self._last
            self._tasks += 1
            self._rows += rows  # Cheap blocks go several to a task.
        self._last = now
        # Workers deliver in waves, so only whole rounds give their pace.
        rounds, rest = divmod(self._tasks, self.workers or 1)
        if self._seconds < _TRIAL_SECONDS or rounds < _TRIAL_TASKS or rest:
            return
        pace = self._seconds / self._rows
        better = pace * _WORTHWHILE < self._best[0]
        if better:
            self._best = pace, self.workers
        if better and self._untried:
            self._try(self._untried.pop(0))
        elif not (better or self._doubted):
            # One busy moment on the machine must not cost a whole training run its workers.
            self._doubted = True
            self._untried.insert(0, self.workers)
            self._try(self._best[1])
            self._best = math.inf, self.workers
        else:
            self._settle(
                self._best[1], f"{self._best[0] * 1000:.3g} ms a row, and more is no faster"
            )

    def cancel(self, ticket: Ticket) -> None:
        self._pooled.cancel(ticket)

    def flush(self) -> None:
        self._pooled.flush()

    def paused(self) -> AbstractContextManager[object]:
        return self._pooled.paused()

    def pids(self) -> list[int]:
        return self._pooled.pids() if self.workers else []

    def close(self) -> None:
        self._pooled.close()
