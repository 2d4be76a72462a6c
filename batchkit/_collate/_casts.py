"""Promotion and casts that never change a value in silence."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np

from batchkit._core._dtypes import DType, is_float, is_ml_dtype, is_numeric, native
from batchkit._core._errors import require
from batchkit._core._tensors import Array
from batchkit._memory._arena import SCRATCH

from . import _compiled
from ._columns import Columns, Empty, Taken


def promote(dtypes: Iterable[DType]) -> DType | None:
    """numpy's common dtype, or None where there is none or it would turn numbers into text."""
    distinct = sorted({native(dtype) for dtype in dtypes}, key=str)
    if len(distinct) == 1:
        return distinct[0]
    if len({"number" if is_numeric(dtype) else dtype.kind for dtype in distinct}) > 1:
        return None
    try:
        return None if distinct[0].kind == "V" and distinct[0].names else np.result_type(*distinct)
    except (TypeError, OverflowError):
        return None


def cast(array: Array, dtype: DType, *, rounding: bool = False) -> tuple[Array, Array | None]:
    """``array`` as ``dtype``, and a mask of the values that this changed, if there are any.

    With ``rounding``, the nearest float counts as unchanged.
    """
    source = array.dtype
    if native(source) == dtype:
        return array.astype(dtype, copy=False), None
    if (unchanged := plain_cast(array, dtype, SCRATCH.empty, rounding=rounding)) is not None:
        return unchanged, None
    with np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Dropping an imaginary part warns; it is checked below.
        result = array.astype(dtype)
        changed: Any
        rounds = rounding and (is_float(dtype) or dtype.kind == "c")
        if rounds and source.kind == "O" and all(type(x) in (int, float) for x in array.flat):
            array, source = array.astype(np.float64), np.dtype(np.float64)
        if rounds and is_numeric(source):
            changed = np.isfinite(array) != np.isfinite(result)
            changed |= np.isnan(array) != np.isnan(result)
            if is_ml_dtype(dtype) and not np.isinf(np.array(np.inf).astype(dtype)):
                # A type with no infinity may give its largest value for anything beyond.
                largest = float(require("ml_dtypes", f"The dtype {dtype}").finfo(dtype).max)
                changed |= abs(array.real.astype(np.float64)) > largest
            if source.kind == "c" and dtype.kind != "c":
                changed |= array.imag != 0
        else:
            back = result.astype(source)
            changed = (back != array) & ((array == array) | (back == back))
            if is_numeric(source) and is_numeric(dtype):
                # The way back can wrap or saturate to the very value that it started from.
                changed |= (result.real < 0) != (array.real < 0)
                for whole, other in ((source, result), (dtype, array)):
                    if whole.kind in "iu" and other.dtype.kind == "f":
                        changed |= other.astype(np.float64) >= float(np.iinfo(whole).max + 1)
    return result, np.asarray(changed) if np.any(changed) else None


def plain_cast(array: Array, dtype: DType, empty: Empty, *, rounding: bool = True) -> Array | None:
    """The usual casts, which need no comparison of each value. None says nothing of the values."""
    way = _way(array.dtype, dtype, rounding)
    if way is None:
        return None
    is_narrower = type(way) is tuple and array.size
    if is_narrower and not int(way[0]) <= int(array.min()) <= int(array.max()) <= int(way[1]):
        return None
    out = empty(array.shape, dtype)
    if way == "narrow":
        return out if _compiled.kernel.narrow(array, out) else None
    if way in ("widen", "halve"):
        with np.errstate(all="ignore"):  # A signalling NaN would warn, as would an overflow.
            out[...] = array
            return out if way == "widen" or np.isfinite(out).all() else None
    out[...] = array
    return out


@functools.lru_cache(256)
def _way(source: DType, dtype: DType, rounding: bool) -> str | tuple[int, int] | None:
    """How to cast, or the limits within which integers can be."""
    if rounding and source.char in "fd" and dtype.name in ("float16", "bfloat16"):
        return "halve"
    if is_ml_dtype(source) or is_ml_dtype(dtype) or not dtype.isnative:
        return None
    if source.kind in "biu" and dtype.char in "fd":
        return "copy" if rounding or source.itemsize < dtype.itemsize else None
    if source.kind in "iu" and dtype.char == "g":
        return None
    if source.kind in "biuf" and dtype.kind in "biuf" and np.can_cast(source, dtype):
        return "widen" if source.kind == "f" and source != dtype else "copy"
    if source.kind in "iu" and dtype.kind in "iu":
        return int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    return "narrow" if rounding and (source.char, dtype.char) == ("d", "f") else None


def cast_column(column: Columns, dtype: DType, empty: Empty) -> Array | Taken | None:
    """A column of numbers as ``dtype``. None leaves it to be cast by rows, which can name one."""
    if isinstance(column, list):
        column = _compiled.kernel.stack(column, SCRATCH.empty)  # type: ignore[assignment]
    if isinstance(column, np.ndarray):
        return cast_numbers(column, dtype, empty)
    if not isinstance(column, Taken):
        return None
    if (stacked := column.stacked(SCRATCH.empty)) is not None:
        return cast_numbers(stacked, dtype, empty)
    pair = column.end_to_end(SCRATCH.empty)
    # An empty Python list has no inner axes, as an empty array would.
    if pair is None or (column.form == "python" and pair[0].ndim > 1):
        return None
    values = cast_numbers(pair[0], dtype, SCRATCH.empty)
    return None if values is None else Taken([(values, pair[1])])


def cast_numbers(array: Array, dtype: DType, empty: Empty) -> Array | None:
    """Many rows at once. None leaves them to be cast singly, which can name the row."""
    if not (is_numeric(array.dtype) and is_numeric(dtype)):
        return None
    if (out := plain_cast(array, dtype, empty)) is None:
        result, changed = cast(array, dtype, rounding=True)
        if changed is None:
            out = empty(array.shape, dtype)
            out[...] = result
    return out
