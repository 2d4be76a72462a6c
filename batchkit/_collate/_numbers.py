"""The numpy path from any rows of numbers to arrays of one dtype."""

from __future__ import annotations

import contextlib
from itertools import accumulate, chain
from typing import Any

import numpy as np

from batchkit._core._dtypes import DType, is_float, is_numeric
from batchkit._core._errors import BackendError, name_field, name_type
from batchkit._core._tensors import Array, as_numpy

from . import _compiled
from ._casts import cast, cast_numbers, promote
from ._field import Field
from ._tensor_views import as_views, quick_stack

_MAX_AXES = 31  # numpy 1 allows 32, and the batch adds one.
_SMALL = 4096  # Checking a cast takes as long as casting this many values.


def is_number_type(kind: type) -> bool:
    return issubclass(kind, (int, float, complex, np.generic)) and not issubclass(
        kind, (str, bytes)
    )


def as_arrays(values: list[Any], field: Field, dtype: Any) -> list[Array]:
    """Each row as an array: of ``dtype``, or of the dtype that holds the values of all."""
    wanted = None if dtype is None else np.dtype(dtype)
    values = as_views(values) if len(values) > 1 else values
    found = [_as_array(value, field, at, wanted) for at, value in enumerate(values)]
    arrays = [array for array, _ in found]
    typed = [at for at, (_, has_dtype) in enumerate(found) if has_dtype]
    if wanted is not None:
        arrays = _cast_rows(arrays, wanted, field, asked=True)
        # A dtype such as "U" or "datetime64" leaves the width or the unit to each row.
        if wanted.kind not in "SUVmM":
            return arrays
    if not typed:
        return arrays
    common = promote({arrays[at].dtype for at in typed})
    if common is None:
        first = arrays[typed[0]].dtype
        others = [at for at in typed if arrays[at].dtype != first]
        odd = next((at for at in others if promote([first, arrays[at].dtype]) is None), others[0])
        what = field.unequal("has dtype", first, typed[0], arrays[odd].dtype, odd)
        raise field.error(what, f"No dtype holds them all. {field.keep}")
    return _cast_rows(arrays, common, field, asked=False)


def _cast_rows(arrays: list[Array], dtype: DType, field: Field, *, asked: bool) -> list[Array]:
    """Small rows of one dtype are cast together, and singly only to find the one that fails."""
    arrays = arrays.copy()
    alike: dict[DType, list[int]] = {}
    for at, array in enumerate(arrays):
        if array.dtype != dtype and array.size <= _SMALL:
            alike.setdefault(array.dtype, []).append(at)
    for ats in alike.values():
        for at, array in zip(ats, _cast_together([arrays[at] for at in ats], dtype, asked)):
            arrays[at] = array
    return [
        array if array.dtype == dtype else _cast_row(array, dtype, field, at, asked=asked)
        for at, array in enumerate(arrays)
    ]


def _cast_together(arrays: list[Array], dtype: DType, rounding: bool) -> list[Array]:
    """Several rows of one dtype as ``dtype``, or none of them if any value would change."""
    if len(arrays) < 2 or not (is_numeric(arrays[0].dtype) and is_numeric(dtype)):
        return []
    try:
        flat, changed = cast(np.concatenate([x.ravel() for x in arrays]), dtype, rounding=rounding)
    except TypeError:
        return []
    if changed is not None:
        return []
    ends = accumulate(array.size for array in arrays)
    return [flat[end - x.size : end].reshape(x.shape) for x, end in zip(arrays, ends)]


def _cast_row(array: Array, dtype: DType, field: Field, at: int, *, asked: bool) -> Array:
    if not array.size:
        return np.empty(array.shape, dtype)
    try:
        result, changed = cast(array, dtype, rounding=asked)
    except (TypeError, ValueError, OverflowError) as error:
        what = f"has dtype {array.dtype} in {field.row(at)}, which cannot be cast to {dtype}"
        raise field.error(what, field.keep) from error
    if changed is None:
        return result
    what = f"holds {array[changed].flat[0]} in {field.row(at)}, which {dtype} cannot hold"
    if asked:
        raise field.error(what, "Ask for a dtype that holds it.")
    raise field.error(
        f"mixes dtypes that promote to {dtype}, but {what}",
        f"Give all values one dtype, or to allow rounding, {field.passing('Stack(dtype=...)')}",
    )


