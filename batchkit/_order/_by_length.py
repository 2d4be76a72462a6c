"""Batches of rows of similar length."""

from __future__ import annotations

import itertools
import math
import numbers
import zlib
from collections.abc import Iterable, Iterator, Mapping, Set
from typing import Any, final

import numpy as np

from batchkit._core._checks import true_or_false, whole_number
from batchkit._core._errors import SourceError, StateError, name_type
from batchkit._core._tensors import Array, as_numpy
from batchkit.sources._epochs import pass_epoch
from batchkit.sources._mix._mix import Mix
from batchkit.sources._reader import family, reader_of

from ._by_file import ByFile, _ByFileOrder
from ._length_by_file import FilePlanner
from ._length_plans import ROW_BITS, Epoch, Limits, Planner
from ._orders import Order
from ._seating import is_fetched, seats, table_of
from ._shard import Shard
from ._shares import Share, shares_of_batches, steps_of_batches


@final
class ByLength:
    """A ``batch_sampler`` that puts rows of similar length together, so that little is padding.

    ``lengths`` has one length for each row of the source, such as its tokens or seconds. A batch
    has at most ``batch_size`` rows, and its rows times its longest are at most ``max_tokens``: give
    either or both. With ``shuffle``, the loader's seed and epoch decide the members and the order
    of the batches; without, the longest rows come first. Every epoch has the same number of them.

    Runs of ``together`` batches have like lengths. Pass the number of ranks, so that they finish a
    step together. With the loader's ``shuffle=bk.ByFile()``, rows are grouped within open pieces.

    It also serves other libraries' loaders, where each pass is a new epoch of seed 0.

    To vary the batches, rows are sorted as if each were up to 10% longer, at random. With
    ``max_tokens`` that is 5%, and batches leave that room. Each rank sorts all lengths at the start
    of an epoch, and holds 16 bytes a row.

    >>> import batchkit as bk
    >>> rows = [[1], [1, 2, 3], [1], [1, 2, 3]]
    >>> sampler = bk.ByLength(map(len, rows), batch_size=2, shuffle=False)
    >>> [batch.shape for batch in bk.Loader(rows, batch_sampler=sampler)]
    [(2, 3), (2, 1)]
    """

    def __init__(
        self,
        lengths: Iterable[float],
        *,
        batch_size: int | None = None,
        max_tokens: float | None = None,
        shuffle: bool = True,
        together: int = 1,
    ) -> None:
        if batch_size is None and max_tokens is None:
            raise ValueError("ByLength needs a limit: pass batch_size=, max_tokens= or both.")
        shuffle, together = true_or_false("shuffle", shuffle), whole_number("together", together, 1)
        rows = None if batch_size is None else whole_number("batch_size", batch_size, 1)
        budget = None if max_tokens is None else _as_budget(max_tokens)
        given = as_lengths(lengths, whole=False)
        if len(given) >> int(ROW_BITS):
            raise ValueError(f"ByLength takes fewer than 2**32 rows, not {len(given)}.")
        if budget is not None and len(over := np.flatnonzero(given > budget)):
            raise ValueError(
                f"{name_long_rows(given, over, f'max_tokens={budget}')}.\nRaise max_tokens to "
                f"{given.max()}, shorten such rows, or leave them out with bk.sources.Subset."
            )
        self._settings = f"batch_size={rows}, max_tokens={budget}, shuffle={shuffle}"
        self._settings += f", together={together}" * (together > 1)
        self._checksum = checksum(given)
        if budget is not None and budget < 1:
            given = given.astype(np.float64, copy=False)
        # Even an empty row takes a place.
        least = given[given > 0].min(initial=min(budget or 1, 1)) if given.dtype.kind == "f" else 1
        np.maximum(given, least, out=given)
        self._planner = Planner(Limits(given, rows, budget, shuffle, min(together, 2**32)))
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
        return self._planner.count

    def __iter__(self) -> Iterator[list[int]]:
        # A generator, so that an iterator which is thrown away unread uses up no epoch.
        epoch = self.epoch + self._passes
        self._passes += 1
        for batch in self._planner.plan(0, epoch).batches(0):
            yield batch.tolist()

    def __repr__(self) -> str:
        return f"ByLength(rows={self._planner.rows}, {self._settings})"


