"""From a DataFrame's timestamps to each row's series and step."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from batchkit._core._errors import SourceError
from batchkit._core._tensors import Array

from ._frequency import DASHED_CLOCK, DAYS, MONTHS, WITHIN_DAYS, Frequency, pandas
from ._packed import name_series

_DAY = 86_400_000_000
_MICROSECONDS = {"D": _DAY, "h": _DAY // 24, "min": 60_000_000, "s": 1_000_000, "ms": 1000, "us": 1}
# Beyond both of these, a gap is a mistyped time, and filling it could exhaust memory.
_MANY_STEPS, _STEPS_FOR_A_ROW = 10_000_000, 1000


class Timeline:
    """Rows by series and time: row ``order[k]`` is step ``steps[k]`` of series ``items[k]``.

    ``heads`` are the places in that order at which series begin.
    """

    def __init__(self, times: Any, items: Array, ids: Sequence[Any], freq: Frequency | None):
        self._ids = ids
        with pandas() as pd:
            times = self._parse(pd, pd.Index(times, dtype=times.dtype), items)
            self.order = np.lexsort((times.asi8, items))
            self.items, self._times = items[self.order], times[self.order]
            self._follows = np.diff(self.items, prepend=-1) == 0
            self.heads = np.flatnonzero(~self._follows)
            self._refuse(
                self._since_last(self._times.asi8) == 0,
                "has the timestamp {time} twice.\nDrop or combine the duplicates. If the rows are "
                "of several series, name their column with item_id.",
            )
            if isinstance(times, pd.PeriodIndex):
                self.freq = freq or Frequency.parse(times.freqstr)
                if self.freq.base != Frequency.parse(times.freqstr).base:
                    raise SourceError(
                        f"the times are periods of {times.freqstr!r}, but freq is {str(freq)!r}.\n"
                        "Leave freq out, or convert them with asfreq."
                    )
                ordinals = self._times.asi8
            else:
                ordinals = self._ordinals(freq)
        self.starts: Array = ordinals[self.heads]
        self.steps, off = np.divmod(ordinals - self.starts[self.items], self.freq.multiple)
        self._refuse(
            (off != 0) | (self._since_last(ordinals) == 0),
            f"has {{time}} after {{last}}, which does not fit the frequency {str(self.freq)!r}.\n"
            "Resample the series, or pass another freq.",
        )
        self.lengths: Array = np.maximum.reduceat(self.steps, self.heads) + 1
        total = self.lengths.sum(dtype=np.float64)
        if total > max(_MANY_STEPS, _STEPS_FOR_A_ROW * len(items)):
            gaps = self._since_last(self.steps)
            self._refuse(
                gaps == gaps.max(),
                f"jumps from {{last}} to {{time}}, so that {len(items):,} rows would become "
                f"{total:,.0f} steps of {str(self.freq)!r}.\nCheck these times and freq.",
            )

    def _parse(self, pd: Any, given: Any, items: Array) -> Any:
        if isinstance(given, pd.CategoricalIndex):
            given = pd.Index(np.asarray(given))
        if given.dtype == object and given.inferred_type == "period":
            given = pd.Index(list(given))
        times = given
        if not isinstance(given, (pd.DatetimeIndex, pd.PeriodIndex)):
            if given.inferred_type not in ("string", "date", "datetime", "datetime64"):
                raise SourceError(
                    f"the times are {given.inferred_type} values such as {given[0]}, not "
                    "timestamps.\nName their column with timestamp, or convert them with "
                    "pd.to_datetime."
                )
            texts = given.astype(object)
            if given.inferred_type == "string":
                texts = texts.where(~texts.str.contains(DASHED_CLOCK, na=False))
            with warnings.catch_warnings(), contextlib.suppress(ValueError):
                # For mixed offsets, pandas 2 warns and gives objects, and pandas 3 raises.
                warnings.simplefilter("ignore", FutureWarning)
                # Other formats leave open which number is the month.
                times = pd.to_datetime(texts, format="ISO8601", errors="coerce")
            if not isinstance(times, pd.DatetimeIndex):
                raise SourceError(
                    "the times have several UTC offsets.\n"
                    "Convert them with pd.to_datetime(times, utc=True)."
                )
        if times.hasnans:
            row = int(times.isna().argmax())
            raise SourceError(
                f"{name_series(self._ids[items[row]])} has the time {given[row]!r:.80} in row "
                f"{row}, which is missing or not like '2031-02-03 04:00'.\n"
                "Drop the row, or convert the times with pd.to_datetime(times, format=...)."
            )
        return times

    def _ordinals(self, freq: Frequency | None) -> Array:
        clock = self._times.tz_localize(None)
        if freq is not None:
            within_days = freq.unit in WITHIN_DAYS
        else:
            within_days = bool((self._since_last(clock.normalize().asi8) == 0).any())
        if within_days:
            offsets = clock.asi8 - self._times.asi8
            self._refuse(
                self._follows & (np.diff(offsets, prepend=0) != 0),
                "has a change of the clocks between {last} and {time}.\n"
                "Convert the times to a zone without one, as with tz_convert('UTC').",
            )
        self.freq = freq or self._infer(clock)
        if self.freq.unit == "B":
            self._refuse(
                np.asarray(clock.day_of_week) > 4,
                "has a row for {time}, which is not a business day.\nDrop it, or pass freq='D'.",
            )
        ordinals: Array = clock.to_period(self.freq.base).asi8
        return ordinals

    def _infer(self, clock: Any) -> Frequency:
        micros = clock.to_numpy().astype("datetime64[us]").view(np.int64)
        month_ends = bool(clock.is_month_end.all())
        if (month_ends or np.ptp(np.asarray(clock.day)) == 0) and np.ptp(micros % _DAY) == 0:
            months = self._step(np.asarray(clock.year * 12 + clock.month, np.int64))
            # Only a first or a last day shows where a quarter or a year ends.
            last = clock[0].month - 1 if month_ends else -1
            if clock[0].day == 1:
                last = clock[0].month - 2
            if months % 12 == 0:
                return Frequency(months // 12, "Y", MONTHS[last])
            return (
                Frequency(1, "Q", MONTHS[9 + last % 3]) if months == 3 else Frequency(months, "M")
            )
        step = self._step(micros)
        if step % (7 * _DAY) == 0:
            return Frequency(step // (7 * _DAY), "W", DAYS[clock[0].day_of_week])
        if step == _DAY and clock.day_of_week.max() < 5:
            weekends = self._since_last(clock.to_period("W").asi8) > 0
            if np.unique(micros[weekends]).size > 1:
                return Frequency(1, "B")
            self._refuse(
                weekends,
                "skips the weekend before {time}, so its frequency is unclear.\n"
                "Pass freq='B' for business days, or freq='D'.",
            )
        if step == 2 * _DAY and clock.day_of_week.max() < 5:
            self._refuse(
                self._since_last(clock.to_period("W").asi8) > 0,
                "skips the weekend before {time}, so its frequency is unclear.\n"
                "Pass freq='2B' for every other business day, or freq='2D'.",
            )
        unit = next(unit for unit, size in _MICROSECONDS.items() if step % size == 0)
        return Frequency(step // _MICROSECONDS[unit], unit)

    def _step(self, positions: Array) -> int:
        """The commonest distance between rows if it divides all others and all series have it."""
        advice = "\nPass freq, such as freq='h'."
        gaps = self._since_last(positions)
        sizes, counts = np.unique(gaps[gaps > 0], return_counts=True)
        if counts.sum() < 2:
            who = name_series(self._ids[0])
            raise SourceError(f"{who} has too few rows to show its frequency.{advice}")
        step = int(sizes[counts.argmax()])
        unclear = "has {time} after {last}, so its frequency is unclear." + advice
        odd = gaps % step != 0 if counts.max() > 1 else gaps != step
        self._refuse(self._follows & odd, unclear)
        keeps_step = np.logical_or.reduceat(gaps == step, self.heads)
        self._refuse(self._follows & ~keeps_step[self.items], unclear)
        return step

    def _since_last(self, positions: Array) -> Array:
        """How far each row is from the one before it, and -1 for the first of a series."""
        return np.where(self._follows, np.diff(positions, prepend=0), -1)

    def _refuse(self, bad: Array, problem: str) -> None:
        if bad.any():
            at = int(bad.argmax())
            with pandas():
                problem = problem.format(time=self._times[at], last=self._times[at - 1])
            raise SourceError(f"{name_series(self._ids[self.items[at]])} {problem}")
