"""``missing=``: the value that stands in where a row holds None or a null, or lacks the key."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from batchkit._core._dtypes import DType, is_numeric
from batchkit._core._errors import BackendError
from batchkit._core._nulls import has_nulls, is_null, replace_nulls
from batchkit._core._tensors import Array, as_numpy
from batchkit._core._tree import join
from batchkit._memory._arena import SCRATCH, Arena

from . import _compiled
from ._arrays import stack
from ._casts import cast, promote
from ._columns import Gapped, Taken
from ._field import Field
from ._rules import Hash, IntegerPath, Pad, Ragged, Rule, Rules, Stack
from ._tensor_views import as_views

# The usual values, which are told from a null without a call.
_FLOATS = frozenset({float, np.float32, np.float64})
_NUMBERS = _FLOATS | {int}
_WHOLE = frozenset({list, tuple, int, bool, *(np.dtype(code).type for code in "?bhilBHIL")})
_SINGLE = _FLOATS | _WHOLE - {list, tuple}


def fills_gaps(rule: Rule | None) -> bool:
    if isinstance(rule, (Stack, Pad, Ragged)):
        return rule.missing is not None
    return isinstance(rule, Hash)


def optional_paths(rules: Rules) -> list[str]:
    return [path for path, rule in rules.items() if fills_gaps(rule)]


def leads_to(path: str, optional: list[str]) -> bool:
    """Whether ``path`` is a mapping around one of the ``optional`` fields."""
    return any("." in inner and inner.startswith(f"{path}.") for inner in optional)


def absent_keys(path: str, keys: Any, optional: list[str]) -> list[str | int]:
    """The keys that a mapping at ``path`` lacks for the ``optional`` fields in it."""
    there = {join(path, key) for key in keys}
    prefix = f"{path}." if path else ""
    return [
        int(inner) if type(inner) is IntegerPath else inner.removeprefix(prefix).partition(".")[0]
        for inner in optional
        if inner and inner not in there and "*" not in inner and inner.startswith(prefix)
        if not any(inner.startswith(f"{known}.") for known in there)
    ]


def filled(
    values: list[Any] | Taken | Gapped, rule: Stack | Pad | Ragged, field: Field
) -> list[Any] | Taken:
    """``values``, with the rule's stand-in for each None or null."""
    if isinstance(values, Gapped):
        if (taken := _with_empty_rows(values, rule)) is not None:
            return taken
        values = values.values()
    elif isinstance(values, Taken):
        if not _may_have_gaps(values):
            return values
        values = values.values()
    gaps = [
        at
        for at, value in enumerate(values)
        if value is None
        or (
            (value != value if type(value) in _FLOATS else type(value) not in _WHOLE)
            and is_null(value)
        )
    ]
    if not gaps:
        return values
    stand_in = rule.missing
    # A null among floats or times still tells the column's dtype.
    typed = (at for at in gaps if type(values[at]) is float or hasattr(values[at], "dtype"))
    first = next((at for at, gap in enumerate(gaps) if at != gap), len(gaps))
    model = first if first < len(values) else next(typed, None)
    like = None if model is None else _as_array(values[model])
    if model is not None and like is not None:
        if isinstance(rule, Stack) and like.shape != np.shape(stand_in):
            raise field.error(
                f"has shape {like.shape} in {field.row(model)}, but the value for the missing "
                f"{field.row(gaps[0])} has shape {np.shape(stand_in)}",
                f"Give missing= the shape of a row, as in np.full({like.shape}, ...).",
            )
        has_dtype = hasattr(values[model], "dtype") or model in gaps
        if getattr(rule, "dtype", None) is None and has_dtype:
            stand_in = _in_dtype_of(like, stand_in)
        elif not isinstance(rule, Stack) and np.shape(stand_in) == (0,):
            stand_in = _empty_like(values[model], stand_in, values)
    values = list(values)
    for at in gaps:
        values[at] = stand_in
    return values


def _with_empty_rows(column: Gapped, rule: Stack | Pad | Ragged) -> Taken | None:
    """For ``missing=[]``, or an empty array of the rows' dtype."""
    present, given = column.present, np.asarray(rule.missing)
    if given.shape != (0,) or isinstance(rule, Stack) or getattr(rule, "axis", 0) != 0:
        return None
    if type(present) is not Taken or (pair := present.end_to_end(SCRATCH.empty)) is None:
        return None
    if pair[0].dtype.kind not in "biuf":
        return None
    if type(rule.missing) not in (list, tuple) and given.dtype != pair[0].dtype:
        return None
    offsets = np.zeros(column.size + 1, np.int64)
    offsets[1:][column.places] = pair[1][1:]
    return Taken([(pair[0], np.maximum.accumulate(offsets))], form=present.form)


def _around_gaps(
    column: Gapped, out: Array | None, is_typed: bool, rule: Stack, arena: Arena
) -> Array | None:
    """``out`` has the rows that are present, and ``is_typed`` says that they had that dtype."""
    if out is None or out.dtype.kind not in "biuf" or has_nulls(out):
        return None
    number = rule.missing
    is_number = type(number) in _SINGLE
    if out.shape[1:] != (() if is_number else np.shape(number)):
        return None
    find = filled_dtype if is_number else filled_dtype.__wrapped__
    dtype = find(out.dtype, is_typed, rule.dtype, number)
    if dtype is None:
        return None
    out, changed = cast(out, dtype, rounding=rule.dtype is not None)
    return column.around(out, np.asarray(number), arena.empty) if changed is None else None


