"""``num_workers="auto"``: as many workers as it takes to keep up with the loop.

If a task takes eight times as long as the loop spends on its result, eight workers keep up. Both
times are taken from the first few tasks, without workers, and then again with them. A loop that
begins slowly, as while a model is compiled, gets more workers once it has gathered speed.
Passes that are too short to repay the start of their workers go without.
"""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter

from batchkit._core._errors import SerdeError, WorkerError, log
from batchkit._order._shard import ranks_on_machine
from batchkit._pipeline._block import Block
from batchkit._pipeline._task import Task

from ._engine import Engine, Inline, Pool, Setup, Ticket, ticket_numbers

_INLINE_SECONDS, _POOLED_SECONDS = 0.02, 0.1  # A measurement lasts at least this long.
_HANDING_SECONDS = 50e-6  # About what it costs the loop to hand a task over and take its result.
_SPARE = 1.25  # Tasks vary, so the workers are to be this much faster than the loop.
_WORTHWHILE = 1.1
_FIRST_TASKS = 2  # These may open what the source opens on first use.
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


@dataclass(slots=True)
class _Times:
    """The seconds of some consecutive tasks."""

    began: float
    tasks: int = 0
    rows: int = 0  # Cheap blocks go several to a task.
    work: float = 0.0  # In the tasks, wherever they ran.
    waiting: float = 0.0  # Of the loop, for the tasks.
    handing: float = 0.0  # Of the loop, in sending tasks and reading results.


