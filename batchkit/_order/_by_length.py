"""Batches of rows of similar length.

Saved loader states count positions in this order, so it must never change.
"""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Iterator, Mapping, Set
from typing import Any, NamedTuple, final

import numpy as np

from batchkit._core._checks import true_or_false, whole_number
from batchkit._core._errors import SourceError, StateError, name_type
from batchkit._core._tensors import Array, as_numpy
from batchkit._random._permutation import Permutation
from batchkit._random._rng import derive_key
from batchkit.sources._epochs import pass_epoch
from batchkit.sources._reader import reader_of

from ._orders import Order, Ordering

# A row is sorted as if it were up to this much longer. A budget must leave that room unused.
_JITTER = 0.1
_JITTER_IN_BUDGET = 0.05
_ROW_BITS = np.uint64(32)


class _Epoch(NamedTuple):
    """Batch ``i`` starts at ``rows[firsts[i]]``, and has the places ``places[i]:places[i+1]``."""

    rows: Array
    firsts: Array
    places: Array

    def batches(self, start: int) -> Iterator[Array]:
        for batch in range(start, len(self.firsts)):
            first = self.firsts.item(batch)
            size = self.places.item(batch + 1) - self.places.item(batch)
            yield self.rows[first : first + size].copy()


@final
class ByLength(Ordering):
    """A ``batch_sampler`` that puts rows of similar length together, so that little is padding.

    ``lengths`` has one length for each row of the source. A batch has at most ``batch_size`` rows,
    and at most ``max_tokens`` cells when padded to its longest row: give either or both. With
    ``shuffle``, the loader's seed and epoch decide the members and the order of the batches;
    without, the longest rows come first. Every epoch has the same number of batches.

    It also serves other libraries' loaders, where each pass is a new epoch of seed 0.

    To vary the batches, rows are sorted as if each were up to 10% longer, at random. With
    ``max_tokens`` that is 5%, and batches leave that room. ``max_tokens`` also gives the ranks more
    even work. Each rank sorts all lengths at the start of an epoch, and holds 16 bytes a row.

    >>> import batchkit as bk
    >>> rows = [[1], [1, 2, 3], [1], [1, 2, 3]]
    >>> sampler = bk.ByLength(map(len, rows), batch_size=2, shuffle=False)
    >>> [batch.shape for batch in bk.Loader(rows, batch_sampler=sampler)]
    [(2, 3), (2, 1)]
    """

    def __init__(
        self,
        lengths: Iterable[int],
        *,
        batch_size: int | None = None,
        max_tokens: int | None = None,
        shuffle: bool = True,
    ) -> None:
        if batch_size is None and max_tokens is None:
            raise ValueError("ByLength needs a limit: pass batch_size=, max_tokens= or both.")
        self._shuffle = true_or_false("shuffle", shuffle)
        rows, cells = (
            None if value is None else whole_number(name, value, 1)
            for name, value in (("batch_size", batch_size), ("max_tokens", max_tokens))
        )
        given = as_lengths(lengths)
        if len(given) >> int(_ROW_BITS):
            raise ValueError(f"ByLength takes fewer than 2**32 rows, not {len(given)}.")
        if cells is not None and len(over := np.flatnonzero(given > cells)):
            raise ValueError(
                f"{name_long_rows(given, over, f'max_tokens={cells}')}.\nRaise max_tokens to "
                f"{given.max()}, shorten such rows, or leave them out with bk.sources.Subset."
            )
        self._jitter = np.float32(_JITTER if cells is None else _JITTER_IN_BUDGET)
        self._settings = f"batch_size={rows}, max_tokens={cells}, shuffle={self._shuffle}"
        self._checksum = checksum(given)
        self._lengths = np.maximum(given, 1, out=given)  # Even an empty row takes a place.
        self._edges = self._cut(rows or len(given), cells)
        self.epoch = self._passes = 0

    def __init_subclass__(cls) -> None:
        # A loader asks ByLength for its plan, not for __iter__: a subclass would get no seed.
        raise TypeError(
            "ByLength cannot be subclassed.\nTo make one, write a function; to change its batches, "
            "write a batch sampler that holds one."
        )

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass."""
        self.epoch, self._passes = whole_number("epoch", epoch), 0

    def __len__(self) -> int:
        return len(self._edges) - 1

    def __iter__(self) -> Iterator[list[int]]:
        # A generator, so that an iterator which is thrown away unread uses up no epoch.
        epoch = self.epoch + self._passes
        self._passes += 1
        for batch in self._plan(0, epoch).batches(0):
            yield batch.tolist()

    def __repr__(self) -> str:
        return f"ByLength(rows={len(self._lengths)}, {self._settings})"

    def _order(self, seed: int, source: Any) -> Order:
        return LengthOrder(seed, self, source)

    def _cut(self, most_rows: int, cells: int | None) -> Array:
        """Where to cut the rows, longest first, so that the batches fit in every epoch."""
        count = len(self._lengths)
        most_rows = max(min(most_rows, count), 1)
        if cells is None or not count:
            return np.append(np.arange(0, count, most_rows), count)
        lengths, counts = np.unique(self._lengths, return_counts=True)
        if self._shuffle:
            # The longest that can come to each place: no key is below its row's length, and the
            # n-th key is at most the n-th length with all the jitter.
            keys = lengths.astype(np.float32)
            lengths = lengths[
                np.searchsorted(keys, keys * (np.float32(1) + self._jitter), "right") - 1
            ]
        sizes = np.minimum(min(cells, 2**62) // lengths, most_rows)[::-1]
        ends = np.cumsum(counts[::-1])
        changes = np.append(sizes[1:] != sizes[:-1], True)
        starts, start = [], 0
        for size, end in zip(sizes[changes].tolist(), ends[changes].tolist()):
            starts.append(np.arange(start, end, size))
            start += size * len(starts[-1])
        return np.append(np.concatenate(starts), count)

    def _plan(self, seed: int, epoch: int) -> _Epoch:
        if not self._shuffle:
            return _Epoch(np.argsort(-self._lengths, kind="stable"), self._edges[:-1], self._edges)
        turns = Permutation(len(self), seed, epoch, "batches")(np.arange(len(self)))
        places = np.append(0, np.cumsum(np.diff(self._edges)[turns]))
        return _Epoch(self._jittered(seed, epoch), self._edges[turns], places)

    def _jittered(self, seed: int, epoch: int) -> Array:
        """The rows by falling length, roughly."""
        count = len(self._lengths)
        # Unlike a Generator's methods, the raw bits are the same in every version of numpy.
        bits = np.random.PCG64(derive_key(seed, epoch, "lengths")).random_raw(count)
        bits >>= np.uint64(40)
        keys = bits.astype(np.float32)
        keys *= self._jitter * np.float32(2**-24)
        keys += np.float32(1)
        keys *= self._lengths.astype(np.float32)
        # Positive floats sort as their bits do. With the row below them, no two keys are equal,
        # so the quickest sort, which is not stable, gives one order everywhere.
        bits[:] = keys.view(np.uint32)
        bits <<= _ROW_BITS
        bits |= np.arange(count, dtype=np.uint32)
        bits.sort()
        bits &= np.uint64(2**32 - 1)
        rows: Array = bits.view(np.int64)[::-1]
        return rows


class LengthOrder(Order):
    """A ``ByLength`` under a loader's seed. A position counts rows, and lies between batches."""

    of_batches = True

    def __init__(self, seed: int, sampler: ByLength, source: Any) -> None:
        super().__init__(seed, sampler._shuffle)
        self.inner = sampler
        self.name = f"ByLength({sampler._settings}, lengths={sampler._checksum:08x})"
        self._rows = len(sampler._lengths)
        self._kept: tuple[int, _Epoch] | None = None
        if reader_of(source).rotates:
            raise ValueError(
                "ByLength cannot be used with a Mix that has a length, whose rows change with the "
                "epoch.\nLeave the Mix's length out."
            )
        self._check(len(source))

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_kept": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        pass_epoch(self.inner, self.inner.epoch)  # Or the copy's would be taken for a user's.

    def count(self, length: int) -> int:
        self._check(length)
        return len(self.inner)

    def left(self, length: int, epoch: int, start: int) -> int:
        return self.count(length) - self._batch_at(epoch, start)

    def after(self, start: int, items: int, epoch: int | None) -> int:
        if not items or not self._rows:
            return start
        if epoch is not None:
            batch = min(self._batch_at(epoch, start) + items, len(self.inner))
            return self._place_of(epoch, batch)
        cycle, start = divmod(start, self._rows)
        more, batch = divmod(self._batch_at(cycle, start) + items, len(self.inner))
        return (cycle + more) * self._rows + self._place_of(cycle + more, batch)

    def runs(self, length: int, epoch: int, start: int, *, again: bool = False) -> Iterator[Array]:
        self._check(length)
        pass_epoch(self.inner, epoch)
        return self._plan(epoch).batches(self._batch_at(epoch, start))

    def _plan(self, epoch: int) -> _Epoch:
        epoch *= self._shuffle
        kept = self._kept
        if kept is None or kept[0] != epoch:
            kept = self._kept = epoch, self.inner._plan(self._seed, epoch)
        return kept[1]

    def _place_of(self, epoch: int, batch: int) -> int:
        return int(self._plan(epoch).places[batch]) if batch else 0

    def _batch_at(self, epoch: int, place: int) -> int:
        if not place:
            return 0
        places = self._plan(epoch).places
        batch = int(np.searchsorted(places, place))
        if batch == len(places) or places[batch] != place:
            raise StateError(
                f"no batch of ByLength starts at the state's position, {place} rows into epoch "
                f"{epoch}.\nPass what loader.state_dict() gave, unchanged."
            )
        return batch

    def _check(self, length: int) -> None:
        if length != self._rows:
            raise SourceError(
                f"ByLength has {self._rows} lengths, but the source has {length} rows.\n"
                "Give it one length for each row, in the source's order."
            )


