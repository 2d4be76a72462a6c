"""What users give as the values of a field, as an array that means the same."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np

from batchkit._collate._casts import cast
from batchkit._core._dtypes import DType
from batchkit._core._errors import SourceError
from batchkit._core._tensors import Array, as_numpy

from ._frequency import pandas

# Names the series and the field of the value at a flat position.
NameAt = Callable[[int], str]

_FLOAT32, _FLOAT64, _INT64 = np.dtype(np.float32), np.dtype(np.float64), np.dtype(np.int64)
WHOLE_IN_FLOAT32, _WHOLE_IN_FLOAT64 = 2**24, 2**53


def float_type(dtype: Any) -> DType | None:
    if dtype is None:
        return None
    with contextlib.suppress(TypeError):
        if np.dtype(dtype) in (_FLOAT32, _FLOAT64):
            wanted: DType = np.dtype(dtype)
            return wanted
    raise ValueError(f"dtype must be 'float32' or 'float64', not {dtype!r}.")


def reals(values: Any, dtype: DType | None, where: NameAt) -> Array:
    """Floats, with NaN for what is missing. Without a dtype, float32 may round only fractions."""
    given = _numbers(values, where)
    if given.size and _is_small(given):
        return given.astype(_FLOAT32 if dtype is None else dtype, copy=False)
    result, overflowed = cast(given, _FLOAT32 if dtype is None else dtype, rounding=True)
    if overflowed is not None:
        raise _refusal(
            given, overflowed, where, f"is beyond {result.dtype}", "Pass dtype='float64'"
        )
    if dtype is None and (large := np.abs(result) >= WHOLE_IN_FLOAT32).any():
        changed = cast(given, _FLOAT32)[1]
        if changed is not None and (changed & large).any():
            raise _refusal(
                given,
                changed & large,
                where,
                "is too large for float32 to hold exactly",
                "Pass dtype='float64' to keep it, or dtype='float32' to round it as gluonts does",
            )
    return result


def _is_small(numbers: Array) -> bool:
    """Whether all are below the size at which float32 begins to skip integers, or are NaN."""
    low, high = (float(extreme.reduce(numbers, axis=None)) for extreme in (np.fmin, np.fmax))
    return max(-low, high) < WHOLE_IN_FLOAT32 - 1


def categories(values: Any, where: NameAt) -> Array:
    given = _numbers(values, where)
    result, changed = cast(given, _INT64)
    if changed is None and given.dtype.kind == "f":
        # So large a float may be an integer that was rounded to share a list with floats.
        rounded = np.abs(result) >= _WHOLE_IN_FLOAT64
        changed = rounded if rounded.any() else None
    if changed is not None:
        advice = "Give integers, and a gap an integer of its own"
        raise _refusal(given, changed, where, "is not a category's number", advice)
    return result


def _numbers(values: Any, where: NameAt) -> Array:
    if isinstance(values, np.ma.MaskedArray):
        values = np.where(np.ma.getmaskarray(values), None, values.data.astype(object))  # type: ignore[call-overload]
    array = as_numpy(values, "")
    if array is None:
        # As objects, numbers stay numbers beside text such as "NaN", and rows may be uneven.
        with contextlib.suppress(ValueError):
            array = np.array(values, object)
        if array is None:
            raise _uneven(where)
    if array.dtype.kind in "biuf":
        return array
    if array.dtype.kind in "mM":
        raise _times(where, 0)
    if array.dtype.name == "bfloat16":
        return array.astype(_FLOAT32)
    cells = array.ravel().tolist()
    if not set(map(type, cells)) <= {int, float}:
        cells = _parsed(cells, where)
    result = np.array(cells)
    if result.dtype.kind == "O":
        raise SourceError(f"{where(0)} holds an integer beyond 64 bits.\nGive it as a float.")
    return result.reshape(array.shape)


def _parsed(cells: list[Any], where: NameAt) -> list[Any]:
    with pandas() as pd:
        absent = pd.NA
    numbers: list[Any] = []
    for at, cell in enumerate(cells):
        if isinstance(cell, np.timedelta64):  # To numpy, it is an integer.
            raise _times(where, at)
        if isinstance(cell, (int, float, np.integer, np.floating)):
            numbers.append(cell)
        elif cell is None or cell is absent:
            numbers.append(np.nan)
        elif isinstance(cell, (list, tuple, np.ndarray)):
            raise _uneven(where)
        else:
            try:
                if isinstance(cell, np.complexfloating):
                    raise TypeError  # float() would drop the imaginary part.
                numbers.append(float(cell))
            except (TypeError, ValueError):
                raise SourceError(
                    f"{where(at)} holds {cell!r:.80}, which is not a number.\nGive plain numbers, "
                    "and NaN or None for missing ones. A DataFrame's categorical feature may "
                    "instead hold only text, or have the dtype 'category'."
                ) from None
    return numbers


def _times(where: NameAt, at: int) -> SourceError:
    return SourceError(f"{where(at)} holds times, not numbers.\nConvert them to numbers.")


def _uneven(where: NameAt) -> SourceError:
    return SourceError(
        f"{where(0)} is not an array: its rows are nested or of unequal length.\n"
        "Give each row one number for every step, and NaN for missing ones."
    )


def _refusal(given: Array, bad: Array, where: NameAt, problem: str, advice: str) -> SourceError:
    at = int(bad.argmax())
    return SourceError(f"{where(at)} holds {given.item(at)}, which {problem}.\n{advice}.")
