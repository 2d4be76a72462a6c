"""Seeding, saving and restoring the global generators of ``random``, numpy and torch."""

from __future__ import annotations

import ctypes
import functools
import random
import sys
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


def _save() -> tuple[Any, Any, Any]:
    torch = sys.modules.get("torch")
    return random.getstate(), _save_numpy(), torch and torch.default_generator.get_state()


def _restore(saved: tuple[Any, Any, Any]) -> None:
    random.setstate(saved[0])
    _restore_numpy(saved[1])
    if saved[2] is not None:
        sys.modules["torch"].default_generator.set_state(saved[2])


class OwnGlobals:
    """Inside ``with``, the global generators are seeded from ``key``; after it, as before.

    With ``resumes``, each further ``with`` goes on from where the last one left them.
    """

    def __init__(self, key: int, *, resumes: bool = False) -> None:
        self._key = key
        self._resumes = resumes
        self._inner: tuple[Any, Any, Any] | None = None

    def __enter__(self) -> None:
        self._outer = _save()
        if self._inner is None:
            seed_globals(self._key)
        else:
            _restore(self._inner)

    def __exit__(self, *error: object) -> None:
        if self._resumes:
            self._inner = _save()
        _restore(self._outer)
