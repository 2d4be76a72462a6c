"""gluonts' two ways of making a batch: ``batchify``, and that of ``as_stacked_batches``."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from batchkit._collate import _arrays
from batchkit._collate._field import Field
from batchkit._collate._rules import Pad
from batchkit._core._batch import Batch, Origin, new_batch
from batchkit._core._errors import CollateError, name_rows, name_type, user_failure
from batchkit._core._tensors import Array, as_numpy
from batchkit._memory._private import Buffers
from batchkit.backends._batcher import Batcher
from batchkit.backends._choice import resolve

Rows = Sequence[int] | Array
# Entries, their rows and the backend in force, to a batch.
Stacker = Callable[[list[Any], Rows, Batcher], Any]

_BUFFERS = Buffers()
_DICT = frozenset({dict})


class _Field(Field):
    """Its errors name the ways out that these functions have, which take no ``fields``."""

    def passing(self, rule: str) -> str:
        if rule.startswith("Pad"):
            return "use batchify with variable_length=True, in a loader as its stack_fn."
        return "change it in the transformation."

    @property
    def keep(self) -> str:
        return "Make the rows alike in the transformation, or leave the field out."


def batchify(
    data: Iterable[Mapping[str, Any]],
    ctx: Any = None,
    dtype: Any = None,
    variable_length: bool = False,
    is_right_pad: bool = True,
    *,
    device: Any = None,
    backend: str | Batcher | None = None,
) -> Batch:
    """``gluonts.torch.batchify.batchify`` and ``gluonts.mx.batchify.batchify``, for any backend.

    Arrays are stacked, lists and tuples are transposed, and any other field is a list. As there,
    ``dtype`` is float32 by default on MXNet, and elsewhere each field keeps its own.

    An ``mx.Context`` or a ``torch.device`` implies its backend. A device given as text is torch's,
    unless you pass ``backend`` or another framework's is in force. ``variable_length`` pads the
    first axis with zeros. In a loader, pass ``stack_fn=functools.partial(batchify,
    variable_length=True)``.
    """
    entries = list(data)
    if not entries:
        raise CollateError("there are no entries to collate.\nPass at least one.")
    rows = np.arange(len(entries), dtype=np.int64)
    options = {"dtype": dtype, "variable_length": variable_length, "is_right_pad": is_right_pad}
    fields = _batchify(entries, rows, None, ctx=ctx, device=device, backend=backend, **options)
    return new_batch(fields, Origin(rows, len(rows)))


def _batchify(
    entries: list[Any],
    rows: Rows,
    in_force: Batcher | None,
    *,
    ctx: Any = None,
    dtype: Any = None,
    variable_length: bool = False,
    is_right_pad: bool = True,
    device: Any = None,
    backend: str | Batcher | None = None,
) -> Any:
    if ctx is not None and device is not None:
        raise ValueError("ctx and device are two names for one argument.\nPass one of them.")
    device = device if ctx is None else ctx
    library = type(device).__module__.partition(".")[0]
    if isinstance(device, str) and backend is None and resolve(in_force).name == "numpy":
        library = "torch"  # As gluonts' predictors name torch's device. numpy has none to choose.
    batcher = resolve(backend or (library if library in ("mxnet", "torch") else in_force), device)
    if dtype is None and batcher.name == "mxnet":
        dtype = np.float32

    def stack(values: Any, field: _Field) -> Any:
        if isinstance(values[0], (list, tuple)):
            return [stack(*part) for part in _transposed(values, field)]
        if isinstance(values[0], np.generic) or as_numpy(values[0], field.path) is None:
            return values
        values = list(values)
        if not (variable_length and len(values[0].shape)):
            return _arrays.stack(values, field, _BUFFERS, dtype)
        # As in gluonts, a field that is empty in every row gets one step of padding.
        length = None if any(np.shape(value)[:1] != (0,) for value in values) else 1
        rule = Pad(side="right" if is_right_pad else "left", length=length, dtype=dtype)
        return _arrays.pad(values, field, _BUFFERS, rule)[0]

    batch = {key: stack(*column) for key, column in _columns(entries, rows).items()}
    return beside_periods(batcher._wrap, batch)


def beside_periods(walk: Callable[[Any], Any], batch: Any) -> Any:
    """``walk(batch)``, which looks for arrays and so need not ask each entry's start."""
    if type(batch) is not dict:
        return walk(batch)
    period = {getattr(sys.modules.get("pandas"), "Period", None)}
    rest = {k: v for k, v in batch.items() if type(v) is not list or set(map(type, v)) != period}
    return batch | walk(rest)