def length_order(
    sampler: ByLength, seed: int, source: Any, shuffle: bool | ByFile, *, drop_last: bool
) -> Order:
    limits = sampler._planner.limits
    if reader_of(source).rotates:
        raise ValueError(
            "ByLength cannot be used with a Mix whose rows change with the epoch.\n"
            "Leave out the Mix's length, shuffle and then."
        )
    _check(len(limits.lengths), len(source))
    planner = Planner(limits, drop_last=True) if drop_last else sampler._planner
    if isinstance(shuffle, ByFile):
        if not limits.shuffle:
            raise ValueError(
                "ByFile cannot be used with ByLength(shuffle=False), which sorts the rows of all "
                "files.\nLeave one of the two out."
            )
        if any(isinstance(member, Mix) for member in family(source)):
            raise ValueError(
                "ByLength with ByFile cannot be used with a Mix, whose pattern it could not keep.\n"
                "Join the sources with bk.sources.Concat, which may hold one several times."
            )
        files = _ByFileOrder(shuffle, seed, source)
        pieces = reader_of(source).piece_map()
        # A piece of one row is read once in any order.
        if pieces and planner.rows and pieces.counts.max() > 1:
            shape = shuffle.at_once, shuffle.lanes
            by_file = FilePlanner(limits, pieces, *shape, drop_last=drop_last)
            return _LaneOrder(seed, sampler, by_file, files, fetched=is_fetched(source))
    return LengthOrder(seed, sampler, planner)


