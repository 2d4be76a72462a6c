"""The order that a user's sampler gives."""

from __future__ import annotations

import bisect
import itertools
import sys
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from batchkit._core._checks import row_numbers
from batchkit._core._errors import SourceError, StateError, user_failure
from batchkit._core._tensors import Array
from batchkit._random._global import OwnGlobals
from batchkit._random._rng import derive_key
from batchkit.sources._epochs import pass_epoch

from ._once import Once
from ._orders import Order, empty_cycle
from ._shard import Shard, group_size

_ROWS_AT_ONCE = 1024
_STEPS_AT_ONCE = 3
_OPENING_ROWS = 32
_REMEMBERED_OPENINGS = 1024


class SamplerOrder(Order):
    """Runs a sampler under global generators of its own.

    ``openings`` holds a checksum of each epoch's first rows. To find a position, a resume runs
    the sampler again, and the checksum shows whether it then gives another order.
    """

    seeks = False

    def __init__(self, seed: int, sampler: Any, *, of_batches: bool) -> None:
        super().__init__(seed, False)
        self.of_batches = of_batches
        self.lends = not of_batches  # The rows of a user's batch may belong together.
        self._sampler = sampler
        self._starts = [0]  # Of each cycle that has been reached.
        self._name = "batch_sampler" if of_batches else "sampler"
        self.name = "sampler"
        self.once: Once = Once(sampler, f"the {self._name}")
        # torch's BatchSampler passes nothing on to the sampler that it wraps.
        wraps = not hasattr(sampler, "set_epoch") and hasattr(sampler, "sampler")
        self.inner = sampler.sampler if wraps else sampler
        # These settle their whole order when a pass starts, so the loop cannot steer them.
        self.is_settled = all(
            type(part) in (range, tuple) or type(part).__module__.startswith("torch.utils.data.")
            for part in (sampler, self.inner)
        )
        generator = self._torch_generator()
        self._first_state = None if generator is None else generator.get_state()

    def count(self, length: int) -> int | None:
        try:
            return len(self._sampler)
        except TypeError:
            return None

    def splits_among(self, shard: Shard) -> int | None:
        if shard.world_size > 1:
            return None
        ranks = getattr(self.inner, "num_replicas", None) or group_size()
        return ranks if type(ranks) is int and ranks > 1 else None

    def runs(self, length: int, epoch: int, start: int, *, again: bool = False) -> Iterator[Array]:
        return _from(self._all(length, epoch, again, start), start)

    def cycles_of(self, places: Array, length: int) -> Array:
        first, last = (bisect.bisect(self._starts, end) for end in (places.min(), places.max()))
        return np.searchsorted(self._starts[first:last], places, "right") + first - 1

    def cycled(self, length: int, start: int, *, again: bool = False) -> Iterator[Array]:
        def cycles() -> Iterator[Array]:
            skipped = start
            for cycle in itertools.count():
                run, self._starts[cycle : cycle + 1] = None, [start - skipped]
                for run in self._all(length, cycle, again and not cycle, skipped):
                    skipped -= len(run)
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
        return self.once.iterate()

    def _all(self, length: int, epoch: int, again: bool, skipped: int) -> Iterator[Array]:
        """One pass over the sampler.

        The loop may be steering it, so it is read only a few steps ahead. The first ``skipped``
        rows, which a resume passes over, are read in larger runs.
        """
        self.once.check()
        held = self.once.held(first=epoch <= max(self.former, 0))
        own = OwnGlobals(derive_key(self._seed, epoch, "sampler"), resumes=True, held=held)
        iterator = None
        failure = None
        ended = False
        while not ended:
            items: list[Any] = []
            opening = iterator is None
            least = _ROWS_AT_ONCE if self.is_settled else min(skipped, _ROWS_AT_ONCE)
            least = max(least, _OPENING_ROWS * opening)
            with own:
                try:
                    iterator = self._begin(epoch) if iterator is None else iterator
                    rows = self._read(iterator, items, least)
                    ended, skipped = rows is None, skipped - (rows or 0)
                except Exception as error:
                    ended, failure = True, user_failure(f"the {self._name} failed", error)
            if opening and failure is None:
                self._note_opening(epoch, items, again)
            yield from self._checked(items, length)
        if failure is not None:
            raise failure

    def _read(self, iterator: Iterator[Any], items: list[Any], least: int) -> int | None:
        """Add a few steps' items, with ``least`` rows or more. Count the rows; None at the end."""
        wanted = _STEPS_AT_ONCE * self.step_items
        if not self.of_batches:
            wanted = max(least, wanted)
            items += itertools.islice(iterator, wanted)
            return wanted if len(items) == wanted else None
        rows = 0
        for item in iterator:
            items.append(list(item))  # A batch sampler may refill one list.
            rows += len(items[-1]) or 1
            if rows >= least and len(items) >= wanted:
                return rows
        return None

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
                yield _row_numbers(name, batch, length)
        elif items:
            try:
                runs: Any = [row_numbers(name, items, length)]
            except (SourceError, ValueError):
                # One by one, the rows before the wrong one are still delivered.
                runs = (_row_numbers(name, [item], length) for item in items)
            yield from runs


def _row_numbers(name: str, items: list[Any], length: int) -> Array:
    pair = next((item for item in items[:1] if isinstance(item, (tuple, list, dict))), None)
    if pair is not None:
        raise SourceError(
            f"{name} must be row numbers, not {pair!r:.200}.\nA sampler of whole batches goes in "
            "batch_sampler=. To give a row more than its number, such as a size, list the keys, "
            "and let row i of the source be dataset[keys[i]]; or draw the size with bk.rng() in "
            "a transform, or for a whole batch in batch_transform."
        )
    return row_numbers(name, items, length)


def _from(runs: Iterator[Array], start: int) -> Iterator[Array]:
    for run in runs:
        if start < len(run):
            yield run[start:]
        start = max(start - len(run), 0)
