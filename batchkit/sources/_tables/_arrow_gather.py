"""Rows of an Arrow column, gathered from all its chunks in a few calls for each level of its type.

pyarrow's own ``take`` would join the chunks at every call, and trusts the offsets in a mapped file.
Each level first leaves out its nulls, and then passes row numbers on to the levels below. The
values are those of ``_arrow_values.reader``, which reads single rows and the rare types.
"""

from __future__ import annotations

import copy
import functools
import itertools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from batchkit._collate import _compiled
from batchkit._collate._columns import Columns, Form, Gapped, Taken, distinct, samples_of, take_rows
from batchkit._core._tensors import Array
from batchkit._memory._arena import SCRATCH

from . import _arrow_values as values
from ._arrow_types import as_read
from ._arrow_values import Reader

_Bitmap = tuple[Array, int]
_Read = Callable[["_Layout", Array, Array, bool], "Columns | None"]

_INT64 = np.dtype(np.int64)
_FEW_ROWS = 3


class ArrowColumn:
    """A column in ``count`` chunks, each of which is ``put`` before a row of it is read.

    With ``as_python``, the values are those of pyarrow's ``to_pylist``.
    """

    def __init__(self, count: int, as_python: bool = False) -> None:
        self.as_python = as_python
        self.lengths = np.zeros(count, _INT64)
        self._arrays: list[Any] = [None] * count
        self._readers: list[Reader | None] = [None] * count
        self._bitmaps: list[_Bitmap | None] = [None] * count
        self._has_nulls = False
        self._gap: Any = None  # What a null is, if not None.
        # Writers choose an encoding for each chunk, so there may be several.
        self._layouts: dict[Any, _Layout] = {}
        self._layout_of: list[Any] = [None] * count

    def put(self, chunk: int, array: Any) -> None:
        """``array`` is Arrow's or numpy's, or else has ``take`` and is read by row number."""
        key, read, part, inner = _laid_open(array, self.as_python)
        key = key or chunk
        layout = self._layouts.get(key) or self._layouts.setdefault(
            key, _Layout(read, array, len(inner), len(self._arrays), self.as_python)
        )
        # Another thread may be copying from the part that it put there first.
        if layout.parts[chunk] is None:
            layout.parts[chunk] = part
        for column, items in zip(layout.inner, inner):
            column.put(chunk, items)
        if read not in (_by_row, _nulls) and hasattr(array, "null_count") and array.null_count:
            self._bitmaps[chunk], self._has_nulls = _bitmap(array, 0), True
            self._gap = None if self.as_python else values.null_in(array.type)
        self._arrays[chunk], self._layout_of[chunk], self.lengths[chunk] = array, key, len(array)

    @property
    def numbers(self) -> list[Any] | None:
        """The chunks as parts of a ``Taken``, while they are all arrays with no null."""
        layout = self._layouts.get("numbers")
        return layout.parts if layout and len(self._layouts) == 1 and not self._has_nulls else None

    def without(self, chunks: list[int]) -> ArrowColumn:
        """A copy that has let go of some chunks."""
        rest = copy.copy(self)
        rest._arrays, rest._readers, rest._bitmaps = (
            _cleared(entries, chunks) for entries in (self._arrays, self._readers, self._bitmaps)
        )
        rest._layouts = {key: one.without(chunks) for key, one in list(self._layouts.items())}
        return rest

    def value(self, chunk: int, row: int) -> Any:
        read = self._readers[chunk]
        if read is None:
            read = self._readers[chunk] = _reader(self._arrays[chunk], self.as_python)
        return read(row)

    def take(self, which: Array, rows: Array, to_hash: bool = False) -> Columns:
        """Row ``i`` is row ``rows[i]`` of chunk ``which[i]``. Damaged rows raise here, not later.

        With ``to_hash``, text is left where it is, for collation to read.
        """
        layout = self._layouts[self._layout_of[which.item(0)]]
        if len(self._layouts) == 1 and not self._has_nulls and layout.read in _CHEAP:
            return self._read(layout, which, rows, to_hash)
        if len(rows) <= _FEW_ROWS:
            return list(map(self.value, which.tolist(), rows.tolist()))
        return self.gather(which, rows, to_hash)

    def gather(
        self, which: Array, rows: Array, to_hash: bool = False, in_list: bool = False
    ) -> Columns:
        if not len(rows):
            return []
        if not self._has_nulls:
            return self._present(which, rows, to_hash)
        size = len(rows)
        places, which, rows = _with_bit(self._bitmaps, which, rows)
        if len(places) == size:
            return self._present(which, rows, to_hash)
        gap = self._gap
        if gap is None and not len(rows):
            return [None] * size
        if gap is None:
            return Gapped(self._present(which, rows, to_hash), places, size)
        out = np.full(size, np.nan if in_list and gap.dtype.kind == "f" else gap, gap.dtype)
        if len(rows):
            present = self._present(which, rows, False)
            stacked = present.stacked(SCRATCH.empty) if type(present) is Taken else None
            out[places] = samples_of(present) if stacked is None else stacked
        return Taken([out])

    def _present(self, which: Array, rows: Array, to_hash: bool) -> Columns:
        layouts = list(self._layouts.values())
        if len(layouts) > 1:
            groups: dict[Any, list[int]] = {}
            for chunk in distinct(which, len(self._arrays)):
                groups.setdefault(self._layout_of[chunk], []).append(chunk)
            layouts = [self._layouts[key] for key in groups]
        if len(layouts) == 1:
            return self._read(layouts[0], which, rows, to_hash)
        group_of = np.empty(len(self._arrays), _INT64)
        for number, chunks in enumerate(groups.values()):
            group_of[chunks] = number
        group_of, places, blocks = group_of[which], np.empty_like(rows), []
        for number, layout in enumerate(layouts):
            own = np.flatnonzero(group_of == number)
            places[own] = np.arange(len(own))
            blocks.append(self._read(layout, which[own], rows[own], to_hash))
        return take_rows(blocks, group_of, places)

    def _read(self, layout: _Layout, which: Array, rows: Array, to_hash: bool) -> Columns:
        read = layout.read(layout, which, rows, to_hash)
        return list(map(self.value, which.tolist(), rows.tolist())) if read is None else read


