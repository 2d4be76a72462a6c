"""How a DataFrame wrote its ids and times, so that forecasts can be written in the same way.

Series count time in periods, which forget that a week's row was a Friday's, or an hour's at :30.
"""

from __future__ import annotations

import dataclasses
import re
from typing import Any, NamedTuple

import numpy as np

from batchkit._core._offsets import first_rows
from batchkit._core._tensors import Array

from ._codes import kinds_of
from ._frequency import WITHIN_DAYS, Frequency, pandas
from ._libraries import Library
from ._timeline import Timeline

# A time that the frame lacks is the median of what this many of the series' last rows suggest, so
# a single row that a holiday moved does not shift it.
_LAST_ROWS = 5
_DAY, _MONTH = np.timedelta64(1, "D"), np.timedelta64(1, "M")
_MONTHS = {"M": 1, "Q": 3, "Y": 12}
_NUMPY_UNITS = {"us": "us", "ms": "ms", "s": "s", "min": "m", "h": "h", "D": "D", "W": "W"}
# The year, month, day, hour, minute, second and fraction in ISO 8601, before any UTC offset.
_ISO = re.compile(
    r"\s*(\d{4})(?:\D?(\d\d?)(?:\D?(\d\d?)"
    r"(?:[T\s]+(\d\d?)(?::?(\d\d?)(?::?(\d\d?)(?:[.,](\d{1,9}))?)?)?)?)?)?"
)


@dataclasses.dataclass(frozen=True)
class Stamps:
    """Step ``t`` of series ``i`` was written ``values[codes[firsts[i] + t]]``.

    A step without a row has the code of the row before it, inverted, and so a negative one.
    ``clock`` and ``instants`` have each value as local time and as UTC. ``last_steps`` has the
    steps of each series' last rows. Periods and integers need none of this: ``values`` is then
    only an example of their type.
    """

    values: Any
    firsts: Array
    lengths: Array
    last_steps: Array
    codes: Array | None = None
    clock: Any = None
    instants: Any = None

    @classmethod
    def of(cls, line: Timeline) -> Stamps:
        runs = line.runs
        last = runs.heads[:, None] + (runs.rows[:, None] - np.arange(1, _LAST_ROWS + 1)).clip(0)
        last_steps = line.steps_at(last, np.arange(len(last))[:, None])
        places = first_rows(line.lengths), line.lengths, last_steps
        if line.clock is None:
            return cls(line.given[:1].copy(deep=True), *places)
        found, values, times, clock = runs.codes, line.given, line.times, line.clock
        if values.dtype == object:
            # Here pandas gives objects the dtype that they have in common, and equal ones one code.
            merged, values = values.factorize()
            each = np.empty(len(values), np.int64)
            each[merged] = np.arange(len(merged))
            found = found if len(values) == len(merged) else merged[found]
            times, clock = times[each], clock[each]
        codes = found = found.astype(np.min_scalar_type(-len(values)), copy=False)
        if not isinstance(filled := line.places(line.lengths)[1], slice):
            codes = np.full(line.lengths.sum(), -1, found.dtype)
            codes[filled] = found
            gaps = np.flatnonzero(codes < 0)
            codes[gaps] = ~found[gaps - np.arange(1, len(gaps) + 1)]
        instants = times if times.tz is None else times.tz_convert(None)
        # The frame's own memory may be written to later.
        own = clock.to_numpy(copy=True), instants.to_numpy(copy=True)
        return cls(values.copy(deep=True), *places, codes, *own)

    def select(self, items: Array) -> Stamps:
        chosen = {name: getattr(self, name)[items] for name in ("firsts", "lengths", "last_steps")}
        return dataclasses.replace(self, **chosen)

    def at(
        self, items: Array, firsts: Array, count: int, starts: Array, freq: Frequency, zone: Any
    ) -> Any:
        """The times of ``count`` steps from each of ``firsts``, whether or not they had rows."""
        with pandas() as pd:
            if self.codes is None:
                ordinals = ordinals_from(starts[items], firsts, count, freq)
                if freq.is_dated:
                    periods = pd.arrays.PeriodArray(ordinals, pd.PeriodDtype(self.values[0].freq))
                    return pd.Index(periods, copy=False).astype(self.values.dtype, copy=False)
                narrow = ordinals.astype(np.asarray(self.values).dtype, copy=False)
                dtype = self.values.dtype if (narrow == ordinals).all() else np.int64
                return pd.Index(ordinals, copy=False).astype(dtype, copy=False)
            kinds, examples = self._alike(items, firsts)
            values, codes = self._coded(pd, items[examples], firsts[examples], count, freq, zone)
            return values.array.take(codes[kinds].ravel())

    def _alike(self, items: Array, firsts: Array) -> tuple[Array | slice, Array | slice]:
        """As ``kinds_of``. Beyond the last rows of a series, only those rows decide its times."""
        assert self.codes is not None
        if (is_inside := firsts <= self.last_steps[:, 0][items]).all():
            return slice(None), slice(None)
        last_steps = self.last_steps[items]
        last_codes = self.codes[self.firsts[items, None] + last_steps]
        own = np.where(is_inside, items, -1)
        return kinds_of([own, *(firsts[:, None] - last_steps).T, *last_codes.T])

    def _coded(
        self, pd: Any, items: Array, firsts: Array, count: int, freq: Frequency, zone: Any
    ) -> tuple[Any, Array]:
        """Some times, and for each step, in the shape (firsts, count), its place among them."""
        assert self.codes is not None
        lengths, heads = self.lengths[items], self.firsts[items]
        if len(items) and firsts.min() >= 0 and (firsts + count <= lengths).all():
            codes = np.lib.stride_tricks.sliding_window_view(self.codes, count)[heads + firsts]
        else:
            steps = firsts[:, None] + np.arange(count)
            inside = steps.clip(0, lengths[:, None] - 1)
            codes = self.codes[heads[:, None] + inside]
            codes = np.where(inside == steps, codes, np.minimum(codes, ~codes))
        new = np.flatnonzero(codes < 0)
        codes = codes.astype(np.intp)
        if not len(new):
            return self.values, codes
        windows = new // count
        last_steps = self.last_steps[items]
        last = self.clock[self.codes[heads[:, None] + last_steps]]
        units, more = (firsts[:, None] - last_steps) * freq.multiple, new % count * freq.multiple
        if freq.unit in _NUMPY_UNITS:  # Steps of one length leave the median where it is.
            clock = _moved(_median(_moved(last, units, freq.unit))[windows], more, freq.unit)
        else:
            clock = _median(_moved(last[windows], units[windows] + more[:, None], freq.unit))
        made = self._like(pd, clock, ~codes.take(new), freq, zone)
        codes.put(new, len(self.values) + np.arange(len(made)))
        return self.values.append(made), codes

    def _like(self, pd: Any, clock: Array, models: Array, freq: Frequency, zone: Any) -> Any:
        """Local times that the frame lacks, each written like the value with its model's code."""
        if self.values.inferred_type == "string":
            texts = np.asarray(self.values, object)[models]
            made = map(_written_like, np.datetime_as_string(clock, "ns").tolist(), texts)
            return pd.Index(list(made), dtype=self.values.dtype)
        times = pd.DatetimeIndex(clock)
        if zone is not None and freq.unit not in WITHIN_DAYS:
            earlier = np.ones(len(times), bool)
            times = times.tz_localize(zone, ambiguous=earlier, nonexistent="shift_forward")
        elif zone is not None:
            # Hours go on evenly through a change of the clocks.
            times = times + (self.instants - self.clock)[models]
            times = times.tz_localize("UTC").tz_convert(zone)
        example = self.values[0]
        if not hasattr(example, "hour"):
            return pd.Index(times.date, dtype=self.values.dtype)
        if zone is None and example.tzinfo is not None:
            zones = [value.tzinfo for value in self.values[models]]
            return pd.Index([time.tz_localize(own) for time, own in zip(times, zones)], object)
        return times.astype(self.values.dtype)


