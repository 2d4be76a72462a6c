"""Sources that take turns evenly, and the order of each one's rows, for many places at once.

``shuffled`` is the second permutation, beside ``_permutation.py``: each place has a length and a
key of its own, so one call serves many sources or windows.

Saved loader states count places in these orders, so they must never change.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from batchkit._core._tensors import Array

from ._rng import derive_key

_U = np.uint64
_ROUNDS = 4
_LONGEST_PATTERN = 1 << 16


def evenly(places: Array, counts: Sequence[int]) -> tuple[Array, Array]:
    """For each place: its source, and how many places that source has had before it."""
    pattern = _short_pattern(tuple(counts))
    if pattern is None:
        return _evenly(places, counts)
    sources, turns, each_time = pattern
    times, at = np.divmod(places, len(sources))
    return sources[at], turns[at] + times * each_time[at]


@functools.lru_cache(16)
def _short_pattern(counts: tuple[int, ...]) -> tuple[Array, Array, Array] | None:
    """Counts with a common factor repeat one pattern, which is quicker to look up."""
    reduced = np.array(counts, np.int64) // math.gcd(*counts)
    if reduced.sum() > _LONGEST_PATTERN:
        return None
    sources, turns = _evenly(np.arange(reduced.sum(), dtype=np.int64), reduced.tolist())
    return sources, turns, reduced[sources]


def _evenly(places: Array, counts: Sequence[int]) -> tuple[Array, Array]:
    """Each source takes its places from those that the earlier ones left."""
    sources, turns = np.empty_like(places), np.empty_like(places)
    at, total = np.arange(len(places)), sum(counts)
    for source, count in enumerate(counts):
        if count and len(at):
            before, rest = divided(places, count, total // 2, total)
            # Those that it does not take are written again by a later source.
            sources[at], turns[at] = source, before
            left = rest < total - count
            at, places, total = at[left], (places - before)[left], total - count
    return sources, turns


def places_in_evenly(sources: Array, turns: Array, counts: Sequence[int]) -> Array:
    """The reverse of ``evenly``: the place at which each source has that turn."""
    places, total = turns.copy(), 0
    for source, count in reversed(list(enumerate(counts))):
        total += count
        if 0 < count < total:
            own, later = sources == source, sources > source
            places[own] = divided(places[own], total, total - total // 2 - 1, count)[0]
            places[later] = divided(places[later], total, total // 2, total - count)[0]
    return places


def divided(values: Array, times: Any, plus: Any, by: Any) -> tuple[Array, Array]:
    """``divmod(values * times + plus, by)``, although the product may not fit in int64."""
    near = (values * (times / by)).astype(np.int64)
    more, rest = np.divmod(values * times + plus - near * by, by)
    return near + more, rest


def _network(places: Array, lengths: Array, keys: Array, backwards: bool) -> Array:
    wide = np.ceil(np.sqrt(lengths)).astype(_U)
    high = (lengths.view(_U) + wide - _U(1)) // wide
    row, column = np.divmod(places.view(_U), wide)
    rounds = [keys := hashed(keys + _U(number + 1)) for number in range(_ROUNDS)]
    if backwards:
        for key in reversed(rounds):
            column = (column + wide - (hashed(row - key) >> _U(1)) % wide) % wide
            row = (row + high - (hashed(column + key) >> _U(1)) % high) % high
    else:
        for key in rounds:
            row = (row + (hashed(column + key) >> _U(1))) % high
            column = (column + (hashed(row - key) >> _U(1))) % wide
    return (row * wide + column).view(np.int64)


def permuted(places: Array, lengths: Array, keys: Array, *, backwards: bool = False) -> Array:
    """Each place in a permutation of its own length and key, by a Feistel network."""
    rows = _network(places, lengths, keys, backwards)
    # The network permutes a slightly larger range; what lands beyond the end goes again.
    while len(beyond := np.flatnonzero(rows >= lengths)):
        rows[beyond] = _network(rows[beyond], lengths[beyond], keys[beyond], backwards)
    return rows


def shuffled(
    places: Array, lengths: Array, sources: Array, cycles: Array, *key: int, backwards: bool = False
) -> Array:
    """The row at each place of its source, in the order that the source has for that cycle.

    ``backwards`` gives the place of each row.
    """
    keys = hashed(source_keys(sources, *key) + cycles.view(_U))
    return permuted(places, lengths, keys, backwards=backwards)


def source_keys(sources: Array, *key: int) -> Array:
    return hashed(sources.view(_U) + short_key(*key, "cycle"))


def short_key(*parts: int | str) -> np.uint64:
    return _U(derive_key(*parts) >> 64)


def hashed(values: Array) -> Array:
    mixed: Array = (values ^ values >> _U(30)) * _U(0xBF58476D1CE4E5B9)
    mixed ^= mixed >> _U(27)
    mixed *= _U(0x94D049BB133111EB)
    mixed ^= mixed >> _U(31)
    return mixed
