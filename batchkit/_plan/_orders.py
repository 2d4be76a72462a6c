"""The unsharded order of the rows, in runs: arrays that follow each other."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from batchkit._core._checks import row_numbers
from batchkit._core._errors import BatchkitError, SourceError, user_failure
from batchkit._core._global_random import OwnGlobals
from batchkit._core._rng import derive_key
from batchkit._core._tensors import Array
from batchkit.sources._interleave import is_one_shot
from batchkit.sources._source import pass_epoch

from ._permutation import Permutation

_RUN = 8192
_SAMPLED_AT_ONCE = 1024


class Once:
    """Refuses a second pass over a generator, which would be short or empty without a word."""

    def __init__(self, iterable: Any, what: str) -> None:
        self.one_shot = is_one_shot(iterable)
        self._used = False
        self._what = what

    def check(self, error: type[BatchkitError] = SourceError, *, using: bool = True) -> None:
        if self.one_shot and (self._used or not using):
            raise error(
                f"{self._what} is a one-shot iterator, and cannot be read again for another epoch, "
                "cycle or replay.\nPass an object whose __iter__ starts it afresh."
            )
        self._used |= using


def empty_cycle(what: str) -> SourceError:
    return SourceError(
        f"{what} is empty, so cycling it would never fill a batch.\nCheck what it is made from."
    )


class Order:
    """Every row once, in turn or shuffled."""

    of_batches = False  # Whether each run is one batch.
    seeks = True  # Whether it starts anywhere at no cost.

    def __init__(self, seed: int, shuffle: bool) -> None:
        self._seed = seed
        self._shuffle = shuffle

    def count(self, length: int) -> int | None:
        """How many rows, or batches, a pass over a source of that length has."""
        return length

    def runs(self, length: int, epoch: int, start: int) -> Iterator[Array]:
        permutation = Permutation(length, self._seed, epoch) if self._shuffle else None
        for first in range(start, length, _RUN):
            positions = np.arange(first, min(first + _RUN, length), dtype=np.int64)
            yield positions if permutation is None else permutation(positions)

    def cycled(self, length: int, start: int) -> Iterator[Array]:
        if not length:
            raise empty_cycle("the source")
        first, start = divmod(start, length)
        for cycle in itertools.count(first):
            yield from self.runs(length, cycle, start if cycle == first else 0)


class SamplerOrder(Order):
    """What a user's sampler gives, under global generators of its own."""

    seeks = False

    def __init__(self, seed: int, sampler: Any, *, of_batches: bool) -> None:
        super().__init__(seed, False)
        self.of_batches = of_batches
        self._sampler = sampler
        self._name = "batch_sampler" if of_batches else "sampler"
        self.once = Once(sampler, f"the {self._name}")

    def count(self, length: int) -> int | None:
        try:
            return len(self._sampler)
        except TypeError:
            return None

    def runs(self, length: int, epoch: int, start: int) -> Iterator[Array]:
        return _from(self._all(length, epoch), start)

    def cycled(self, length: int, start: int) -> Iterator[Array]:
        def cycles() -> Iterator[Array]:
            for cycle in itertools.count():
                run = None
                for run in self._all(length, cycle):
                    yield run
                if run is None:
                    raise empty_cycle(f"the {self._name}")

        return _from(cycles(), start)

    def _all(self, length: int, epoch: int) -> Iterator[Array]:
        self.once.check()
        own = OwnGlobals(derive_key(self._seed, epoch, "sampler"), resumes=True)
        iterator = None
        failure = None
        ended = False
        while not ended:
            items: list[Any] = []
            count = 0
            with own:
                try:
                    if iterator is None:
                        # torch's BatchSampler does not pass the epoch on to the sampler it wraps.
                        takes_epoch = hasattr(self._sampler, "set_epoch")
                        inner = getattr(self._sampler, "sampler", None)
                        pass_epoch(self._sampler if takes_epoch else inner, epoch)
                        iterator = iter(self._sampler)
                    for item in iterator:
                        # A batch sampler may refill one list.
                        items.append(list(item) if self.of_batches else item)
                        count += len(items[-1]) + 1 if self.of_batches else 1
                        if count >= _SAMPLED_AT_ONCE:
                            break
                    else:
                        ended = True
                except Exception as error:
                    ended, failure = True, user_failure(f"the {self._name} failed", error)
            yield from self._checked(items, length)
        if failure is not None:
            raise failure

    def _checked(self, items: list[Any], length: int) -> Iterator[Array]:
        name = f"the {self._name}'s items"
        if self.of_batches:
            for batch in items:
                if not batch:
                    raise SourceError("the batch_sampler gave an empty batch.\nLeave it out.")
                yield row_numbers(name, batch, length)
        elif items:
            try:
                runs: Any = [row_numbers(name, items, length)]
            except (SourceError, ValueError):
                # One by one, the rows before the wrong one are still delivered.
                runs = (row_numbers(name, [item], length) for item in items)
            yield from runs


def _from(runs: Iterator[Array], start: int) -> Iterator[Array]:
    for run in runs:
        if start < len(run):
            yield run[start:]
        start = max(start - len(run), 0)
