"""Seeds, saves and restores a ``random.Random`` and a numpy ``RandomState`` together.

Their own methods take about 100 µs for that. The kernel works on their memory instead, once a
trial on private generators has given the same states as those methods.
"""

from __future__ import annotations

import ctypes
import functools
import random
import struct
from typing import Any, Protocol

import numpy as np

from batchkit._core._kernels import has_kernel

_WORDS = 624  # The Mersenne Twister's state, without its position.
_WORD = 0xFFFFFFFF


class Twisters(Protocol):
    def seed(self, key: int) -> None: ...
    def save(self) -> Any: ...
    def restore(self, saved: Any) -> None: ...


class Public:
    """The way through the libraries' own methods, which defines the results."""

    def __init__(self, python: random.Random, numpy: np.random.RandomState) -> None:
        self._python, self._numpy = python, numpy

    def seed(self, key: int) -> None:
        self._python.seed(key)
        bits: Any = self._numpy._bit_generator
        if not isinstance(bits, np.random.MT19937):
            bits.state = type(bits)(key & _WORD).state  # As np.random.seed does.
            return
        self._numpy.seed(key & _WORD)
        if type(bits) is np.random.MT19937:
            # With a 32-bit seed alone, two of 100,000 tasks would be likely to draw alike.
            words = bits.state["state"]["key"] * np.uint32((key >> 32) & _WORD | 1)
            self._numpy.set_state(("MT19937", words.tolist(), _WORDS))  # type: ignore[arg-type]

    def save(self) -> Any:
        state: Any = self._numpy.get_state(legacy=False)
        if state["bit_generator"] == "MT19937":  # set_state reads a list ten times as fast.
            state["state"]["key"] = state["state"]["key"].tolist()
        return self._python.getstate(), state

    def restore(self, saved: Any) -> None:
        self._python.setstate(saved[0])
        self._numpy.set_state(saved[1])


def twisters(python: random.Random, numpy: np.random.RandomState) -> Twisters:
    """The quickest way that is right for these two, while ``numpy`` keeps its bit generator."""
    usual = type(python) is random.Random and type(numpy._bit_generator) is np.random.MT19937
    offsets = _checked_offsets() if usual else None
    return Public(python, numpy) if offsets is None else _in_memory(python, numpy, offsets)


def _in_memory(python: Any, numpy: Any, offsets: tuple[int, int, int]) -> Twisters:
    from ._kernel import Twisters

    bits, (state, words, spare) = numpy._bit_generator, offsets
    at = id(numpy) + spare
    return Twisters(python, numpy, id(python) + state, id(bits) + words, at - 8, at)


def _offset(holder: object, layout: str, *values: float) -> int:
    """Where the object's own memory holds these values. Raises ValueError if it does not."""
    memory = ctypes.string_at(id(holder), type(holder).__basicsize__)
    return memory.index(struct.pack(layout, *values))


@functools.cache
def _checked_offsets() -> tuple[int, int, int] | None:
    if not has_kernel("_random._kernel"):
        return None
    python, numpy = random.Random(1), np.random.RandomState(2)
    public = Public(python, numpy)
    python.gauss(0, 1), numpy.standard_normal()  # Each now has a position and a spare normal.
    (_, words, _), state = drawn = public.save()
    twister = state["state"]
    try:
        offsets = (
            _offset(python, f"i{_WORDS}I", words[-1], *words[:-1]),
            _offset(numpy._bit_generator, f"{_WORDS}Ii", *twister["key"], twister["pos"]),
            _offset(numpy, "d", state["gauss"]),
        )
        if ctypes.c_int.from_address(id(numpy) + offsets[2] - 8).value != state["has_gauss"]:
            return None
        quick = _in_memory(python, numpy, offsets)
    except (KeyError, ValueError):
        return None
    saved, key = quick.save(), 3**80
    quick.seed(key)
    seeded = public.save()
    public.seed(key)
    agrees = seeded == public.save()
    quick.restore(saved)
    return offsets if agrees and public.save() == drawn else None
