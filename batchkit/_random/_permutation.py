"""A keyed permutation of ``range(length)`` that can be read at any position in constant memory.

Saved loader states count positions in this order, so it must never change.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from batchkit._core._tensors import Array

from ._rng import derive_key

_SORTED_UP_TO = 4096
_TABLED_UP_TO = 1 << 15
_ROUNDS = 6
_U = np.uint64


def _hashed(values: Array, key: np.uint64) -> Array:
    mixed: Array = values + key
    mixed *= _U(0xBF58476D1CE4E5B9)
    mixed ^= mixed >> _U(32)
    mixed *= _U(0x94D049BB133111EB)
    return mixed


def _stable_order(ranks: Array) -> Array:
    """Without a tie, every sort gives the stable one's order, and numpy's default is far faster."""
    order = ranks.argsort()
    ranked = ranks[order]
    return ranks.argsort(kind="stable") if (ranked[1:] == ranked[:-1]).any() else order


class Permutation:
    def __init__(self, length: int, *key: int | str) -> None:
        self._length = length
        self._table: Array | None = None
        is_short = length <= _SORTED_UP_TO
        keys = [_U(derive_key(*key, "shuffle", i) >> 64) for i in range(2 if is_short else _ROUNDS)]
        if is_short:
            # A Feistel network on a few bits reaches only some orders, and those unevenly.
            ranks = _hashed(_hashed(np.arange(length, dtype=_U), keys[0]) >> _U(7), keys[1])
            self._table = _stable_order(ranks).astype(np.int64, copy=False)
            return
        bits = self._bits = math.isqrt(length).bit_length()
        size = self._size = (length >> bits) + 1

        def shift(key: np.uint64, low: Array) -> Array:
            return (_hashed(low.view(_U), key) >> _U(32)) * _U(size) >> _U(32)

        def flip(key: np.uint64, high: Array) -> Array:
            return _hashed((high % size).view(_U), key) >> _U(64 - bits)

        # The high half counts modulo `size`, but is reduced only where it is looked at.
        highs = size * (_ROUNDS // 2 + 1)
        self._rounds = [
            (_quick(partial(shift, high_key), 1 << bits), _quick(partial(flip, low_key), highs))
            for high_key, low_key in zip(keys[::2], keys[1::2])
        ]
        self._upper = _quick(lambda high: high % size << bits, highs)

    def __call__(self, positions: Array, /, *, backwards: bool = False) -> Array:
        """The rows at these positions, or ``backwards`` the positions of these rows."""
        if self._table is not None:
            rows: Array = (self._table.argsort() if backwards else self._table)[positions]
            return rows
        network = self._undone if backwards else self._feistel
        rows = network(positions.astype(np.int64, copy=False))
        # The network permutes a slightly larger range; what lands beyond the end goes again.
        beyond = np.flatnonzero(rows.view(_U) >= _U(self._length))
        while len(beyond):
            rows[beyond] = again = network(rows[beyond])
            beyond = beyond[again.view(_U) >= _U(self._length)]
        return rows

    def _feistel(self, values: Array) -> Array:
        high = (values.view(_U) >> _U(self._bits)).view(np.int64)
        low = values & (1 << self._bits) - 1
        for shift, flip in self._rounds:
            high += shift(low)
            low ^= flip(high)
        low |= self._upper(high)
        return low

    def _undone(self, values: Array) -> Array:
        high, low = values >> self._bits, values & (1 << self._bits) - 1
        for shift, flip in reversed(self._rounds):
            low ^= flip(high)
            high = (high - shift(low)) % self._size
        low |= high << self._bits
        return low


def _quick(function: Callable[[Array], Array], domain: int) -> Callable[[Array], Array]:
    """``function`` on ``range(domain)``, as int64, and from a table if that is small."""
    if domain > _TABLED_UP_TO:
        return lambda values: function(values).view(np.int64)
    return function(np.arange(domain, dtype=np.int64)).view(np.int64).take
