"""Rows of an Arrow column, gathered from all its chunks.

pyarrow's own ``take`` would join the chunks at every call, and trusts the offsets in a mapped file.
The values are those of ``_arrow_values.reader``, which reads them cell by cell. Numbers need not
become objects, so they are gathered in a few calls for each level of their type: a level first
leaves out its nulls, and then passes row numbers on to the levels below.
"""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from batchkit._collate import _compiled
from batchkit._collate._columns import Columns, Form, Gapped, Taken, distinct, samples_of, take_rows
from batchkit._core._tensors import Array
from batchkit._memory._arena import SCRATCH

from . import _arrow_values as values
from ._arrow_objects import as_objects
from ._cells import Bitmap, Reader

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
        self._bitmaps: list[Bitmap | None] = [None] * count
        self._has_nulls = False
        self._are_objects = True  # Whether no chunk has a better form than a list, but for Hash.
        self._by_cells = True  # Whether the reader is the quickest way to the values of all.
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
            self._bitmaps[chunk], self._has_nulls = values.bitmap(array, 0), True
            self._gap = None if self.as_python else values.null_in(array.type)
        below = layout.inner
        if read not in (_strings, _by_row, _coded) or not all(it._are_objects for it in below):
            self._are_objects = False
        if (
            read in _IN_BULK
            or getattr(array, "ndim", 1) > 1
            or not all(it._by_cells for it in below)
        ):
            self._by_cells = False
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
        return self._reader(chunk)(row)

    def _reader(self, chunk: int) -> Reader:
        read = self._readers[chunk]
        if read is None:
            array = self._arrays[chunk]
            is_whole = self._layouts[self._layout_of[chunk]].read is _whole_part
            read = array.__getitem__ if is_whole else values.reader(array, self.as_python)
            self._readers[chunk] = read
        return read

    def _cells(self, which: Array, rows: Array) -> list[Any]:
        while (cells := values.read_cells(self._readers, which, rows)) is None:
            for chunk in distinct(which, len(self._readers)):
                self._reader(chunk)
        return cells

    def values(self, which: Array, rows: Array) -> list[Any]:
        """``samples_of`` what ``take`` gives."""
        if self._by_cells or len(rows) <= _FEW_ROWS:
            return self._cells(which, rows)
        return samples_of(self.take(which, rows))

    def take(
        self, which: Array, rows: Array, to_hash: bool = False, in_list: bool = False
    ) -> Columns:
        """Row ``i`` is row ``rows[i]`` of chunk ``which[i]``. Damaged rows raise here, not later.

        With ``to_hash``, text is left where it is, for collation to read.
        """
        if not len(rows) or (self._are_objects and not to_hash):
            return self._cells(which, rows)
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
        layouts = [*self._layouts.values()]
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
        return self._cells(which, rows) if read is None else read


class _Layout:
    """The chunks that are encoded alike: a part for each, and the columns of the level below."""

    def __init__(self, read: _Read, array: Any, inner: int, count: int, as_python: bool) -> None:
        self.read, self.as_python = read, as_python
        self.kind: Any = array.type if hasattr(array, "buffers") else None
        self.form: Form = "python" if as_python else "numpy"
        if read is _strings:
            self.form = values.form_of(self.kind) or "bytes"
        self.parts: list[Any] = [None] * count
        self.inner = [ArrowColumn(count, as_python) for _ in range(inner)]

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


def _laid_open(array: Any, as_python: bool) -> tuple[Any, _Read, Any, list[Any]]:
    """What chunks must share to be read together, how they are, this one's part, and its items."""
    if isinstance(array, np.ndarray):
        return "numbers", _numbers, array, []
    if not hasattr(array, "buffers"):
        return None, _whole_part, array, []
    import pyarrow as pa

    kind, types = array.type, pa.types
    if not len(array) or values.is_rare(kind, as_python):
        return "rows", _by_row, (), []
    if types.is_null(kind):
        return "nulls", _nulls, (), []
    if (numbers := values.as_view(array, as_python)) is not None:
        return "numbers", _numbers, numbers, []
    if (pair := values.as_pair(array, as_python)) is not None:
        text = values.form_of(kind)
        return text or "lists", _strings if text else _number_lists, pair, []
    if types.is_boolean(kind):
        return "bits", _bits, values.bitmap(array, 1), []
    if types.is_dictionary(kind):
        return str(kind), _coded, values.stored(array.indices), [array.dictionary]
    if types.is_struct(kind):
        return str(kind), _structs, (), [array.field(i) for i in range(kind.num_fields)]
    is_list = types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind)
    if is_list and not as_python and values.is_dense(kind.value_type):
        offsets = () if types.is_fixed_size_list(kind) else values.stored(array.offsets)
        return str(kind), _dense_lists, offsets, [values.items_of(array)]
    if types.is_primitive(kind) or types.is_decimal(kind) or types.is_fixed_size_binary(kind):
        return str(kind), _converted, _fixed(array, kind.byte_width), []
    return "rows", _by_row, (), []


def _fixed(array: Any, width: int) -> Array:
    return np.frombuffer(array.buffers()[1], f"V{width}", len(array), array.offset * width)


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
    taken = Taken(layout.parts, which, rows, layout.form)
    return taken if to_hash else taken.values()


def _bits(layout: _Layout, which: Array, rows: Array, to_hash: bool) -> Columns:
    flags = np.zeros(len(rows), bool)
    flags[_with_bit(layout.parts, which, rows)[0]] = True
    return Taken([flags], form=layout.form)


def _converted(layout: _Layout, which: Array, rows: Array, to_hash: bool) -> Columns:
    import pyarrow as pa

    stored = layout.numbers(which, rows)
    if not layout.as_python and pa.types.is_date32(layout.kind):
        return Taken([stored.view(np.int32).astype("M8[D]")])
    return as_objects(layout.kind, stored)


def _coded(layout: _Layout, which: Array, rows: Array, to_hash: bool) -> Columns:
    codes, (entries,) = layout.numbers(which, rows).astype(_INT64), layout.inner
    if np.count_nonzero(codes.view(np.uint64) >= entries.lengths.view(np.uint64)[which]):
        raise ValueError("a code has no entry in the dictionary")
    return entries.take(which, codes, to_hash)


def _structs(layout: _Layout, which: Array, rows: Array, to_hash: bool) -> Columns:
    return {one.name: it.take(which, rows) for one, it in zip(layout.kind, layout.inner)}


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


def _dense_lists(layout: _Layout, which: Array, rows: Array, to_hash: bool) -> Columns | None:
    """Of bools and dates, which must be converted, and of numbers among which are nulls."""
    chunks, numbers, offsets = _items(layout, which, rows)
    items = layout.inner[0].take(chunks, numbers, in_list=True)
    present = items.present if type(items) is Gapped else items
    flat = present.stacked(SCRATCH.empty) if type(present) is Taken else None
    if flat is not None and present is items:
        return Taken([(flat, offsets)])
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


_IN_BULK = _converted, _dense_lists, _nulls, _whole_part
