"""Readers of single cells, each of which is a function from a row to a fresh value.

``_arrow_values.reader`` puts them together for a type, and ``_cells_kernel.pyx`` has them compiled.
Every offset is checked: pyarrow trusts those in a mapped file, and a damaged one would crash it.
"""

import functools
import struct
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from batchkit._core._tensors import Array

Reader: TypeAlias = Callable[[int], Any]
Bitmap: TypeAlias = tuple[Array, int]  # The bytes, and the first row's bit.
# Where each row starts and where it stops, or else the length of all rows.
Bounds: TypeAlias = tuple[Array, Array] | int

_VIEW = struct.Struct("=i4xii")
_INLINE = 12


def read_cells(readers: list[Any], which: Array, rows: Array) -> list[Any] | None:
    """``readers[which[i]](rows[i])``, or None if one of those readers is None."""
    own = [readers[number] for number in which.tolist()]
    return None if None in own else [read(row) for read, row in zip(own, rows.tolist())]


def span(bounds: Bounds, row: int, size: int) -> slice:
    """A row's place among ``size`` items."""
    if isinstance(bounds, int):
        return _within(row * bounds, (row + 1) * bounds, size)
    return _within(bounds[0].item(row), bounds[1].item(row), size)


def _within(start: int, stop: int, size: int) -> slice:
    if not 0 <= start <= stop <= size:
        raise ValueError(f"a value is said to lie from {start} to {stop} of {size}")
    return slice(start, stop)


def numbers(values: Array, as_python: bool) -> Reader:
    """``values`` has one axis."""
    return values.item if as_python else values.__getitem__


def flags(bitmap: Bitmap, as_python: bool) -> Reader:
    packed, first, make = bitmap[0].data, bitmap[1], bool if as_python else np.bool_
    return lambda row: make(packed[(first + row) >> 3] >> ((first + row) & 7) & 1)


def or_missing(bitmap: Bitmap, read: Reader, missing: Any) -> Reader:
    is_valid = flags(bitmap, True)
    return lambda row: read(row) if is_valid(row) else missing


def strings(data: Array, bounds: Bounds, is_text: bool) -> Reader:
    return lambda row: _string(data[span(bounds, row, len(data))], is_text)


def string_views(views: Array, buffers: list[Array], is_text: bool) -> Reader:
    """A view has a length, and then a short value, or else the buffer and place of a long one."""

    def read(row: int) -> Any:
        view = views[_within(_VIEW.size * row, _VIEW.size * (row + 1), len(views))]
        length, number, start = _VIEW.unpack(view.data)
        if length > _INLINE and not 0 <= number < len(buffers):
            raise ValueError("a value is said to lie in a buffer that is not there")
        data, start = (buffers[number], start) if length > _INLINE else (view, 4)
        value = data[_within(start, start + length, len(data))]
        if length > _INLINE and value[:4].tobytes() != view[4:8].tobytes():
            raise ValueError("a value does not start as its view says")
        return _string(value, is_text)

    return read


def _string(data: Array, is_text: bool) -> str | bytes:
    return str(data.data, "utf-8") if is_text else data.tobytes()


def arrays(values: Array, bounds: Bounds) -> Reader:
    """``values`` is contiguous, and holds no objects."""
    return lambda row: values[span(bounds, row, len(values))].copy()


def lists(item: Reader, count: int, bounds: Bounds) -> Reader:
    def read(row: int) -> list[Any]:
        own = span(bounds, row, count)
        return list(map(item, range(own.start, own.stop)))

    return read


def coded(entry: Reader, count: int, codes: Array) -> Reader:
    return lambda row: entry(_within(codes.item(row), codes.item(row) + 1, count).start)


def remembered(read: Reader, count: int) -> Reader:
    """For ``count`` values that cannot change, each of which is then made only once."""
    return functools.cache(read)


def records(keys: list[str] | None, fields: list[Reader]) -> Reader:
    """Dicts, or with no keys, tuples."""
    if keys is None:
        return lambda row: tuple([read(row) for read in fields])
    return lambda row: {key: read(row) for key, read in zip(keys, fields)}
