"""A lock between the threads of one process."""

from __future__ import annotations

import os
import threading


class PerProcess:
    """A forked child gets a new ``lock``, since a thread that it lacks may hold the parent's.

    A fork hook cannot be taken back, so make these only at the top of a module.
    """

    def __init__(self) -> None:
        self._renew()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._renew)

    def _renew(self) -> None:
        self.lock = threading.RLock()
