"""Frequencies, and times as pandas' period ordinals."""

from __future__ import annotations

import contextlib
import datetime
import functools
import re
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from batchkit._core._errors import SourceError, require
from batchkit._core._tensors import Array

MONTHS = ("JAN", "FEB", "MAR", "APR", "MAY", "JUN", "JUL", "AUG", "SEP", "OCT", "NOV", "DEC")
DAYS = ("MON", "TUE", "WED", "THU", "FRI", "SAT", "SUN")
WITHIN_DAYS = ("us", "ms", "s", "min", "h")

# pandas has renamed most of these, and takes different names for periods and for offsets.
_UNITS = {
    name: unit
    for unit, names in {
        "us": "us U",
        "ms": "ms L",
        "s": "s S",
        "min": "min Min MIN T",
        "h": "h H",
        "D": "D d",
        "B": "B b",
        "W": "W w",
        "M": "M ME MS",
        "Q": "Q QE QS",
        "Y": "Y YE YS A AS",
    }.items()
    for name in names.split()
}
_ANCHORS = {"W": DAYS, "Q": MONTHS, "Y": MONTHS}
# Only with the year first, or the month by name, is it sure which number is the day.
_CLEAR_DATE = re.compile(
    rf"\s*\d{{4}}(\d{{4}})?(\D|$)|(?=.*\b({'|'.join(MONTHS)})).*\b\d{{4}}\b", re.IGNORECASE
)
# pandas takes the 15 in "04-15" for a UTC offset, not for minutes.
DASHED_CLOCK = r"\d(?:\s+|T)\d\d?-\d"


@contextlib.contextmanager
def pandas() -> Iterator[Any]:
    module = require("pandas", "bk.timeseries", SourceError)
    with warnings.catch_warnings():
        # pandas deprecates periods of business days, which gluonts' datasets still use.
        warnings.filterwarnings("ignore", r".*(BDay|PeriodDtype\[B\])", FutureWarning)
        yield module


@functools.lru_cache(maxsize=256)
def _offset(name: str) -> Any:
    """pandas takes many times longer to parse a frequency than to make a period of it."""
    with pandas() as pd:
        return pd.Period(ordinal=0, freq=name).freq


def is_integer(value: Any) -> bool:
    return isinstance(value, (int, np.integer)) and not isinstance(value, (bool, np.timedelta64))


class Frequency(NamedTuple):
    """A step is ``multiple`` units, and an ordinal counts units. Integer times have no unit."""

    multiple: int
    unit: str
    anchor: str = ""  # The day or the month with which a period ends.

    @classmethod
    def parse(cls, freq: Any) -> Frequency:
        text = getattr(freq, "freqstr", freq)
        if re.fullmatch(r"[1-9]\d{0,17}", str(text)):
            return cls(int(text), "")
        parts = re.fullmatch(r"([1-9]\d{0,8})?([A-Za-z]+)(?:-(\w+))?", str(text).strip())
        if parts and parts[2] in _UNITS:
            multiple, unit = int(parts[1] or 1), _UNITS[parts[2]]
            anchors, anchor = _ANCHORS.get(unit, ("",)), (parts[3] or "").upper()
            if not anchor:
                return cls(multiple, unit, anchors[-1])
            if anchor in anchors:
                names_the_start = parts[2].endswith("S")
                return cls(multiple, unit, anchors[anchors.index(anchor) - names_the_start])
        raise SourceError(
            f"{freq!r} is not a frequency that series can have.\nWrite one of 'us', 'ms', 's', "
            "'min', 'h', 'D', 'B', 'W', 'M', 'Q' and 'Y', a multiple such as '15min', or 1 for "
            "series without dates."
        )

    def __str__(self) -> str:
        return f"{self.multiple if self.multiple > 1 or not self.is_dated else ''}{self.base}"

    @property
    def is_dated(self) -> bool:
        return bool(self.unit)

    @property
    def base(self) -> str:
        return f"{self.unit}-{self.anchor}" if self.anchor else self.unit

    def periods(self, ordinals: Array) -> Any:
        with pandas() as pd:
            if not self.is_dated:
                return pd.Index(ordinals)
            return pd.PeriodIndex(pd.arrays.PeriodArray(ordinals, dtype=pd.PeriodDtype(str(self))))

    def period(self, ordinal: int) -> Any:
        if not self.is_dated:
            return int(ordinal)
        with pandas() as pd:
            return pd.Period(ordinal=int(ordinal), freq=_offset(str(self)))

    def ordinal(self, start: Any, who: str) -> int:
        """The ordinal of the period that holds ``start``."""
        if not self.is_dated:
            if start is None or is_integer(start):
                return int(start or 0)
            raise SourceError(
                f"{who} has the start {start!r:.80}, but freq={self} is for series without dates.\n"
                "Pass their frequency, such as freq='h', or give an integer."
            )
        with pandas() as pd:
            if isinstance(start, pd.Period):
                own = Frequency.parse(start.freqstr)
                if own.base != self.base or own.multiple not in (1, self.multiple):
                    raise SourceError(
                        f"{who} starts at a period of frequency {start.freqstr!r}, but freq is "
                        f"{str(self)!r}.\nGive all series one frequency, and pass that."
                    )
                return int(start.ordinal)
            is_clear = (
                isinstance(start, str)
                and _CLEAR_DATE.match(start)
                and not re.search(DASHED_CLOCK, start)
            )
            if is_clear or isinstance(start, (datetime.date, np.datetime64)):
                with contextlib.suppress(ValueError, OverflowError):
                    time = start.strip() if isinstance(start, str) else pd.Timestamp(start)
                    period = pd.Period(time, _offset(self.base))
                    if period is not pd.NaT:
                        return int(period.ordinal)
        raise SourceError(
            f"{who} has the start {start!r:.80}, which is not a clear time.\n"
            "Give a timestamp, or text with the year first, such as '2031-02-03 04:00'."
        )

    def argument(self, name: str, time: Any, zone: Any, *, backwards: bool = False) -> int:
        """The ordinal of an argument that is a time, by the clocks in ``zone`` if it has a zone.

        A weekend stands for the business day after it, or with ``backwards`` for the one before.
        """
        try:
            ordinal = self.ordinal(time, name)
        except SourceError:
            example = f"a time such as {str(self.period(0))!r}" if self.is_dated else "an integer"
            raise ValueError(f"{name} must be {example} for these series, not {time!r}.") from None
        with pandas() as pd:
            if not self.is_dated or isinstance(time, pd.Period):
                return ordinal
            with contextlib.suppress(ValueError):  # A period may lie beyond a timestamp's years.
                time = pd.Timestamp(time)
                if zone is not None and time.tzinfo is not None:
                    time = time.tz_convert(zone)
                    ordinal = self.ordinal(time, name)
                ordinal -= backwards and self.unit == "B" and time.day_of_week > 4
        return ordinal
