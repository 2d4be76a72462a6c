"""The order that a user's sampler gives."""

from __future__ import annotations

import itertools
import sys
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from batchkit._core._checks import row_numbers
from batchkit._core._errors import SourceError, StateError, user_failure
from batchkit._core._global_random import OwnGlobals
from batchkit._core._rng import derive_key
from batchkit._core._tensors import Array
from batchkit.sources._epochs import pass_epoch

from ._orders import Once, Order, empty_cycle

_SAMPLED_AT_ONCE = 1024
_OPENING_ROWS = 32
_REMEMBERED_OPENINGS = 1024


class SamplerOrder(Order):
    """Runs a sampler under global generators of its own.

    ``openings`` holds a checksum of each epoch's first rows. It shows up a sampler with state of
    its own, which gives another order when it is run again to find a position.
    """

    seeks = False

    def __init__(self, seed: int, sampler: Any, *, of_batches: bool) -> None:
        super().__init__(seed, False)
        self.of_batches = of_batches
        self._sampler = sampler
        self._name = "batch_sampler" if of_batches else "sampler"
        self.name = "sampler"
        self.once: Once = Once(sampler, f"the {self._name}")
        self.openings: dict[int, int] = {}
        # torch's BatchSampler passes nothing on to the sampler that it wraps.
        wraps = not hasattr(sampler, "set_epoch") and hasattr(sampler, "sampler")
        self.inner = sampler.sampler if wraps else sampler
        generator = self._torch_generator()
        self._first_state = None if generator is None else generator.get_state()

    def count(self, length: int) -> int | None:
        try:
            return len(self._sampler)
        except TypeError:
            return None

    def runs(self, length: int, epoch: int, start: int, *, again: bool = False) -> Iterator[Array]:
        return _from(self._all(length, epoch, again), start)

    def cycled(self, length: int, start: int, *, again: bool = False) -> Iterator[Array]:
        def cycles() -> Iterator[Array]:
            for cycle in itertools.count():
                run = None
                for run in self._all(length, cycle, again and not cycle):
                    yield run
                if run is None:
                    raise empty_cycle(f"the {self._name}")

        return _from(cycles(), start)

    def _torch_generator(self) -> Any:
        generator = getattr(self.inner, "generator", None)
        torch = sys.modules.get("torch")
        return generator if torch is not None and isinstance(generator, torch.Generator) else None

    def _begin(self, epoch: int) -> Iterator[Any]:
        pass_epoch(self.inner, epoch)
        # Left to run on, the generator would make an epoch depend on those that ran before it.
        if self._first_state is not None and epoch:
            first = zlib.crc32(self._first_state.numpy())
            self._torch_generator().manual_seed(derive_key(first, epoch) >> 65)
        elif self._first_state is not None:
            self._torch_generator().set_state(self._first_state)
        iterator: Iterator[Any] = iter(self._sampler)
        return iterator

    def _all(self, length: int, epoch: int, again: bool) -> Iterator[Array]:
        self.once.check()
        own = OwnGlobals(derive_key(self._seed, epoch, "sampler"), resumes=True)
        iterator = None
        failure = None
        ended = False
        while not ended:
            items: list[Any] = []
            count, opening = 0, iterator is None
            with own:
                try:
                    iterator = self._begin(epoch) if iterator is None else iterator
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
            if opening and failure is None:
                self._note_opening(epoch, items, again)
            yield from self._checked(items, length)
        if failure is not None:
            raise failure

    def _note_opening(self, epoch: int, items: list[Any], again: bool) -> None:
        rows = itertools.chain.from_iterable(items) if self.of_batches else items
        first = [np.asarray(row).tolist() for row in itertools.islice(rows, _OPENING_ROWS)]
        opening = zlib.crc32(repr(first).encode())
        if again and self.openings.get(epoch, opening) != opening:
            raise StateError(
                f"the {self._name} gives another order for epoch {epoch} than it did before, so "
                "rows would be lost or repeated.\nMake its order depend only on its set_epoch and "
                "on the global random generators, which the loader seeds."
            )
        self.openings[epoch] = opening
        if len(self.openings) > _REMEMBERED_OPENINGS:
            del self.openings[next(old for old in self.openings if old)]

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
