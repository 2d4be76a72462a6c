"""``ByFile``: a shuffle that reads a few pieces of files at a time.

Saved loader states count positions in this order, so it must never change.
"""

from __future__ import annotations

import functools
import itertools
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, final

import numpy as np

from batchkit._core._checks import whole_number
from batchkit._core._errors import SourceError, log
from batchkit._core._tensors import Array
from batchkit.sources._mix._mixture import mixture_of
from batchkit.sources._piece_map import PieceMap
from batchkit.sources._reader import family, reader_of

from ._cache_needs import refuse_small_cache
from ._file_shuffle import Shuffle, lanes_in_mix, mixed_sources, shuffle_of, shuffle_of_mix
from ._orders import Order, Ordering, empty_cycle
from ._seating import is_fetched, seats, seen_from, share_of, table_of
from ._shard import Shard, ranks_on_machine
from ._shares import Share, cut

_MOST_LANES = 1 << 16
_STEPS_TRIED = 32  # The steps by which the lanes that a machine reads are counted.
# Steps are worked out together, up to this many rows of one rank and of all ranks.
_OWN_ROWS = 8192
_ALL_ROWS = 1 << 18
_MIXED = ", mixed between all ranks"


@final
@dataclass(frozen=True)
class ByFile(Ordering):
    """A ``shuffle`` for files that are remote, compressed or too large for memory.

    It reads about ``at_once`` pieces at a time, where a piece is a Parquet row group, a whole
    compressed file, or 32 MiB of any other. The pieces are permuted and dealt to ``lanes`` lanes.
    Each machine reads its own lanes of remote files, so that a piece is downloaded once an epoch.
    Of local files, every rank reads all lanes. The order does not depend on the number of ranks.

    Each epoch, the permuted pieces are laid end to end and cut into equal lanes, which take turns
    to give a row. Each lane is permuted within about ``at_once / lanes`` pieces. Each global batch
    is then sorted by lane, and the machines get consecutive runs of it. The ranks of one machine
    mix their run between them, unless the loader has a ``Filter``, a ``FlatMap`` or a
    ``shuffle_window``. The cost of a start or a resume grows with the number of pieces, not of
    rows.

    Args:
        at_once: More pieces mix the rows better, and need a larger cache.
        lanes: Best a multiple of the number of machines, and a divisor of the global batch size.

    >>> import pathlib, tempfile
    >>> import batchkit as bk
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     for part in range(4):
    ...         _ = pathlib.Path(folder, f"{part}.jsonl").write_text(f'{{"part": {part}}}\\n' * 50)
    ...     loader = bk.Loader(bk.sources.JsonLines(folder), 50, shuffle=bk.ByFile(1, lanes=1))
    ...     parts = [part for batch in loader for part in batch["part"].tolist()]
    >>> len(parts), len(set(parts[:20])) <= 2
    (200, True)
    """

    at_once: int = 32
    lanes: int = 8

    def __post_init__(self) -> None:
        for name in ("at_once", "lanes"):
            object.__setattr__(self, name, whole_number(name, getattr(self, name), 1))
        if self.lanes > _MOST_LANES:
            raise ValueError(f"lanes must be at most {_MOST_LANES}, not {self.lanes}.")

    def _order(self, seed: int, source: Any) -> Order:
        return _ByFileOrder(self, seed, source)


