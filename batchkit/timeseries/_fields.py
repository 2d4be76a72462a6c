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
from ._layout import Layout
from ._packed import KNOWN_AHEAD, PAST_ONLY, Packed, name_series

_INT64 = np.dtype(np.int64)


@dataclass(frozen=True)
class Field:
    """The tracks in memory lie side by side, and a stored one after them."""

    tracks: tuple[Track, ...]
    stored: StoredTrack | None
    dtype: DType
    offset: int | None  # From the split to the first step; None for a static field.
    steps: int
    shape: tuple[int, ...]

    @classmethod
    def over_time(
        cls,
        given: Sequence[Track | StoredTrack],
        dtype: DType,
        offset: int,
        steps: int,
        flat: bool = False,
    ) -> Field:
        """With ``flat``, a step is one value and has no axis of its own."""
        tracks = [track for track in given if isinstance(track, Track)]
        stored = given[-1] if isinstance(given[-1], StoredTrack) else None
        width = sum(track.table.shape[1] for track in tracks) + (stored.width if stored else 0)
        if stored and tracks:
            none = np.zeros(len(stored.places), _INT64)
            tracks.append(Track(np.empty((0, stored.width), dtype), none, none))
        return cls(
            tuple(tracks), stored, dtype, offset, steps, (steps,) if flat else (steps, width)
        )

    def gather(self, items: Array, points: Array, arena: Arena) -> Array:
        out = arena.empty((len(items), *self.shape), self.dtype)
        if len(items):
            points = np.zeros_like(points) if self.offset is None else points
            steps = out.reshape(len(items), self.steps, -1)
            if self.tracks:
                _cut.cut(self.tracks, items, points, self.offset or 0, steps)
            if self.stored:
                self.stored.fill(items, points, self.offset or 0, steps[:, :, -self.stored.width :])
        return out


class Fields(Collection[str]):
    """The names of a window's fields, and the means to cut them."""

    def __init__(self, packed: Packed, layout: Layout) -> None:
        hidden = layout.hidden(packed)
        _check_features_reach(packed, layout, hidden)
        self._layout, self._target_shape = layout, packed.target_shape
        self._width = packed.target_shape[0] if packed.target_shape else 1
        targets = [packed.track(name, hidden) for name in ("target", "observed_values")]
        self._plain = _plain_fields(packed, layout, *targets)
        self._names = [*self._plain]
        if layout.lags:
            # Any lag beyond the longest series reads only padding.
            lags = np.array([min(lag, int(packed.lengths.max())) for lag in layout.lags], _INT64)
            furthest, nearest = int(lags.max()), int(lags.min())
            self._lag_starts = furthest - lags
            span = -layout.past - furthest, layout.past + furthest - nearest
            self._history = [Field.over_time([track], packed.dtype, *span) for track in targets]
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
        batch = {
            name: field.gather(items, points, arena)
            for name, field in self._plain.items()
            if name not in without
        }

        def steps(name: str) -> Array:
            field = self._plain[name]
            values = batch[name] if name in batch else field.gather(items, points, SCRATCH)
            return values.reshape(len(items), field.steps, self._width)

        dtype = self._plain["past_target"].dtype
        scaled: dict[str, Array] = {}
        if self._layout.scale:
            for name in ("loc", "scale"):
                memory = SCRATCH if name in without else arena
                scaled[name] = memory.empty((len(items), *self._target_shape), dtype)
            loc, scale = (each.reshape(len(items), self._width) for each in scaled.values())
            past = steps("past_target"), steps("past_observed_values")
            _scaling.measure(*past, self._layout.scale == "standard", loc, scale)
            if "past_target" in batch:
                _scaling.rescale(*past, loc, scale)
            if "future_target" in batch:
                future = steps("future_target"), steps("future_observed_values")
                _scaling.rescale(*future, loc, scale)
        if self._layout.lags and "past_lags" not in without:
            history = self._history[0].gather(items, points, SCRATCH)
            if scaled:
                observed = self._history[1].gather(items, points, SCRATCH)
                _scaling.rescale(history, observed, loc, scale)
            shape = len(items), self._layout.past, len(self._lag_starts)
            lags = batch["past_lags"] = arena.empty((*shape, *self._target_shape), dtype)
            _scaling.lag(history, self._lag_starts, lags.reshape(*shape, self._width))
        batch.update({name: each for name, each in scaled.items() if name not in without})
        return batch


def _plain_fields(
    packed: Packed, layout: Layout, target: Track | StoredTrack, observed: Track | StoredTrack
) -> dict[str, Field]:
    past, count = layout.past, len(packed.ids)
    # np.zeros takes no memory while it is only read, which counts with millions of series.
    zeros, ones = np.zeros(count, _INT64), np.ones(count, _INT64)
    fields = {}
    # A model such as DeepAR takes both static fields, whether or not the data has them.
    for name, dtype in {"feat_static_cat": _INT64, "feat_static_real": packed.dtype}.items():
        track = Track(np.zeros((1, 1), dtype), zeros, ones)
        if packed.has(name):
            track = Track(packed.tables[name], np.arange(count, dtype=_INT64), ones)
        fields[name] = Field((track,), None, dtype, None, 1, track.table.shape[1:])

    def add(name: str, tracks: list[Track | StoredTrack], dtype: DType, flat: bool = False) -> None:
        future = layout.lead_time, layout.future
        fields[f"past_{name}"] = Field.over_time(tracks, dtype, -past, past, flat)
        fields[f"future_{name}"] = Field.over_time(tracks, dtype, *future, flat)

    add("target", [target], packed.dtype, flat=not packed.target_shape)
    add("observed_values", [observed], packed.dtype, flat=not packed.target_shape)
    spans = packed.lengths + layout.reach if layout.mode == "predict" else packed.lengths
    times: list[Track | StoredTrack] = [*time_tracks(packed, layout.time_features, spans)]
    if packed.has("feat_dynamic_real"):
        times.append(packed.track("feat_dynamic_real"))
    if times:
        add("time_feat", times, packed.dtype)
    if packed.has(name := "feat_dynamic_cat"):
        add(name, [packed.track(name)], _INT64)
    if packed.has(PAST_ONLY):
        fields[PAST_ONLY] = Field.over_time([packed.track(PAST_ONLY)], packed.dtype, -past, past)
    # Read from the split on, `past` ones run out just where the series begins in the window.
    padding = Track(np.ones((past, 1), packed.dtype), zeros, ones * past)
    fields["past_is_pad"] = Field.over_time([padding], packed.dtype, 0, past, flat=True)
    return fields


def _check_features_reach(packed: Packed, layout: Layout, hidden: int | Array) -> None:
    name = next(filter(packed.has, KNOWN_AHEAD), None)
    predicts = layout.mode == "predict"
    needed = layout.reach - (int(np.min(hidden)) if predicts else 0)
    # A few steps too many serve no forecast, so they more likely mean a shifted feature.
    if name is not None and packed.ahead < needed and (predicts or packed.ahead):
        item = int(np.argmin(hidden))
        length = int(packed.lengths[item])
        raise SourceError(
            f"{name_series(packed.ids[item])} has {length} points and {length + packed.ahead} "
            f"steps of {name}, but a forecast from its end needs {length + needed}.\nGive the "
            "features those future steps (in a DataFrame, with future_length)"
            + ("." if predicts else ", or none beyond the target.")
        )
