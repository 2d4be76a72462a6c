"""The layout of Chronos' datasets: a series has an ``id``, and a list of times but no start.

Values are read by position, as in any record. So the first time is the start, and each of the
others must be the next step.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from batchkit._core._errors import SourceError
from batchkit._core._offsets import first_rows, ranges
from batchkit._core._tensors import Array

from ._frequency import Frequency, pandas
from ._packed import FEATURES
from ._timeline import MICROSECONDS, Timeline, timestamps

TIMES = "timestamp"
# A frequency is inferred from this many times at the head of this many series.
HEAD, _FIRST_SERIES = 100, 16


def _is_sequence(value: Any) -> bool:
    return isinstance(value, (list, tuple)) or np.ndim(value) > 0


def gluonts_names(names: Sequence[str], lists: Sequence[str]) -> list[str]:
    """``names`` with the id and the target under gluonts' names. ``lists`` are those of lists."""
    renamed = {}
    if "id" in names:
        # A dataset such as M5 has an item_id too, which several series share.
        renamed = {"id": "item_id", "item_id": "id"}
    values = [name for name in lists if name != TIMES and name not in FEATURES]
    if "target" not in names and len(values) == 1:
        renamed[values[0]] = "target"
    return [renamed.get(name, name) for name in names]


def record_has_times(record: Any) -> bool:
    return (
        isinstance(record, Mapping)
        and record.get("start") is None
        and _is_sequence(record.get(TIMES))
    )


def renamed_record(record: Mapping[str, Any]) -> dict[str, Any]:
    lists = [name for name, value in record.items() if _is_sequence(value)]
    return dict(zip(gluonts_names(list(record), lists), record.values()))


def frequency_of(heads_of_series: Iterator[Any]) -> Frequency | None:
    """The frequency that the first ``HEAD`` times of the first series show, if they show one."""
    heads = [list(head) for head in itertools.islice(heads_of_series, _FIRST_SERIES)]
    if any(heads):
        items = np.arange(len(heads)).repeat([len(head) for head in heads])
        with pandas() as pd, contextlib.suppress(SourceError):
            joined = pd.Series([time for head in heads for time in head])
            return Timeline(joined, items, range(len(heads)), None, None).freq
    return None


def wrong_count(times: int, steps: int) -> str:
    return (
        f"has {times} values of {TIMES!r} but {steps} steps of target.\n"
        "Give each series at least one step, and a time for each."
    )


def first_misfit(
    times: Any, starts: Array, counts: Array, freq: Frequency
) -> tuple[int, str] | None:
    """The first series with a time that is not its next step, and what is wrong with it.

    ``times`` has the times of several series end to end, and ``starts`` their first ordinals.
    """
    firsts = first_rows(counts)
    if isinstance(times, np.ndarray) and times.dtype.kind == "M" and freq.unit in MICROSECONDS:
        # Times that are evenly spaced need no calendar, which is many times slower.
        even = np.diff(times) == np.timedelta64(freq.multiple * MICROSECONDS[freq.unit], "us")
        even[firsts[1:] - 1] = True
        if even.all():
            return None
    wanted = starts.repeat(counts) + ranges(0, counts) * freq.multiple
    with pandas() as pd:
        given = pd.Index(times, tupleize_cols=False)
        wrong = _ordinals(pd, given, freq) != wanted
    if not wrong.any():
        return None
    at = int(wrong.argmax())
    item = int(firsts.searchsorted(at, "right")) - 1
    return item, (
        f"has the time {given[at]} at position {at - firsts[item]}, where steps of {str(freq)!r} "
        f"from its first time give {freq.period(wanted[at])}.\nPass the frequency of the times as "
        "freq. To sort them and keep their gaps, make a frame with a row for each time, as with "
        "explode, and use Series.from_dataframe. To take the values as they stand, one step "
        "apart, pass by_position=True."
    )


def _ordinals(pd: Any, times: Any, freq: Frequency) -> Array:
    """A value that is no time gets an ordinal that no step has."""
    if not freq.is_dated and times.dtype.kind in "iuf":  # A null turns integers into floats.
        return np.asarray(times)
    if freq.is_dated and times.dtype.kind != "M" and times.inferred_type in ("string", "date"):
        parsed, clock = timestamps(pd, times)
        times = times if parsed.hasnans else parsed if clock is None else clock
    if isinstance(times, pd.DatetimeIndex) and freq.is_dated:
        return np.asarray(times.tz_localize(None).to_period(freq.base).asi8)
    if isinstance(times, pd.PeriodIndex) and Frequency.parse(times.freqstr).base == freq.base:
        return np.asarray(times.asi8)
    ordinals = np.full(len(times), np.iinfo(np.int64).min)
    with contextlib.suppress(SourceError):
        for at, time in enumerate(itertools.takewhile(lambda time: time is not None, times)):
            ordinals[at] = freq.ordinal(time, "")
    return ordinals
