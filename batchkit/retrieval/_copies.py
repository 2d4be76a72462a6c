"""The chunks of an index that hold a sample's own text, wherever in the corpus that recurs."""

from __future__ import annotations

import numpy as np

from batchkit._core._offsets import ranges
from batchkit._core._tensors import Array

_BASE = 0x9E3779B97F4A7C15
_BLOCK, _COMMON = 1 << 20, 1024


class Copies:
    """A copy is a run of ``width`` items that the sample has too.

    Runs are compared by their hashes, so a collision can cost a neighbour, but never let one leak.
    """

    def __init__(self, indexed: Array, chunk_len: int, width: int) -> None:
        self._chunk_len, self._width = chunk_len, width
        self._count = len(indexed) // chunk_len - 1
        self._hashes = np.empty(len(indexed) - width + 1, np.uint64)
        for at in range(0, len(self._hashes), _BLOCK):
            self._hashes[at : at + _BLOCK] = _hashes(indexed[at : at + _BLOCK + width - 1], width)
        self._starts = self._hashes.argsort()
        self._hashes.sort()
        self._latest: tuple[bytes, Array] = b"", np.empty(0, np.int64)

    def chunks(self, sample: Array, start: int | None) -> Array:
        """Those that overlap a copy, or the sample itself if it is at ``start``. They rise."""
        hashes = _distinct(_hashes(sample, self._width))
        first, stop = (self._hashes.searchsorted(hashes, side) for side in ("left", "right"))
        counts = stop - first
        common = counts > _COMMON
        # Sample after sample has the same common runs, such as a line of blanks.
        if (key := first[common].tobytes()) != self._latest[0]:
            starts = self._starts[ranges(first[common], counts[common])]
            self._latest = key, self._overlapping(starts, self._width)
        rare = self._starts[ranges(first[~common], counts[~common])]
        found = [self._latest[1], self._overlapping(rare, self._width)]
        if start is not None:
            found.append(self._overlapping(np.array([start]), len(sample)))
        return _distinct(np.concatenate(found))

    def _overlapping(self, starts: Array, length: int) -> Array:
        ends = starts + length - 1
        # From the chunk whose continuation holds the first item, to that of the last.
        first = (starts // self._chunk_len - 1).clip(0, self._count)
        stop = (ends // self._chunk_len + 1).clip(0, self._count)
        first, stop = np.divmod(_distinct(first * (self._count + 1) + stop), self._count + 1)
        return _distinct(ranges(first, stop - first))


def _hashes(items: Array, width: int) -> Array:
    """A polynomial hash of each run, built from runs of half the length."""
    if width == 1:
        return items.astype(np.uint64)
    half = width // 2
    halves = _hashes(items, half)
    hashes = halves[:-half] * np.uint64(pow(_BASE, half, 2**64)) + halves[half:]
    if width % 2:
        hashes = hashes[:-1] * np.uint64(_BASE) + items[width - 1 :].astype(np.uint64)
    return hashes


def _distinct(numbers: Array) -> Array:
    """As ``np.unique``, which hashes, and is many times slower on these nearly sorted numbers."""
    numbers = np.sort(numbers)
    return np.delete(numbers, np.flatnonzero(numbers[1:] == numbers[:-1]))
