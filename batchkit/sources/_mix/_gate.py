"""Loaders that share a ``Mix`` take turns at it, where the threads of one may be reading it."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Iterator, Set


class _Gate:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._changed = threading.Condition()
        self._inside: list[tuple[object, int, Set[object]]] = []
        self.telling = threading.RLock()  # A loader's threads bind and tell one at a time.

    @contextlib.contextmanager
    def turn(self, owner: object, mixes: Set[object]) -> Iterator[None]:
        """Inside ``with``, no other thread has any of these mixtures for another owner."""
        thread, changed, inside = threading.get_ident(), self._changed, self._inside

        def is_free() -> bool:
            return all(o is owner or t == thread or mixes.isdisjoint(m) for o, t, m in inside)

        with changed:
            changed.wait_for(is_free)
            inside.append(entry := (owner, thread, mixes))
        try:
            yield
        finally:
            with changed:
                inside.remove(entry)
                changed.notify_all()


GATE = _Gate()
if hasattr(os, "register_at_fork"):  # The child has none of the parent's threads.
    os.register_at_fork(after_in_child=GATE.reset)
