"""The fields of a window, and the tables that each is cut from."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from batchkit._core._dtypes import DType
from batchkit._core._errors import SourceError
from batchkit._core._tensors import Array
from batchkit._memory._arena import SCRATCH, Arena

from . import _cut, _scaling
from ._calendar import time_tracks
from ._cut import StoredTrack, Track
from ._ids import name_series
from ._layout import Layout
from ._packed import KNOWN_AHEAD, PAST_ONLY, Packed

_INT64 = np.dtype(np.int64)


@dataclass(frozen=True)
class StaticField:
    """``table`` has a row for each series, or else a single row that serves them all."""

    table: Array

    def gather(self, items: Array, points: Array, arena: Arena) -> Array:
        out = arena.empty((len(items), self.table.shape[1]), self.table.dtype)
        return self.table.take(items, 0, out, "clip")


class Field:
    """``steps`` steps of some tracks, side by side, that begin ``offset`` steps after the split.

    Only the last track may be a stored one. With ``flat``, a step is one value and has no axis.
    """

    def __init__(
        self,
        tracks: Sequence[Track | StoredTrack],
        dtype: DType,
        offset: int,
        steps: int,
        flat: bool = False,
    ) -> None:
        self.dtype, self.steps, self._offset = dtype, steps, offset
        self._stored = stored = tracks[-1] if isinstance(tracks[-1], StoredTrack) else None
        self._tracks = tuple(track for track in tracks if isinstance(track, Track))
        self.width = sum(track.table.shape[1] for track in self._tracks)
        if stored:
            self.width += stored.width
        if stored and self._tracks:
            # The kernel fills whole steps, so an empty track keeps the stored one's columns free.
            none = np.zeros(len(stored.places), _INT64)
            self._tracks += (Track(np.empty((0, stored.width), dtype), none, none),)
        self._shape = (steps,) if flat else (steps, self.width)

    def gather(self, items: Array, points: Array, arena: Arena) -> Array:
        out = arena.empty((len(items), *self._shape), self.dtype)
        steps = out if out.ndim == 3 else out[..., None]
        if self._tracks:
            _cut.cut(self._tracks, items, points, self._offset, steps)
        if self._stored:
            self._stored.fill(items, points, self._offset, steps)
        return out


class Fields(Collection[str]):
    """The names of a window's fields, and the means to cut them."""

    def __init__(self, packed: Packed, layout: Layout) -> None:
        held_out = layout.held_out(packed)
        _check_features_reach(packed, layout, held_out)
        self._layout, self._dtype, self._target_shape = layout, packed.dtype, packed.target_shape
        tracks = {name: packed.track(name, held_out) for name in ("target", "observed_values")}
        self._first: dict[str, Field | StaticField] = {**_static_fields(packed)}
        for name, track in tracks.items():
            self._first |= _both_sides(name, [track], packed.dtype, layout, not packed.target_shape)
        self._features = _features_over_time(packed, layout)
        self._names = [*self._first, *self._features]
        if layout.lags:
            # Any lag beyond the longest series reads only padding.
            lags = np.array([min(lag, int(packed.lengths.max())) for lag in layout.lags], _INT64)
            furthest, nearest = int(lags.max()), int(lags.min())
            self._lag_starts = furthest - lags
            span = -layout.past - furthest, layout.past + furthest - nearest
            self._history = {name: Field([tracks[name]], packed.dtype, *span) for name in tracks}
            self._names.append("past_lags")
        if layout.scale:
            self._names += ["loc", "scale"]

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def cut(
        self, items: Array, points: Array, arena: Arena, without: Collection[str] = ()
    ) -> dict[str, Array]:
        batch = {}
        for name, field in self._first.items():
            if name not in without:
                batch[name] = field.gather(items, points, arena)
        # The targets are scaled now, before the features push them out of the processor's cache.
        scales = self._scale(batch, items, points, arena, without) if self._layout.scale else {}
        for name, field in self._features.items():
            if name not in without:
                batch[name] = field.gather(items, points, arena)
        if self._layout.lags and "past_lags" not in without:
            batch["past_lags"] = self._lags(scales, items, points, arena)
        for name, values in scales.items():
            if name not in without:
                batch[name] = values
        return batch

    def _scale(
        self,
        batch: dict[str, Array],
        items: Array,
        points: Array,
        arena: Arena,
        without: Collection[str],
    ) -> dict[str, Array]:
        """Scale the targets in ``batch``. Returns the fields ``loc`` and ``scale``."""

        def steps(name: str) -> Array:
            values = batch.get(name)
            if values is None:
                values = self._first[name].gather(items, points, SCRATCH)
            return self._by_dimension(values)

        shape = len(items), *self._target_shape
        loc = (SCRATCH if "loc" in without else arena).empty(shape, self._dtype)
        scale = (SCRATCH if "scale" in without else arena).empty(shape, self._dtype)
        past = steps("past_target"), steps("past_observed_values")
        both = self._by_dimension(loc), self._by_dimension(scale)
        _scaling.measure(*past, self._layout.scale == "standard", *both)
        if "past_target" in batch:
            _scaling.rescale(*past, *both)
        if "future_target" in batch:
            _scaling.rescale(steps("future_target"), steps("future_observed_values"), *both)
        return {"loc": loc, "scale": scale}

    def _lags(self, scales: dict[str, Array], items: Array, points: Array, arena: Arena) -> Array:
        history = self._history["target"].gather(items, points, SCRATCH)
        if scales:
            observed = self._history["observed_values"].gather(items, points, SCRATCH)
            _scaling.rescale(history, observed, *map(self._by_dimension, scales.values()))
        shape = len(items), self._layout.past, len(self._lag_starts)
        lags = arena.empty((*shape, *self._target_shape), self._dtype)
        _scaling.lag(history, self._lag_starts, self._by_dimension(lags))
        return lags

    def _by_dimension(self, values: Array) -> Array:
        """A view with a last axis for the target's dimensions, even if there is only one."""
        return values if self._target_shape else values[..., None]


