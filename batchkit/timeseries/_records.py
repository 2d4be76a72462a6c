"""Series from records with gluonts' field names."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from batchkit._core._dtypes import DType
from batchkit._core._errors import SourceError, name_type
from batchkit._core._offsets import first_rows
from batchkit._core._tensors import Array

from ._carry import carry_in_table
from ._chronos import TIMES, first_misfit, record_has_times, renamed_record, wrong_count
from ._frequency import WITHIN_DAYS, Frequency, pandas
from ._ids import check_unnamed_record, like_ids, name_series
from ._packed import CARRIED, FEATURES, KNOWN_AHEAD, PAST_ONLY, STATIC, WAS_NAN, Packed
from ._values import categories, reals

_LIKE_A_FEATURE = re.compile(r"(past_)?feat_\w+|dynamic_feat|cat")


class Reading(NamedTuple):
    """The arguments that say how records are read, in memory and in files."""

    freq: Frequency
    dtype: DType | None
    id_fields: tuple[str, ...] | None
    by_position: bool


class _Entry(NamedTuple):
    item_id: Any
    who: str
    start: int
    fields: dict[str, Array]  # Time is the first axis.
    ahead: int


def pack_records(
    records: Iterable[Any], reading: Reading, place: Callable[[], str] | None = None
) -> Packed:
    """``place`` says, for errors, from where in a file the latest record came."""
    entries: list[_Entry] = []
    unnamed: dict[int, list[Any]] = {}
    checked: list[Any] = []
    for number, record in enumerate(records):
        try:
            record = _with_gluonts_names(record, reading.id_fields)
            entries.append(_entry(record, number, reading.freq, reading.dtype))
            if record_has_times(record) and not reading.by_position:
                _check_times(record[TIMES], entries[-1], reading.freq, checked)
            if record.get("item_id") is None:
                unnamed[number] = like_ids(record)
            _refuse_unlike(entries[0], entries[-1])
        except SourceError as error:
            if place is None:
                raise
            raise SourceError(f"{place()}: {error}") from None
    if not entries:
        raise SourceError("there are no series.\nGive at least one record.")
    if unnamed:
        number = max(unnamed, key=lambda number: bool(unnamed[number]))
        check_unnamed_record(
            number, unnamed[number], reading.id_fields, len(unnamed) < len(entries)
        )
    tables = {
        name: np.concatenate([entry.fields[name] for entry in entries])
        for name in entries[0].fields
    }
    lengths = np.array([len(entry.fields["target"]) for entry in entries], np.int64)
    starts = np.array([entry.start for entry in entries], np.int64)
    ids = [entry.item_id for entry in entries]
    gaps = {}
    for name in (name for name in CARRIED if name in tables):
        if (missing := np.isnan(tables[name])).any():
            steps = np.array([len(entry.fields[name]) for entry in entries])
            carry_in_table(tables[name], missing, first_rows(steps))
            gaps[name] = missing * np.int8(WAS_NAN)
    packed = Packed(reading.freq, ids, starts, lengths, entries[0].ahead, tables)
    packed.gaps = gaps
    return packed


def _with_gluonts_names(record: Any, id_fields: tuple[str, ...] | None) -> Any:
    renamed = renamed_record(record) if record_has_times(record) else record
    if id_fields is None or not isinstance(record, Mapping):
        return renamed
    return {**renamed, "item_id": record.get(id_fields[0]) if id_fields else None}


def check_names(names: list[Any], given: list[Any], freq: Frequency, who: str) -> None:
    """``given`` are those of the fields ``names`` that have a value."""
    for name in ("start", "target") if freq.is_dated else ("target",):
        if name not in given:
            raise SourceError(
                f"{who} has no {name!r}; its fields are {names}.\nGive each series a 'start' and a "
                "'target'. For series without dates, pass freq=1. For a table with a row for each "
                "time, use Series.from_dataframe."
            )
    for name in names:
        if name not in FEATURES and _LIKE_A_FEATURE.fullmatch(str(name)):
            raise SourceError(
                f"{who} has the field {name!r}, which would be lost.\n"
                f"Remove it, or rename it to one of {', '.join(FEATURES)}."
            )


def _entry(record: Any, number: int, freq: Frequency, dtype: DType | None) -> _Entry:
    if not isinstance(record, Mapping):
        raise SourceError(
            f"record {number} is of type {name_type(type(record))}, not a mapping.\n"
            "Give each series as a dict with 'start' and 'target'."
        )
    item_id = number if record.get("item_id") is None else record["item_id"]
    item_id = item_id.item() if isinstance(item_id, (np.number, np.str_)) else item_id
    who = name_series(item_id)
    has_times = record_has_times(record)
    given = [name for name, value in record.items() if value is not None] + ["start"] * has_times
    check_names(list(record), given, freq, who)
    fields = {"target": _field(record["target"], "target", who, dtype)}
    for name in FEATURES:
        if record.get(name) is not None:
            values = _field(record[name], name, who, dtype)
            if values.shape[1]:
                fields[name] = values
    length = len(fields["target"])
    reach = max([length, *(len(fields[name]) for name in KNOWN_AHEAD if name in fields)])
    for name, wanted in {**dict.fromkeys(KNOWN_AHEAD, reach), PAST_ONLY: length}.items():
        if name in fields and len(fields[name]) != wanted:
            other = "its target" if wanted == length else "another of its features"
            raise SourceError(
                f"{who} has {len(fields[name])} steps of {name} but {other} has {wanted}.\n"
                "Give a feature the shape (features, steps), with a value for every step."
            )
    if has_times:
        start = _start_of_times(record[TIMES], length, reach, freq, who)
    else:
        start = freq.ordinal(record.get("start"), who)
        refuse_change_of_clocks(record.get("start"), reach, freq, who)
    for name in (name for name in fields if name not in STATIC):
        _refuse_other_times(record[name], start, freq, f"{name} of {who}")
    return _Entry(item_id, who, start, fields, reach - length)


def _start_of_times(times: Any, length: int, reach: int, freq: Frequency, who: str) -> int:
    if not 0 < len(times) == length:
        raise SourceError(f"{who} {wrong_count(len(times), length)}")
    first = getattr(times, "iloc", times)[0]
    start = freq.ordinal(first, who)
    refuse_change_of_clocks(first, reach, freq, who)
    return start


def _check_times(times: Any, entry: _Entry, freq: Frequency, checked: list[Any]) -> None:
    """``checked`` is the latest list that passed. Lists are slow to parse, and often all alike."""
    if isinstance(times, list) and times == checked:
        return
    if misfit := first_misfit(times, np.array([entry.start]), np.array([len(times)]), freq):
        raise SourceError(f"{entry.who} {misfit[1]}")
    if isinstance(times, list):
        checked[:] = times


def refuse_change_of_clocks(start: Any, steps: int, freq: Frequency, who: str) -> None:
    zone = getattr(start, "tzinfo", None)
    if zone is None or zone.utcoffset(None) is not None or freq.unit not in WITHIN_DAYS:
        return
    with pandas() as pd:
        try:
            first = pd.Timestamp(start).tz_convert("UTC")
            last = first + pd.Timedelta(max(steps - 1, 0) * freq.multiple, freq.unit)
            days = pd.date_range(first, last, freq="D").append(pd.DatetimeIndex([last]))
            offsets = days.tz_convert(zone).tz_localize(None) - days.tz_localize(None)
        except (OverflowError, ValueError) as cause:
            raise SourceError(
                f"{who} lies beyond the years in which pandas can follow the clocks in {zone}.\n"
                "Check its start and the frequency, or give the start in UTC."
            ) from cause
    if offsets.nunique() > 1:
        raise SourceError(
            f"{who} has a change of the clocks in {zone}, after which its calendar would be off.\n"
            "Convert its start to a zone without one, as with tz_convert('UTC')."
        )


def _refuse_other_times(values: Any, start: int, freq: Frequency, what: str) -> None:
    """Values are read by position, so times that come with them must say the same."""
    if isinstance(values, (np.ndarray, list)):
        return
    with pandas() as pd:
        if not isinstance(values, (pd.Series, pd.DataFrame)):
            return
        times = values.index
        if not isinstance(times, (pd.DatetimeIndex, pd.PeriodIndex)):
            return
        if isinstance(values, pd.DataFrame):
            raise SourceError(
                f"{what} is a DataFrame with a row for each time, but time must be its last axis."
                "\nTranspose it, or use Series.from_dataframe."
            )
        if not freq.is_dated:
            return
        if isinstance(times, pd.PeriodIndex):
            times = times.asfreq(freq.base, how="start")
        else:
            times = times.tz_localize(None).to_period(freq.base)
        wanted = start + freq.multiple * np.arange(len(times))
        if (wrong := times.asi8 != wanted).any():
            at = int(wrong.argmax())
            raise SourceError(
                f"{what} has the time {values.index[at]} where its start and frequency give "
                f"{freq.period(wanted[at])}.\nUse Series.from_dataframe, which sorts the rows and "
                "leaves gaps unobserved."
            )


def _field(values: Any, name: str, who: str, dtype: DType | None) -> Array:
    def where(at: int) -> str:
        return f"{name} of {who}"

    array = categories(values, where) if name.endswith("_cat") else reals(values, dtype, where)
    if name in STATIC and array.ndim <= 1:
        return array.reshape(1, -1).copy()
    if name not in STATIC and array.ndim in (1, 2):
        if name != "target" and array.ndim == 1:
            array = array.reshape(min(len(array), 1), len(array))
        # A generator may fill the same array again for its next record.
        return array.T.copy()
    shapes = "(features,)" if name in STATIC else "(steps,) or (dimensions, steps)"
    raise SourceError(f"{where(0)} has the shape {array.shape}.\nGive it the shape {shapes}.")


def _refuse_unlike(first: _Entry, entry: _Entry) -> None:
    def layout(of: _Entry, name: str) -> str:
        if name not in of.fields:
            return f"no {name}"
        width = of.fields[name].shape[1:]
        return f"{name} of width {width[0]}" if width else "a univariate target"

    for name in {**first.fields, **entry.fields}:
        if layout(entry, name) != layout(first, name):
            raise SourceError(
                f"{entry.who} has {layout(entry, name)} but {first.who} has {layout(first, name)}."
                "\nGive all series the same fields and widths, with time as the last axis."
            )
    if entry.ahead != first.ahead:
        raise SourceError(
            f"the dynamic features of {entry.who} go on for {entry.ahead} steps after its target, "
            f"but those of {first.who} for {first.ahead}.\n"
            "Make them as long as the target, or longer by the same number in all series."
        )
