"""From a DataFrame's timestamps to each row's series and step."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from batchkit._core._errors import SourceError
from batchkit._core._tensors import Array

from ._frequency import DASHED_CLOCK, DAYS, MONTHS, WITHIN_DAYS, Frequency, pandas
from ._ids import name_series

_DAY = 86_400_000_000
MICROSECONDS = {"D": _DAY, "h": _DAY // 24, "min": 60_000_000, "s": 1_000_000, "ms": 1000, "us": 1}


class Timeline:
    """Rows by series and time: row ``order[k]`` is step ``steps[k]`` of series ``items[k]``.

    ``heads`` are the places in that order at which series begin. If the times are timestamps,
    ``times`` has them in that order, and ``clock`` what a clock on the wall showed.
    """

    def __init__(
        self, times: Any, items: Array, ids: Sequence[Any], freq: Frequency | None, end: Any
    ) -> None:
        self._ids = ids
        self.clock: Any = None
        self.zone = None
        with pandas() as pd:
            self.given = _plain_index(pd, times)
            times, clock = self._parse(pd, self.given, items, freq)
            positions = times.to_numpy(np.int64) if times.dtype.kind in "iu" else times.asi8
            self.order = np.lexsort((positions, items))
            self.items, self.times = items[self.order], times[self.order]
            ordinals = positions[self.order]
            self._follows = np.diff(self.items, prepend=-1) == 0
            self.heads = np.flatnonzero(~self._follows)
            self.refuse(
                self.since_last(ordinals) == 0,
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
            elif isinstance(times, pd.DatetimeIndex):
                self.zone = times.tz if clock is None else None
                self.clock = self.times.tz_localize(None) if clock is None else clock[self.order]
                ordinals = self._ordinals(self.clock, freq, has_offsets=clock is not None)
            else:
                self.freq = freq or self._integer_step(ordinals)
        self.starts: Array = ordinals[self.heads]
        self.steps, off = np.divmod(ordinals - self.starts[self.items], self.freq.multiple)
        self.refuse(
            (off != 0) | (self.since_last(ordinals) == 0),
            f"has {{time}} after {{last}}, which does not fit the frequency {str(self.freq)!r}.\n"
            "Resample the series, or pass another freq.",
        )
        self.lengths: Array = np.maximum.reduceat(self.steps, self.heads) + 1
        if end is not None:
            self._end_at(end, int(ordinals.max()))

    def _end_at(self, end: Any, latest: int) -> None:
        if not (isinstance(end, str) and end == "global"):
            latest = self.freq.argument(
                "end, unless it is 'global' or 'each',", end, self.zone, backwards=True
            )
        self.lengths = (latest - self.starts) // self.freq.multiple + 1
        kept = self.steps < self.lengths[self.items]
        self.refuse(
            ~self._follows & ~kept,
            "starts at {time}, which is after end.\nLeave the series out, or pass a later end.",
        )
        self.order, self.items, self.steps = self.order[kept], self.items[kept], self.steps[kept]
        self.times, self._follows = self.times[kept], self._follows[kept]
        self.clock = None if self.clock is None else self.clock[kept]
        self.heads = np.flatnonzero(~self._follows)

    def _parse(self, pd: Any, given: Any, items: Array, freq: Frequency | None) -> tuple[Any, Any]:
        """The times, and if they came with several UTC offsets, also as they were written."""
        times, clock, is_dated = given, None, freq is None or freq.is_dated
        if given.inferred_type == "integer" and not (freq is not None and freq.is_dated):
            times = given if given.hasnans else pd.Index(given.to_numpy(np.int64))
        elif not is_dated:
            raise SourceError(
                f"the times are values such as {given[0]}, but freq={freq} is for integer times.\n"
                "Leave freq out, or pass one such as freq='h'."
            )
        elif given.dtype == object and given.inferred_type == "period":
            times = pd.Index(list(given))
        elif not isinstance(given, (pd.DatetimeIndex, pd.PeriodIndex)):
            if given.inferred_type not in ("string", "date", "datetime", "datetime64"):
                raise SourceError(
                    f"the times are {given.inferred_type} values such as {given[0]}, not "
                    "timestamps.\nName their column with timestamp, or convert them with "
                    "pd.to_datetime. Steps without dates are integers, and need no freq."
                )
            times, clock = timestamps(pd, given)
        if times.hasnans:
            row = int(times.isna().argmax())
            raise SourceError(
                f"{name_series(self._ids[items[row]])} has the time {given[row]!r:.80} in row "
                f"{row}, which is missing or not like '2031-02-03 04:00'.\n"
                "Drop the row, or convert the times with pd.to_datetime(times, format=...)."
            )
        return times, clock

    def _integer_step(self, numbers: Array) -> Frequency:
        # As steps, 20310131 and 20310201 would be 70 apart.
        low, high, ends = int(numbers.min()), int(numbers.max()), numbers % 100
        has_year = low > 10_000 and 1800 <= int(str(low)[:4]) <= 2200
        if has_year and low // 100 < high // 100 and ends.min() > 0 and ends.max() <= 53:
            raise SourceError(
                f"the times are integers from {low} to {high}, which look like dates.\nConvert "
                "them, as with pd.to_datetime(times, format='%Y%m%d'), or pass freq=1 if they "
                "count steps."
            )
        gaps = self.since_last(numbers)
        return Frequency(1 if gaps.max() < 0 or (gaps == 1).any() else self._step(numbers, "1"), "")

    def _ordinals(self, clock: Any, freq: Frequency | None, has_offsets: bool) -> Array:
        if freq is not None:
            within_days = freq.unit in WITHIN_DAYS
        else:
            within_days = bool((self.since_last(clock.normalize().asi8) == 0).any())
        if within_days and has_offsets:
            raise SourceError(
                "the times have several UTC offsets, and steps of less than a day.\n"
                "Convert them with pd.to_datetime(times, utc=True)."
            )
        if within_days:
            offsets = clock.asi8 - self.times.asi8
            self.refuse(
                self._follows & (np.diff(offsets, prepend=0) != 0),
                "has a change of the clocks between {last} and {time}.\n"
                "Convert the times to a zone without one, as with tz_convert('UTC').",
            )
        self.freq = freq or self._infer(clock)
        if self.freq.unit == "B":
            self.refuse(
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
            weekends = self.since_last(clock.to_period("W").asi8) > 0
            if np.unique(micros[weekends]).size > 1:
                return Frequency(1, "B")
            self.refuse(
                weekends,
                "skips the weekend before {time}, so its frequency is unclear.\n"
                "Pass freq='B' for business days, or freq='D'.",
            )
        if step == 2 * _DAY and clock.day_of_week.max() < 5:
            self.refuse(
                self.since_last(clock.to_period("W").asi8) > 0,
                "skips the weekend before {time}, so its frequency is unclear.\n"
                "Pass freq='2B' for every other business day, or freq='2D'.",
            )
        unit = next(unit for unit, size in MICROSECONDS.items() if step % size == 0)
        return Frequency(step // MICROSECONDS[unit], unit)

    def _step(self, positions: Array, example: str = "'h'") -> int:
        """The commonest distance between rows if it divides all others and all series have it."""
        advice = f"\nPass freq, such as freq={example}."
        gaps = self.since_last(positions)
        sizes, counts = np.unique(gaps[gaps > 0], return_counts=True)
        if counts.sum() < 2:
            who = name_series(self._ids[0])
            raise SourceError(f"{who} has too few rows to show its frequency.{advice}")
        step = int(sizes[counts.argmax()])
        unclear = "has {time} after {last}, so its frequency is unclear." + advice
        odd = gaps % step != 0 if counts.max() > 1 else gaps != step
        self.refuse(self._follows & odd, unclear)
        keeps_step = np.logical_or.reduceat(gaps == step, self.heads)
        self.refuse(self._follows & ~keeps_step[self.items], unclear)
        return step

    def since_last(self, positions: Array) -> Array:
        """How far each row is from the one before it, and -1 for the first of a series."""
        return np.where(self._follows, np.diff(positions, prepend=0), -1)

    def refuse(self, bad: Array, problem: str) -> None:
        """Raise for the first bad row. ``problem`` may hold its ``{time}`` and the ``{last}``."""
        if not bad.any():
            return
        at = int(bad.argmax())
        shown = self.times if self.zone is not None or self.clock is None else self.clock
        with pandas():
            problem = problem.format(time=shown[at], last=shown[at - 1])
        raise SourceError(f"{name_series(self._ids[self.items[at]])} {problem}")


def _plain_index(pd: Any, times: Any) -> Any:
    given = pd.Index(times, dtype=times.dtype)
    return pd.Index(np.asarray(given)) if isinstance(given, pd.CategoricalIndex) else given


def timestamps(pd: Any, given: Any) -> tuple[Any, Any]:
    texts = given.astype(object)
    if given.inferred_type == "string":
        texts = texts.where(~texts.str.contains(DASHED_CLOCK, na=False))
    # Other formats leave open which number is the month.
    parse = functools.partial(pd.to_datetime, format="ISO8601", errors="coerce")
    with warnings.catch_warnings(), contextlib.suppress(ValueError):
        # For mixed offsets, pandas 2 warns and gives objects or NaT, and pandas 3 raises.
        warnings.simplefilter("ignore", FutureWarning)
        times = parse(texts)
        if isinstance(times, pd.DatetimeIndex) and not times.hasnans:
            return times, None
    times = parse(texts, utc=True)
    if times.hasnans:
        return times, None
    codes, distinct = texts.map(str).factorize()
    return times, pd.DatetimeIndex([pd.Timestamp(each).tz_localize(None) for each in distinct])[
        codes
    ]
