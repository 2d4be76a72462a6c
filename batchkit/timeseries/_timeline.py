"""From a DataFrame's timestamps to each row's series and step."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from batchkit._core._errors import SourceError
from batchkit._core._offsets import first_rows, ranges
from batchkit._core._tensors import Array

from ._codes import factorize, taken
from ._frequency import DASHED_CLOCK, DAYS, MONTHS, WITHIN_DAYS, Frequency, pandas
from ._ids import name_series
from ._runs import Runs

Places: TypeAlias = tuple[Array | slice, Array | slice]

_DAY = 86_400_000_000
MICROSECONDS = {"D": _DAY, "h": _DAY // 24, "min": 60_000_000, "s": 1_000_000, "ms": 1000, "us": 1}
_KINDS_OF_TIMES = ("integer", "string", "date", "datetime", "datetime64", "period")


class Timeline:
    """The rows by series and time, as ``runs``, and the step of each.

    ``given`` has the distinct times in their order, as the frame wrote them, and ``times`` has them
    parsed. If they are timestamps, ``clock`` has what a clock on the wall showed. ``ticks`` counts
    them in steps.
    """

    def __init__(
        self, times: Any, items: Array, ids: Sequence[Any], freq: Frequency | None, end: Any
    ) -> None:
        self._ids = ids
        self.clock: Any = None
        self.zone = None
        self._placed: tuple[Array, Places] | None = None
        with pandas() as pd:
            column = _plain_index(pd, times)
            codes, self.given = _distinct(column)
            times, clock = self._parse(pd, self.given, freq)
            if times.hasnans:
                row = int(times.isna()[codes].argmax())
                raise SourceError(
                    f"{name_series(ids[items[row]])} has the time {column[row]!r:.80} in row "
                    f"{row}, which is missing or not like '2031-02-03 04:00'.\n"
                    "Drop the row, or convert the times with pd.to_datetime(times, format=...)."
                )
            ordinals = times.to_numpy(np.int64) if times.dtype.kind in "iu" else times.asi8
            if (ordinals[1:] < ordinals[:-1]).any():
                order = ordinals.argsort(kind="stable")
                ranks = np.empty_like(order)
                ranks[order] = np.arange(len(order))
                codes, ordinals = taken(ranks, codes, out=codes), ordinals[order]
                self.given, times = self.given[order], times[order]
                clock = None if clock is None else clock[order]
            self.times, self.runs = times, Runs(items, codes, len(times))
            self.refuse(
                self.runs.gaps(ordinals) == 0,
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
                self.clock = times.tz_localize(None) if clock is None else clock
                ordinals = self._ordinals(self.clock, freq, has_offsets=clock is not None)
            else:
                self.freq = freq or self._integer_step(ordinals)
        runs, gaps = self.runs, self.runs.gaps(ordinals)
        self.refuse(
            (gaps % self.freq.multiple != 0) | (gaps == 0),
            f"has {{time}} after {{last}}, which does not fit the frequency {str(self.freq)!r}.\n"
            "Resample the series, or pass another freq.",
        )
        self.starts: Array = ordinals[runs.codes[runs.heads]]
        self.ticks: Array = ordinals // self.freq.multiple
        self.lengths: Array = self.steps_at(runs.heads + runs.rows - 1, slice(None)) + 1
        if end is not None:
            self._end_at(end, int(ordinals.max()))

    def steps_at(self, rows: Array, series: Array | slice) -> Array:
        steps: Array = self.ticks[self.runs.codes[rows]] - self.starts[series] // self.freq.multiple
        return steps

    def places(self, lengths: Array) -> Places:
        """Which rows lie in series of these lengths, and where in a table of those, end to end.

        A slice stands for all.
        """
        if self._placed is None or (self._placed[0] != lengths).any():
            self._placed = lengths, self._places(lengths)
        return self._placed[1]

    def _places(self, lengths: Array) -> Places:
        runs = self.runs
        last = self.steps_at(runs.heads + runs.rows - 1, slice(None))
        if (last == runs.rows - 1).all() and (lengths <= runs.rows).all():
            all_fit = (lengths == runs.rows).all()
            return slice(None) if all_fit else ranges(runs.heads, lengths), slice(None)
        places, firsts = taken(self.ticks, runs.codes), first_rows(lengths)
        places += (firsts - self.starts // self.freq.multiple).repeat(runs.rows)
        if (last < lengths).all():
            return slice(None), places
        kept = np.flatnonzero(places < (firsts + lengths).repeat(runs.rows))
        return kept, places[kept]

    def _end_at(self, end: Any, latest: int) -> None:
        if not (isinstance(end, str) and end == "global"):
            latest = self.freq.argument(
                "end, unless it is 'global' or 'each',", end, self.zone, backwards=True
            )
        self.lengths = (latest - self.starts) // self.freq.multiple + 1
        runs = self.runs
        self.refuse_rows(
            runs.heads[self.lengths <= 0],
            "starts at {time}, which is after end.\nLeave the series out, or pass a later end.",
        )
        if not isinstance(kept := self._places(self.lengths)[0], slice):
            self.runs = Runs(runs.items[kept], runs.codes[kept], len(self.times))
            self.runs.order = runs.in_frame(kept)

    def _parse(self, pd: Any, given: Any, freq: Frequency | None) -> tuple[Any, Any]:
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
        gaps = self.runs.gaps(numbers)
        return Frequency(
            1 if (gaps < 0).all() or (gaps == 1).any() else self._step(numbers, "1"), ""
        )

    def _ordinals(self, clock: Any, freq: Frequency | None, has_offsets: bool) -> Array:
        if freq is not None:
            within_days = freq.unit in WITHIN_DAYS
        else:
            within_days = bool((self.runs.gaps(clock.normalize().asi8) == 0).any())
        if within_days and has_offsets:
            raise SourceError(
                "the times have several UTC offsets, and steps of less than a day.\n"
                "Convert them with pd.to_datetime(times, utc=True)."
            )
        if within_days:
            offsets = clock.asi8 - self.times.asi8
            self.refuse(
                self.runs.gaps(offsets) != 0,
                "has a change of the clocks between {last} and {time}.\n"
                "Convert the times to a zone without one, as with tz_convert('UTC').",
            )
        self.freq = freq or self._infer(clock)
        if self.freq.unit == "B" and (is_weekend := np.asarray(clock.day_of_week) > 4).any():
            self.refuse_rows(
                np.flatnonzero(is_weekend[self.runs.codes]),
                "has a row for {time}, which is not a business day.\nDrop it, or pass freq='D'.",
            )
        ordinals: Array = clock.to_period(self.freq.base).asi8
        return ordinals

    def _infer(self, clock: Any) -> Frequency:
        micros = clock.to_numpy().astype("datetime64[us]").view(np.int64)
        first, month_ends = clock[self.runs.codes[0]], bool(clock.is_month_end.all())
        if (month_ends or np.ptp(np.asarray(clock.day)) == 0) and np.ptp(micros % _DAY) == 0:
            months = self._step(np.asarray(clock.year * 12 + clock.month, np.int64))
            # Only a first or a last day shows where a quarter or a year ends.
            last = first.month - 1 if month_ends else -1
            if first.day == 1:
                last = first.month - 2
            if months % 12 == 0:
                return Frequency(months // 12, "Y", MONTHS[last])
            return (
                Frequency(1, "Q", MONTHS[9 + last % 3]) if months == 3 else Frequency(months, "M")
            )
        step = self._step(micros)
        if step % (7 * _DAY) == 0:
            return Frequency(step // (7 * _DAY), "W", DAYS[first.day_of_week])
        if step == _DAY and clock.day_of_week.max() < 5:
            weekends = self.runs.gaps(clock.to_period("W").asi8) > 0
            if np.unique(micros[self.runs.after[weekends]]).size > 1:
                return Frequency(1, "B")
            self.refuse(
                weekends,
                "skips the weekend before {time}, so its frequency is unclear.\n"
                "Pass freq='B' for business days, or freq='D'.",
            )
        if step == 2 * _DAY and clock.day_of_week.max() < 5:
            self.refuse(
                self.runs.gaps(clock.to_period("W").asi8) > 0,
                "skips the weekend before {time}, so its frequency is unclear.\n"
                "Pass freq='2B' for every other business day, or freq='2D'.",
            )
        unit = next(unit for unit, size in MICROSECONDS.items() if step % size == 0)
        return Frequency(step // MICROSECONDS[unit], unit)

    def _step(self, positions: Array, example: str = "'h'") -> int:
        """The commonest distance between rows if it divides all others and all series have it."""
        advice = f"\nPass freq, such as freq={example}."
        runs, gaps = self.runs, self.runs.gaps(positions)
        onwards = gaps > 0
        sizes = np.unique(gaps[onwards])
        counts = np.bincount(sizes.searchsorted(gaps[onwards]), runs.weights[onwards])
        if counts.sum() < 2:
            who = name_series(self._ids[0])
            raise SourceError(f"{who} has too few rows to show its frequency.{advice}")
        step = int(sizes[counts.argmax()])
        unclear = "has {time} after {last}, so its frequency is unclear." + advice
        self.refuse(gaps % step != 0 if counts.max() > 1 else gaps != step, unclear)
        self.refuse_rows(runs.heads[(runs.rows > 1) & ~runs.have(gaps == step)] + 1, unclear)
        return step

    def refuse(self, links: Array, problem: str) -> None:
        """Raise for the first row that one of the links that are true leads to."""
        if links.any():
            self.refuse_rows(np.flatnonzero(self.runs.by_row(links, False)), problem)

    def refuse_rows(self, rows: Array, problem: str) -> None:
        """Raise for the first of these rows. ``problem`` may hold its ``{time}`` and ``{last}``."""
        if not len(rows):
            return
        at, codes = int(rows[0]), self.runs.codes
        shown = self.times if self.zone is not None or self.clock is None else self.clock
        with pandas():
            problem = problem.format(time=shown[codes[at]], last=shown[codes[at - 1]])
        raise SourceError(f"{name_series(self._ids[self.runs.items[at]])} {problem}")


def _distinct(times: Any) -> tuple[Array, Any]:
    """A code for each row, and the times that they stand for. A time may have several codes."""
    # The first rows mostly settle it.
    are_apart = times.dtype.kind in "iuM" and all(
        part.is_monotonic_increasing and part.is_unique for part in (times[:1024], times)
    )
    if times.inferred_type in _KINDS_OF_TIMES and not are_apart:
        codes, distinct = factorize(times, use_na_sentinel=False)
        # Objects with a zone are equal whatever their clocks show, and NaT would become NaN.
        if times.dtype != object or not (
            distinct.hasnans or any(getattr(time, "tzinfo", None) is not None for time in distinct)
        ):
            return codes, distinct
    return np.arange(len(times), dtype=np.int64), times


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
    clock = pd.DatetimeIndex([pd.Timestamp(each).tz_localize(None) for each in distinct])
    return times, clock[codes]
