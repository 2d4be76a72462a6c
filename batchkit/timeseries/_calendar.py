"""The calendar and age features of gluonts, in tables that all series share."""

from __future__ import annotations

import numpy as np

from batchkit._core._dtypes import DType
from batchkit._core._tensors import Array

from ._cut import Track
from ._frequency import Frequency, pandas

# An attribute of a PeriodIndex, with the values that map to -0.5 and 0.5.
_SECOND, _MINUTE, _HOUR = ("second", 0, 59), ("minute", 0, 59), ("hour", 0, 23)
_DAY, _WEEK, _MONTH = ("day", 1, 31), ("week", 1, 53), ("month", 1, 12)
_DATE = (("day_of_week", 0, 6), _DAY, ("day_of_year", 1, 366))
_FEATURES = {
    **dict.fromkeys(["us", "ms", "s"], (_SECOND, _MINUTE, _HOUR, *_DATE)),
    "min": (_MINUTE, _HOUR, *_DATE),
    "h": (_HOUR, *_DATE),
    "D": _DATE,
    "B": _DATE,
    "W": (_DAY, _WEEK),
    "M": (_MONTH,),
    "Q": (_MONTH,),
    "Y": (),
}


def calendar(freq: Frequency, starts: Array, lengths: Array, dtype: DType) -> Track:
    ordinals, firsts = _distinct_times(freq.multiple, starts, lengths)
    features = _FEATURES[freq.unit]
    table = np.empty((len(ordinals), len(features)), dtype)
    periods = freq.periods(ordinals)
    with pandas():
        for column, (name, least, most) in enumerate(features):
            table[:, column] = (np.asarray(getattr(periods, name)) - least) / (most - least) - 0.5
    return Track(table, firsts, lengths)


def age(lengths: Array, dtype: DType) -> Track:
    table = np.log10(np.arange(lengths.max(), dtype=dtype) + 2)
    return Track(table[:, None], np.zeros_like(lengths), lengths)


def _distinct_times(multiple: int, starts: Array, lengths: Array) -> tuple[Array, Array]:
    """Each time that any series has, once, and the place among them at which each series starts."""
    # Series at 00:00, 00:15, ... and at 00:05, 00:20, ... have no time in common.
    order = np.lexsort((starts, starts % multiple))
    firsts = np.empty_like(starts)
    runs: list[list[int]] = []
    before = 0
    for item, start, length in zip(order.tolist(), starts[order].tolist(), lengths[order].tolist()):
        if not runs or (start - runs[-1][0]) % multiple or start > runs[-1][1]:
            before += (runs[-1][1] - runs[-1][0]) // multiple if runs else 0
            runs.append([start, start])
        firsts[item] = before + (start - runs[-1][0]) // multiple
        runs[-1][1] = max(runs[-1][1], start + length * multiple)
    times = [np.arange(start, stop, multiple, dtype=np.int64) for start, stop in runs]
    return np.concatenate(times), firsts
