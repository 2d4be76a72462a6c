"""The unsharded order of the rows, in runs: arrays that follow each other."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from batchkit._core._errors import BatchkitError, SourceError
from batchkit._core._tensors import Array
from batchkit.sources._epochs import pass_epoch
from batchkit.sources._interleave import is_one_shot

from ._permutation import Permutation

_RUN = 8192


class Once:
    """Refuses a second pass over a generator, which would be short or empty without a word."""

    def __init__(self, iterable: Any, what: str) -> None:
        self.one_shot = is_one_shot(iterable)
        self._used = False
        self._what = what
        self._had_rows = False
        self._iterator: Iterator[Any] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_iterator": None}

    def open(self, stream: Iterable[Any], epoch: int) -> Iterator[Any]:
        """A pass over a stream. One that only wraps a generator is found out here."""
        pass_epoch(stream, epoch)
        last, self._iterator = self._iterator, iter(stream)
        if self._iterator is last and last is not stream:
            raise self._used_up(SourceError)
        iterator = self._iterator
        first = list(itertools.islice(iterator, 1))
        if self._had_rows and not first:
            raise self._used_up(SourceError)
        self._had_rows = bool(first)
        return itertools.chain(first, iterator) if first else iter(())

    def check(self, error: type[BatchkitError] = SourceError, *, using: bool = True) -> None:
        if self.one_shot and (self._used or not using):
            raise self._used_up(error)
        self._used |= using

    def _used_up(self, error: type[BatchkitError]) -> BatchkitError:
        return error(
            f"{self._what} is a one-shot iterator, and cannot be read again for another epoch, "
            "cycle or replay, or after an error.\nPass an object whose __iter__ starts it afresh."
        )


def empty_cycle(what: str) -> SourceError:
    return SourceError(
        f"{what} is empty, so cycling it would never fill a batch.\nCheck what it is made from."
    )


class Ordering:
    """The base of what users pass as a sampler, or as ``shuffle``, to choose one of our orders."""

    def _order(self, seed: int, source: Any) -> Order:
        raise NotImplementedError


class Order:
    """Every row once, in turn or shuffled."""

    of_batches = False  # Whether each run is one batch.
    seeks = True  # Whether it starts anywhere at no cost.
    version = 1  # Of the states that count positions in it.
    once: Once | None = None  # Guards a user's iterable that the order is read from.
    inner: Any = None  # The user's object, which may have been told an epoch.

    def __init__(self, seed: int, shuffle: bool) -> None:
        self._seed = seed
        self._shuffle = shuffle
        self.name = "shuffled" if shuffle else "in turn"  # A state fits only the same name.

    def after(self, start: int, items: int, epoch: int | None) -> int | None:
        """The position that many rows, or batches, after ``start``, if that can be computed.

        It lies in ``epoch``, or with None in the endless stream of cycles.
        """
        return None if self.of_batches else start + items

    def rows(self, length: int) -> int:
        """How many rows a pass over a source of that length has, if the order ``seeks``."""
        return length

    def count(self, length: int) -> int | None:
        """How many rows, or batches, a pass has."""
        return self.rows(length)

    def left(self, length: int, epoch: int, start: int) -> int | None:
        """How many of them follow a position."""
        count = self.count(length)
        return None if count is None or (start and self.of_batches) else count - start

    def runs(self, length: int, epoch: int, start: int, *, again: bool = False) -> Iterator[Array]:
        """The order from a position on. With ``again``, it must be the one given before."""
        permutation = Permutation(length, self._seed, epoch) if self._shuffle else None
        for first in range(start, length, _RUN):
            positions = np.arange(first, min(first + _RUN, length), dtype=np.int64)
            yield positions if permutation is None else permutation(positions)

    def cycled(self, length: int, start: int, *, again: bool = False) -> Iterator[Array]:
        rows = self.rows(length)
        if not rows:
            raise empty_cycle("the source")
        first, start = divmod(start, rows)
        for cycle in itertools.count(first):
            yield from self.runs(length, cycle, start if cycle == first else 0)