class Auto(Engine):
    """Runs tasks inline or in the pool, and changes the number of workers between two tasks."""

    def __init__(self, setup: Setup, pool: Pool) -> None:
        super().__init__(setup)
        self._quota = cpu_quota()
        self._inline = Inline(setup)
        self._pooled = pool._engine(setup._replace(workers=self._quota))
        self._inline_delay = math.inf  # The seconds for which a row held up the loop.
        self._settled = self._doubted = self._closed = False
        self._first_tasks = _FIRST_TASKS
        self._unrun: dict[Ticket, bool] = {}  # Submitted while there were no workers.
        self._moved: dict[Ticket, Ticket] = {}  # Those that went to workers after all.
        self._times = _Times(0)
        self._pass_work = self._pass_delay = 0.0  # Of this pass, before `_times`.
        self._least_work = 0.0  # What a pass must have had before it gets workers.
        self._is_first_pass, self._began_pooled, self._has_started = True, False, False
        # Inline, nothing can time out, and no worker's init has run.
        self._use(min(2, self._quota) if setup.timeout or getattr(pool, "init", None) else 0)

    def _use(self, workers: int) -> None:
        self.workers = workers
        self._pooled.workers = workers or self._pooled.workers
        self._begin_again()

    def _begin_again(self) -> None:
        """Earlier tickets are no measure of what follows, and nor is a worker's first."""
        self._since = next(ticket_numbers)
        self._warming = self.workers or 1
        self._restart_times(perf_counter())

    def _restart_times(self, now: float) -> None:
        times, self._times = self._times, _Times(now)
        self._pass_work += times.work
        self._pass_delay += times.waiting + times.handing

    def _settle(self, workers: int, why: str) -> None:
        self._settled = True
        self._use(workers)
        log.info("num_workers='auto' settles on %d: %s", workers, why)

    def start(self) -> None:
        self._begin_again()  # What happened between two passes is no measure of either.
        wanted = self.workers or (self._is_first_pass and not self._settled)
        if self._began_pooled and self.workers:
            self._judge_pass()
        self._pass_work = self._pass_delay = 0.0
        self._is_first_pass, self._began_pooled = False, bool(self.workers)
        self._has_started = False
        if wanted:  # Workers that are no longer needed end here too, unless they are to persist.
            self._start_pool()

    def _start_pool(self) -> None:
        began, self._has_started = perf_counter(), True
        try:
            self._pooled.start()
        except WorkerError as error:
            self._settle(0, str(error))
        self._pass_delay += perf_counter() - began

    def _judge_pass(self) -> None:
        """The next pass goes without workers, until it proves longer than they delayed this one."""
        lost = self._pass_delay - self._pass_work
        if lost > _INLINE_SECONDS and self._inline_delay < math.inf and not self._pooled._open:
            log.info("num_workers='auto' goes back to 0: the passes are too short for workers")
            self._least_work, self._settled = self._pass_delay, False
            with self._pooled.paused():  # Threads may still be at cancelled tasks.
                self._use(0)

    def submit(self, task: Task, affinity: int | None = None) -> Ticket:
        if self.workers:
            began = perf_counter()
            try:
                ticket = self._pooled.submit(task, affinity)
            except SerdeError as error:
                self._settle(0, str(error))
            else:
                if ticket.size > self._recent_size:
                    self._weigh(ticket.size)
                self._times.handing += perf_counter() - began
                return ticket
        ticket = Ticket(task, affinity)
        ticket.reply, self._unrun[ticket] = _INLINE, True
        return ticket

    def _wait(self, ticket: Ticket, or_room: bool) -> bool:
        began = perf_counter()
        done = not self.workers or self._pooled._wait(ticket, or_room)
        self._times.waiting += perf_counter() - began
        return done

    def _hear(self, seconds: float = 0) -> None:
        self._pooled._hear(seconds)

    def _room(self) -> int:
        return self._pooled._room()

    def _collect(self, ticket: Ticket) -> Block:
        self._unrun.pop(ticket, None)
        block, ticket = None, self._moved.pop(ticket, ticket)
        if ticket.reply is not _INLINE and self.workers:
            block = self._from_pool(ticket)
        else:
            self._pooled.cancel(ticket)
        if block is None:
            block = self._run_here(ticket.task)
        may_grow = 0 < self.workers < self._quota
        if (may_grow or not self._settled) and ticket.number > self._since:
            self._measure(len(ticket.task.rows) or 1)
        return block

    def _from_pool(self, ticket: Ticket) -> Block | None:
        """None if the result cannot be sent."""
        began = perf_counter()
        try:
            block = self._pooled.result(ticket)
            if isinstance(block.error, SerdeError):
                raise block.error
        except SerdeError as error:
            self._settle(0, str(error))
            return None
        self._times.handing += perf_counter() - began
        self._times.work += block.source + block.transform + block.collate
        return block

    def _run_here(self, task: Task) -> Block:
        if self._settled and not self.workers and not self._closed:
            with self._pooled.paused():  # Threads may still be at cancelled tasks.
                self._pooled.close()
            self._closed = True
        if self._closed:
            return self._inline.run(task)
        with self._reading_here(task) if self._first_tasks else nullcontext():
            began = perf_counter()
            block = self._inline.run(task)
            seconds = perf_counter() - began
        self._times.work += seconds
        self._times.waiting += seconds
        return block

    @contextmanager
    def _reading_here(self, task: Task) -> Iterator[None]:
        self._first_tasks -= 1
        with self._pooled.paused():
            self._inline.enter_epoch(task.epoch)
            with self.setup.first_uses.noting():
                yield

    def _measure(self, rows: int) -> None:
        times, now = self._times, perf_counter()
        if self._warming:
            self._warming -= 1
            self._restart_times(now)
            return
        times.tasks += 1
        times.rows += rows
        seconds = now - times.began
        if not self.workers:
            if seconds >= _INLINE_SECONDS and self._pass_work + times.work >= self._least_work:
                self._judge_inline(times, seconds - times.waiting)
        # Workers deliver in waves, so only whole rounds give their pace.
        elif seconds >= _POOLED_SECONDS and not times.tasks % (2 * self.workers):
            self._restart_times(now)
            self._judge_pool(times, seconds - times.waiting)

    def _needed(self, work: float, loop: float) -> int:
        return min(max(math.ceil(_SPARE * work / max(loop, 1e-9)), 1), self._quota)

    def _judge_inline(self, times: _Times, loop: float) -> None:
        handing = times.tasks * _HANDING_SECONDS
        if times.work < handing:
            self._settle(0, "a task takes less time than handing it over")
        else:
            self._inline_delay = times.work / times.rows
            self._use(self._needed(times.work, loop + handing))
            if not self._has_started:
                self._start_pool()
            for ticket in list(self._unrun):  # Interleaved streams have one each.
                if self.workers and self._unrun.pop(ticket, False):
                    self._moved[ticket] = self.submit(ticket.task, ticket.affinity)
            self._pooled.flush()
            self._begin_again()

    def _judge_pool(self, times: _Times, loop: float) -> None:
        needed = self._needed(times.work, loop)
        if times.waiting > (_WORTHWHILE - 1) * loop:
            # A loop that takes several batches at once needs more workers than its mean pace says.
            stretch = (times.waiting + loop) / max(loop, 1e-9)
            needed = max(needed, min(math.ceil(self.workers * stretch), self._quota))
        why = f"tasks take {times.work / max(loop, 1e-9):.3g} times as long as the loop"
        # The loop's own time is left out of this comparison, since it may change at any step.
        helps = (times.waiting + times.handing) / times.rows * _WORTHWHILE < self._inline_delay
        if needed > self.workers:
            log.info("num_workers='auto' goes up to %d: %s", needed, why)
            self._use(needed)
        elif self._settled:
            return
        elif helps:
            self._settle(needed, why)
        elif self._doubted:
            self._settle(0, "workers are no faster")
        else:  # One busy moment on the machine must not cost a whole training run its workers.
            self._doubted = True

    def cancel(self, ticket: Ticket) -> None:
        self._unrun.pop(ticket, None)
        self._pooled.cancel(self._moved.pop(ticket, ticket))

    def flush(self) -> None:
        self._pooled.flush()

    def paused(self) -> AbstractContextManager[object]:
        return self._pooled.paused()

    def pids(self) -> list[int]:
        return self._pooled.pids() if self.workers else []

    def close(self) -> None:
        self._unrun.clear()
        self._has_started = False
        self._pooled.close()
