"""Drawing windows by series, so that a short series is seen as often as a long one."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from batchkit._core._errors import SourceError
from batchkit._core._offsets import first_rows, ranges
from batchkit._core._tensors import Array
from batchkit._order._orders import Order, Ordering
from batchkit._random._mixing import hashed
from batchkit._random._rng import derive_key
from batchkit.sources._identity._survey import digest

from ._ids import name_series

_RUN = 8192
_U = np.uint64


class BySeries(Ordering):
    """What ``Windows.sampler`` gives. Pass it to a loader as its ``sampler``."""

    def __init__(self, ids: Sequence[Any], counts: Array, count: int, weights: Any) -> None:
        self._count, self._counts, self._firsts = count, counts, first_rows(counts)
        shares = (counts > 0) * (1.0 if weights is None else _weights(ids, weights))
        if not shares.any():
            raise ValueError("weights is 0 for every series that has a window.")
        self._bounds = np.cumsum(shares / shares.max())
        self._bounds /= self._bounds[-1]

    def __len__(self) -> int:
        return self._count

    def __repr__(self) -> str:
        return f"Windows.sampler({self._count})"

    def _order(self, seed: int, source: Any) -> Order:
        if len(source) != self._counts.sum():
            raise SourceError(
                f"the sampler draws from {self._counts.sum():,} windows, but the source has "
                f"{len(source):,} rows.\nGive the loader the Windows that made the sampler."
            )
        return _Draws(seed, self)


class _Draws(Order):
    """Each position has draws of its own. Saved states rely on them, so they never change."""

    def __init__(self, seed: int, sampler: BySeries) -> None:
        super().__init__(seed, shuffle=True)
        self._sampler = sampler
        self.name = f"{len(sampler)} windows by series, weights {digest(sampler._bounds)}"

    def rows(self, length: int) -> int:
        return len(self._sampler)

    def runs(self, length: int, epoch: int, start: int, *, again: bool = False) -> Iterator[Array]:
        sampler = self._sampler
        keys = [_U(derive_key(self._seed, epoch, "by series", part) >> 64) for part in range(2)]
        for first in range(start, len(sampler), _RUN):
            positions = np.arange(first, min(first + _RUN, len(sampler)), dtype=_U)
            series, window = (_bits(positions, key) for key in keys)
            items = sampler._bounds.searchsorted((series >> _U(11)) * 2.0**-53, "right")
            yield sampler._firsts[items] + (window >> _U(1)).view(np.int64) % sampler._counts[items]

    def sightings(self, length: int, epoch: int, rows: Array, within: range) -> tuple[Array, Array]:
        """Draws cannot be worked backwards, so they are made again."""
        order = rows.argsort()
        ranked, which, places = rows[order], [order[:0]], [order[:0]]
        for first, run in zip(within[::_RUN], self.runs(length, epoch, within.start)):
            run = run[: within.stop - first]
            low = ranked.searchsorted(run)
            counts = ranked.searchsorted(run, "right") - low
            which.append(order[ranges(low, counts)])
            places.append(np.arange(first, first + len(run)).repeat(counts))
        return np.concatenate(which), np.concatenate(places)


def _bits(positions: Array, key: np.uint64) -> Array:
    """SplitMix64, which can be read at any position."""
    return hashed(positions * _U(0x9E3779B97F4A7C15) + key)


def _weights(ids: Sequence[Any], given: Any) -> Array:
    # A pandas Series is read by its index, since its order need not be that of the series.
    if isinstance(given, Mapping) or hasattr(given, "keys"):
        given = dict(given.items())
        for item_id in (item_id for item_id in ids if item_id not in given):
            raise ValueError(
                f"weights has none for {name_series(item_id)}.\n"
                "Give a weight for every item id, or a list in the order of item_ids."
            )
        given = [given[item_id] for item_id in ids]
    weights: Array = np.asarray(given)
    if weights.shape != (len(ids),) or weights.dtype.kind not in "biuf":
        raise ValueError(
            f"weights must have a number for each of the {len(ids):,} series, not {given!r:.80}."
        )
    if (bad := ~np.isfinite(weights) | (weights < 0)).any():
        item = int(bad.argmax())
        raise ValueError(
            f"the weight of {name_series(ids[item])} is {weights[item]}.\n"
            "Give finite weights that are not negative."
        )
    return weights.astype(np.float64)
