"""The argument ``start`` of sound and video."""

from __future__ import annotations

import datetime
import math
import numbers
from collections.abc import Callable
from typing import Any

import numpy as np

from batchkit.transforms._paths import field_at, keys_to


class Start:
    """Seconds, ``"random"``, ``"center"``, or the name of a field that holds seconds."""

    def __init__(self, start: Any) -> None:
        self.given = start if isinstance(start, str) else _seconds(start, "start")
        self.is_chosen = self.given in ("random", "center")  # By `among`, and not by `seconds`.
        self.field: str | None = start if isinstance(start, str) and not self.is_chosen else None

    def seconds(self, sample: Any, entry: int | None = None) -> float:
        """Unless ``is_chosen``. For the ``entry``-th of a list of files, there may be one each."""
        if self.field is None:
            return float(self.given)
        try:
            value = field_at(sample, keys_to(sample, self.field))
        except (LookupError, TypeError) as error:
            raise ValueError(
                f"start={self.field!r} is not 'random' or 'center', so it names a field: {error}"
            ) from None
        if entry is not None and np.ndim(value) == 1:
            if entry >= len(value):
                raise ValueError(f"field {self.field!r} has fewer times than there are files.")
            value = value[entry]
        return _seconds(value, f"field {self.field!r}")

    def among(self, count: int, generator: Callable[[], np.random.Generator]) -> int:
        """If ``is_chosen``: one of ``count`` possible beginnings, or 0 if there is none."""
        count = max(count, 1)
        return int(generator().random() * count) if self.given == "random" else (count - 1) // 2


def _seconds(value: Any, name: str) -> float:
    if isinstance(value, datetime.timedelta):
        value = value.total_seconds()
    elif isinstance(value, np.timedelta64):
        value = value / np.timedelta64(1, "s")
    elif getattr(value, "ndim", None) == 0:
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, numbers.Number):
        raise TypeError(f"{name} must be a number of seconds, not {value!r:.80}.")
    seconds = float(value)  # type: ignore[arg-type]
    if not 0 <= seconds < math.inf:
        raise ValueError(f"{name} must be seconds from the file's beginning, not {value!r}.")
    return seconds
