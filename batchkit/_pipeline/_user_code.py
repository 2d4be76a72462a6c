"""``UserCode``: running the user's code so that its results depend on a key alone.

Some habits of that code show only once it runs: it makes a generator on first use, writes to a
large array, or refills a buffer. Work that follows from its key is then simply done again.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from batchkit._collate._guard import Again, Guard, Refused
from batchkit._core._errors import log
from batchkit._memory._arena import Arena
from batchkit._random._global import seed_globals, this_thread
from batchkit._random._held import Held

from ._block import Block

_T = TypeVar("_T")
_Work = Callable[[_T, Arena], Block]
_WATCHED = 32  # The user's nearest objects and functions.
_MANY_HELD = 50  # Seeding this many generators takes some milliseconds.


class UserCode:
    """``parts`` are the source and the functions of one pipeline."""

    def __init__(self, parts: list[Any], watches_reads: bool, rank: int = 0) -> None:
        self.rank = rank  # As ``Held`` takes it.
        self._parts = parts
        self._blanks: list[tuple[dict[str, Any], str]] = []
        self._sizes: list[tuple[dict[str, Any], int]] = []
        self._held: Held | None = None
        self._has_run = self._holds_none = self._has_warned = False
        self.guard = Guard(redoes=True, watches_reads=watches_reads)
        self.stream_guard = Guard()  # A stream's rows cannot be read again.

    def __reduce__(self) -> tuple[Any, ...]:
        return UserCode, (self._parts, self.guard.reads is not None, self.rank)

    def forget(self) -> None:
        """The program may have changed what its code holds."""
        self._held, self._has_run = None, False

    @property
    def held(self) -> Held:
        if self._held is None:
            self._held = Held(self._parts, self.rank)
            if len(self._held) > _MANY_HELD and not self._has_warned:
                self._has_warned = True
                log.warning(
                    "the source and the transforms hold %d random generators, and seeding them for "
                    "each task is slow.\nLet them share one, or draw from bk.rng().",
                    len(self._held),
                )
        return self._held

    def run(self, work: _Work[_T], job: _T, arena: Arena, key: int, redoes: bool = True) -> Block:
        """``work(job, arena)``, once the caller has seeded the globals with ``key``."""
        was_refused, in_pool = False, this_thread.in_pool
        while True:
            try:
                if in_pool or (self._has_run and self._holds_none):
                    block = work(job, arena)
                else:
                    block = self._seeded(work, key, job, arena)
                if in_pool or (self._has_run and not self._has_filled_a_blank()):
                    break
                if not (self._has_made_more() and redoes):
                    break
            except Refused:
                was_refused, self.guard.lends = True, False
            except Again:
                pass
            seed_globals(key)
        if was_refused and (block.failures or block.error):
            self.guard.lends = True  # It fails on copies too, so the row was at fault.
        return block

    def look_again(self) -> None:
        """Within work that cannot be done again, find the generators that it has made so far."""
        if not this_thread.in_pool and self._has_run and self._has_filled_a_blank():
            self._has_made_more()

    def _seeded(self, work: _Work[_T], key: int, job: _T, arena: Arena) -> Block:
        held = self.held
        saved = held.save()
        try:
            held.seed(key)
            return work(job, arena)
        finally:
            held.restore(saved)

    def _has_made_more(self) -> bool:
        before = self._held = self.held
        if before.scopes():  # Only the user's own code is watched for what it makes.
            self._held = Held(self._parts, self.rank)
        self._has_run, self._holds_none = True, not self._held
        scopes = self._held.scopes()[:_WATCHED]
        self._blanks = [
            (scope, x) for scope, names in scopes for x in names if scope.get(x) is None
        ]
        self._sizes = [(scope, len(scope)) for scope, _ in scopes if "__builtins__" not in scope]
        return self._held.has_more_than(before)

    def _has_filled_a_blank(self) -> bool:
        """Whether the user's code has set what was None or missing, as it does on first use."""
        for scope, name in self._blanks:
            if scope.get(name) is not None:
                return True
        for scope, size in self._sizes:  # noqa: SIM110  A generator would take twice as long.
            if len(scope) != size:
                return True
        return False