class _ByFileOrder(Order):
    def __init__(self, choice: ByFile, seed: int, source: Any) -> None:
        super().__init__(seed, True)
        self._choice, self._source = choice, source
        self._parts = list(mixed_sources(source))
        self._lengths: list[int] = []
        self._maps: list[PieceMap | None] = []
        # The pieces of a source that a Mix adds later count with that change.
        is_first = [part.is_first for part in self._parts]
        maps = list(filter(None, itertools.compress(self._piece_maps(), is_first)))
        if not maps:
            raise SourceError(
                f"ByFile shuffles the pieces of files, and the rows of this "
                f"{type(source).__name__} lie in none that it knows of.\nPass shuffle=True. "
                "ByFile is for the sources of files in bk.sources, and for a Source of your own "
                "that defines pieces, also inside Concat, Subset and Mix. Tokens over a Subset "
                "needs its rows in rising order."
            )
        # The same rows in other row groups have another order, which a state must not pass for.
        counts = np.concatenate([own.counts[own.counts > 1] for own in maps]).astype("<i8")
        pieces = f"{zlib.crc32(counts.tobytes()):08x}"
        self._plain = f"ByFile(at_once={choice.at_once}, lanes={choice.lanes}, pieces={pieces})"
        self._fetched = is_fetched(source)
        # Without lanes, any run of a step is well mixed.
        self._has_lanes = choice.lanes > 1 and len(counts) > 0
        self.follow(self._plain + _MIXED)

    def fits(self, name: Any, *, between_steps: bool) -> bool:
        may_mix = between_steps or not self._fetched
        return name == self._plain or (may_mix and name == self._plain + _MIXED)

    def follow(self, name: Any) -> None:
        self._mixed = name != self._plain and self._has_lanes and not self._fetched
        self.name = self._plain + _MIXED * self._mixed

    def agreed(self, shard: Shard) -> dict[str, Any]:
        return {"storage": self._fetched} | seen_from(shard, self._table(shard))

    def _table(self, shard: Shard) -> range:
        # A run from an older state keeps its deal for good, as stored states pin.
        if self.former >= 0 or not self._has_lanes:
            return range(shard.rank, shard.rank + 1)
        return table_of(shard, fetched=not self._mixed)

    def _piece_maps(self) -> list[PieceMap | None]:
        """For the source, or each of a Mix. One that is no file may change its length."""
        lengths = [len(member) for member in family(self._source)]
        if lengths != self._lengths:
            self._maps = [reader_of(part.source).piece_map() for part in self._parts]
            self._lengths = lengths
        return self._maps

    def check(self, shard: Shard, size: int) -> None:
        self.check_lanes(shard, size, self._choice.at_once, self._choice.lanes)

    def check_lanes(self, shard: Shard, size: int, at_once: int, lanes: int) -> None:
        world = shard.world_size
        together = len(shard.machine or ()) or ranks_on_machine()
        machines = -(-world // (together or 1))
        read = itertools.compress(self._piece_maps(), [part.is_read for part in self._parts])
        own_lanes = _most_lanes(lanes, size * world, size * (together or 1))
        refuse_small_cache(list(filter(None, read)), at_once, lanes, own_lanes)
        if machines > lanes and self._fetched:
            log.warning(
                "ByFile has %d lanes for %s, so machines share lanes, and each piece is read by "
                "several of them.\nPass bk.ByFile(at_once=%d, lanes=%d).%s",
                lanes,
                f"{machines} machines" if together else f"{world} ranks",
                max(at_once * machines // lanes, machines),
                machines,
                "" if together else " If ranks share machines, set LOCAL_WORLD_SIZE to say so.",
            )

    def _shuffle_of(self, epoch: int) -> Shuffle:
        source, maps = self._source, self._piece_maps()
        shape = self._choice.at_once, self._choice.lanes
        if mix := mixture_of(source):
            return shuffle_of_mix(mix, maps, *shape, self._seed, epoch)
        assert maps[0] is not None
        return shuffle_of(maps[0], *shape, self._seed, epoch)

    def runs(self, length: int, epoch: int, start: int, *, again: bool = False) -> Iterator[Array]:
        shuffle = self._shuffle_of(epoch)
        for first in range(start, length, _OWN_ROWS):
            yield shuffle(np.arange(first, min(first + _OWN_ROWS, length), dtype=np.int64))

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
        """Only this rank's places of each step are looked up."""
        world, width = shard.world_size, size * shard.world_size
        if epoch is not None:
            shuffle = self._shuffle_of(epoch)
        elif length:
            shuffle = functools.partial(_cycled, functools.lru_cache(2)(self._shuffle_of), length)
        else:
            raise empty_cycle("the source")
        most = max(min(_OWN_ROWS // size, min(_ALL_ROWS, length) // width), 1)
        borrows = self.borrows(epoch, shard)
        whole, short = cut(max(length - start, 0), size, world, borrows=borrows)
        stop = start + whole * width
        while steps := most if epoch is None else min(most, (stop - start) // width):
            places = self._places(epoch, start, steps, width, shard)
            for rows, own in zip(shuffle(places.ravel()).reshape(steps, size), places):
                yield rows, own, start, start + width, False
                start += width
        for count in () if drop_last else short:
            own, end = self._places(epoch, start, 1, count, shard)[0], start + count
            if len(own):
                yield shuffle(own), own, start, end, False
            elif shard.even:
                first = np.array([start], np.int64)
                yield shuffle(first), range(start, start + 1), start, end, True
            start = end

    def places(self, length: int, epoch: int, rows: Array) -> Array:
        return self._shuffle_of(epoch)(rows, backwards=True)

    def ranks_of(
        self, epoch: int | None, places: Array, starts: Array, counts: Array, shard: Shard
    ) -> Array:
        """It is -1 on other machines if their deal depends on their sizes, which are not known."""
        ranks, world = np.full_like(places, -1), shard.world_size
        table, by_start = self._table(shard), starts.argsort()
        is_known = shard.machine is None or table != shard.machine
        machine = None if is_known else table
        shards = [Shard(rank, world, machine=machine) for rank in machine or range(world)]
        for own in np.split(by_start, np.unique(starts[by_start], return_index=True)[1])[1:]:
            start, count = starts.item(own[0]), counts.item(own[0])
            takers = np.full(count, -1)
            for other in shards:
                takers[self._places(epoch, start, 1, count, other)[0] - start] = other.rank
                if (found := takers[places[own] - start]).min() >= 0:
                    break
            ranks[own] = found
        return ranks

    def _places(self, epoch: int | None, start: int, steps: int, width: int, shard: Shard) -> Array:
        """A rank's places in some steps of ``width`` rows, a step a line."""
        ranks, world = self._table(shard), shard.world_size
        own = share_of(width, range(shard.rank, shard.rank + 1), world)
        if len(ranks) == 1 or not own:
            return self._by_lane(epoch, start, steps, width)[:, own.start : own.stop].copy()
        table = share_of(width, ranks, world)
        starts = start + width * np.arange(steps, dtype=np.int64)
        ats = seats(starts, own, table)
        if len(table) == width:
            ats += starts[:, None]
            return ats
        places = np.sort(self._by_lane(epoch, start, steps, width)[:, table.start : table.stop])
        return np.take_along_axis(places, ats, 1)

    def _by_lane(self, epoch: int | None, start: int, steps: int, width: int) -> Array:
        """The places of some steps, a step a line, each sorted by lane."""
        places, lanes = np.arange(start, start + steps * width, dtype=np.int64), self._choice.lanes
        if mix := mixture_of(self._source):
            values = lanes_in_mix(places, mix, epoch, lanes)
        else:
            # numpy sorts 16-bit numbers in linear time.
            values = (places % len(self._source) % lanes).astype(np.uint16)
        by_lane: Array = values.reshape(steps, width).argsort(kind="stable") + places[::width, None]
        return by_lane


def _cycled(shuffle_of: Callable[[int], Shuffle], length: int, places: Array) -> Array:
    cycles, rows = np.divmod(places, length)
    for cycle in np.unique(cycles).tolist():
        own = cycles == cycle
        rows[own] = shuffle_of(cycle)(rows[own])
    shuffled: Array = rows
    return shuffled


def _most_lanes(lanes: int, width: int, taken: int) -> int:
    """The most lanes that any machine reads, if each takes ``taken`` rows of a step's ``width``.

    Unless the lanes divide a step evenly, a machine's run covers other lanes from step to step.
    """
    each, more = divmod(width, lanes)
    starts = np.arange(min(lanes, _STEPS_TRIED))[:, None] * more
    counts = each + ((np.arange(lanes) - starts) % lanes < more)
    ends, machines = counts.cumsum(1), -(-width // taken)
    firsts = np.where(counts, (ends - counts) // taken, machines).min(0)
    lasts = np.where(counts, (ends - 1) // taken, -1).max(0)
    seen = firsts <= lasts
    come, go = (np.bincount(at[seen], minlength=machines + 1) for at in (firsts, lasts + 1))
    return int((come - go).cumsum().max())
