"""A loader's workers as Ray actors, so that CPU machines can feed a GPU machine."""

from __future__ import annotations

from typing import Any

from batchkit._core._checks import true_or_false
from batchkit._workers._engine import Engine, Pool, Setup

from ._ray._engine import ActorEngine, actor_class

__all__ = ["Actors"]

_REFUSED = {
    **dict.fromkeys(
        ["max_restarts", "max_task_retries"], "the loader replaces lost actors and redoes tasks"
    ),
    **dict.fromkeys(
        ["max_concurrency", "concurrency_groups", "allow_out_of_order_execution"],
        "an actor runs its tasks one at a time, in order",
    ),
    **dict.fromkeys(
        ["name", "get_if_exists", "lifetime"], "each loader makes and ends actors of its own"
    ),
    "max_pending_calls": "prefetch_factor decides how many tasks are under way",
}


class Actors(Pool):
    """Run ``num_workers`` actors on the Ray cluster that ``ray.init`` has connected to.

    ``actor_options`` are Ray's, such as ``num_cpus`` (1 unless given), ``resources`` and
    ``runtime_env``. The actors' machines need batchkit, and the source's files at the same paths.
    BLAS and torch get ``num_cpus`` threads. Options that name actors, restart them or reorder their
    tasks are refused. With a ``timeout``, an actor has at least 120 seconds to start.

    At the start of a pass, actors are sent the source and the transforms again if those have
    changed. With ``persistent``, they keep those of their first pass until the loader is closed.
    """

    def __init__(self, *, persistent: bool = False, **actor_options: Any) -> None:
        self.persistent = true_or_false("persistent", persistent)
        for name in actor_options:
            if name in _REFUSED:
                raise ValueError(f"Actors cannot take {name}: {_REFUSED[name]}.\nLeave it out.")
        self._options = actor_options
        # Ray's own default reserves no CPU, which lets any number of actors crowd one machine.
        if actor_options.get("num_cpus") is None:
            self._options["num_cpus"] = 1
        actor_class(self._options)  # Ray checks the options here, without a cluster.

    def __repr__(self) -> str:
        options = ", ".join(f"{name}={value!r}" for name, value in self._options.items())
        return f"Actors({'persistent=True, ' * self.persistent}{options})"

    def _engine(self, setup: Setup) -> Engine:
        return ActorEngine(setup, self._options, repr(self))
