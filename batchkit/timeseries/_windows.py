"""The windows of time series, as rows by number."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from numbers import Number
from typing import Any, Literal

from batchkit._core._checks import row_numbers, whole_number
from batchkit._core._errors import name_type
from batchkit._core._tensors import Array, as_numpy
from batchkit._memory._arena import Arena
from batchkit.sources._cut import CutReader
from batchkit.sources._identity._survey import digest
from batchkit.sources._reader import BuiltIn

from ._calendar import feature_names
from ._fields import Fields
from ._forecasts import forecast_frame
from ._layout import MODES, SCALES, Layout
from ._leaks import claim
from ._packed import Packed
from ._sampler import BySeries
from ._series import Series
from ._splits import Splits


class Windows(BuiltIn):
    """A row for each split of a series into ``past`` steps and, ``lead_time`` later, ``future``.

    ``mode`` chooses the splits of each series:

    - ``"train"``: all whose future is in the series, ``stride`` apart (default 1);
    - ``"validation"``: the last of those;
    - ``"backtest"``: the last ``windows`` (default all), ``stride`` apart (default ``future``);
    - ``"predict"``: one at the end, whose future is unobserved.

    A split has ``past`` steps before it, unless a series is too short to be evaluated or predicted
    so: then its past is padded on the left. ``min_past`` sets that number for all splits instead.
    A split with fewer than ``min_observed`` observed steps in its past is left out, where a
    multivariate step counts if any of its dimensions is observed. In prediction, a series without a
    window is an error. So is a series that is shorter than the future on which it is to be
    evaluated, or training where most series are too short, unless ``min_past`` is given.

    The last ``holdout`` points of each series are in no window; if ``holdout`` is a time, the
    points from then on. Training windows must name one, if only 0, when they cover steps that other
    windows evaluate. That also holds for the same data in two ``Series``, as long as the first one
    or its windows exist.

    A row has the fields that gluonts' DeepAR takes, such as ``past_target``, ``future_target``,
    ``past_observed_values`` and ``past_time_feat``, with time as their first axis. ``scale``
    scales the targets by each window's observed past and adds ``loc`` and ``scale``. Each dimension
    is scaled by itself, and a scale that would be zero or undefined is 1. ``lags`` adds
    ``past_lags``. ``time_features`` may be False, or a list of names such as ``"day_of_week"``.

    >>> from batchkit.timeseries import Series, Windows
    >>> series = Series.from_records([{"target": [2, 6, 8, 4]}], freq=1)
    >>> windows = Windows(series, past=2, future=1, scale="mean")
    >>> windows[0]["past_target"].tolist(), float(windows[0]["scale"])
    ([0.5, 1.5], 4.0)
    >>> windows.to_dataframe([0], [[2.5]])
       item_id  timestamp  cutoff  forecast
    0        0          2       1      10.0
    """

    __reader__: _Windows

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
        holdout: Any = None,
        scale: Literal["mean", "standard"] | None = None,
        lags: Iterable[int] | None = None,
        time_features: bool | Sequence[str] = True,
        min_observed: int = 0,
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
        if not isinstance(scale, str | None) or scale not in SCALES:
            raise ValueError(f"scale must be 'mean', 'standard' or None, not {scale!r}.")
        if lags is not None and not isinstance(lags, Iterable):
            raise TypeError(f"lags must be a list of integers, such as [1, 24], not {lags!r}.")
        packed, history = series.__reader__.packed, series.__reader__.history
        names_holdout, holdout_from = holdout is not None, None
        if holdout is None:
            holdout = 0
        elif not isinstance(holdout, Number) and not hasattr(holdout, "__index__"):
            holdout, holdout_from = 0, _ordinal(packed, holdout)
        layout = Layout(
            past=whole_number("past", past, 1),
            future=whole_number("future", future, 1),
            mode=mode,
            stride=whole_number("stride", stride, 1),
            lead_time=whole_number("lead_time", lead_time),
            min_past=whole_number("min_past", past if min_past is None else min_past),
            windows=None if windows is None else whole_number("windows", windows, 1),
            holdout=whole_number("holdout", holdout),
            holdout_from=holdout_from,
            scale=scale,
            lags=() if lags is None else tuple(whole_number("a lag", lag, 1) for lag in lags),
            time_features=feature_names(time_features, packed.freq),
            min_observed=whole_number("min_observed", min_observed),
            names_min_past=min_past is not None,
            names_holdout=names_holdout,
        )
        if min_observed > past:
            raise ValueError(f"min_observed must be at most past, {past}, not {min_observed}.")
        self.__reader__ = own = _Windows(packed, layout)
        own.use = history, claim(history, packed, layout, own.splits)

    def locate(self, indices: Any) -> tuple[list[Any], Any]:
        """The item ids of these rows, and a ``PeriodIndex`` of their futures' first steps.

        For series without dates, that is an index of integers.
        """
        own = self.__reader__
        (items, points), packed = own.find(indices), own.packed
        ordinals = packed.starts[items] + (points + own.layout.lead_time) * packed.freq.multiple
        return [packed.ids[item] for item in items.tolist()], packed.freq.periods(ordinals)

    def sampler(
        self, count: int, weights: Sequence[float] | Mapping[Any, float] | Array | None = None
    ) -> BySeries:
        """A loader's ``sampler`` that draws ``count`` rows an epoch: a series, then a window of it.

        ``weights`` has a number for each series, in their order or by item id. Without it, all
        series are drawn equally often, whatever their lengths. The sampler serves only batchkit's
        loader, and only with these ``Windows``.
        """
        count = whole_number("count", count, 1)
        own = self.__reader__
        return BySeries(own.packed.ids, own.splits.counts, count, weights)

    def to_dataframe(
        self, indices: Any, forecasts: Any, *, quantiles: Sequence[float] | None = None
    ) -> Any:
        """The forecasts for these rows as a frame that has a row for each step, unscaled.

        ``forecasts`` is (rows, future[, dimensions]), or with ``quantiles``
        (rows, samples, future[, dimensions]). The frame is of the kind that the series came from,
        and has its id and time columns, ``cutoff``, and ``forecast`` or a column for each quantile.

        A multivariate target has those columns for each dimension, as in ``forecast_sold``. Series
        from records or files give a pandas frame whose times are periods.

        Times for which the source had no row follow the pattern of the series' last rows, such as
        Fridays or month ends. Text with a UTC offset keeps the offset of the row before it, since
        an offset does not say when the clocks change.
        """
        return self.__reader__.frame(indices, forecasts, quantiles)


class _Windows(CutReader):
    is_fixed = True
    use: object  # While it lives, other windows of the series know which steps these have.

    def __init__(self, packed: Packed, layout: Layout) -> None:
        self.packed, self.layout, self.splits = packed, layout, Splits(packed, layout)
        self._fields: Fields = Fields(packed, layout)
        self.length = self.splits.count

    def __getstate__(self) -> dict[str, Any]:
        # The fields are views of the series' tables or files, which a pickle would copy.
        local = "_fields", "use"
        return {name: value for name, value in vars(self).items() if name not in local}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._fields = Fields(self.packed, self.layout)

    def describe(self) -> str:
        past, future, mode = self.layout.past, self.layout.future, self.layout.mode
        return f"past={past}, future={future}, mode={mode!r}, rows={self.length}"

    def find(self, indices: Any) -> tuple[Array, Array]:
        given = as_numpy(indices, "indices")
        rows = row_numbers("indices", indices if given is None else given, self.length)
        items, points = self.splits.find(rows)
        self.packed.check(items)
        return items, points

    def identity(self) -> str:
        return digest([self.packed.fingerprint(), self.layout.summary(self.packed)])

    def _cut(self, rows: Array, arena: Arena, without: Collection[str] = ()) -> dict[str, Array]:
        items, points = self.splits.find(rows)
        self.packed.check(items)
        return self._fields.cut(items, points, arena, without)

    def frame(self, indices: Any, forecasts: Any, quantiles: Sequence[float] | None) -> Any:
        found = self.find(indices)
        return forecast_frame(self.packed, self.layout, self._fields, *found, forecasts, quantiles)


def _ordinal(packed: Packed, holdout: Any) -> int:
    freq, style = packed.freq, packed.style
    if not freq.is_dated:
        raise TypeError(f"the series have no dates, so holdout is a count, not {holdout!r}.")
    return freq.argument("holdout, unless it is a count,", holdout, style and style.zone)