def _as_array(value: Any, field: Field, at: int, wanted: DType | None) -> tuple[Array, bool]:
    """One row as an array, and whether it has a dtype of its own, which empty lists lack."""
    try:
        array = as_numpy(value, field.path)
    except BackendError as error:
        subject = name_field(field.path)
        message = f"{subject} in {field.row(at)}{str(error).removeprefix(subject)}"
        raise BackendError(message) from error.__cause__
    if array is not None:
        return array, True
    if isinstance(value, np.generic):
        return np.asarray(value), True
    as_they_are = wanted is None or type(value) is not list  # A list is cast number by number.
    if as_they_are and (array := _compiled.kernel.stack([value], np.empty)) is not None:
        return array[0, ...], True
    shape: list[int] = []
    items = [value]
    kinds = {type(value)}
    while items and all(issubclass(kind, (list, tuple, range)) for kind in kinds):
        if len(set(map(len, items))) > 1 or len(shape) == _MAX_AXES:
            raise _uneven(field, at)
        shape.append(len(items[0]))
        items = list(chain.from_iterable(items))
        kinds = set(map(type, items))
    if not items:
        return np.empty(shape), False
    if len(kinds) == 1 and not isinstance(items[0], np.generic) and is_number_type(*kinds):
        return _python_numbers(items, field, at, wanted).reshape(shape), True
    if shape and type(None) in kinds:
        raise null_in_list(field, at)
    if shape and (array := quick_stack(items, np.empty)) is not None:
        array = array if wanted is None else cast_numbers(array, wanted, np.empty)
        if array is not None:
            return array.reshape((*shape, *array.shape[1:])), True
    if shape:
        parts = as_arrays(items, field.within(at, len(items)), wanted)
        if len({part.shape for part in parts}) > 1:
            raise _uneven(field, at)
        return np.stack(parts).reshape((*shape, *parts[0].shape)), True
    if is_number_type(type(value)) or hasattr(type(value), "__array__"):
        return np.asarray(value), True
    raise field.error(
        f"holds a {name_type(type(value))} in {field.row(at)}, where numbers are needed",
        f"{field.fill} {field.keep}" if value is None else field.keep,
    )


def _python_numbers(items: list[Any], field: Field, at: int, wanted: DType | None) -> Array:
    if (array := _compiled.kernel.stack(items, np.empty)) is not None:
        return array
    if isinstance(items[0], bool):
        return np.array(items, bool)
    if not isinstance(items[0], int):
        return np.array(items, np.float64 if isinstance(items[0], float) else np.complex128)
    low, high = min(items), max(items)
    if low >= -(2**63) and high < 2**63:
        return np.array(items, np.int64)
    if wanted is not None and low >= 0 and high < 2**64:
        return np.array(items, np.uint64)
    if wanted is not None and is_float(wanted):
        with contextlib.suppress(OverflowError):
            return np.array(items, np.float64)
    bits = max(low.bit_length(), high.bit_length())
    raise field.error(
        f"holds an integer of {bits} bits in {field.row(at)}, too large for int64",
        f"If uint64 holds them all, {field.passing('Stack(dtype=np.uint64)')} {field.keep}",
    )


def null_in_list(field: Field, at: int) -> Exception:
    return field.error(
        f"holds None inside a list in {field.row(at)}, and missing= stands only for a whole row",
        f"Replace it in a transform, as in [0 if x is None else x for x in values]. {field.keep}",
    )


def _uneven(field: Field, at: int) -> Exception:
    what = f"has inner lists of unequal shape in {field.row(at)}, so it is not an array"
    return field.error(what, field.keep)
