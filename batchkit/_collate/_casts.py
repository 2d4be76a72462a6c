"""Promotion and casts that never change a value in silence."""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np

from batchkit._core._dtypes import DType, is_float, is_ml_dtype, is_numeric, native
from batchkit._core._errors import require
from batchkit._core._tensors import Array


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