def ordinals_from(starts: Array, firsts: Array, count: int, freq: Frequency) -> Array:
    """Those of ``count`` steps from each of ``firsts``, in series that have these ``starts``."""
    table: Array = (starts + firsts * freq.multiple)[:, None] + np.arange(count) * freq.multiple
    return table.ravel()


def _median(times: Array) -> Array:
    return np.sort(times, axis=1)[:, _LAST_ROWS // 2]


def _moved(clock: Array, units: Array, unit: str) -> Array:
    """Local times, (steps, rows), moved by whole units. Rows agree on their day of the month."""
    if unit in _NUMPY_UNITS:
        return np.asarray(clock + units.astype(f"m8[{_NUMPY_UNITS[unit]}]"), clock.dtype)
    days, months = clock.astype("M8[D]"), clock.astype("M8[M]")
    if unit == "B":
        moved = np.busday_offset(days, units)
    else:
        # A month's last day stands for the 31st, unless other rows show that it is the 30th.
        is_last = (days + _DAY).astype("M8[M]") != months
        day = np.where(is_last, 30, (days - months).astype(np.int64)).min(axis=1, keepdims=True)
        months = months + units * _MONTHS[unit] * _MONTH
        ends = (months + _MONTH).astype("M8[D]") - _DAY
        moved = np.minimum(months.astype("M8[D]") + day * _DAY, ends)
    return np.asarray(moved + (clock - days), clock.dtype)


def _written_like(time: str, model: str) -> str:
    """``time``, which is in full ISO 8601, with the separators, digits and offset of ``model``."""
    parts, found = _ISO.match(time), _ISO.match(model)
    if parts is None or found is None:
        return time
    for group in range(found.lastindex or 0, 0, -1):
        digits, width = parts[group], len(found[group])
        digits = digits[:width] if group == _ISO.groups else digits.lstrip("0").zfill(width)
        model = model[: found.start(group)] + digits + model[found.end(group) :]
    return model


class FrameStyle(NamedTuple):
    """``keys`` is a pandas frame of the id columns, with a row for each series."""

    library: Library
    keys: Any
    time_name: Any
    stamps: Stamps
    zone: Any
    dimensions: list[Any] | None

    def select(self, items: Array) -> FrameStyle:
        return self._replace(keys=self.keys.take(items), stamps=self.stamps.select(items))
