"""The engine that starts actors, hands out tasks, and replaces the actors that are lost."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from time import perf_counter
from typing import Any

from batchkit._core._errors import WorkerError, log
from batchkit._workers._crashes import log_restart
from batchkit._workers._engine import RemoteEngine, Setup
from batchkit._workers._messages import Messages
from batchkit._workers._shipping import Kit, pack
from batchkit._workers._task import Result, Task
from batchkit.serde._classes import Classes

from ._ray_actor import Actor, Ticket
from ._ray_worker import Worker, load_ray

_RESTARTS = 3
# An actor that Ray has not placed by then may never be: Ray waits for resources without end.
_PLACING_SECONDS = 10.0


def actor_class(options: Mapping[str, Any]) -> Any:
    return load_ray().remote(**options)(Worker)


class ActorEngine(RemoteEngine):
    def __init__(self, setup: Setup, options: Mapping[str, Any], name: str) -> None:
        super().__init__(setup)
        self._options, self._name = options, name
        self._ray = load_ray()
        self._messages = Messages(Classes(in_worker=False), allow_pickle=False)
        self._actors: list[Actor] = []
        self._actor_class: Any = None
        self._kit: Any = None
        self._connection: tuple[str, str] | None = None

    def start(self) -> None:
        connection = self._current_connection()
        if connection != self._connection:
            self.close()
        if connection is None:
            # Not a WorkerError, which num_workers="auto" would take as a reason to work inline.
            raise RuntimeError(
                "bk.integrations.ray.Actors needs Ray, which is not initialised in this process.\n"
                "Call ray.init() before reading from the loader."
            )
        if self._connection is None:
            packed, _ = pack(Kit(self.setup.job, None, False, {}), same_machine=False)
            self._kit = self._ray.put(packed)
            self._actor_class = actor_class(self._options)
            self._connection = connection

    def submit(self, task: Task, lane: int | None = None) -> Ticket:
        ticket = Ticket(task, self._messages.write_task(task), lane)
        with self._closing_on_error():
            self.start()
            while len(self._actors) < self.workers:
                self._actors.append(self._launch())
            while len(self._actors) > self.workers:
                self._hand_out(self._dismiss(self._actors.pop()))
            self._hand_out([ticket])
        return ticket

    def result(self, ticket: Ticket) -> Result:
        if ticket.reply is None:
            with self._closing_on_error():
                self.start()
                self._wait(ticket)
        if not isinstance(ticket.reply, bytes):
            raise ticket.reply or AssertionError("there is no reply yet")
        start = perf_counter()
        result = self._messages.read_result(ticket.task, ticket.reply)
        result.transport += perf_counter() - start
        return result

    def cancel(self, ticket: Ticket) -> None:
        ticket.cancelled = True

    def pids(self) -> list[int]:
        if self._connection is None or self._connection != self._current_connection():
            return []
        node, _ = self._connection
        with self._closing_on_error():
            self._poll(0)
            while any(actor.pid is None and not actor.late for actor in self._actors):
                self._poll(0.1)
        return [actor.pid for actor in self._actors if actor.pid and actor.node == node]

    def close(self) -> None:
        actors, self._actors = self._actors, []
        for actor in actors:
            for ticket in self._dismiss(actor):
                ticket.worker = None
                ticket.reply = WorkerError(
                    f"the actor for {ticket.task.describe()} was stopped, by an earlier error or "
                    "by ray.shutdown().\nAsk for the batch again, and new actors will start.",
                    ticket.task.rows,
                )
        self._kit = self._actor_class = self._connection = None

    def _current_connection(self) -> tuple[str, str] | None:
        """What tells one ``ray.init`` from the next, since handles do not outlive theirs."""
        # Nearly every other call into Ray would start a cluster if there were none.
        if not self._ray.is_initialized():
            return None
        context = self._ray.get_runtime_context()
        return context.get_node_id(), context.get_job_id()

    @contextlib.contextmanager
    def _closing_on_error(self) -> Iterator[None]:
        """After Ctrl-C, say, calls and tickets may be out of step; new actors are the safe way."""
        try:
            yield
        except BaseException as error:
            self.close()
            if isinstance(error, self._ray.exceptions.RayError):
                raise WorkerError(f"the loader cannot reach its actors: {error}") from error
            raise

    def _launch(self, false_starts: int = 0) -> Actor:
        threads = max(1, int(self._options["num_cpus"]))
        return Actor(self._actor_class.remote(), self._kit, threads, false_starts)

    def _dismiss(self, actor: Actor) -> list[Ticket]:
        """End an actor, and give back the tasks that it has not answered."""
        handle = actor.let_go()
        if self._connection is not None and self._connection == self._current_connection():
            with contextlib.suppress(self._ray.exceptions.RayError):
                self._ray.kill(handle)
        return actor.take_back()

    def _replace(self, actor: Actor) -> None:
        tickets = self._dismiss(actor)
        successor = self._launch(0 if actor.ready else actor.false_starts + 1)
        self._actors[self._actors.index(actor)] = successor
        for ticket in tickets:
            successor.give(ticket)

    def _hand_out(self, tickets: Iterable[Ticket]) -> None:
        actors = self._actors
        usable = [actor for actor in actors if not actor.late] or actors
        for ticket in tickets:
            if ticket.lane is None:
                min(usable, key=Actor.load).give(ticket)
            else:
                own = actors[ticket.lane % len(actors)]
                (usable[ticket.lane % len(usable)] if own.late else own).give(ticket)

    def _overdue(self, ticket: Ticket, seconds: float) -> None:
        actor = ticket.worker
        assert actor is not None
        if not actor.ready:
            raise self._never_ready(actor, ticket.task, seconds)
        if not actor.sent[0].cancelled:
            raise self.timed_out(actor.sent[0].task)
        self._replace(actor)

    def _poll(self, seconds: float) -> None:
        ray = self._ray
        awaited = {call: actor for actor in self._actors if (call := actor.next_reply())}
        if not awaited:
            return
        calls = list(awaited)
        ray.wait(calls, timeout=seconds)
        for call in ray.wait(calls, num_returns=len(calls), timeout=0)[0]:
            try:
                reply = ray.get(call)
            except ray.exceptions.RayError as error:
                self._recover(awaited[call], error)
            else:
                awaited[call].receive(reply)
        self._relieve_late()

    def _recover(self, actor: Actor, error: Any) -> None:
        if not actor.ready:
            died = isinstance(error, self._ray.exceptions.RayActorError)
            if not died or error.actor_init_failed or actor.false_starts >= _RESTARTS:
                raise WorkerError(
                    f"an actor could not start. Ray says:\n{error}\n"
                    "Check the options of Actors, and that its machine has batchkit, the modules "
                    "that the source and the transform import, and their files at the same paths."
                ) from None
        for ticket in list(actor.sent):
            ticket.crashes += 1
            if ticket.crashes > _RESTARTS:
                actor.sent.remove(ticket)
                ticket.reply = WorkerError(
                    f"the actor for {ticket.task.describe()} was lost on all {ticket.crashes} "
                    f"tries. Ray says:\n{error}\nTo see why, run the same rows with num_workers=0.",
                    ticket.task.rows,
                )
        which = f"actor {self._actors.index(actor)} (pid {actor.pid})"
        log_restart(f"{which} was lost ({type(error).__name__})", [*actor.sent, *actor.held])
        self._replace(actor)

    def _relieve_late(self) -> None:
        """Warn of actors that find no machine, and let the others do their tasks."""
        unplaced = [actor for actor in self._actors if actor.pid is None]
        due = perf_counter() - _PLACING_SECONDS
        if any(actor.born < due and not actor.late for actor in unplaced):
            for actor in unplaced:
                actor.late = True
            log.warning(
                "Ray has not started %d of %d actors within %g s; %s. %s",
                len(unplaced),
                len(self._actors),
                _PLACING_SECONDS,
                "the others do their work" if unplaced != self._actors else "the loader waits",
                self._shortage(),
            )
        if unplaced != self._actors:
            for actor in unplaced:
                if actor.late:
                    self._hand_out(actor.take_back())

    def _shortage(self) -> str:
        free = {
            name: amount
            for name, amount in sorted(self._ray.available_resources().items())
            if not name.startswith("node:")
        }
        return (
            f"Each is one of {self._name}, and the cluster has {free} free.\n"
            "Add machines, ask for less, or lower num_workers."
        )

    def _never_ready(self, actor: Actor, task: Task, seconds: float) -> WorkerError:
        why = "Look for what blocks while the source and the transform are unpickled."
        return WorkerError(
            f"no actor was ready for {task.describe()} after {seconds:.0f} s.\n"
            f"{self._shortage() if actor.pid is None else why}",
            task.rows,
        )
