"""Seeding, saving and restoring the global generators of ``random``, numpy and torch."""

from __future__ import annotations

import ctypes
import functools
import importlib.util
import random
import sys
import threading
from typing import Any

import numpy as np

_WORDS = 624  # The Mersenne Twister's state, which a position of the same width follows.


@functools.lru_cache(maxsize=1)
def _twister_memory(bit_generator: Any) -> Any:
    """The live state of a numpy MT19937, or None if it is not laid out as expected."""
    if type(bit_generator) is not np.random.MT19937:
        return None
    words = (ctypes.c_uint32 * (_WORDS + 1)).from_address(bit_generator.ctypes.state_address)
    state = bit_generator.state["state"]
    if words[:] != [*state["key"], state["pos"]]:
        return None
    return memoryview(words).cast("B")


def _numpy_memory() -> Any:
    return _twister_memory(np.random.mtrand._rand._bit_generator)


def _save_numpy() -> Any:
    # np.random.get_state and set_state take 40 µs each; a copy of the same bytes takes 0.1 µs.
    memory = _numpy_memory()
    if memory is None:
        return np.random.get_state(legacy=False)
    saved = bytes(memory)
    # Normals come in pairs, and the spare is kept outside that memory. Drawing one shows whether
    # there was a spare: only then does the twister stand still.
    normal = np.random.standard_normal()
    return saved, normal if bytes(memory) == saved else None


def _restore_numpy(saved: Any) -> None:
    if isinstance(saved, dict):
        np.random.set_state(saved)
        return
    data, spare = saved
    if spare is None:
        np.random.seed(0)  # Drops any spare normal.
        _numpy_memory()[:] = data
    else:
        *key, position = memoryview(data).cast("I").tolist()
        np.random.set_state(("MT19937", key, position, 1, spare))  # type: ignore[arg-type]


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
        python, numpy = random.getstate(), _save_numpy()
        execute(module)
        random.setstate(python)
        _restore_numpy(numpy)
        if self.seed is not None:
            module.default_generator.manual_seed(self.seed)


_late_torch = _LateTorch()


def seed_globals(key: int) -> None:
    """Seed each global generator from its own part of a 128-bit key."""
    random.seed(key)
    np.random.seed(key & 0xFFFFFFFF)
    memory = _numpy_memory()
    if memory is not None:
        # With a 32-bit seed alone, two of 100,000 tasks would be likely to draw the same numbers.
        state = np.frombuffer(memory, np.uint32, _WORDS)
        state *= np.uint32((key >> 32) & 0xFFFFFFFF | 1)
    torch = sys.modules.get("torch")
    if torch is not None:
        torch.default_generator.manual_seed(key >> 64)
    else:
        _late_torch.expect(key >> 64)


def _save() -> tuple[Any, Any, Any]:
    torch = sys.modules.get("torch")
    return random.getstate(), _save_numpy(), torch and torch.default_generator.get_state()


def _restore(saved: tuple[Any, Any, Any]) -> None:
    random.setstate(saved[0])
    _restore_numpy(saved[1])
    if saved[2] is not None:
        sys.modules["torch"].default_generator.set_state(saved[2])


class _Thread(threading.local):
    # Such a thread runs beside the user's own code, whose generators it must not swap.
    in_pool = False


this_thread = _Thread()


class OwnGlobals:
    """Inside ``with``, the global generators are seeded from ``key``; after it, as before.

    With ``resumes``, each further ``with`` goes on from where the last one left them.
    """

    def __init__(self, key: int, *, resumes: bool = False) -> None:
        self._key = key
        self._resumes = resumes
        self._inner: tuple[Any, Any, Any] | None = None

    def __enter__(self) -> None:
        if this_thread.in_pool:
            return
        self._outer = _save()
        self._outer_seed = _late_torch.seed
        if self._inner is None or self._inner[2] is None:  # torch may have been loaded since.
            seed_globals(self._key)
        if self._inner is not None:
            _restore(self._inner)

    def __exit__(self, *error: object) -> None:
        if this_thread.in_pool:
            return
        if self._resumes:
            self._inner = _save()
        _restore(self._outer)
        _late_torch.seed = self._outer_seed
        if self._outer[2] is None and sys.modules.get("torch") is not None:
            sys.modules["torch"].default_generator.seed()  # As if it had been imported outside.