class _Layout:
    """The chunks that are encoded alike: a part for each, and the columns of the level below."""

    def __init__(self, read: _Read, array: Any, inner: int, count: int, as_python: bool) -> None:
        self.read, self.as_python = read, as_python
        self.kind: Any = array.type if hasattr(array, "buffers") else None
        self.form: Form = "python" if as_python else "numpy"
        if read in (_strings, _string_views):
            self.form = values.form_of(as_read(self.kind)) or "bytes"
        self.of_dense = read is _lists and values.is_dense(array.type.value_type)
        self.parts: list[Any] = [None] * count
        # A map's keys and values are pyarrow's own.
        self.inner = [ArrowColumn(count, as_python or read is _maps) for _ in range(inner)]

    def without(self, chunks: list[int]) -> _Layout:
        rest = copy.copy(self)
        rest.parts = _cleared(self.parts, chunks)
        rest.inner = [column.without(chunks) for column in self.inner]
        return rest

    def numbers(self, which: Array, rows: Array) -> Array:
        taken = Taken(self.parts, which, rows).stacked(SCRATCH.empty)
        assert taken is not None
        return taken


def _cleared(entries: list[Any], chunks: list[int]) -> list[Any]:
    rest = list(entries)
    for chunk in chunks:
        rest[chunk] = None
    return rest


def _reader(array: Any, as_python: bool) -> Reader:
    if isinstance(array, np.ndarray) and array.ndim > 1:
        return lambda row: array[row].copy()
    if not hasattr(array, "buffers"):
        return functools.partial(operator.getitem, array)
    # The arrays of datasets' own types have their own to_pylist, but no scalar of their own.
    return (lambda row: array.slice(row, 1).to_pylist()[0]) if as_python else values.reader(array)


def _laid_open(array: Any, as_python: bool) -> tuple[Any, _Read, Any, list[Any]]:
    """What chunks must share to be read together, how they are, this one's part, and its items."""
    if isinstance(array, np.ndarray):
        return "numbers", _numbers, array, []
    if not hasattr(array, "buffers"):
        return None, _whole_part, array, []
    import pyarrow as pa

    kind, types = array.type, pa.types
    if not len(array) or _is_rare(kind, as_python):
        return "rows", _by_row, (), []
    if types.is_null(kind):
        return "nulls", _nulls, (), []
    if (numbers := values.as_view(array, as_python)) is not None:
        return "numbers", _numbers, numbers, []
    if (pair := values.as_pair(array, as_python)) is not None:
        text = values.form_of(kind)
        return text or "lists", _strings if text else _number_lists, pair, []
    if types.is_boolean(kind):
        return "bits", _bits, _bitmap(array, 1), []
    if types.is_dictionary(kind):
        return str(kind), _coded, values.stored(array.indices), [array.dictionary]
    if types.is_struct(kind):
        return str(kind), _structs, (), [array.field(i) for i in range(kind.num_fields)]
    if types.is_map(kind):
        entries = [array.values.field(0), array.values.field(1)]
        return str(kind), _maps, values.stored(array.offsets), entries
    if types.is_list(kind) or types.is_large_list(kind):
        return str(kind), _lists, values.stored(array.offsets), [array.values]
    if types.is_fixed_size_list(kind):
        items = array.values.slice(array.offset * kind.list_size, len(array) * kind.list_size)
        return str(kind), _lists, (), [items]
    if types.is_string_view(kind) or types.is_binary_view(kind):
        data = [np.frombuffer(buffer or b"", np.uint8) for buffer in array.buffers()[2:]]
        return str(kind), _string_views, (_fixed(array, 16), data), []
    if types.is_primitive(kind) or types.is_decimal(kind) or types.is_fixed_size_binary(kind):
        return str(kind), _converted, _fixed(array, kind.byte_width), []
    return "rows", _by_row, (), []


