"""How often the files behind a copy are looked at again.

A copy is checked against its file once it is made, so its rows are right whatever happens to the
file later. The user must still hear of a change, but a batch may come from dozens of files. So each
is looked at when a pass first uses it, and then many times a second.
"""

from __future__ import annotations

import os
from time import monotonic

from batchkit._core._new_pass import listeners

from ._views import OFTEN


class _Passes:
    """``current`` is None in a worker, which hears of no pass and so looks each time."""

    current: object = None

    def begin_pass(self) -> None:
        self.current = object()

    def forget(self) -> None:
        self.current = None


_passes = _Passes()
listeners[id(_passes)] = _passes
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_passes.forget)


class Rechecks:
    def __init__(self) -> None:
        self._state: tuple[object, float, set[int]] = None, 0.0, set()

    def recent(self) -> set[int]:
        """The numbers that need no look now. The caller adds each that it has found unchanged."""
        during, until, numbers = self._state
        if during is not _passes.current or during is None or monotonic() > until:
            self._state = _passes.current, monotonic() + OFTEN, (numbers := set())
        return numbers