def _static_fields(packed: Packed) -> dict[str, StaticField]:
    # A model such as DeepAR takes both, whether or not the data has them.
    return {
        name: StaticField(packed.tables.get(name, np.zeros((1, 1), dtype)))
        for name, dtype in {"feat_static_cat": _INT64, "feat_static_real": packed.dtype}.items()
    }


def _both_sides(
    name: str,
    tracks: Sequence[Track | StoredTrack],
    dtype: DType,
    layout: Layout,
    flat: bool = False,
) -> dict[str, Field]:
    return {
        f"past_{name}": Field(tracks, dtype, -layout.past, layout.past, flat),
        f"future_{name}": Field(tracks, dtype, layout.lead_time, layout.future, flat),
    }


def _features_over_time(packed: Packed, layout: Layout) -> dict[str, Field]:
    past, count = layout.past, len(packed.ids)
    fields: dict[str, Field] = {}
    spans = packed.lengths + layout.reach if layout.mode == "predict" else packed.lengths
    times: list[Track | StoredTrack] = [*time_tracks(packed, layout.time_features, spans)]
    if packed.has("feat_dynamic_real"):
        times.append(packed.track("feat_dynamic_real"))
    if times:
        fields |= _both_sides("time_feat", times, packed.dtype, layout)
    if packed.has(name := "feat_dynamic_cat"):
        fields |= _both_sides(name, [packed.track(name)], _INT64, layout)
    if packed.has(PAST_ONLY):
        fields[PAST_ONLY] = Field([packed.track(PAST_ONLY)], packed.dtype, -past, past)
    # This track has `past` ones, and is read from the split on. So a split that has `k` steps
    # before it gets `past - k` ones, which is the number of padded steps.
    ones = np.ones((past, 1), packed.dtype)
    padding = Track(ones, np.zeros(count, _INT64), np.full(count, past, _INT64))
    fields["past_is_pad"] = Field([padding], packed.dtype, 0, past, flat=True)
    return fields


def _check_features_reach(packed: Packed, layout: Layout, held_out: int | Array) -> None:
    name = next(filter(packed.has, KNOWN_AHEAD), None)
    predicts = layout.mode == "predict"
    needed = layout.reach - (int(np.min(held_out)) if predicts else 0)
    # A few steps too many serve no forecast, so they more likely mean a shifted feature.
    if name is not None and packed.ahead < needed and (predicts or packed.ahead):
        item = int(np.argmin(held_out))
        length = int(packed.lengths[item])
        raise SourceError(
            f"{name_series(packed.ids[item])} has {length} points and {length + packed.ahead} "
            f"steps of {name}, but a forecast from its end needs {length + needed}.\nGive the "
            "features those future steps (in a DataFrame, with future_length)"
            + ("." if predicts else ", or none beyond the target.")
        )