def as_lengths(lengths: Any) -> Array:
    """A user's ``lengths`` as a new int64 array."""
    array = as_numpy(lengths, "lengths")
    if array is None:
        if isinstance(lengths, (str, bytes, Mapping, Set)) or not isinstance(lengths, Iterable):
            raise _not_lengths(f"a {name_type(type(lengths))}")
        given: Any = lengths if hasattr(lengths, "__array__") else list(lengths)
        if type(given) is list and given and isinstance(given[0], (str, list, tuple, Mapping)):
            raise _not_lengths(f"items such as {given[0]!r:.60}")
        try:
            array = np.asarray(given)
        except ValueError:
            raise _not_lengths("sequences") from None
    if array.ndim != 1:
        raise _not_lengths(f"an array of shape {array.shape}")
    if array.dtype.kind == "O":
        wrong = np.array(
            [not isinstance(v, (int, np.integer)) or not 0 <= v < 2**62 for v in array]
        )
    elif array.dtype.kind in "iuf":
        wrong = ~((array >= 0) & (array < np.float64(2**62)))
        if array.dtype.kind == "f":
            wrong |= array != np.floor(array)
    else:
        raise _not_lengths(f"{array.dtype} values")
    if wrong.any():
        row = int(wrong.argmax())
        raise ValueError(
            f"row {row} has the length {array[row]!s:.60}.\nA length is a whole number, 0 or more, "
            "of tokens, frames or other steps."
        )
    return array.astype(np.int64)


def _not_lengths(what: str) -> TypeError:
    return TypeError(
        f"lengths must hold one number for each row, not {what}.\n"
        "Pass something like [len(row['ids']) for row in rows]."
    )


def checksum(lengths: Array) -> int:
    return zlib.crc32(lengths.astype("<i8", copy=False).data)


def name_long_rows(lengths: Array, rows: Array, limit: str) -> str:
    others = f" ({len(rows)} rows are too long in all)" if len(rows) > 1 else ""
    return f"row {rows[0]} has length {lengths[rows[0]]}, more than {limit}{others}"
