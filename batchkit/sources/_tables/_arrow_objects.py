"""Arrow's values of a fixed width as Python's times and decimals, many at a time.

They are those of pyarrow's ``to_pylist``, which looks up the zone and the class for each value.
"""

from __future__ import annotations

import contextlib
import decimal
import functools
import operator
from collections.abc import Callable
from itertools import repeat
from typing import Any

import numpy as np

from batchkit._core._tensors import Array

_EXACT = decimal.Context(prec=19, Emin=-99, Emax=99, clamp=0)  # int64 has up to 19 digits.
_MOST_SCALE = 38


def as_objects(kind: Any, stored: Array) -> list[Any]:
    """``stored`` is contiguous, and has the bytes of one value in each entry."""
    if (convert := _converter(kind)) is not None:
        # What is out of range is left to pyarrow, which either takes it or says why not.
        with contextlib.suppress(OverflowError, TypeError):
            return convert(stored)
    import pyarrow as pa

    array = pa.Array.from_buffers(kind, len(stored), [None, pa.py_buffer(stored)], 0)
    return array.to_pylist()  # type: ignore[no-any-return]


@functools.lru_cache(256)
def _converter(kind: Any) -> Callable[[Array], list[Any]] | None:
    import pyarrow as pa

    if pa.types.is_decimal(kind) and kind.byte_width >= 8 and abs(kind.scale) <= _MOST_SCALE:
        return functools.partial(_decimals, decimal.Decimal(f"1E{-kind.scale}"))
    is_time = pa.types.is_timestamp(kind) or pa.types.is_duration(kind)
    if pa.types.is_date32(kind) or (is_time and kind.unit != "ns"):  # Nanoseconds are pandas'.
        zero = pa.scalar(0, kind).as_py()
        return functools.partial(_times, zero, np.dtype(f"m8[{kind.unit if is_time else 'D'}]"))
    return None


def _decimals(unit: decimal.Decimal, stored: Array) -> list[Any]:
    words = stored.view(np.int64).reshape(len(stored), stored.itemsize // 8)
    if np.count_nonzero(words[:, 1:] != words[:, :1] >> 63):
        raise OverflowError
    return list(map(_EXACT.multiply, words[:, 0].tolist(), repeat(unit)))


def _times(zero: Any, step: np.dtype[Any], stored: Array) -> list[Any]:
    # Where a timedelta cannot hold a value, numpy gives an int or None, and the sum raises.
    since = stored.view(f"i{stored.itemsize}").astype(step).tolist()
    if (zone := getattr(zero, "tzinfo", None)) is None:
        return list(map(operator.add, repeat(zero), since))
    return list(map(zone.fromutc, map(operator.add, repeat(zero - zero.utcoffset()), since)))
