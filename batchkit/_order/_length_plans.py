"""An epoch of ``ByLength``: which rows make a batch, and in which order the batches come.

Saved loader states count positions in this order, so it must never change.
"""

from __future__ import annotations

import heapq
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from batchkit._core._offsets import edges_of, ranges
from batchkit._core._tensors import Array
from batchkit._random import _mixing
from batchkit._random._permutation import Permutation
from batchkit._random._rng import derive_key

# A row is sorted as if it were up to this much longer. A budget must leave that room unused.
_JITTER = 0.1
_JITTER_IN_BUDGET = 0.05
ROW_BITS = np.uint64(32)


class Epoch(NamedTuple):
    """Batch ``i`` starts at ``rows[firsts[i]]``, and has the places ``places[i]:places[i+1]``."""

    rows: Array
    firsts: Array
    places: Array

    def batches(self, start: int) -> Iterator[Array]:
        for batch in range(start, len(self.firsts)):
            first = self.firsts.item(batch)
            size = self.places.item(batch + 1) - self.places.item(batch)
            yield self.rows[first : first + size].copy()


class Limits(NamedTuple):
    """What ``ByLength`` was given. Every length is above 0."""

    lengths: Array
    batch_size: int | None
    budget: float | None
    shuffle: bool
    together: int

    @property
    def jitter(self) -> np.float32:
        return np.float32(_JITTER if self.budget is None else _JITTER_IN_BUDGET)

    @property
    def most_rows(self) -> int:
        return max(min(self.batch_size or 2**62, len(self.lengths)), 1)

    def sizes(self, longest: Array) -> Array:
        """How many rows fit in a batch whose longest has each of these lengths."""
        assert self.budget is not None
        budget = min(self.budget, 2**62)
        with np.errstate(over="ignore", invalid="ignore"):
            fitting = (budget if longest.dtype.kind == "f" else int(budget)) // longest
        sizes: Array = np.minimum(fitting, self.most_rows).astype(np.int64, copy=False)
        return sizes

    def safe_sizes(self, lengths: Array) -> Array:
        """For the distinct lengths in rising order: ``sizes`` that hold whatever the jitter."""
        if self.shuffle:
            # The longest that can come to each place: no key is below its row's length, and the
            # n-th key is at most the n-th length with all the jitter.
            keys = lengths.astype(np.float32)
            lengths = lengths[keys.searchsorted(keys * (np.float32(1) + self.jitter), "right") - 1]
        return self.sizes(lengths)

    def keys(self, seed: int, epoch: int) -> Array:
        """For ``sorted_rows``: a number for each row that sorts it by its length, roughly."""
        count = len(self.lengths)
        # Unlike a Generator's methods, the raw bits are the same in every version of numpy.
        bits = np.random.PCG64(derive_key(seed, epoch, "lengths")).random_raw(count)
        bits >>= np.uint64(40)
        keys = bits.astype(np.float32)
        keys *= self.jitter * np.float32(2**-24)
        keys += np.float32(1)
        keys *= self.lengths.astype(np.float32)
        # Positive floats sort as their bits do. With the row below them, no two keys are equal,
        # so the quickest sort, which is not stable, gives one order everywhere.
        bits[:] = keys.view(np.uint32)
        bits <<= ROW_BITS
        bits |= np.arange(count, dtype=np.uint32)
        return bits


def sorted_rows(keys: Array) -> Array:
    """The rows of these keys by falling length. The keys are used up."""
    keys.sort()
    keys &= np.uint64(2**32 - 1)
    rows: Array = keys.view(np.int64)[::-1]
    return rows


class Planner:
    """Every epoch has ``rows`` rows in ``count`` batches."""

    def __init__(self, limits: Limits, *, drop_last: bool = False) -> None:
        self.limits, self.rows = limits, len(limits.lengths)
        self.only_full = drop_last and limits.budget is None
        if self.only_full:
            self.rows -= self.rows % ((limits.batch_size or 1) * limits.together)
        self.count = self._prepare()

    def _prepare(self) -> int:
        self._edges = edges_of(in_runs(self._sizes(), self.limits.together))
        return len(self._edges) - 1

    def _sizes(self) -> Array:
        """The batches' sizes, from the longest rows on, so that they fit in every epoch."""
        limits = self.limits
        if limits.budget is None or not self.rows:
            return equal_sizes(self.rows, limits.most_rows)
        lengths, counts = np.unique(limits.lengths, return_counts=True)
        sizes = limits.safe_sizes(lengths)[::-1]
        ends = np.cumsum(counts[::-1])
        changes = np.append(sizes[1:] != sizes[:-1], True)
        starts, start = [], 0
        for size, end in zip(sizes[changes].tolist(), ends[changes].tolist()):
            starts.append(np.arange(start, end, size))
            start += size * len(starts[-1])
        return np.diff(np.concatenate(starts), append=self.rows)

    def plan(self, seed: int, epoch: int) -> Epoch:
        limits, edges = self.limits, self._edges
        if not limits.shuffle:
            return Epoch(np.argsort(-limits.lengths, kind="stable"), edges[:-1], edges)
        keys, dropped = limits.keys(seed, epoch), self._dropped(seed, epoch)
        rows = sorted_rows(np.delete(keys, dropped) if len(dropped) else keys)
        turns = self._turns(seed, epoch)
        return Epoch(rows, edges[turns], edges_of(np.diff(edges)[turns]))

    def _dropped(self, seed: int, epoch: int) -> Array:
        """The rows that fill no batch are drawn, or they would always be the shortest."""
        count = len(self.limits.lengths)
        if count == self.rows:
            return np.zeros(0, np.int64)
        return Permutation(count, seed, epoch, "dropped")(np.arange(count - self.rows))

    def _turns(self, seed: int, epoch: int) -> Array:
        """Runs of batches are permuted. One that is incomplete stays at the end."""
        together = self.limits.together
        runs = self.count // together
        turns = Permutation(runs, seed, epoch, "batches")(np.arange(runs))
        if together == 1:
            return turns
        # Or the first rank would always get the longest rows of a run.
        shifts = _mixing.hashed(np.arange(runs, dtype=np.uint64) + salt(seed, epoch))
        within = (shifts % np.uint64(together)).astype(np.int64)[:, None] + np.arange(together)
        turns = turns[:, None] * together + within % together
        return np.append(turns, np.arange(runs * together, self.count))


def salt(seed: int, epoch: int) -> np.uint64:
    return np.uint64(derive_key(seed, epoch, "runs") >> 64)


def equal_sizes(rows: int, size: int) -> Array:
    return np.diff(np.arange(0, rows, size, dtype=np.int64), append=rows)


def in_runs(sizes: Array, run: int) -> Array:
    """The last batches are split so that their number is a multiple of ``run``, if rows allow."""
    count = -(-len(sizes) // run) * run
    for first in range(count - run, -1, -run)[:2] if count > len(sizes) else ():
        if sizes[first:].sum() >= count - first:
            return np.append(sizes[:first], split(sizes[first:], count - first))
    return sizes


def split(sizes: Array, count: int) -> Array:
    """The sizes of ``count`` batches that are made by splitting the largest of these."""
    parts = np.ones(len(sizes), np.int64)
    largest = [(-float(size), at) for at, size in enumerate(sizes.tolist())]
    heapq.heapify(largest)
    for _ in range(count - len(sizes)):
        at = largest[0][1]
        parts[at] += 1
        heapq.heapreplace(largest, (-sizes.item(at) / parts.item(at), at))
    each, more = (np.repeat(values, parts) for values in np.divmod(sizes, parts))
    parted: Array = each + (ranges(0, parts) < more)
    return parted
