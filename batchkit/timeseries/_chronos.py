"""The layout of Chronos' datasets: a series has an ``id``, and a list of times but no start.

Values are read by position, as in any record. So the first time is the start, and the last one
shows whether a step was skipped or repeated. The times between them are not read.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from batchkit._core._errors import SourceError

from ._frequency import Frequency, pandas
from ._packed import FEATURES
from ._timeline import Timeline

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


def wrong_end(first: Any, last: Any, steps: int, freq: Frequency) -> str:
    return (
        f"has {steps} times from {first} to {last}, which are not steps of {str(freq)!r} without a "
        "gap.\nPass their frequency as freq. If steps are missing, make a frame with a row for "
        "each time, as with explode, and use Series.from_dataframe."
    )
