"""Refusing an order for which the cache is too small, since it would fetch pieces over and over."""

from __future__ import annotations

import collections
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from batchkit._core._errors import SourceError, log
from batchkit._core._tensors import Array
from batchkit.sources._combined import Subset
from batchkit.sources._mix._mix import Mix
from batchkit.sources._piece_map import PieceMap
from batchkit.sources._reader import cached_pieces, family, parts_of, reader_of

if TYPE_CHECKING:
    from batchkit._files import Pieces

# The rest of a cache is for the pieces that are fetched ahead, and for indexes.
_LIVE_SHARE = 3 / 4

_Cache = tuple[str, int]  # Its folder and its limit.


def refuse_full_shuffle(source: Any, *, shuffled: bool) -> None:
    """``shuffled`` says that the loader permutes all rows. A ``Mix`` or ``Subset`` may, too."""
    for (_, limit), size in _over_at_random(source, shuffled).items():
        has_mix = any(
            isinstance(member, Mix) and member.__reader__.shuffle for member in family(source)
        )
        why = "A full shuffle" if shuffled or has_mix else "A Subset whose rows are not sorted"
        raise SourceError(
            f"{why} reads from {size} bytes of this source at once, but cache_limit is {limit}, so "
            "its files would be fetched over and over.\nGive the loader shuffle=bk.ByFile()"
            f"{', or the Mix shuffle=False' * (has_mix and not shuffled)}, or raise cache_limit "
            f"to at least {math.ceil(size / _LIVE_SHARE)}."
        )


def warn_of_sampler(source: Any, *, by_length: bool = False) -> None:
    """A sampler's order is not known beforehand, so it cannot be refused."""
    for (_, limit), size in _over_at_random(source, True).items():
        log.warning(
            "This source takes %d bytes in a cache whose cache_limit is %d. If the sampler draws "
            "from all its rows, its files will be fetched over and over.\nGive the loader "
            "shuffle=bk.ByFile() %s the sampler, or raise cache_limit to at least %d.",
            size,
            limit,
            "as well as" if by_length else "in place of",
            math.ceil(size / _LIVE_SHARE),
        )


def _over_at_random(source: Any, shuffled: bool) -> dict[_Cache, int]:
    if not _over((held, held.stored) for held in cached_pieces(source)):
        return {}  # All of it fits, which is much quicker to tell.
    return _over(_read_at_random(source, shuffled))


def _read_at_random(source: Any, shuffled: bool) -> Iterator[tuple[Pieces, Array]]:
    """The bytes of each piece that is wanted again and again during an epoch."""
    if isinstance(source, Mix):
        mix = source.__reader__
        for number, part in enumerate(mix.parts):
            count = mix.counts[number] if len(mix.recipe.phases) == 1 else len(part)
            # An epoch of a Mix with a length may hold only a stretch of a source.
            share = min(count / len(part), 1) if count and not mix.shuffle else mix.is_read(number)
            for held, sizes in _read_at_random(part, shuffled or mix.shuffle):
                yield held, sizes * share
        return
    has_mix = any(isinstance(member, Mix) for member in family(source))
    pieces = None if has_mix else reader_of(source).piece_map()
    if pieces and shuffled:
        # A piece with one row is fetched once in any order.
        yield from _sizes(pieces, pieces.counts > 1)
    elif pieces and isinstance(source, Subset):
        if not pieces.in_turn:
            halves = np.array_split(pieces.piece_of(np.arange(len(source))), 2)
            before, after = (np.bincount(half, minlength=len(pieces.counts)) for half in halves)
            yield from _sizes(pieces, (before > 0) & (after > 0))
    else:
        for part in parts_of(source):
            yield from _read_at_random(part, shuffled)


def refuse_small_cache(maps: Sequence[PieceMap], at_once: int, lanes: int, own_lanes: int) -> None:
    """For ``ByFile``, of which a machine reads ``own_lanes`` in each of the sources of ``maps``.

    The figure depends on neither the rank nor the epoch, so all ranks refuse, and at the start.
    """
    window = -(-at_once // lanes)
    live = own_lanes * (window + 1)  # A window's two ends lie inside pieces.
    # Even with few pieces, there must be room for a lane's next window and two pieces beyond it.
    room = max(1 / _LIVE_SHARE, (live + window + 3) / live)
    needed: dict[_Cache, int] = collections.Counter()
    for pieces in maps:
        by_cache = collections.defaultdict(list)
        for held, sizes in _sizes(pieces, pieces.counts > 0):
            by_cache[_cache_of(held)].append(sizes[sizes > 0])
        for cache, found in by_cache.items():
            if len(sizes := np.sort(np.concatenate(found))):
                likely = (live - 1) * sizes.mean() + sizes[-1]
                needed[cache] += math.ceil(min(likely, sizes[-live:].sum()) * room)
    for cache in _over(pair for pieces in maps for pair in _sizes(pieces, pieces.counts > 0)):
        if needed[cache] > cache[1]:
            raise SourceError(
                f"ByFile(at_once={at_once}, lanes={lanes}) reads up to {live * len(maps)} pieces "
                f"at a time on a machine, but cache_limit is {cache[1]}, so they would be fetched "
                f"over and over.\nRaise cache_limit to at least {needed[cache]}, or lower at_once "
                "and lanes."
            )


def _sizes(pieces: PieceMap, wanted: Array) -> Iterator[tuple[Pieces, Array]]:
    """The bytes that each piece takes in a cache, or 0 for one that is not ``wanted``."""
    for first, held in pieces.stores:
        if held.limit is not None:
            yield held, held.stored * wanted[first : first + len(held)]


def _over(wanted: Iterable[tuple[Pieces, Array]]) -> dict[_Cache, int]:
    """The caches that cannot hold all of this, each with the bytes that are asked of it."""
    distinct: dict[Pieces, Array] = {}
    for held, sizes in wanted:
        distinct[held] = np.maximum(distinct.get(held, 0), sizes)
    totals: dict[_Cache, int] = collections.Counter()
    for held, sizes in distinct.items():
        if held.limit is not None:
            totals[_cache_of(held)] += int(sizes.sum())
    return {cache: total for cache, total in totals.items() if total > cache[1]}


def _cache_of(held: Pieces) -> _Cache:
    assert held.folder is not None and held.limit is not None
    return held.folder, held.limit
