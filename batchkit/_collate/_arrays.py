"""The rules that make arrays: stack, pad, lay end to end, and gather."""

from __future__ import annotations

from typing import Any

import numpy as np

from batchkit._core._dtypes import DType, is_numeric, native
from batchkit._core._offsets import edges_of
from batchkit._core._tensors import Array
from batchkit._memory._arena import SCRATCH, Arena, round_up

from . import _compiled
from ._casts import cast, cast_numbers, promote
from ._columns import Empty, Taken, samples_of
from ._field import Field
from ._numbers import as_arrays
from ._rules import Pad, Ragged
from ._snapshot import with_own_items
from ._tensor_views import as_views, quick_stack

_INT64 = np.dtype(np.int64)
_BOOL = np.dtype(bool)


def stack(values: list[Any] | Taken, field: Field, arena: Arena, dtype: Any = None) -> Array:
    empty = (arena if dtype is None else SCRATCH).empty
    if isinstance(values, Taken):
        stacked = values.stacked(empty)
    else:
        stacked = quick_stack(_as_lists(values), empty)
    if stacked is not None and dtype is not None:
        stacked = cast_numbers(stacked, np.dtype(dtype), arena.empty)
    return stacked if stacked is not None else _stack(samples_of(values), field, arena, dtype)


def _stack(values: list[Any], field: Field, arena: Arena, dtype: Any) -> Array:
    arrays = as_arrays(values, field, dtype)
    shape = arrays[0].shape
    for at, array in enumerate(arrays):
        if array.shape != shape:
            raise field.error(
                field.unequal("has shape", shape, 0, array.shape, at),
                field.unlike_shapes([array.shape for array in arrays]),
            )
    out = _compiled.kernel.stack(arrays, arena.empty)
    if out is None:
        out = arena.empty((len(arrays), *shape), arrays[0].dtype)
        for at, array in enumerate(arrays):
            out[at, ...] = array
    return with_own_items(out)


def _as_lists(values: list[Any]) -> list[Any]:
    """Under a rule that makes an array, a tuple is one more way to write a list."""
    if not values or not issubclass(kind := type(values[0]), tuple):
        return values
    return [list(value) if type(value) is kind else value for value in values]


def _sequences(values: list[Any], field: Field, dtype: Any) -> tuple[list[Array], Array]:
    """Rows as arrays that differ in their first axis alone, and their lengths."""
    arrays = as_arrays(values, field, dtype)
    model = next((at for at, array in enumerate(arrays) if array.shape != (0,)), 0)
    shape = arrays[model].shape
    for at, array in enumerate(arrays):
        if not array.ndim:
            what = f"is a single value in {field.row(at)}, and has no axis to extend"
            raise field.error(what, "Give every row a list or an array.")
        if array.shape == (0,):
            arrays[at] = array.reshape((0, *shape[1:]))
        elif array.shape[1:] != shape[1:]:
            what = field.unequal("has shape", shape, model, array.shape, at)
            advice = field.unlike_shapes([array.shape for array in arrays])
            raise field.error(what, f"Only the first axis may differ. {advice}")
    return arrays, np.array([len(array) for array in arrays], np.int64)


def pad(
    values: list[Any] | Taken, field: Field, arena: Arena, rule: Pad
) -> tuple[Array, dict[str, Array]]:
    """The padded field, and the fields to add beside it."""
    direct = not rule.time_major
    first = arena if direct else SCRATCH
    padded = _pad_compiled(_for_kernel(values), first, rule)
    out, lengths = padded or _pad_numpy(samples_of(values), field, first, rule)
    width = out.shape[1]
    added = {}
    if rule.mask is not None:
        added[rule.mask] = _mask(lengths, width, rule, arena)
    if rule.lengths is not None:
        added[rule.lengths] = np.minimum(lengths, width, out=arena.empty(lengths.shape, _INT64))
    return out if direct else arena.copy(out.swapaxes(0, 1)), added


def _for_kernel(values: list[Any] | Taken) -> list[Any] | Taken:
    return values if isinstance(values, Taken) else as_views(_as_lists(values))


def _measure(values: list[Any] | Taken) -> tuple[Array, tuple[int, ...], DType] | None:
    return values.measure() if isinstance(values, Taken) else _compiled.kernel.measure(values)


def _lay(
    values: list[Any] | Taken, lengths: Array, out: Array, padding: bytes | None, left: bool
) -> bool:
    if isinstance(values, Taken):
        return values.lay(out, padding, left)
    return _compiled.kernel.lay(values, lengths, out, padding, left)


def end_to_end(values: list[Any] | Taken, empty: Empty) -> tuple[Array, Array] | None:
    """The rows as one array, and their lengths, if the kernel can read them."""
    measured = _measure(values := _for_kernel(values))
    if measured is None:
        return None
    lengths, step_shape, dtype = measured
    out = empty((int(lengths.sum()), *step_shape), dtype)
    return (out, lengths) if _lay(values, lengths, out, None, False) else None


