"""Starting actors and hearing from them."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Mapping
from time import perf_counter
from typing import Any

from batchkit._core._errors import WorkerError, log
from batchkit._pipeline._block import Block
from batchkit._pipeline._task import Task
from batchkit._workers._engine import Setup, Ticket
from batchkit._workers._shipping import Kit, Packed, has_reloaded, pack
from batchkit._workers._supervisor import INLINE_ADVICE, Supervisor

from ._actor import Actor
from ._remote import Remote, load_ray

_RESTARTS = 3
# An actor that Ray has not placed by then may never be: Ray waits for resources without end.
_PLACING_SECONDS = 10.0


def actor_class(options: Mapping[str, Any]) -> Any:
    return load_ray().remote(**options)(Remote)


def _was_set(name: str) -> bool:
    """Whether the program has changed an environment variable since its process started."""
    return name.isidentifier() and os.environ.get(name) != _first_environment().get(name)


@functools.cache
def _first_environment() -> dict[str, str]:
    try:
        with open("/proc/self/environ", "rb") as file:
            entries = os.fsdecode(file.read()).split("\0")
    except OSError:
        return dict(os.environ)
    return dict(entry.partition("=")[::2] for entry in entries)


class ActorEngine(Supervisor[Actor]):
    def __init__(self, setup: Setup, options: Mapping[str, Any], name: str) -> None:
        super().__init__(setup, restarts=_RESTARTS, allow_pickle=False)
        self._options, self._name = options, name
        self._ray = load_ray()
        self._actor_class: Any = None
        self._kit: Any = None
        self._sent: object = None  # Stands for what is in the kit.
        self._specs: Mapping[str, object] = {}
        self._variables: set[str] = set()
        self._connection: tuple[str, str] | None = None

    def submit(self, task: Task, affinity: int | None = None) -> Ticket:
        self._connect()
        return super().submit(task, affinity)

    def pids(self) -> list[int]:
        if self._connection is None or self._connection != self._current_connection():
            return []
        node, _ = self._connection
        try:
            self._poll(0)
            while any(actor.pid is None and not actor.late for actor in self._crew):
                self._poll(0.1)
        except BaseException as error:
            self._give_up(error)
        return [actor.pid for actor in self._crew if actor.pid and actor.node == node]

    def _connect(self) -> None:
        connection = self._current_connection()
        if self._connection not in (None, connection):
            self.close()
        if connection is None:
            # Not a WorkerError, which num_workers="auto" would take as a reason to work inline.
            raise RuntimeError(
                "bk.integrations.ray.Actors needs Ray, which is not initialised in this process.\n"
                "Call ray.init() before reading from the loader."
            )
        if self._connection is None:
            self._put(self._pack())
            self._actor_class = actor_class(self._options)
            self._connection = connection

    def _pack(self) -> Packed:
        with self.setup.first_uses.undone():
            return pack(Kit(self.setup.pipeline), same_machine=False)

    def _put(self, packed: Packed) -> bool:
        """Make it the kit that actors get. False if it is that already."""
        # Actors have the environment of their own machines, but for what this program has set.
        self._variables |= {name for name in packed.words if _was_set(name)}
        variables = {name: os.environ.get(name) for name in sorted(self._variables)}
        before, self._sent = self._sent, (packed.digest(), variables)
        self._specs = packed.specs
        if before != self._sent:
            self._kit = self._ray.put((packed.data, variables))
        return before != self._sent

    def _update(self) -> bool:
        if self._connection is None or self._connection != self._current_connection():
            return False
        packed = self._pack()
        if has_reloaded(self._specs, packed.specs):
            return False
        if self._put(packed):
            for actor in self._crew:
                actor.send_kit(self._kit)
        return True

    def _disconnect(self) -> None:
        self._kit = self._sent = self._actor_class = self._connection = None

    def _current_connection(self) -> tuple[str, str] | None:
        """What tells one ``ray.init`` from the next, since handles do not outlive theirs."""
        # Nearly every other call into Ray would start a cluster if there were none.
        if not self._ray.is_initialized():
            return None
        context = self._ray.get_runtime_context()
        return context.get_node_id(), context.get_job_id()

    def _launch(self, number: int) -> Actor:
        threads = max(1, int(self._options["num_cpus"]))
        return Actor(self._actor_class.remote(), self._kit, threads, self._kill)

    def _kill(self, handle: Any) -> None:
        if self._connection is not None and self._connection == self._current_connection():
            with contextlib.suppress(self._ray.exceptions.RayError):
                self._ray.kill(handle)

    def _is_unreachable(self, error: BaseException) -> bool:
        return isinstance(error, self._ray.exceptions.RayError)

    def _choose(self, affinity: int | None) -> Actor:
        usable = [actor for actor in self._crew if not actor.late] or self._crew
        if affinity is None:
            return min(usable, key=Actor.backlog)
        own = self._crew[affinity % len(self._crew)]
        return usable[affinity % len(usable)] if own.late else own

    def _read(self, ticket: Ticket, reply: bytes) -> Block:
        return self._messages.read_result(ticket.task, reply)

    def _poll(self, seconds: float) -> None:
        self._connect()
        ray = self._ray
        awaited = {call: actor for actor in self._crew if (call := actor.next_reply())}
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
            if not died or error.actor_init_failed:
                raise WorkerError(
                    f"an actor could not start. Ray says:\n{error}\n"
                    "Check the options of Actors, and that its machine has batchkit, the modules "
                    "that the source and the transform import, and their files at the same paths."
                ) from None
        advice = f"Ray says:\n{error}\n{INLINE_ADVICE}"
        self._lost(actor, f"was lost ({type(error).__name__})", advice)

    def _relieve_late(self) -> None:
        """Warn of actors that find no machine, and let the others do their tasks."""
        unplaced = [actor for actor in self._crew if actor.pid is None]
        due = perf_counter() - _PLACING_SECONDS
        if any(actor.born < due and not actor.late for actor in unplaced):
            for actor in unplaced:
                actor.late = True
            log.warning(
                "Ray has not started %d of %d actors within %g s; %s. %s",
                len(unplaced),
                len(self._crew),
                _PLACING_SECONDS,
                "the others do their work" if unplaced != self._crew else "the loader waits",
                self._shortage(),
            )
        if unplaced != self._crew:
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

    def _explain(self, ticket: Ticket) -> str:
        actor = ticket.worker
        assert isinstance(actor, Actor)
        if actor.pid is None:
            return self._shortage()
        doing = "at a task" if actor.ready else "unpickling the source and the transform"
        return (
            f"Its actor (pid {actor.pid} on node {actor.node}) is {doing}. To see where, run "
            "`ray stack` on that machine."
        )
