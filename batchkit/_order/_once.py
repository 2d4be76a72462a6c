"""Opening a user's stream or sampler, which may give its rows only once."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from types import GeneratorType
from typing import Any

from batchkit._collate._snapshot import snapshot
from batchkit._core._errors import BatchkitError, SourceError
from batchkit._random._held import Held
from batchkit.sources._epochs import pass_epoch
from batchkit.sources._streams._dataset_shards import epochs_as_formerly
from batchkit.sources._streams._interleave import is_one_shot


class Once:
    """Opens an iterable for each pass, and refuses to open a generator twice.

    The second pass over a generator would be short or empty, with no error. So that ``peek`` does
    not use one up, the rows that it reads are kept, and they start the next pass.
    """

    def __init__(self, iterable: Iterable[Any], what: str) -> None:
        self.one_shot = is_one_shot(iterable)
        self.rank = 0  # As ``Held`` takes it.
        self._iterable = iterable
        self._what = what
        self._used = False
        self._had_rows = False
        self._iterator: Iterator[Any] | None = None
        self._keeping = False
        self._kept: list[Any] | None = None
        # Only the first cycle of a reading may start with the kept rows.
        self._is_new_reading = False
        self._failure: Exception | None = None

    def __getstate__(self) -> dict[str, Any]:
        # After the kept rows, a copy goes on with its own copy of the iterator.
        return {**vars(self), "_iterator": None if self._kept is None else self._iterator}

    def held(self, *, first: bool) -> Held:
        """The generators that the iterable holds, for one pass over it."""
        return Held.for_pass(self._iterable, first=first, rank=self.rank)

    def keep(self, keeping: bool) -> None:
        """A reading begins. ``keeping`` says that it may be taken back, so its rows are kept."""
        self._keeping = keeping and self.one_shot and (self._kept is not None or not self._used)
        self._is_new_reading = True

    def let_go(self) -> None:
        """The pass can no longer be taken back, so no row need be kept."""
        self._keeping, self._kept = False, None

    def check(self, error: type[BatchkitError] = SourceError, *, using: bool = True) -> None:
        """Raise if a generator is used up. Without ``using``, raise for any, and change nothing."""
        has_rows = not self._used or (self._kept is not None and self._is_new_reading)
        if self.one_shot and not (has_rows and using):
            raise self._used_up(error)
        if using:
            self._used, self._is_new_reading = True, False

    def iterate(self) -> Iterator[Any]:
        """A pass over a sampler."""
        kept = self._kept
        if kept is None:
            self._iterator = iter(self._iterable)
        iterator = self._iterator
        assert iterator is not None
        if not isinstance(iterator, GeneratorType):
            # A loop over it would call its __iter__ again, which may start it over.
            iterator = map(next, itertools.repeat(iterator))
        if kept is None and not self._keeping:
            return iterator
        self._kept = (kept or []) if self._keeping else None
        return self._after(list(kept or ()), iterator)

    def open(self, epoch: int, *, formerly: bool = False) -> Iterator[Any]:
        """A pass over a stream. It also refuses an object that wraps a used generator."""
        with epochs_as_formerly(formerly):
            pass_epoch(self._iterable, epoch)
        last = None if self._kept is not None else self._iterator
        iterator = self.iterate()
        if self._iterator is last and last is not self._iterable:
            raise self._used_up(SourceError)
        first = list(itertools.islice(iterator, 1))
        if self._had_rows and not first:
            raise self._used_up(SourceError)
        self._had_rows = bool(first)
        return itertools.chain(first, iterator) if first else iter(())

    def _after(self, kept: list[Any], iterator: Iterator[Any]) -> Iterator[Any]:
        yield from map(snapshot, kept)
        if self._failure is not None:
            raise self._failure  # A generator that has raised would now seem to have ended.
        try:
            for row in iterator:
                if self._kept is not None:
                    self._kept.append(snapshot(row))
                yield row
        except Exception as error:
            self._failure = error
            raise
        except KeyboardInterrupt:
            self._failure = self._used_up(SourceError)
            raise

    def _used_up(self, error: type[BatchkitError]) -> BatchkitError:
        return error(
            f"{self._what} is a one-shot iterator, and cannot be read again for another epoch, "
            "cycle or replay, or after an error.\nPass an object whose __iter__ starts it afresh."
        )
