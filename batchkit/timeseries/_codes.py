"""Numbering the distinct values of a column."""

from __future__ import annotations

from typing import Any

import numpy as np

from batchkit._core._kernels import has_kernel
from batchkit._core._tensors import Array

from ._frequency import pandas

_AT_ONCE = 1 << 14
_IS_COMPILED = has_kernel("timeseries._codes_kernel")
if _IS_COMPILED:
    from . import _codes_kernel


def factorize(column: Any, *, use_na_sentinel: bool = True) -> tuple[Array, Any]:
    """As ``pandas.factorize``, with the distinct values in an index of the column's own dtype."""
    dtype = column.dtype
    with pandas() as pd:
        is_time = dtype.kind == "M" and not use_na_sentinel
        if _IS_COMPILED and isinstance(dtype, np.dtype) and (dtype == np.int64 or is_time):
            codes, distinct = _codes_kernel.factorize(np.asarray(column).view(np.int64))
            return codes, pd.Index(distinct.view(dtype))
        # pandas would give the objects of an index whatever dtype they have in common.
        values = np.asarray(column) if dtype == np.dtype(object) else column
        codes, distinct = pd.factorize(values, use_na_sentinel=use_na_sentinel)
        return codes.astype(np.int64, copy=False), pd.Index(
            distinct, dtype=dtype, tupleize_cols=False
        )


def renumbered(codes: Array, numbers: Array) -> Array:
    """``numbers[codes]``, in the memory of ``codes``: fresh pages would take most of the time."""
    for first in range(0, len(codes), _AT_ONCE):
        part = codes[first : first + _AT_ONCE]
        part[:] = numbers.take(part)
    return codes


def kinds_of(columns: list[Array]) -> tuple[Array, Array]:
    """A number for each distinct row of these columns of integers, and a row of each kind."""
    kinds, count = np.zeros(len(columns[0]), np.int64), min(len(columns[0]), 1)
    for column in columns:
        if (column != column[:1]).any():
            codes, distinct = factorize(column)
            kinds, pairs = factorize(kinds * len(distinct) + codes)
            count = len(pairs)
    examples = np.empty(count, np.int64)
    examples[kinds] = np.arange(len(kinds))
    return kinds, examples