def _columns(entries: list[Any], rows: Rows) -> dict[Any, tuple[list[Any], _Field]]:
    """The first entry's fields. Like gluonts, it passes over any that only later entries have."""
    if _DICT.issuperset(map(type, entries)):
        with contextlib.suppress(KeyError):
            return _fields(entries, rows)
    for row, entry in zip(rows, entries):
        if not isinstance(entry, Mapping):
            raise CollateError(
                f"row {row} gave a {name_type(type(entry))}, and a gluonts entry is a dict.\n"
                "Make it one in the transformation."
            )
        if not entries[0].keys() <= entry.keys():
            key = next(key for key in entries[0] if key not in entry)
            raise CollateError(
                f"field {key!r} is in row {rows[0]} but not in row {row}.\n"
                "Give every entry the field, or leave it out with SelectFields."
            )
    return _fields(entries, rows)


def _fields(entries: list[Any], rows: Rows) -> dict[Any, tuple[list[Any], _Field]]:
    return {key: ([entry[key] for entry in entries], _Field(str(key), rows)) for key in entries[0]}


def _transposed(values: list[Any], field: _Field) -> list[tuple[tuple[Any, ...], _Field]]:
    lengths = [len(value) if isinstance(value, (list, tuple)) else None for value in values]
    for at, length in enumerate(lengths):
        if length != lengths[0]:
            raise field.error(field.unequal("has length", lengths[0], 0, length, at), field.keep)
    return [
        (part, _Field(f"{field.path}.{number}", field.rows))
        for number, part in enumerate(zip(*values))
    ]


def by_stack_fn(stack_fn: Any) -> Stacker | None:
    """The stacker for no ``stack_fn`` or for our ``batchify``, which can then name the rows."""
    if stack_fn is None or stack_fn is batchify:
        return _batchify
    if type(stack_fn) is functools.partial and stack_fn.func is batchify and not stack_fn.args:
        return functools.partial(_batchify, **stack_fn.keywords)
    if not callable(stack_fn):
        raise TypeError(f"stack_fn must be a function of a list of entries, not {stack_fn!r}.")
    return None


def calls_user_code(stacker: Stacker) -> bool:
    return getattr(stacker, "func", stacker) is not _batchify


def by_function(function: Any, entries: list[Any], rows: Rows, batcher: Batcher) -> Any:
    try:
        return function(entries)
    except Exception as error:
        raise user_failure(f"stack_fn failed on {name_rows(rows)}", error) from error


def as_arrays(output_type: Any, entries: list[Any], rows: Rows, batcher: Batcher) -> Any:
    """Every field as one array, text and objects too."""
    batch = {key: _array(*column) for key, column in _columns(entries, rows).items()}
    if output_type is None:
        return batcher._wrap(batch)
    for key, array in batch.items():
        try:
            batch[key] = output_type(array)
        except Exception as error:
            failure = user_failure(f"output_type failed on field {key!r}", error)
            failure.args = (f"{failure}\nTo leave the field out, pass field_names=.",)
            raise failure from error
    return batch


def _array(values: list[Any], field: _Field) -> Array:
    first = values[0]
    if isinstance(first, np.ndarray) and first.dtype.kind in "biufc":
        return _arrays.stack(values, field, _BUFFERS)
    shapes = [np.shape(value) for value in values] if isinstance(first, (list, tuple)) else []
    for at, shape in enumerate(shapes):
        if shape != shapes[0]:
            raise field.error(field.unequal("has shape", shapes[0], 0, shape, at), field.keep)
    try:
        return np.array(values)
    except ValueError as error:
        what = f"cannot be stacked in {name_rows(() if field.rows is None else field.rows)}"
        raise field.error(f"{what} ({error})", field.keep) from error
