"""The small built-in types: each as a list of parts, and back."""

from __future__ import annotations

import datetime as dt
import functools
import importlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from batchkit._core._errors import SerdeError, require
from batchkit._core._tree import ATOMS

from ._format import MAX_COMPARED_BYTES, MAX_EQUAL_HASHES

_MICROSECOND = dt.timedelta(microseconds=1)
_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_YEARS = range(-62_135_596_800 * 10**6, 253_402_300_800 * 10**6)  # 1 to 9999, in microseconds.


def _pandas() -> Any:
    return require("pandas", "A stored pandas value", SerdeError)


@functools.cache
def _zone_names() -> set[str]:
    import zoneinfo

    return zoneinfo.available_timezones()


def zone_parts(moment: dt.datetime | dt.time) -> list[Any]:
    """The offset from UTC in microseconds, which fixes the instant, and the zone's name."""
    offset = moment.utcoffset()
    name = getattr(moment.tzinfo, "key", None) or getattr(moment.tzinfo, "zone", None)
    return [None if offset is None else offset // _MICROSECOND, name]


def time_zone(offset: int | None, name: str | None) -> dt.tzinfo | None:
    # Only a listed name may reach ZoneInfo, which would take any other for a path or a module.
    if name is not None and name in _zone_names():
        import zoneinfo

        return zoneinfo.ZoneInfo(name)
    return None if offset is None else dt.timezone(offset * _MICROSECOND)


def _date_parts(day: dt.date) -> list[Any]:
    return [day.year, day.month, day.day]


def _time_parts(time: dt.datetime | dt.time) -> list[Any]:
    return [time.hour, time.minute, time.second, time.microsecond, time.fold, *zone_parts(time)]


def _time(*parts: Any) -> dt.time:
    hour, minute, second, microsecond, fold, offset, name = parts
    return dt.time(hour, minute, second, microsecond, time_zone(offset, name), fold=fold)


def _datetime(year: int, month: int, day: int, *time: Any) -> dt.datetime:
    moment = dt.datetime.combine(dt.date(year, month, day), _time(*time))
    offset = time[-2]
    # pytz does not use fold, and zones' rules change; the instant must not.
    for candidate in (moment, moment.replace(fold=1 - moment.fold)):
        if zone_parts(candidate)[0] == offset:
            return candidate
    return moment.replace(tzinfo=time_zone(offset, None))


def _ticks(value: Any) -> list[Any]:
    return [value.__reduce__()[1][0], value.unit]  # Ten times as quick as through `asm8`.


def _unit(unit: Any) -> Any:
    if unit not in _PER_SECOND:
        raise ValueError("a time unit is unknown")
    return unit


def _timestamp(ticks: int, unit: str, offset: int | None, name: str | None) -> Any:
    utc = exactly(int, ticks) * 10**6 // _PER_SECOND[_unit(unit)]
    # Beyond datetime's years a zone has no rules, and pandas would make up a local time.
    if name is not None and (utc not in _YEARS or utc + exactly(int, offset) not in _YEARS):
        offset, name = exactly(int, offset), None
    make, (_, *others) = _reduced_timestamp(unit, offset, name)
    return make(ticks, *others)


@functools.lru_cache(maxsize=64, typed=True)
def _reduced_timestamp(unit: str, offset: int | None, name: str | None) -> Any:
    """How pickle makes one of this unit and zone, in a tenth of the constructor's time."""
    stamp, zone = _pandas().Timestamp(np.datetime64(0, _unit(unit))), time_zone(offset, name)
    return (stamp if zone is None else stamp.tz_localize("UTC").tz_convert(zone)).__reduce__()


def _period(ordinal: int, frequency: str) -> Any:
    # pandas takes most of a minute to refuse a frequency of 30,000 digits.
    if len(exactly(str, frequency)) > 64:
        raise ValueError("its frequency is malformed")
    return _periods(frequency)(ordinal=exactly(int, ordinal))


@functools.lru_cache(maxsize=64)
def _periods(frequency: str) -> Callable[..., Any]:
    """pandas 2 takes thirty times as long to parse a frequency as to make a period."""
    period = _pandas().Period
    return functools.partial(period, freq=period(ordinal=0, freq=frequency).freq)


def checked_keys(keys: Sequence[Any]) -> Sequence[Any]:
    """The keys of a dict or set, unless building it would take quadratic time."""
    few_and_plain = len(keys) <= MAX_EQUAL_HASHES and ATOMS.issuperset(map(type, keys))
    if few_and_plain or len(set(map(hash, keys))) == len(keys):
        return keys
    alike = defaultdict(list)
    for key in keys:
        alike[hash(key)].append(key)
    if max(map(len, alike.values())) > MAX_EQUAL_HASHES:
        raise ValueError(f"more than {MAX_EQUAL_HASHES} of its keys have one hash")
    if sum(_comparing(group) for group in alike.values() if group[1:]) > MAX_COMPARED_BYTES**2:
        raise ValueError(
            "integers among its keys have the same hash as Decimals among them, and are over the "
            f"limit for that ({MAX_COMPARED_BYTES} bytes for one pair)"
        )
    return keys


def _comparing(keys: list[Any]) -> int:
    """The work of comparing these keys. An integer is made a Decimal for each that it meets."""
    from decimal import Decimal

    parts = list(_innermost(keys))
    squares = sum((part.bit_length() // 8) ** 2 for part in parts if type(part) is int)
    return squares * sum(type(part) is Decimal for part in parts)


def _innermost(keys: Iterable[Any]) -> Iterator[Any]:
    for key in keys:
        yield from _innermost(key) if isinstance(key, (tuple, frozenset)) else (key,)


def _from_text(module: str, name: str) -> Callable[[str], Any]:
    find = functools.cache(lambda: getattr(importlib.import_module(module), name))
    return lambda text: find()(exactly(str, text))


def exactly(kind: type, value: Any) -> Any:
    if type(value) is not kind:
        raise ValueError(f"a {kind.__name__} was expected")
    return value


def _sorted(items: Any) -> list[Any]:
    return sorted(items, key=_as_text)


def _as_text(item: Any) -> str:
    try:
        return repr(item)
    except ValueError:  # Python refuses to print an integer of thousands of digits in decimal.
        return " ".join(hex(it) if type(it) is int else repr(it) for it in _innermost([item]))


# Classes go by library and name, so that no library is imported before a value needs it.
_TYPES: list[tuple[str, str, Callable[[Any], list[Any]], Callable[..., Any]]] = [
    ("tuple", "builtins.tuple", list, lambda *items: items),
    ("set", "builtins.set", _sorted, lambda *items: set(checked_keys(items))),
    ("frozenset", "builtins.frozenset", _sorted, lambda *items: frozenset(checked_keys(items))),
    ("complex", "builtins.complex", lambda z: [z.real, z.imag], lambda a, b: complex(a, b)),
    (
        "bytearray",
        "builtins.bytearray",
        lambda b: [bytes(b)],
        lambda b: bytearray(exactly(bytes, b)),
    ),
    ("decimal", "decimal.Decimal", lambda d: [str(d)], _from_text("decimal", "Decimal")),
    ("uuid", "uuid.UUID", lambda u: [str(u)], _from_text("uuid", "UUID")),
    ("path", "pathlib.PosixPath", lambda p: [str(p)], _from_text("pathlib", "Path")),
    ("path", "pathlib.WindowsPath", lambda p: [p.as_posix()], _from_text("pathlib", "Path")),
    ("date", "datetime.date", _date_parts, lambda y, m, d: dt.date(y, m, d)),
    ("time", "datetime.time", _time_parts, _time),
    ("datetime", "datetime.datetime", lambda t: _date_parts(t) + _time_parts(t), _datetime),
    (
        "timedelta",
        "datetime.timedelta",
        lambda span: [span.days, span.seconds, span.microseconds],
        lambda days, seconds, microseconds: dt.timedelta(days, seconds, microseconds),
    ),
    ("np.str", "numpy.str_", lambda s: [s[:]], lambda s: np.str_(exactly(str, s))),
    ("np.bytes", "numpy.bytes_", lambda b: [b[:]], lambda b: np.bytes_(exactly(bytes, b))),
    (
        "pd.Period",
        "pandas.Period",
        lambda period: [int(period.ordinal), period.freqstr],
        _period,
    ),
    ("pd.Timestamp", "pandas.Timestamp", lambda t: _ticks(t) + zone_parts(t), _timestamp),
    (
        "pd.Timedelta",
        "pandas.Timedelta",
        _ticks,
        lambda ticks, unit: _pandas().Timedelta(np.timedelta64(ticks, _unit(unit))),
    ),
    (
        "pd.Interval",
        "pandas.Interval",
        lambda interval: [interval.left, interval.right, interval.closed],
        lambda left, right, closed: _pandas().Interval(left, right, closed),
    ),
    ("pd.NaT", "pandas.NaTType", lambda _: [], lambda: _pandas().NaT),
    ("pd.NA", "pandas.NAType", lambda _: [], lambda: _pandas().NA),
]

BUILDERS = {kind: build for kind, _, _, build in _TYPES}
_SPLITTERS = {cls: (kind, split) for kind, cls, split, _ in _TYPES}


def splitter(cls: type) -> tuple[str, Callable[[Any], list[Any]]] | None:
    return _SPLITTERS.get(f"{cls.__module__.partition('.')[0]}.{cls.__qualname__}")
