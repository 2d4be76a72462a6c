"""A field's torch tensors as arrays, at a fraction of the cost of converting each in Python."""

from __future__ import annotations

import sys
from typing import Any

from batchkit._core._dtypes import DType
from batchkit._core._errors import BackendError
from batchkit._core._tensors import Array, as_numpy, owner

from . import _compiled
from ._columns import Empty

# The numpy path meets these again, and names the row.
_REFUSED = BackendError, RuntimeError, TypeError
_DTYPES: dict[Any, DType] = {}  # numpy's dtype for each of torch's that has been met.


def quick_stack(values: list[Any], empty: Empty) -> Array | None:
    """Like arrays, tensors, numbers or lists of numbers, stacked by the kernel if it can."""
    stacked = _compiled.kernel.stack(values, empty)
    if stacked is not None or not _starts_with_a_tensor(values):
        return stacked
    try:
        if (exchange := _exchange(values[0])) is not None:
            stacked = _compiled.kernel.stack_tensors(values, *exchange, empty)
    except _REFUSED:
        return None
    return _compiled.kernel.stack(as_views(values), empty) if stacked is None else stacked


def as_views(values: list[Any]) -> list[Any]:
    """Arrays over ``values`` if all are plain torch tensors on the CPU, and else ``values``."""
    if not _starts_with_a_tensor(values):
        return values
    kind = type(values[0])
    try:
        if (exchange := _exchange(values[0])) is not None:
            return _compiled.kernel.view_tensors(values, *exchange) or values
        # Older versions of torch have no table of C functions. This raises where it would copy.
        return list(map(kind.numpy, values)) if set(map(type, values)) == {kind} else values
    except _REFUSED:
        return values


def _starts_with_a_tensor(values: list[Any]) -> bool:
    # A subclass may compute its values, and so may a backend that the user has registered.
    if not values or type(values[0]) is not getattr(sys.modules.get("torch"), "Tensor", None):
        return False
    return getattr(owner(values[0]), "_reads_tensors_in_place", False) and values[0].is_cpu


def _exchange(tensor: Any) -> tuple[object, DType, tuple[Any, ...]] | None:
    """What the kernel needs to read tensors like this one through DLPack."""
    kind = type(tensor)
    capsule = getattr(kind, "__dlpack_c_exchange_api__", None)
    if capsule is None:
        return None
    if tensor.dtype not in _DTYPES:
        _DTYPES[tensor.dtype] = as_numpy(tensor, "").dtype  # type: ignore[union-attr]
    dtype = _DTYPES[tensor.dtype]
    # torch negates and conjugates by setting a bit, which DLPack does not pass on.
    return capsule, dtype, (kind.is_neg, kind.is_conj) if dtype.kind == "c" else (kind.is_neg,)
