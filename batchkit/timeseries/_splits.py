"""At which steps the series are split into past and future."""

from __future__ import annotations

import warnings

import numpy as np

from batchkit._core._errors import SourceError
from batchkit._core._tensors import Array
from batchkit._memory._arena import SCRATCH

from ._fields import Field
from ._layout import Layout
from ._packed import Packed, first_rows, name_series

_VALUES_AT_ONCE = 1 << 20


class Splits:
    """Row numbers run through each series' splits in turn, and are worked out, not stored.

    What is stored is runs of splits, a stride apart: one for each series, unless ``min_observed``
    breaks them. ``counts`` has the number of splits of each series.
    """

    def __init__(self, packed: Packed, layout: Layout) -> None:
        after = layout.held_out(packed) + (0 if layout.mode == "predict" else layout.reach)
        last = packed.lengths - after
        counts = np.maximum((last - layout.min_past) // layout.stride + 1, 0)
        if layout.windows is not None:
            counts = np.minimum(counts, layout.windows)
        _report_short(packed, layout, counts, np.broadcast_to(after, counts.shape))
        _report_late_holdout(packed, layout)
        self._stride = layout.stride
        self._points = last - (counts - 1) * layout.stride
        if layout.mode == "train":
            self._points[:] = layout.min_past
        self._items: Array | None = None
        self.counts: Array = counts
        if layout.min_observed:
            self._items, self._points, counts = _observed_runs(packed, layout, self._points, counts)
            before, self.counts = self.counts, np.zeros_like(self.counts)
            np.add.at(self.counts, self._items, counts)
            _report_unobserved(packed, layout, before, self.counts)
        self.count = int(counts.sum())
        self._rows = first_rows(counts)

    def find(self, rows: Array) -> tuple[Array, Array]:
        """The series of each row, and the first step after its past."""
        runs = self._rows[1:].searchsorted(rows, "right").astype(np.int64, copy=False)
        points = self._points[runs] + (rows - self._rows[runs]) * self._stride
        return runs if self._items is None else self._items[runs], points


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


def _report_short(packed: Packed, layout: Layout, counts: Array, after: Array) -> None:
    wanted = layout.windows or 1
    short = np.flatnonzero(counts < wanted)
    if not len(short):
        return
    item = int(short[(packed.lengths[short] - after[short]).argmax()])
    needed = layout.min_past + int(after[item]) + (wanted - 1) * layout.stride
    problem = (
        f"{name_series(packed.ids[item])} has {packed.lengths[item]} points, but {needed} are "
        f"needed for {'a window' if wanted == 1 else f'{wanted} windows'}"
    )
    if layout.holdout_from is not None:
        problem += f", with the {np.asarray(layout.held_out(packed))[item]} that are held out"
    if len(short) > 1:
        problem += f"; {len(short):,} of the {len(counts):,} series are too short"
    advice = "Leave such series out, or ask for less."
    if packed.lengths[item] >= needed - layout.min_past:
        advice = "To pad the past on the left, pass a lower min_past, such as min_past=0."
    if layout.mode == "predict" or not counts.any():
        raise SourceError(f"{problem}.\n{advice}")
    outcome = "no windows" if wanted == 1 else "fewer windows"
    warnings.warn(f"{problem}. Such series give {outcome}.\n{advice}", stacklevel=4)


def _report_late_holdout(packed: Packed, layout: Layout) -> None:
    if layout.holdout_from is None or np.any(layout.held_out(packed)):
        return
    freq = packed.freq
    last = (packed.starts + (packed.lengths - 1) * freq.multiple).max()
    warnings.warn(
        f"holdout is {freq.period(layout.holdout_from)}, but the last point of any series is at "
        f"{freq.period(last)}, so nothing is held out.\n"
        "Pass an earlier time, or leave holdout out.",
        stacklevel=4,
    )


def _report_unobserved(packed: Packed, layout: Layout, before: Array, counts: Array) -> None:
    lost = np.flatnonzero((before > 0) & (counts == 0))
    if not len(lost):
        return
    problem = (
        f"{name_series(packed.ids[int(lost[0])])} has no window with {layout.min_observed} "
        "observed steps in its past"
    )
    if len(lost) > 1:
        problem += f"; {len(lost):,} of the {len(counts):,} series have none"
    advice = "Pass a lower min_observed, or leave such series out with Series.select."
    if layout.mode == "predict" or not counts.any():
        raise SourceError(f"{problem}.\n{advice}")
    warnings.warn(f"{problem}. Such series give no windows.\n{advice}", stacklevel=4)
