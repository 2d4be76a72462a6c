"""The arithmetic of ``Mix``: which source has a place, and which of its rows, for many at once.

``shuffled`` is the second permutation, beside ``_permutation.py``: each place has a length and a
key of its own, so one call serves many sources or windows.

Saved loader states count places in these orders, so they must never change.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from batchkit._core._tensors import Array

from ._rng import derive_key

_U = np.uint64
_ROUNDS = 4
_LONGEST_PATTERN = 1 << 16

# For a source that takes `count` of `total` places: whether it takes each of the given ones, and
# how many it has taken before that.
_Choice: TypeAlias = Callable[[int, Array, int, int], tuple[Array, Array]]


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
    def choose(source: int, places: Array, count: int, total: int) -> tuple[Array, Array]:
        before, rest = _divided(places, count, total // 2, total)
        return rest >= total - count, before

    return _deal(places, counts, range(len(counts)), choose)


def places_in_evenly(sources: Array, turns: Array, counts: Sequence[int]) -> Array:
    """The reverse of ``evenly``: the place at which each source has that turn."""
    places, total = turns.copy(), 0
    for source, count in reversed(list(enumerate(counts))):
        total += count
        if 0 < count < total:
            own, later = sources == source, sources > source
            places[own] = _divided(places[own], total, total - total // 2 - 1, count)[0]
            places[later] = _divided(places[later], total, total // 2, total - count)[0]
    return places


def scattered(places: Array, counts: Sequence[int], *key: int) -> tuple[Array, Array]:
    """As ``evenly``, but each source takes a drawn place from each of its even stretches.

    A strict pattern would fall in step with the ranks, which take every n-th place.
    """

    def choose(source: int, places: Array, count: int, total: int) -> tuple[Array, Array]:
        stretch = _divided(places, count, count - 1, total)[0]
        start, rest = _divided(stretch, total, 0, count)
        drawn = hashed(stretch.view(_U) + _key(*key, "mix", source)) >> _U(1)
        chosen = start + drawn.view(np.int64) % ((rest + total) // count)
        return places == chosen, stretch + (places > chosen)

    # The rarest source goes first, since one with most of the places would have little choice.
    return _deal(places, counts, sorted(range(len(counts)), key=counts.__getitem__), choose)


def _deal(
    places: Array, counts: Sequence[int], order: Sequence[int], choose: _Choice
) -> tuple[Array, Array]:
    """Each source in ``order`` takes its places from those that the earlier ones left."""
    sources, turns = np.empty_like(places), np.empty_like(places)
    at, total = np.arange(len(places)), sum(counts)
    for source in order:
        count = counts[source]
        if count == total or not len(at):
            sources[at], turns[at] = source, places
            break
        if count:
            taken, before = choose(source, places, count, total)
            # Those that it does not take are written again by a later source.
            sources[at], turns[at] = source, before
            left = ~taken
            at, places, total = at[left], (places - before)[left], total - count
    return sources, turns


def _divided(values: Array, times: int, plus: int, by: int) -> tuple[Array, Array]:
    """``divmod(values * times + plus, by)``, although the product may not fit in int64."""
    near = (values * (times / by)).astype(np.int64)
    more, rest = np.divmod(values * times + plus - near * by, by)
    return near + more, rest


def _permuted(places: Array, lengths: Array, keys: Array) -> Array:
    """Each place in a permutation of its own length and key, by a Feistel network."""
    wide = np.ceil(np.sqrt(lengths)).astype(_U)
    high = (lengths.view(_U) + wide - _U(1)) // wide
    row, column = np.divmod(places.view(_U), wide)
    for number in range(_ROUNDS):
        keys = hashed(keys + _U(number + 1))
        row = (row + (hashed(column + keys) >> _U(1))) % high
        column = (column + (hashed(row - keys) >> _U(1))) % wide
    return (row * wide + column).view(np.int64)


def shuffled(places: Array, lengths: Array, sources: Array, cycles: Array, *key: int) -> Array:
    """The row at each place of its source, in the order that the source has for that cycle."""
    keys = hashed(hashed(sources.view(_U) + _key(*key, "cycle")) + cycles.view(_U))
    rows = _permuted(places, lengths, keys)
    # The network permutes a slightly larger range; what lands beyond the end goes again.
    while len(beyond := np.flatnonzero(rows >= lengths)):
        rows[beyond] = _permuted(rows[beyond], lengths[beyond], keys[beyond])
    return rows


def _key(*parts: int | str) -> np.uint64:
    return _U(derive_key(*parts) >> 64)


def hashed(values: Array) -> Array:
    mixed: Array = (values ^ values >> _U(30)) * _U(0xBF58476D1CE4E5B9)
    mixed ^= mixed >> _U(27)
    mixed *= _U(0x94D049BB133111EB)
    mixed ^= mixed >> _U(31)
    return mixed