def _is_rare(kind: Any, at_any_depth: bool) -> bool:
    import pyarrow as pa

    if isinstance(kind, pa.BaseExtensionType):
        return True
    if pa.types.is_struct(kind) and not 0 < len({one.name for one in kind}) == kind.num_fields:
        return True
    items = getattr(kind, "value_type", kind)
    if items is not kind and pa.types.is_dictionary(items) and values.is_dense(items):
        return True
    if not (at_any_depth or pa.types.is_map(kind)):
        return False
    if pa.types.is_dictionary(kind):
        return _is_rare(kind.value_type, True)
    return any(_is_rare(kind.field(i).type, True) for i in range(kind.num_fields))


def _fixed(array: Any, width: int) -> Array:
    return np.frombuffer(array.buffers()[1], f"V{width}", len(array), array.offset * width)


def _bitmap(array: Any, buffer: int) -> _Bitmap:
    return np.frombuffer(array.buffers()[buffer], np.uint8), array.offset


def _with_bit(bitmaps: list[Any], which: Array, rows: Array) -> tuple[Array, Array, Array]:
    """Of the rows whose bit is set: their places, their chunks and their rows."""
    if len(bitmaps) > len(rows):
        own = list(map(bitmaps.__getitem__, which.tolist()))
        places, _, rows = _with_bit(own, np.arange(len(rows)), rows)
        return places, which[places], rows
    found: Any = _compiled.kernel.with_bit(bitmaps, which, rows)
    if found is not None:
        return found  # type: ignore[no-any-return]
    is_set = np.ones(len(rows), bool)
    for chunk in distinct(which, len(bitmaps)):
        if bitmaps[chunk] is not None:
            (packed, first), mine = bitmaps[chunk], which == chunk
            bits = rows[mine] + first
            is_set[mine] = packed[bits >> 3] >> (bits & 7) & 1
    return np.flatnonzero(is_set), which[is_set], rows[is_set]


# How each layout reads rows that are not null. None leaves them to be read one by one.


def _numbers(layout: _Layout, which: Array, rows: Array, to_hash: bool) -> Columns:
    return Taken(layout.parts, which if len(layout.parts) > 1 else None, rows, layout.form)


def _number_lists(layout: _Layout, which: Array, rows: Array, to_hash: bool) -> Columns:
    taken = Taken(layout.parts, which, rows, layout.form)
    return taken if layout.as_python or taken.measure() is not None else taken.values()


def _strings(layout: _Layout, which: Array, rows: Array, to_hash: bool) -> Columns:
    return _text(layout.parts, which, rows, layout.form, to_hash)


def _text(pairs: list[Any], which: Array, rows: Array, form: Form, to_hash: bool) -> Columns:
    taken = Taken(pairs, which, rows, form)
    return taken if to_hash else taken.values()


def _string_views(layout: _Layout, which: Array, rows: Array, to_hash: bool) -> Columns:
    """A view has a length, and then up to 12 bytes or else the buffer and the place of more."""
    chunks = distinct(which, len(layout.parts))
    own: list[Any] = [layout.parts[chunk] for chunk in chunks]
    number_of = np.empty(len(layout.parts), _INT64)
    number_of[chunks] = np.arange(len(chunks))
    numbers = number_of[which]
    views = Taken([part[0] for part in own], numbers, rows).stacked(SCRATCH.empty)
    assert views is not None
    lengths, _, buffers, starts = views.view(np.int32).reshape(-1, 4).T.astype(_INT64)
    firsts = np.cumsum([1, *(len(part[1]) for part in own)])
    is_long = lengths > 12
    if (is_long & ((buffers < 0) | (buffers >= np.diff(firsts)[numbers]))).any():
        raise ValueError("a value is said to lie in a buffer that is not there")
    bounds = np.empty(2 * len(rows), _INT64)
    bounds[::2] = np.where(is_long, starts, np.arange(4, views.nbytes, 16))
    bounds[1::2] = bounds[::2] + lengths
    data = [views.view(np.uint8), *itertools.chain.from_iterable(part[1] for part in own)]
    pairs, which = [(buffer, bounds) for buffer in data], (firsts[numbers] + buffers) * is_long
    return _text(pairs, which, np.arange(0, len(bounds), 2), layout.form, to_hash)


