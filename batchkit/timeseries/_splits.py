"""At which steps the series are split into past and future."""

from __future__ import annotations

import numpy as np

from batchkit._core._errors import SourceError
from batchkit._core._offsets import first_rows
from batchkit._core._tensors import Array
from batchkit._memory._arena import SCRATCH

from ._fields import Field
from ._ids import name_series
from ._layout import Layout
from ._packed import Packed

_VALUES_AT_ONCE = 1 << 20


class Splits:
    """Row numbers run through each series' splits in turn, and are worked out, not stored.

    What is stored is runs of splits, a stride apart: one for each series, unless ``min_observed``
    breaks them. ``counts`` has the number of splits of each series.
    """

    def __init__(self, packed: Packed, layout: Layout) -> None:
        after = layout.held_out(packed) + (0 if layout.mode == "predict" else layout.reach)
        last = packed.lengths - after
        _check_holdout(packed, layout)
        counts = _counts(packed, layout, last)
        self._stride = layout.stride
        self._points = last - (counts - 1) * layout.stride
        if layout.mode == "train":
            self._points[:] = layout.min_past
        self._items: Array | None = None
        self.counts: Array = counts
        if layout.min_observed:
            self._items, self._points, counts = _observed_runs(packed, layout, self._points, counts)
            self.counts = np.zeros_like(self.counts)
            np.add.at(self.counts, self._items, counts)
            _check_observed(packed, layout, self.counts)
        self.count = int(counts.sum())
        self._rows = first_rows(counts)

    def find(self, rows: Array) -> tuple[Array, Array]:
        """The series of each row, and the first step after its past."""
        runs = self._rows[1:].searchsorted(rows, "right").astype(np.int64, copy=False)
        points = self._points[runs] + (rows - self._rows[runs]) * self._stride
        return runs if self._items is None else self._items[runs], points

    def bounds(self) -> tuple[Array, Array]:
        """The first and the last split of each series. They mean nothing where it has none."""
        rows = first_rows(self.counts)
        first, last = (each.clip(0, self.count - 1) for each in (rows, rows + self.counts - 1))
        return self.find(first)[1], self.find(last)[1]


def _observed_runs(
    packed: Packed, layout: Layout, points: Array, counts: Array
) -> tuple[Array, Array, Array]:
    """The series, first point and length of each run of splits with enough observed values.

    The series are read in tiles of consecutive splits, a few at a time, since they may be far
    larger than memory.
    """
    past, stride = layout.past, layout.stride
    tile = min(max(past, 256) // stride + 1, int(counts.max()))
    starts = np.arange(tile) * stride
    track = packed.track("observed_values")
    field = Field([track], packed.dtype, -past, past + int(starts[-1]))
    ends = np.cumsum(-(-counts // tile))
    at_once = max(_VALUES_AT_ONCE // (field.steps * field.width), 1)
    runs = []
    for first in range(0, ends[-1], at_once):
        tiles = np.arange(first, min(first + at_once, ends[-1]))
        items = ends.searchsorted(tiles, "right").astype(np.int64)
        skipped = (tiles - ends[items] - (-counts[items] // tile)) * tile
        begins = points[items] + skipped * stride
        seen = np.zeros((len(tiles), field.steps + 1), np.int32)
        field.gather(items, begins, SCRATCH).any(axis=2).cumsum(axis=1, out=seen[:, 1:])
        kept = seen[:, past::stride] - seen[:, : starts[-1] + 1 : stride] >= layout.min_observed
        kept &= np.arange(tile) < (counts[items] - skipped)[:, None]
        # A run goes on into the next tile, unless that is another series'.
        flat = kept.ravel()
        joined = np.append(False, flat[1:] & flat[:-1])
        joined[::tile] &= skipped > 0
        heads = np.flatnonzero(flat & ~joined)
        tails = np.flatnonzero(flat & ~np.append(joined[1:], False))
        rows, columns = np.divmod(heads, tile)
        runs.append((items[rows], begins[rows] + starts[columns], tails - heads + 1))
    items, points, counts = map(np.concatenate, zip(*runs))
    return items, points, counts


def _counts(packed: Packed, layout: Layout, last: Array) -> Array:
    """How many splits each series has, given the last step at which it could be split."""

    def splits(min_past: int, most: int | None) -> Array:
        counts: Array = ((last - min_past) // layout.stride + 1).clip(0, most)
        return counts

    min_past = layout.min_past
    counts = splits(min_past, layout.windows)
    if layout.mode != "train" and not layout.names_min_past:
        min_past = int(layout.mode == "predict")
        counts = np.maximum(counts, splits(min_past, layout.windows or 1))
    short = counts == 0
    if layout.mode != "predict" and not short.all():
        # A series that a holdout covers wholly is not short, and min_past says what is.
        present = packed.lengths > layout.held_out(packed)
        short &= present & (not layout.names_min_past)
        if layout.mode == "train" and 2 * short.sum() <= present.sum():
            return counts
    if short.any():
        raise _too_short(packed, layout, last, np.flatnonzero(short), min_past)
    return counts


def _too_short(
    packed: Packed, layout: Layout, last: Array, short: Array, min_past: int
) -> SourceError:
    item = int(short[last[short].argmax()])
    length = int(packed.lengths[item])
    problem = (
        f"{name_series(packed.ids[item])} has {length} points, but "
        f"{length - int(last[item]) + min_past} are needed for a window"
    )
    if layout.holdout_from is not None:
        problem += f", with the {np.asarray(layout.held_out(packed))[item]} that are held out"
    if len(short) > 1:
        problem += f"; {len(short):,} of the {len(last):,} series are too short"
    ways = ["pass min_past=0 to pad the past on the left" if last[item] >= 0 else "ask for less"]
    if len(short) < len(last):
        by = "Series.select" if layout.mode == "predict" else f"min_past={min_past}"
        ways.append(f"leave such series out with {by}")
    advice = ", or ".join(ways)
    return SourceError(f"{problem}.\n{advice[0].upper()}{advice[1:]}.")


def _check_holdout(packed: Packed, layout: Layout) -> None:
    if layout.holdout_from is None or np.any(layout.held_out(packed)):
        return
    freq = packed.freq
    ends = packed.starts + packed.lengths * freq.multiple
    item = int(ends.argmax())
    # The last of several folds is evaluated up to the very end, or predicted from there.
    if layout.mode == "train" or layout.holdout_from > ends[item]:
        raise SourceError(
            f"holdout is {freq.period(layout.holdout_from)}, but {name_series(packed.ids[item])} "
            f"ends at {freq.period(ends[item] - freq.multiple)} and no series ends later, so "
            "nothing is held out.\nPass an earlier time, or holdout=0 to hold out nothing."
        )


def _check_observed(packed: Packed, layout: Layout, counts: Array) -> None:
    lost = np.flatnonzero(counts == 0)
    if len(lost) == len(counts) or (len(lost) and layout.mode == "predict"):
        others = f"; {len(lost):,} of the {len(counts):,} series have none" * (len(lost) > 1)
        raise SourceError(
            f"{name_series(packed.ids[int(lost[0])])} has no window with {layout.min_observed} "
            f"observed steps in its past{others}.\n"
            "Pass a lower min_observed, or leave such series out with Series.select."
        )
