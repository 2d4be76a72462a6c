"""The fields of a window, and the tables that each is cut from."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from batchkit._core._errors import SourceError
from batchkit._core._tensors import Array
from batchkit._memory._arena import Arena

from . import _cut
from ._calendar import age, calendar
from ._cut import Track
from ._packed import KNOWN_AHEAD, PAST_ONLY, Packed, name_series
from ._splits import Layout


class Field(NamedTuple):
    tracks: tuple[Track, ...]
    offset: int | None  # From the split to the first step; None for a static field.
    steps: int
    shape: tuple[int, ...]

    def gather(self, items: Array, points: Array, arena: Arena) -> Array:
        out = arena.empty((len(items), *self.shape), self.tracks[0].table.dtype)
        if len(items):
            points = np.zeros_like(points) if self.offset is None else points
            steps = out.reshape(len(items), self.steps, -1)
            _cut.cut(self.tracks, items, points, self.offset or 0, steps)
        return out


def window_fields(packed: Packed, layout: Layout) -> dict[str, Field]:
    _check_features_reach(packed, layout)
    past, tables, count = layout.past, packed.tables, len(packed.ids)
    # A model such as DeepAR takes both static fields, whether or not the data has them.
    statics = {"feat_static_cat": np.dtype(np.int64), "feat_static_real": packed.dtype}
    fields = {}
    for name, dtype in statics.items():
        table = tables[name] if name in tables else np.zeros((count, 1), dtype)
        track = Track(table, np.arange(count, dtype=np.int64), np.ones(count, np.int64))
        fields[name] = Field((track,), None, 1, table.shape[1:])

    def add(name: str, tracks: list[Track], width: tuple[int, ...]) -> None:
        future = layout.future
        fields[f"past_{name}"] = Field(tuple(tracks), -past, past, (past, *width))
        fields[f"future_{name}"] = Field(tuple(tracks), layout.lead_time, future, (future, *width))

    for name in ("target", "observed_values"):
        add(name, [packed.track(name, layout.holdout)], packed.target_shape)
    spans = packed.lengths + (layout.reach if layout.mode == "predict" else 0)
    times = [calendar(packed.freq, packed.starts, spans, packed.dtype), age(spans, packed.dtype)]
    if "feat_dynamic_real" in tables:
        times.append(packed.track("feat_dynamic_real"))
    add("time_feat", times, (sum(track.table.shape[1] for track in times),))
    if (name := "feat_dynamic_cat") in tables:
        add(name, [packed.track(name)], tables[name].shape[1:])
    if PAST_ONLY in tables:
        shape = (past, tables[PAST_ONLY].shape[1])
        fields[PAST_ONLY] = Field((packed.track(PAST_ONLY),), -past, past, shape)
    # Read from the split on, `past` ones run out just where the series begins in the window.
    ones = np.ones((past, 1), packed.dtype)
    padding = Track(ones, np.zeros(count, np.int64), np.full(count, past, np.int64))
    fields["past_is_pad"] = Field((padding,), 0, past, (past,))
    return fields


def _check_features_reach(packed: Packed, layout: Layout) -> None:
    name = next((name for name in KNOWN_AHEAD if name in packed.tables), None)
    predicts = layout.mode == "predict"
    needed = layout.reach - (layout.holdout if predicts else 0)
    # A few steps too many serve no forecast, so they more likely mean a shifted feature.
    if name is not None and packed.ahead < needed and (predicts or packed.ahead):
        length = int(packed.lengths[0])
        raise SourceError(
            f"{name_series(packed.ids[0])} has {length} points and {length + packed.ahead} steps "
            f"of {name}, but a forecast from its end needs {length + needed}.\nGive the features "
            "those future steps (in a DataFrame, with future_length)"
            + ("." if predicts else ", or none beyond the target.")
        )