def _bits(layout: _Layout, which: Array, rows: Array, to_hash: bool) -> Columns:
    flags = np.zeros(len(rows), bool)
    flags[_with_bit(layout.parts, which, rows)[0]] = True
    return Taken([flags], form=layout.form)


def _converted(layout: _Layout, which: Array, rows: Array, to_hash: bool) -> Columns:
    import pyarrow as pa

    stored = layout.numbers(which, rows)
    if not layout.as_python and pa.types.is_date32(layout.kind):
        return Taken([stored.view(np.int32).astype("M8[D]")])
    array = pa.Array.from_buffers(layout.kind, len(rows), [None, pa.py_buffer(stored)], 0)
    return array.to_pylist()  # type: ignore[no-any-return]


def _coded(layout: _Layout, which: Array, rows: Array, to_hash: bool) -> Columns:
    codes, (entries,) = layout.numbers(which, rows).astype(_INT64), layout.inner
    if np.count_nonzero(codes.view(np.uint64) >= entries.lengths.view(np.uint64)[which]):
        raise ValueError("a code has no entry in the dictionary")
    return entries.gather(which, codes, to_hash)


def _structs(layout: _Layout, which: Array, rows: Array, to_hash: bool) -> Columns:
    return {one.name: it.gather(which, rows) for one, it in zip(layout.kind, layout.inner)}


def _items(layout: _Layout, which: Array, rows: Array) -> tuple[Array, Array, Array]:
    """Of the items of some lists: their chunks, their rows, and where each list starts."""
    offsets = np.zeros(len(rows) + 1, _INT64)
    if (size := getattr(layout.kind, "list_size", None)) is not None:
        starts, lengths = rows * size, np.full(len(rows), size)
    else:
        starts = layout.numbers(which, rows).astype(_INT64)
        stops = layout.numbers(which, rows + 1)
        lengths = stops - starts
        if np.count_nonzero((starts | lengths | layout.inner[0].lengths[which] - stops) < 0):
            raise ValueError("a list is said to lie outside of its values")
    lengths.cumsum(out=offsets[1:])
    items = (starts - offsets[:-1]).repeat(lengths) + np.arange(offsets.item(-1))
    return which.repeat(lengths), items, offsets


def _cut(items: list[Any] | Array, offsets: Array) -> list[Any]:
    return [items[start:stop] for start, stop in itertools.pairwise(offsets.tolist())]


def _maps(layout: _Layout, which: Array, rows: Array, to_hash: bool) -> Columns:
    chunks, items, offsets = _items(layout, which, rows)
    return _cut(samples_of(tuple(it.gather(chunks, items) for it in layout.inner)), offsets)


def _lists(layout: _Layout, which: Array, rows: Array, to_hash: bool) -> Columns | None:
    chunks, numbers, offsets = _items(layout, which, rows)
    items = layout.inner[0].gather(chunks, numbers, in_list=True)
    if layout.as_python:
        return _cut(samples_of(items), offsets)
    present = items.present if type(items) is Gapped else items
    flat = present.stacked(SCRATCH.empty) if type(present) is Taken else None
    if flat is not None and present is items and (layout.of_dense or np.diff(offsets).all()):
        return Taken([(flat, offsets)])
    if not layout.of_dense:
        listed = samples_of(items)
        lists = _cut(listed, offsets)
        return (
            list(map(values.stacked_if_alike, lists)) if np.ndarray in map(type, listed) else lists
        )
    if flat is None or type(items) is not Gapped:
        return None
    # A row is an array unless one of its own items is missing.
    counts = np.diff(items.places.searchsorted(offsets))
    arrays, lists = (
        _cut(items.around(flat, 0, SCRATCH.empty), offsets),
        _cut(items.values(), offsets),
    )
    is_whole = (counts == np.diff(offsets)).tolist()
    return [array if whole else row for array, row, whole in zip(arrays, lists, is_whole)]


def _nulls(layout: _Layout, which: Array, rows: Array, to_hash: bool) -> Columns:
    return [None] * len(rows)


def _by_row(layout: _Layout, which: Array, rows: Array, to_hash: bool) -> None:
    return None


def _whole_part(layout: _Layout, which: Array, rows: Array, to_hash: bool) -> Columns:
    return layout.parts[which.item(0)].gather(rows, to_hash)  # type: ignore[no-any-return]


_CHEAP = _numbers, _number_lists, _strings, _bits
