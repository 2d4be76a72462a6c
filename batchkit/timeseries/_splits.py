"""At which steps the series are split into past and future."""

from __future__ import annotations

import warnings
from dataclasses import dataclass

import numpy as np

from batchkit._core._errors import SourceError
from batchkit._core._tensors import Array

from ._packed import Packed, first_rows, name_series

MODES = ("train", "validation", "backtest", "predict")


@dataclass(frozen=True)
class Layout:
    past: int
    future: int
    mode: str
    stride: int
    lead_time: int
    min_past: int
    windows: int | None
    holdout: int

    @property
    def reach(self) -> int:
        return self.lead_time + self.future


class Splits:
    """Row numbers run through each series' splits in turn, and are worked out, not stored."""

    def __init__(self, packed: Packed, layout: Layout) -> None:
        after = layout.holdout + (0 if layout.mode == "predict" else layout.reach)
        last = packed.lengths - after
        counts = np.maximum((last - layout.min_past) // layout.stride + 1, 0)
        if layout.windows is not None:
            counts = np.minimum(counts, layout.windows)
        _report_short(packed, layout, counts, after)
        self.count = int(counts.sum())
        self._stride = layout.stride
        self._rows = first_rows(counts)
        self._points = last - (counts - 1) * layout.stride
        if layout.mode == "train":
            self._points[:] = layout.min_past

    def find(self, rows: Array) -> tuple[Array, Array]:
        """The series of each row, and the first step after its past."""
        items = self._rows.searchsorted(rows, "right").astype(np.int64, copy=False) - 1
        return items, self._points[items] + (rows - self._rows[items]) * self._stride


def _report_short(packed: Packed, layout: Layout, counts: Array, after: int) -> None:
    wanted = layout.windows or 1
    short = np.flatnonzero(counts < wanted)
    if not len(short):
        return
    item = int(short[packed.lengths[short].argmax()])
    needed = layout.min_past + after + (wanted - 1) * layout.stride
    problem = (
        f"{name_series(packed.ids[item])} has {packed.lengths[item]} points, but {needed} are "
        f"needed for {'a window' if wanted == 1 else f'{wanted} windows'}"
    )
    if len(short) > 1:
        problem += f"; {len(short):,} of the {len(counts):,} series are too short"
    advice = "Leave such series out, or ask for less."
    if packed.lengths[item] >= needed - layout.min_past:
        advice = "To pad the past on the left, pass a lower min_past, such as min_past=0."
    if layout.mode == "predict" or not counts.any():
        raise SourceError(f"{problem}.\n{advice}")
    outcome = "no windows" if wanted == 1 else "fewer windows"
    warnings.warn(f"{problem}. Such series give {outcome}.\n{advice}", stacklevel=4)
