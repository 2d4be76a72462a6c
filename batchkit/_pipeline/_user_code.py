"""``UserCode``: running the user's code so that its results depend on a key alone.

Some habits of that code show only once it runs: it makes a generator on first use, writes to a
large array, or refills a buffer. Work that follows from its key is then simply done again.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from batchkit._collate._guard import Again, Guard, Refused
from batchkit._core._errors import log
from batchkit._core._global_random import seed_globals, this_thread
from batchkit._core._held_random import Held

from ._block import Block

_MANY_HELD = 200  # Seeding this many generators takes some milliseconds.


class UserCode:
    """``parts`` are the source and the functions of one pipeline."""

    def __init__(self, parts: list[Any]) -> None:
        self._parts = parts
        self._held: Held | None = None
        self._has_run = self._has_warned = False
        self.guard = Guard(redoes=True)
        self.stream_guard = Guard()  # A stream's rows cannot be read again.

    def __reduce__(self) -> tuple[Any, ...]:
        return UserCode, (self._parts,)

    def forget(self) -> None:
        """The program may have changed what its code holds."""
        self._held = None

    @property
    def held(self) -> Held:
        if self._held is None:
            self._held, self._has_run = Held(self._parts), False
            if len(self._held) > _MANY_HELD and not self._has_warned:
                self._has_warned = True
                log.warning(
                    "the source and the transforms hold %d random generators, and seeding them for "
                    "each task is slow.\nLet them share one, or draw from bk.rng().",
                    len(self._held),
                )
        return self._held

    def run(self, work: Callable[[], Block], key: Callable[[], int], *, redoes: bool) -> Block:
        """``work()``, with the held generators seeded. The caller has seeded the global ones."""
        was_refused = False
        while True:
            try:
                block = work() if this_thread.in_pool else self._seeded(work, key)
            except Refused:
                was_refused, self.guard.lends = True, False
            except Again:
                pass
            else:
                if self._has_run or this_thread.in_pool or not (self._has_made_more() and redoes):
                    break
            seed_globals(key())
        if was_refused and (block.failures or block.error):
            self.guard.lends = True  # It fails on copies too, so the row was at fault.
        return block

    def _seeded(self, work: Callable[[], Block], key: Callable[[], int]) -> Block:
        held = self.held
        if not len(held):
            return work()
        saved = held.save()
        try:
            held.seed(key())
            return work()
        finally:
            held.restore(saved)

    def _has_made_more(self) -> bool:
        before, self._held = self.held, Held(self._parts)
        self._has_run = True
        return self._held.has_more_than(before)
