"""The calendar and age features of gluonts, in tables that all series share."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from batchkit._core._offsets import first_rows
from batchkit._core._tensors import Array

from ._cut import Track
from ._frequency import Frequency, pandas
from ._packed import Packed

AGE = "age"
# By gluonts' names: an attribute of a PeriodIndex, with the values that map to -0.5 and 0.5.
_CALENDAR = {
    "second_of_minute": ("second", 0, 59),
    "minute_of_hour": ("minute", 0, 59),
    "hour_of_day": ("hour", 0, 23),
    "day_of_week": ("day_of_week", 0, 6),
    "day_of_month": ("day", 1, 31),
    "day_of_year": ("day_of_year", 1, 366),
    "week_of_year": ("week", 1, 53),
    "month_of_year": ("month", 1, 12),
}
_DATE = ("day_of_week", "day_of_month", "day_of_year")
_DEFAULTS = {
    **dict.fromkeys(
        ["us", "ms", "s"], ("second_of_minute", "minute_of_hour", "hour_of_day", *_DATE)
    ),
    "min": ("minute_of_hour", "hour_of_day", *_DATE),
    "h": ("hour_of_day", *_DATE),
    "D": _DATE,
    "B": _DATE,
    "W": ("day_of_month", "week_of_year"),
    "M": ("month_of_year",),
    "Q": ("month_of_year",),
    "Y": (),
    "": (),
}
_STEPS_AT_ONCE = 1 << 18


def default_features(freq: Frequency) -> tuple[str, ...]:
    return (*_DEFAULTS[freq.unit], AGE)


def feature_names(time_features: Any, freq: Frequency) -> tuple[str, ...]:
    """The features that the argument ``time_features`` stands for."""
    if isinstance(time_features, (bool, np.bool_)):
        return default_features(freq) if time_features else ()
    known = [*_CALENDAR, AGE]
    names = tuple(time_features) if isinstance(time_features, (list, tuple)) else (None,)
    if not all(name in known for name in names) or len(set(names)) < len(names):
        raise ValueError(
            f"time_features must be True, False or a list of different names, not "
            f"{time_features!r}.\nThe names are {', '.join(map(repr, known))}."
        )
    if not freq.is_dated and set(names) - {AGE}:
        raise ValueError(
            "the series have no dates, and so no calendar.\n"
            "Pass time_features=['age'] or time_features=False."
        )
    return names


def time_tracks(packed: Packed, names: Sequence[str], lengths: Array) -> list[Track]:
    tracks = [
        _age(packed, lengths) if is_age else _calendar(packed, list(group), lengths)
        for is_age, group in itertools.groupby(names, AGE.__eq__)
    ]
    if len(tracks) < 2 or np.ptp(packed.starts):
        return tracks
    # Where all series start together, a time has one age. One table is quicker to cut than two.
    table = packed.new_table(int(lengths.max()), len(names))
    np.concatenate([track.table for track in tracks], axis=1, out=table)
    return [tracks[0]._replace(table=table)]


def _calendar(packed: Packed, names: list[str], lengths: Array) -> Track:
    step = packed.freq.multiple
    run_starts, run_lengths, firsts = _distinct_times(step, packed.starts, lengths)
    run_firsts = first_rows(run_lengths)
    table = packed.new_table(int(run_lengths.sum()), len(names))
    for first in range(0, len(table), _STEPS_AT_ONCE):
        part = table[first : first + _STEPS_AT_ONCE]
        rows = np.arange(first, first + len(part))
        runs = run_firsts.searchsorted(rows, "right") - 1
        periods = packed.freq.periods(run_starts[runs] + (rows - run_firsts[runs]) * step)
        with pandas():
            for column, (name, least, most) in enumerate(map(_CALENDAR.__getitem__, names)):
                values = np.asarray(getattr(periods, name))
                part[:, column] = (values - least) / (most - least) - 0.5
    return Track(table, firsts, lengths)


def _age(packed: Packed, lengths: Array) -> Track:
    table = packed.new_table(int(lengths.max()), 1)
    for first in range(0, len(table), _STEPS_AT_ONCE):
        part = table[first : first + _STEPS_AT_ONCE, 0]
        part[:] = np.log10(np.arange(first, first + len(part)).astype(packed.dtype) + 2)
    return Track(table, np.zeros(len(lengths), np.int64), lengths)


def _distinct_times(step: int, starts: Array, lengths: Array) -> tuple[Array, Array, Array]:
    """The starts and lengths of runs that hold each time of any series once.

    The third array has the place in those runs, laid end to end, at which each series starts.
    """
    # Series at 00:00, 00:15, ... and at 00:05, 00:20, ... have no time in common, so each phase
    # gets a stretch of its own on one line.
    begins = starts // step - starts.min() // step
    begins += starts % step * ((begins + lengths).max() + 1)
    order = begins.argsort()
    begins = begins[order]
    reached = np.maximum.accumulate(begins + lengths[order])
    is_head = np.append(True, begins[1:] > reached[:-1])
    heads = np.flatnonzero(is_head)
    run_lengths = reached[np.append(heads[1:], len(order)) - 1] - begins[heads]
    firsts = np.empty_like(starts)
    firsts[order] = begins + (first_rows(run_lengths) - begins[heads])[is_head.cumsum() - 1]
    return starts[order[heads]], run_lengths, firsts
