"""The windows of time series, as rows by number."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection
from typing import Any, Literal

from batchkit._core._checks import row_numbers, whole_number
from batchkit._core._errors import name_type
from batchkit._core._tensors import Array, as_numpy
from batchkit._memory._arena import Arena
from batchkit.sources._cut import CutSource
from batchkit.sources._fingerprint import digest

from ._fields import Field, window_fields
from ._series import Series
from ._splits import MODES, Layout, Splits


class Windows(CutSource):
    """A row for each split of a series into ``past`` steps and, ``lead_time`` later, ``future``.

    ``mode`` chooses the splits of each series:

    - ``"train"``: all whose future is in the series, ``stride`` apart (default 1);
    - ``"validation"``: the last of those;
    - ``"backtest"``: the last ``windows`` (default all), ``stride`` apart (default ``future``);
    - ``"predict"``: one at the end, whose future is unobserved.

    A split has at least ``min_past`` steps before it (default ``past``); what is missing of the
    past is padded on the left. The last ``holdout`` points of each series are in no window.

    A row has the fields that gluonts' DeepAR takes, such as ``past_target``, ``future_target``,
    ``past_observed_values`` and ``past_time_feat``, with time as their first axis.
    """

    def __init__(
        self,
        series: Series,
        past: int,
        future: int,
        *,
        mode: Literal["train", "validation", "backtest", "predict"] = "train",
        stride: int | None = None,
        lead_time: int = 0,
        min_past: int | None = None,
        windows: int | None = None,
        holdout: int = 0,
    ) -> None:
        if not isinstance(series, Series):
            raise TypeError(
                f"series must be a bk.timeseries.Series, not a {name_type(type(series))}. "
                "Make one with Series.from_records, from_dataframe or load."
            )
        if mode not in MODES:
            raise ValueError(f"mode must be one of {', '.join(map(repr, MODES))}, not {mode!r}.")
        if mode in ("validation", "predict") and stride is not None:
            raise ValueError(f"mode={mode!r} gives one window a series, so it takes no stride.")
        if mode != "backtest" and windows is not None:
            raise ValueError(f"windows is for mode='backtest', not for mode={mode!r}.")
        if mode in ("validation", "predict"):
            windows = 1
        if stride is None:
            stride = future if mode == "backtest" else 1
        self._layout = Layout(
            past=whole_number("past", past, 1),
            future=whole_number("future", future, 1),
            mode=mode,
            stride=whole_number("stride", stride, 1),
            lead_time=whole_number("lead_time", lead_time),
            min_past=whole_number("min_past", past if min_past is None else min_past),
            windows=None if windows is None else whole_number("windows", windows, 1),
            holdout=whole_number("holdout", holdout),
        )
        self._packed = series._packed
        self._splits = Splits(self._packed, self._layout)
        self._fields: dict[str, Field] = window_fields(self._packed, self._layout)

    def __len__(self) -> int:
        return self._splits.count

    def __repr__(self) -> str:
        past, future, mode = self._layout.past, self._layout.future, self._layout.mode
        return f"Windows(past={past}, future={future}, mode={mode!r}, rows={len(self)})"

    def locate(self, indices: Any) -> tuple[list[Any], Any]:
        """The item ids of these rows, and a ``PeriodIndex`` of their futures' first steps."""
        given = as_numpy(indices, "indices")
        rows = row_numbers("indices", indices if given is None else given, len(self))
        items, points = self._splits.find(rows)
        packed = self._packed
        ordinals = packed.starts[items] + (points + self._layout.lead_time) * packed.freq.multiple
        return [packed.ids[item] for item in items.tolist()], packed.freq.periods(ordinals)

    def _fingerprint(self) -> str:
        return digest([self._packed.fingerprint, dataclasses.asdict(self._layout)])

    def _cut(self, rows: Array, arena: Arena, without: Collection[str] = ()) -> dict[str, Array]:
        items, points = self._splits.find(rows)
        return {
            name: field.gather(items, points, arena)
            for name, field in self._fields.items()
            if name not in without
        }