class LengthOrder(Order):
    """A ``ByLength`` under a loader's seed. A position counts rows, and lies between batches."""

    of_batches = True

    def __init__(self, seed: int, sampler: ByLength, planner: Planner) -> None:
        super().__init__(seed, planner.limits.shuffle)
        self.inner, self._planner, self._rows = sampler, planner, planner.rows
        self.name = f"ByLength({sampler._settings}, lengths={sampler._checksum:08x})"
        self.name += " with drop_last" * planner.only_full
        self._kept: tuple[int, Epoch] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_kept": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        pass_epoch(self.inner, self.inner.epoch)  # Or the copy's would be taken for a user's.

    def rows(self, length: int) -> int:
        return self._rows

    def latest_start(self, length: int, epoch: int, items: int) -> int:
        if items == 1:
            return self._rows - 1
        batch = self._planner.count - items
        return self._place_of(epoch, batch) if batch >= 0 else -1

    def deal(
        self,
        length: int,
        epoch: int | None,
        start: int,
        size: int,
        shard: Shard,
        *,
        drop_last: bool,
        again: bool,
    ) -> Iterator[Share]:
        shares = super().deal(length, epoch, start, size, shard, drop_last=drop_last, again=again)
        if not drop_last or epoch is None:
            return shares
        return itertools.islice(shares, self.left(length, epoch, start) // shard.world_size)

    def count(self, length: int) -> int:
        _check(len(self._planner.limits.lengths), length)
        return self._planner.count

    def left(self, length: int, epoch: int, start: int) -> int:
        return self.count(length) - self._batch_at(epoch, start)

    def after(self, start: int, items: int, epoch: int | None) -> int:
        if not items or not self._rows:
            return start
        if epoch is not None:
            batch = min(self._batch_at(epoch, start) + items, self._planner.count)
            return self._place_of(epoch, batch)
        cycle, start = divmod(start, self._rows)
        more, batch = divmod(self._batch_at(cycle, start) + items, self._planner.count)
        return (cycle + more) * self._rows + self._place_of(cycle + more, batch)

    def runs(self, length: int, epoch: int, start: int, *, again: bool = False) -> Iterator[Array]:
        _check(len(self._planner.limits.lengths), length)
        pass_epoch(self.inner, epoch)
        return self._plan(epoch).batches(self._batch_at(epoch, start))

    def places(self, length: int, epoch: int, rows: Array) -> Array:
        plan, every = self._plan(epoch), np.arange(self._rows)
        places = np.full(length, -1, np.int64)
        shifts = np.repeat(plan.firsts - plan.places[:-1], np.diff(plan.places))
        places[plan.rows[every + shifts]] = every
        found: Array = places[rows]
        return found

    def items_before(self, places: Array, epoch: int | None) -> Array:
        laps = places // max(self._rows, 1) if epoch is None else np.zeros_like(places)
        places, items = places - laps * self._rows, laps * self._planner.count
        for lap in np.unique(laps[places > 0]).tolist():
            edges, own = self._plan(lap if epoch is None else epoch).places, laps == lap
            items[own] += edges.searchsorted(places[own], "right") - 1
        before: Array = items
        return before

    def _plan(self, epoch: int) -> Epoch:
        epoch *= self._shuffle
        kept = self._kept
        if kept is None or kept[0] != epoch:
            kept = self._kept = epoch, self._planner.plan(self._seed, epoch)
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


class _LaneOrder(LengthOrder):
    """Under ``ByFile``. Ranks take a step's batches by lane, as they would take its rows."""

    _planner: FilePlanner

    def __init__(
        self,
        seed: int,
        sampler: ByLength,
        planner: FilePlanner,
        files: _ByFileOrder,
        *,
        fetched: bool,
    ) -> None:
        super().__init__(seed, sampler, planner)
        self._files, self._fetched = files, fetched
        self.name += f" in {files._plain}"

    def agreed(self, shard: Shard) -> dict[str, Any]:
        return {"storage": self._fetched, "machine": self._has_one_table(shard)}

    def _has_one_table(self, shard: Shard) -> bool:
        return len(table_of(shard, fetched=self._fetched)) == shard.world_size

    def check(self, shard: Shard, size: int) -> None:
        self._files.check_lanes(shard, 1, self._planner.at_once, self._planner.lanes)

    def _takers(self, batch: int, start: int, count: int, shard: Shard) -> list[int]:
        """Which of a step's ``count`` batches each rank takes. The first is number ``batch``."""
        # Every rank must know the sizes of all, so no machine mixes unless it is the only one.
        if self._has_one_table(shard):
            turns: list[int] = seats(np.array([start]), range(count), range(count))[0].tolist()
            return turns
        planner = self._planner
        return sorted(range(count), key=lambda at: (batch + at) % planner.count % planner.lanes)

    def deal(
        self,
        length: int,
        epoch: int | None,
        start: int,
        size: int,
        shard: Shard,
        *,
        drop_last: bool,
        again: bool,
    ) -> Iterator[Share]:
        if shard.world_size == 1 or not self._rows:
            yield from super().deal(
                length, epoch, start, size, shard, drop_last=drop_last, again=again
            )
            return
        world = shard.world_size
        if epoch is None:
            runs, batch = self.cycled(length, start), self._batch_at(*divmod(start, self._rows))
        else:
            runs = self.runs(length, epoch, start)
        for step in steps_of_batches(runs, world, borrows=self.borrows(epoch, shard)):
            if drop_last and len(step) < world:
                return
            if epoch is not None:  # The step before may have split its batches.
                batch = self._batch_at(epoch, start)
            takers = self._takers(batch, start, len(step), shard)
            next(self._noted(iter([[step[at] for at in takers]]), epoch, start, world))
            own = takers[shard.rank] if shard.rank < len(step) else shard.rank
            yield from shares_of_batches([step], start, Shard(own, world, shard.even))
            start, batch = start + sum(map(len, step)), batch + world


def _check(lengths: int, rows: int) -> None:
    if lengths != rows:
        raise SourceError(
            f"ByLength has {lengths} lengths, but the source has {rows} rows.\n"
            "Give it one length for each row, in the source's order."
        )


def _as_budget(value: Any) -> float:
    if not isinstance(value, numbers.Real) or isinstance(value, numbers.Integral):
        return whole_number("max_tokens", value, 1)
    if not 0 < (budget := float(value)) < math.inf:
        raise ValueError(f"max_tokens must be finite and above 0, not {value!r}.")
    return int(budget) if budget.is_integer() else budget


def as_lengths(lengths: Any, *, whole: bool = True) -> Array:
    """A user's ``lengths`` as a new int64 array, or unless they must be ``whole``, as float64."""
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
        kinds: Any = numbers.Integral if whole else numbers.Real
        wrong = np.array([not isinstance(v, kinds) or not 0 <= v < 2**62 for v in array], bool)
    elif array.dtype.kind in "iuf":
        wrong = ~((array >= 0) & (array < np.float64(2**62)))
        if array.dtype.kind == "f" and whole:
            wrong |= array != np.floor(array)
    else:
        raise _not_lengths(f"{array.dtype} values")
    if wrong.any():
        row = int(wrong.argmax())
        raise ValueError(
            f"row {row} has the length {array[row]!s:.60}.\nA length is a {'whole ' * whole}"
            "number, 0 or more, of tokens, frames or other steps."
        )
    counts = array.astype(np.int64)
    return counts if array.dtype.kind in "iu" or (counts == array).all() else array.astype(float)


def _not_lengths(what: str) -> TypeError:
    return TypeError(
        f"lengths must hold one number for each row, not {what}.\n"
        "Pass something like [len(row['ids']) for row in rows]."
    )


def checksum(lengths: Array) -> int:
    return zlib.crc32(lengths.astype(f"<{lengths.dtype.kind}8", copy=False).data)


def name_long_rows(lengths: Array, rows: Array, limit: str) -> str:
    others = f" ({len(rows)} rows are too long in all)" if len(rows) > 1 else ""
    return f"row {rows[0]} has length {lengths[rows[0]]}, more than {limit}{others}"
