"""Leases: knowing when the last array or tensor over a piece of memory has gone."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from batchkit._core._tensors import Array

# With this many of one loader's slots kept by the user, further batches get memory of their own.
MAX_LEASES = 16

_forks = 0


def _count_fork() -> None:
    global _forks
    _forks += 1


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_count_fork)


class Leases:
    """The pieces of memory that one loader has lent out."""

    def __init__(self, most: int = MAX_LEASES) -> None:
        self._most = most
        self._live: dict[int, weakref.ref[Array]] = {}

    def exhausted(self) -> bool:
        return len(self._live) >= self._most

    def lend(self, memory: Any, returned: Callable[[bool], None]) -> Array:
        """A fresh array over ``memory``, from which all fields must be derived.

        When it and they have gone, ``returned(forked)`` runs, on any thread. ``forked`` says that
        a child process may still hold a view, so that shared memory must not be written again.
        """
        # numpy skips views when it sets an array's base, so `memory` must not be an ndarray.
        base = np.frombuffer(memory, np.uint8)
        live, key, forks = self._live, id(base), _forks

        def expire(_: object) -> None:
            del live[key]
            returned(forks != _forks)

        live[key] = weakref.ref(base, expire)
        return base