def _pad_compiled(values: list[Any] | Taken, arena: Arena, rule: Pad) -> tuple[Array, Array] | None:
    measured = _measure(values)
    if measured is None:
        return None
    lengths, step_shape, dtype = measured
    narrow = rule.dtype is not None and dtype.kind in "iu" and dtype.itemsize < 8
    if narrow and isinstance(values, Taken) and rule.dtype == _INT64:
        dtype = _INT64  # The kernel widens the values as it copies them.
    if rule.dtype is not None and rule.dtype != dtype:
        # The cast comes first, since a value that is cut off must fit as well.
        dtype, whole = np.dtype(rule.dtype), end_to_end(values, SCRATCH.empty)
        if whole is None or (flat := cast_numbers(whole[0], dtype, SCRATCH.empty)) is None:
            return None
        values = Taken([(flat, edges_of(whole[1]))])
    padding, width = _padding(rule.value, dtype), _width(lengths, rule)
    if padding is None or width is None:
        return None
    out = arena.empty((len(values), width, *step_shape), dtype)
    is_laid = _lay(values, lengths, out, padding.tobytes(), rule.side == "left")
    return (out, lengths) if is_laid else None


def padded_dtype(values: list[Any], rule: Pad) -> Any:
    """The dtype to give the rows, or None to leave it to them."""
    untyped = rule.dtype is None and all(isinstance(v, (list, tuple)) and not v for v in values)
    return np.asarray(rule.value).dtype if untyped else rule.dtype


def checked_padding(rule: Pad, dtype: DType, field: Field) -> Array:
    padding = _padding(rule.value, dtype)
    if padding is None:
        raise field.error(
            f"has dtype {dtype}, which cannot hold the padding value {rule.value!r}",
            "Pass Pad another value, or a dtype= that holds it.",
        )
    return padding


def checked_width(lengths: Array, rule: Pad, field: Field) -> int:
    width = _width(lengths, rule)
    if width is None:
        at = int(lengths.argmax())
        raise field.error(
            f"has length {lengths[at]} in {field.row(at)}, more than length={rule.length}",
            "Raise the length, or to cut the row, pass Pad truncate=True.",
        )
    return width


def _pad_numpy(values: list[Any], field: Field, arena: Arena, rule: Pad) -> tuple[Array, Array]:
    arrays, lengths = _sequences(values, field, padded_dtype(values, rule))
    dtype = arrays[0].dtype
    padding, width = checked_padding(rule, dtype, field), checked_width(lengths, rule, field)
    out = arena.empty((len(arrays), width, *arrays[0].shape[1:]), dtype)
    left = rule.side == "left"
    if dtype.hasobject or not _compiled.kernel.lay(arrays, lengths, out, padding.tobytes(), left):
        out[...] = padding
        for row, array in zip(out, arrays):
            count = min(len(array), width)
            if left:
                row[width - count :] = array[len(array) - count :]
            else:
                row[:count] = array[:count]
    return with_own_items(out), lengths


def _padding(value: Any, dtype: DType) -> Array | None:
    """``value`` as ``dtype``, or None if it does not fit."""
    if type(value) is int and value == 0:
        return np.zeros((), dtype)
    if type(value) is int and dtype == _INT64 and abs(value) < 2**63:
        return np.array(value, dtype)
    given = np.asarray(value)
    if is_numeric(given.dtype) != is_numeric(dtype) or (
        not is_numeric(dtype) and not dtype.hasobject and promote([given.dtype, dtype]) is None
    ):
        return None
    result, changed = cast(given, dtype, rounding=True)
    return result if changed is None else None


def _width(lengths: Array, rule: Pad) -> int | None:
    """The size of the padded axis, or None if a row is too long."""
    longest = int(lengths[lengths.argmax()])  # Quicker than max().
    if rule.length is None:
        return round_up(longest, rule.multiple_of or 1)
    return rule.length if longest <= rule.length or rule.truncate else None


def _mask(lengths: Array, width: int, rule: Pad, arena: Arena) -> Array:
    # Each row is a window on one ramp of True and False, which is quicker to copy than to compute.
    ramp = np.zeros(2 * width, _BOOL)
    left = rule.side == "left"
    ramp[width if left else 0 :][:width] = True
    windows: Array = np.ndarray((width + 1, width), _BOOL, ramp, 0, (1, 1))
    counts = np.minimum(lengths, width)
    starts = counts if left else width - counts
    return arena.copy(windows[starts].T) if rule.time_major else gather(windows, starts, arena)


def ragged(
    values: list[Any] | Taken, field: Field, arena: Arena, rule: Ragged
) -> tuple[Array, dict[str, Array]]:
    """The rows end to end, and the fields to add beside them."""
    if (whole := end_to_end(values, arena.empty)) is not None:
        out, lengths = whole
    else:
        values = samples_of(values)
        # Ids are what is usually ragged, so with nothing to go by they are integers.
        untyped = all(isinstance(value, (list, tuple)) and not value for value in values)
        arrays, lengths = _sequences(values, field, _INT64 if untyped else None)
        out = arena.empty((int(lengths.sum()), *arrays[0].shape[1:]), arrays[0].dtype)
        with_own_items(np.concatenate(arrays, out=out))
    if rule.offsets is None:
        return out, {}
    offsets = arena.empty((len(values) + 1,), _INT64)
    offsets[0] = 0
    np.cumsum(lengths, out=offsets[1:])
    return out, {rule.offsets: offsets}


def gather(column: Array, rows: Array, arena: Arena) -> Array:
    out = _compiled.kernel.take([column], None, rows, arena.empty)
    # np.take would first copy the whole of a column that is not contiguous.
    return (
        out if out is not None else with_own_items(arena.copy(column[rows], native(column.dtype)))
    )
