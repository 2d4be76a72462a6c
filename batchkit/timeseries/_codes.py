"""Numbering the distinct values of a column, and sorting rows by such numbers."""

from __future__ import annotations

from typing import Any

import numpy as np

from batchkit._core._kernels import has_kernel
from batchkit._core._tensors import Array

from ._frequency import pandas

_AT_ONCE, _MOST_ROWS = 1 << 14, 2**31 - 1
_IS_COMPILED = has_kernel("timeseries._codes_kernel")
if _IS_COMPILED:
    from ._codes_kernel import factorize as factorize_integers
    from ._codes_kernel import sort_in_grid


def factorize(column: Any, *, use_na_sentinel: bool = True) -> tuple[Array, Any]:
    """As ``pandas.factorize``, with the distinct values in an index of the column's own dtype."""
    dtype = column.dtype
    with pandas() as pd:
        is_time = dtype.kind == "M" and not use_na_sentinel
        are_integers = isinstance(dtype, np.dtype) and (dtype == np.int64 or is_time)
        if _IS_COMPILED and are_integers and len(column) < _MOST_ROWS:
            codes, distinct = factorize_integers(np.asarray(column).view(np.int64))
            return codes, pd.Index(distinct.view(dtype))
        # pandas would give the objects of an index whatever dtype they have in common.
        values = np.asarray(column) if dtype == np.dtype(object) else column
        codes, distinct = pd.factorize(values, use_na_sentinel=use_na_sentinel)
        distinct = pd.Index(distinct, dtype=dtype, tupleize_cols=False)
        return codes.astype(np.int64, copy=False), distinct


def taken(table: Array, places: Array, out: Array | None = None) -> Array:
    """``table[places]``, without the copy as int64 that numpy makes of narrower places."""
    out = np.empty(len(places), table.dtype) if out is None else out
    for first in range(0, len(places), _AT_ONCE):
        out[first : first + _AT_ONCE] = table.take(places[first : first + _AT_ONCE])
    return out


def sort_rows(items: Array, codes: Array, count: int) -> tuple[Array, Array, Array]:
    """The stable order by item and code, the codes in that order, and each item's rows."""
    size, height = len(items), int(items.max()) + 1
    fits_grid = _IS_COMPILED and height * count <= 8 * size and size < _MOST_ROWS
    if fits_grid and (found := sort_in_grid(items, codes, height, count)):
        return found
    keys, bits = items * np.array([count], np.int64), size.bit_length()
    keys += codes
    if height * count << bits > 1 << 63:
        order = keys.argsort(kind="stable")
    else:  # numpy sorts numbers many times faster than it finds their order.
        keys <<= bits
        keys |= np.arange(size)
        keys.sort()
        order = np.bitwise_and(keys, (1 << bits) - 1, out=keys)
    return order, taken(codes, order), np.bincount(items)


def kinds_of(columns: list[Array]) -> tuple[Array, Array]:
    """A number for each distinct row of these columns of integers, and a row of each kind."""
    kinds, count = np.zeros(len(columns[0]), np.int64), min(len(columns[0]), 1)
    for column in columns:
        if (column != column[:1]).any():
            codes, distinct = factorize(column)
            kinds, pairs = factorize(kinds.astype(np.int64) * len(distinct) + codes)
            count = len(pairs)
    examples = np.empty(count, np.int64)
    examples[kinds] = np.arange(len(kinds))
    return kinds, examples
