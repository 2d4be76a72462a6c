"""A keyed permutation of ``range(length)`` that can be read at any position in constant memory.

Saved loader states count positions in this order, so it must never change.
"""

from __future__ import annotations

import math

import numpy as np

from batchkit._core._rng import derive_key
from batchkit._core._tensors import Array

_SORTED_UP_TO = 4096
_ROUNDS = 6
_U = np.uint64


def _hashed(values: Array, key: np.uint64) -> Array:
    mixed: Array = values + key
    mixed *= _U(0xBF58476D1CE4E5B9)
    mixed ^= mixed >> _U(32)
    mixed *= _U(0x94D049BB133111EB)
    return mixed


class Permutation:
    def __init__(self, length: int, *key: int | str) -> None:
        self._length = length
        self._table: Array | None = None
        keys = [_U(derive_key(*key, "shuffle", i) >> 64) for i in range(_ROUNDS)]
        if length <= _SORTED_UP_TO:
            # A Feistel network on a few bits reaches only some orders, and those unevenly.
            ranks = _hashed(_hashed(np.arange(length, dtype=_U), keys[0]) >> _U(7), keys[1])
            self._table = np.argsort(ranks, kind="stable").astype(np.int64, copy=False)
        self._keys = keys
        self._bits = math.isqrt(length).bit_length()
        self._high = (length >> self._bits) + 1

    def __call__(self, positions: Array) -> Array:
        if self._table is not None:
            rows: Array = self._table[positions]
            return rows
        rows = self._feistel(positions.astype(_U))
        # The network permutes a slightly larger range; what lands beyond the end goes again.
        beyond = np.flatnonzero(rows >= _U(self._length))
        while len(beyond):
            rows[beyond] = self._feistel(rows[beyond])
            beyond = beyond[rows[beyond] >= _U(self._length)]
        return rows.view(np.int64)

    def _feistel(self, values: Array) -> Array:
        bits, size = _U(self._bits), _U(self._high)
        high, low = values >> bits, values & _U((1 << self._bits) - 1)
        for high_key, low_key in zip(self._keys[::2], self._keys[1::2]):
            high += (_hashed(low, high_key) >> _U(32)) * size >> _U(32)
            np.minimum(high, high - size, out=high)  # Modulo size: below it, the difference wraps.
            low ^= _hashed(high, low_key) >> _U(64 - self._bits)
        result: Array = high << bits | low
        return result
