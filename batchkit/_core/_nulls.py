"""A table's null in a column of floats: a NaN with a payload of its own, as R's NA is.

To all arithmetic it is NaN, and it needs no mask to follow it through transforms, casts, workers
and stored folders. Only ``missing=`` tells it from a NaN that is a value.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from ._dtypes import DType
from ._tensors import Array, as_numpy, owner

# The payload lies in the highest bits, which a cast between these widths keeps. Folders store it.
_BITS: dict[str, Any] = {
    "e": np.uint16(0x7EB5),
    "f": np.uint32(0x7FD6A000),
    "d": np.uint64(0x7FFAD400 << 32),
}
_BYTES = frozenset(bits.tobytes() for bits in _BITS.values())


def null_of(dtype: DType) -> Any:
    """What stands for a null among floats or times."""
    if dtype.char in _BITS:
        return _BITS[dtype.char].view(dtype.char)
    return np.array("NaT" if dtype.kind in "mM" else "nan").astype(dtype)[()]


def replace_nulls(floats: Array, number: float) -> None:
    """In place. The floats are in the machine's byte order."""
    null = _BITS[floats.dtype.char]
    bits = floats.view(null.dtype)
    if len(bits) < 1024:
        np.putmask(floats, bits == null, number)
    else:  # With no branch to mispredict.
        bits ^= (bits == null) * (null ^ floats.dtype.type(number).view(null.dtype))


def has_nulls(floats: Array) -> bool:
    null = _BITS.get(floats.dtype.char)
    return null is not None and bool(np.count_nonzero(floats.view(null.dtype) == null))


def without_null_bits(value: Any) -> Any:
    """Rows with a plain NaN in place of each null float, as older states have seen them."""
    if type(value) is dict:
        return {key: without_null_bits(part) for key, part in value.items()}
    if type(value) is list:
        return list(map(without_null_bits, value))
    return type(value)("nan") if isinstance(value, np.floating) and is_null(value) else value


def is_null(value: Any) -> bool:
    if getattr(value, "ndim", 0):
        return False
    if owner(value) is not None:
        array = as_numpy(value, "")
        value = value if array is None else array[()]
    if isinstance(value, (float, np.floating)):
        return bool(value != value) and np.asarray(value).tobytes() in _BYTES
    if isinstance(value, (np.datetime64, np.timedelta64)):
        return bool(np.isnat(value))
    return value is None or type(value).__name__ in ("NAType", "NaTType")  # Those of pandas.
