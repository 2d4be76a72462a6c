"""Where the values of each row lie in an Arrow column of lists, found without reading them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from batchkit._core._errors import SourceError
from batchkit._core._tensors import Array

from ._cut import Piece
from ._files import SHAPE

# The error for a problem in a row of the batch.
Refusal = Callable[[int, str], SourceError]


class Lists(NamedTuple):
    """Row ``i`` has ``width`` runs of ``steps[i]`` values, end to end from ``firsts[i]`` on.

    A width of None is one run that has no axis of its own, such as a univariate target.
    """

    firsts: Array
    steps: Array
    width: int | None


def is_list(column: Any) -> bool:
    import pyarrow as pa

    return isinstance(column.type, (pa.ListType, pa.LargeListType, pa.FixedSizeListType))


def plain(column: Any) -> Any:
    """Without an extension type, such as Hugging Face's for arrays."""
    return getattr(column, "storage", column)


def leaves(column: Any) -> Any:
    column = plain(column)
    while is_list(column):
        column = plain(column.values)
    return column


def piece(column: Any) -> Piece:
    values = leaves(column)
    if not len(values):
        return Piece(np.empty(0, np.float32), None, 0)
    bits, data = values.buffers()
    numbers = np.frombuffer(data, values.type.to_pandas_dtype(), values.offset + len(values))
    valid = np.frombuffer(bits, np.uint8) if values.null_count else None
    return Piece(numbers[values.offset :], valid, values.offset)


def lists(batch: Any, name: str, refusal: Refusal) -> Lists:
    import pyarrow as pa

    column = plain(batch[name])
    values, kind = leaves(column), batch[name].type
    # Arrow's tensors are stored flat, and their type has the shape.
    tensor = kind.shape if isinstance(kind, pa.FixedShapeTensorType) else []
    is_numeric = pa.types.is_floating(values.type) or pa.types.is_integer(values.type)
    nested = is_list(column) and is_list(inner := plain(column.values))
    if (
        not is_list(column)
        or (len(values) and not is_numeric)
        or (nested and is_list(inner.values))
        or len(tensor) > 2
        or (len(tensor) == 2 and kind.permutation == [1, 0])
    ):
        raise refusal(
            0,
            f"has {name} of type {kind}.\nWrite it as lists of numbers, or leave mmap out.",
        )
    offsets = offsets_of(column, name, refusal)
    firsts, sizes = offsets[:-1], np.diff(offsets)
    if nested:
        width = _one_width(sizes, name, refusal)
        if not width:
            return Lists(firsts, sizes, 0)
        runs = inner.slice(offsets[0], offsets[-1] - offsets[0])
        offsets = offsets_of(runs, name, lambda run, problem: refusal(run // width, problem))
        steps = np.diff(offsets).reshape(-1, width)
        _refuse(
            (steps != steps[:, :1]).any(axis=1),
            refusal,
            f"has rows of unequal length in {name}.\n"
            "Give each row one number for every step, and NaN for missing ones.",
        )
        return Lists(offsets[:-1:width], steps[:, 0], width)
    if len(tensor) == 2:
        return Lists(firsts, np.full_like(sizes, tensor[1]), tensor[0])
    if name + SHAPE not in batch.schema.names:
        return Lists(firsts, sizes, None)
    shapes = batch[name + SHAPE]
    axes = _one_width(np.diff(offsets_of(shapes, name + SHAPE, refusal)), name + SHAPE, refusal)
    shapes = shapes.flatten().to_numpy(zero_copy_only=False).reshape(len(sizes), axes)
    _refuse(
        (shapes.prod(axis=1) != sizes) | (shapes < 0).any(axis=1) | (axes not in (1, 2)),
        refusal,
        f"has {name} that is not of the shape that {name + SHAPE} gives.\nWrite the file again.",
    )
    width_or_none = _one_width(shapes[:, 0], name, refusal) if axes == 2 else None
    return Lists(firsts, shapes[:, -1].astype(np.int64), width_or_none)


def offsets_of(column: Any, name: str, refusal: Refusal) -> Array:
    if column.null_count:
        absent = column.is_null().to_numpy(zero_copy_only=False)
        _refuse(absent, refusal, f"has no {name}.\nGive all series the same fields.")
    if hasattr(column.type, "list_size"):
        offsets = (np.arange(len(column) + 1) + column.offset) * column.type.list_size
    else:
        offsets = column.offsets.to_numpy().astype(np.int64)
    _refuse(np.diff(offsets) < 0, refusal, f"has damaged {name}.\nCopy or write the file again.")
    return np.asarray(offsets)


def _one_width(widths: Array, name: str, refusal: Refusal) -> int:
    _refuse(widths != widths[0], refusal, unlike(name))
    return int(widths[0])


def unlike(name: str) -> str:
    return (
        f"differs from the series before it in whether it has {name}, or in the width of that.\n"
        "Give all series the same fields and widths, with time as the last axis."
    )


def _refuse(bad: Array, refusal: Refusal, problem: str) -> None:
    if bad.any():
        raise refusal(int(bad.argmax()), problem)
