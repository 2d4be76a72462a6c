"""Telling the caches of this process that a loader begins a pass, without importing them."""

from __future__ import annotations

import weakref
from typing import Protocol


class Listener(Protocol):
    def begin_pass(self) -> None: ...


listeners: weakref.WeakValueDictionary[int, Listener] = weakref.WeakValueDictionary()


def announce_pass() -> None:
    for reference in listeners.valuerefs():  # A copy, since another thread may add one.
        if (listener := reference()) is not None:
            listener.begin_pass()