@functools.lru_cache(256, typed=True)
def filled_dtype(dtype: DType, is_typed: bool, wanted: DType | None, missing: Any) -> DType | None:
    """That of rows of ``dtype`` and the stand-in together, if it holds the stand-in."""
    if wanted is None and is_typed:
        missing = _in_dtype_of(np.empty(0, dtype), missing)
    given = np.asarray(missing)
    common = promote([dtype, given.dtype]) if wanted is None else wanted
    if common is None or not (given.size and is_numeric(given.dtype) and is_numeric(common)):
        return None
    if given.dtype == np.uint64 and not hasattr(missing, "dtype"):  # Too large for a Python row.
        return None
    return common if cast(given, common, rounding=wanted is not None)[1] is None else None


def _stacked_list(
    values: list[Any], rule: Stack, arena: Arena
) -> tuple[list[Any] | Taken, Array | None]:
    """The values in their quickest form, and the whole field if that could be made."""
    present, places = _compiled.kernel.without_none(values) or ([], None)
    out = _compiled.kernel.stack(present := as_views(present), SCRATCH.empty)
    if out is None or places is None or out.dtype.kind not in "biuf":
        return values, None
    is_typed = isinstance(present[0], (np.ndarray, np.generic))
    if not is_typed and out.ndim > 1:  # Lists may hold numbers of either kind.
        return values, None
    if len(present) < len(values):
        return values, _around_gaps(
            Gapped(present, places, len(values)), out, is_typed, rule, arena
        )
    return Taken([out]) if is_typed or not has_nulls(out) else values, None


def stacked(values: list[Any] | Taken | Gapped, rule: Stack, field: Field, arena: Arena) -> Array:
    """The field of a ``Stack`` with ``missing``. A column of floats is filled where it lands."""
    if type(values) is list:
        values, out = _stacked_list(values, rule, arena)
        if out is not None:
            return out
    elif type(values) is Gapped and type(present := values.present) is Taken:
        out = present.stacked(SCRATCH.empty)
        if (out := _around_gaps(values, out, present.form == "numpy", rule, arena)) is not None:
            return out
    if isinstance(values, Taken) and len(values) and type(rule.missing) in _NUMBERS:
        first = values.parts[0 if values.which is None else values.which.item(0)]
        if type(first) is np.ndarray and first.ndim == 1 and first.dtype.char in "efd":
            is_last = rule.dtype is None or (rule.dtype == first.dtype and values.form == "numpy")
            out = values.stacked((arena if is_last else SCRATCH).empty)
            if out is not None and _holds(out.dtype, rule.dtype, rule.missing):
                replace_nulls(out, rule.missing)
                return out if is_last else stack(Taken([out]), field, arena, rule.dtype)
    return stack(filled(values, rule, field), field, arena, rule.dtype)


@functools.lru_cache(256, typed=True)
def _holds(dtype: DType, wanted: DType | None, number: float) -> bool:
    """Whether the stand-in can take the rows' dtype on its way to the ``wanted`` one."""
    if wanted is None and hasattr(number, "dtype"):
        return bool(number.dtype == dtype)
    given = np.asarray(number)
    rounding = wanted is None or wanted == dtype
    return is_numeric(given.dtype) and cast(given, dtype, rounding=rounding)[1] is None


def _empty_like(model: Any, stand_in: Any, values: list[Any]) -> Any:
    """An empty row in the form of the others, so that the kernel takes all, if it is no change."""
    if type(model) is np.ndarray and type(stand_in) is list and is_numeric(model.dtype):
        return np.empty(0, model.dtype)  # The rule has a dtype, to which every row is cast.
    if type(model) is list and type(stand_in) is np.ndarray and stand_in.dtype == np.int64:
        firsts = (row[0] for row in values if type(row) is list and row)
        return [] if type(next(firsts, None)) is int else stand_in
    return stand_in


def _may_have_gaps(column: Taken) -> bool:
    return any(
        type(part) is not tuple
        and (
            not isinstance(part, np.ndarray)
            or part.dtype.hasobject
            or (part.ndim == 1 and part.dtype.kind in "fmM")
        )
        for part in column.parts_in_use()
    )


def _as_array(value: Any) -> Array | None:
    """None for a value that the rule itself will refuse, or whose form it alone knows."""
    try:
        array = as_numpy(value, "")
    except BackendError:
        return None
    if array is None and isinstance(value, (np.generic, int, float)):
        return np.asarray(value)
    if array is None and type(value) is list and all(type(x) in (int, float) for x in value):
        return np.empty(len(value))
    return array


def _in_dtype_of(like: Array, stand_in: Any) -> Any:
    """Python's numbers take the rows' dtype if it holds them, so that a gap changes no dtype."""
    given = np.asarray(stand_in)
    if hasattr(stand_in, "dtype") or not (is_numeric(given.dtype) and is_numeric(like.dtype)):
        return stand_in
    if not given.size:
        return np.empty(given.shape, like.dtype)
    result, changed = cast(given, like.dtype, rounding=True)
    return stand_in if changed is not None else result if result.ndim else result[()]
