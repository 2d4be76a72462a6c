"""Seeding, saving and restoring the global generators of ``random``, numpy and torch.

User code draws from these without asking, so they are seeded from each task's key, and put back
afterwards where the task runs in the user's own process. torch may be imported only in the middle
of a task, and is then seeded as it loads. A pool's threads share them, and so leave them alone.
"""

from __future__ import annotations

import functools
import importlib.util
import os
import random
import sys
import threading
from typing import Any

import numpy as np

from ._held import Held
from ._twisters import Twisters, twisters

# numpy's bit generator, the way to the states, and the states of random and numpy.
_Saved = tuple[Any, Twisters, Any]

_PYTHON: random.Random = random._inst
_NUMPY: Any = np.random.mtrand._rand
_loaded = sys.modules.get
_twisters = functools.lru_cache(maxsize=1)(lambda bit_generator: twisters(_PYTHON, _NUMPY))


def _save_twisters() -> _Saved:
    bits = _NUMPY._bit_generator
    way = _twisters(bits)
    return bits, way, way.save()


def _restore_twisters(saved: _Saved) -> None:
    bits, way, states = saved
    if _NUMPY._bit_generator is not bits:
        np.random.mtrand.set_bit_generator(bits)
    way.restore(states)


class _LateTorch:
    """Seeds torch if it is user code that first imports it, in the middle of a task."""

    seed: int | None = None
    _installed = _searching = False

    def expect(self, seed: int) -> None:
        self.seed = seed
        if not self._installed:
            self._installed = True
            sys.meta_path.insert(0, self)

    def find_spec(self, name: str, *rest: Any) -> Any:
        if name != "torch" or self.seed is None or self._searching:
            return None
        self._searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is not None:
            spec.loader.exec_module = functools.partial(self._load, spec.loader.exec_module)
        return spec

    def _load(self, execute: Any, module: Any) -> None:
        saved = _save_twisters()
        execute(module)
        _restore_twisters(saved)
        if self.seed is not None:
            module.default_generator.manual_seed(self.seed)


_late_torch = _LateTorch()


class _Thread(threading.local):
    # Such a thread runs beside the user's own code, whose generators it must not swap.
    in_pool = False


this_thread = _Thread()
if hasattr(os, "register_at_fork"):  # A forked child has generators of its own.
    os.register_at_fork(after_in_child=lambda: setattr(this_thread, "in_pool", False))


def seed_globals(key: int, held: Held | None = None) -> None:
    """Seed the global generators and ``held`` from a 128-bit key, except in a pool's thread."""
    if not this_thread.in_pool:
        _twisters(_NUMPY._bit_generator).seed(key)
        _seed_torch(key)
        if held is not None:
            held.seed(key)


def _seed_torch(key: int) -> None:
    if (torch := _loaded("torch")) is not None:
        torch.default_generator.manual_seed(key >> 64)
    else:
        _late_torch.expect(key >> 64)


class OwnGlobals:
    """Inside ``with``, the global generators are seeded from ``key``; after it, as before.

    With ``resumes``, each further ``with`` goes on from where the last one left them. Without a
    key they are only put back, for a caller that uses ``seed_globals`` inside. The generators in
    ``held`` are treated as the global ones are.
    """

    # It is entered for every task, so it calls no helper that it can do without.
    def __init__(
        self, key: int | None = None, *, resumes: bool = False, held: Held | None = None
    ) -> None:
        self._held = held or None
        self._key = key
        self._resumes = resumes
        self._inner: tuple[_Saved, Any, Any] | None = None

    def __enter__(self) -> None:
        if this_thread.in_pool:
            return
        bits, torch, held, key = _NUMPY._bit_generator, _loaded("torch"), self._held, self._key
        way, tensors = _twisters(bits), torch and torch.default_generator
        self._outer = (bits, way, way.save()), tensors and tensors.get_state(), held and held.save()
        self._outer_seed = _late_torch.seed
        if (inner := self._inner) is not None:
            self._restore(inner, tensors)
            if inner[1] is None and key is not None:  # torch was not loaded then.
                _seed_torch(key)
        elif key is not None:
            way.seed(key)
            _seed_torch(key)
            if held is not None:
                held.seed(key)

    def __exit__(self, *error: object) -> None:
        if this_thread.in_pool:
            return
        torch, held = _loaded("torch"), self._held
        tensors = torch and torch.default_generator
        if self._resumes:
            self._inner = _save_twisters(), tensors and tensors.get_state(), held and held.save()
        self._restore(self._outer, tensors)
        _late_torch.seed = self._outer_seed
        if self._outer[1] is None and tensors is not None:
            tensors.seed()  # As if it had been imported outside.

    def _restore(self, saved: tuple[_Saved, Any, Any], tensors: Any) -> None:
        if self._held is not None:
            self._held.restore(saved[2])
        _restore_twisters(saved[0])
        if saved[1] is not None:
            tensors.set_state(saved[1])
