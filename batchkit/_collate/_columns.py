"""Some rows as columns: a tree of dicts and tuples whose leaves have one entry a row."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from batchkit._core._dtypes import DType, native
from batchkit._core._errors import SourceError
from batchkit._core._tensors import Array
from batchkit._memory._arena import SCRATCH

from . import _compiled

Empty: TypeAlias = Callable[[Sequence[int], DType], Array]
Form: TypeAlias = Literal["numpy", "python", "str", "bytes"]
Columns: TypeAlias = (
    "dict[Any, Columns] | tuple[Columns, ...] | Array | list[Any] | Taken | Kept | Gapped"
)

_INT64 = np.dtype(np.int64)
_FLOAT64 = np.dtype(np.float64)
_FEW_ROWS = 128


class Damaged(SourceError):
    """A column that was left to be read during collation cannot be. Its rows can tell why."""


class Kept(NamedTuple):
    """A value for each row, known to be objects whatever they look like."""

    values: list[Any]
    own: bool = False  # Whether they hold no array, and nothing that the source could change.


class Made(NamedTuple):
    """A field that its reader has made by the field's own rule, in the memory of the batch."""

    array: Array


class Gapped:
    """``size`` rows, of which those at ``places`` are ``present`` in turn, and the others None."""

    __slots__ = ("places", "present", "size")

    def __init__(self, present: Columns, places: Array, size: int) -> None:
        if isinstance(present, Gapped):
            places, present = places[present.places], present.present
        self.present: Columns = present
        self.places: Array = places
        self.size = size

    def __len__(self) -> int:
        return self.size

    def around(self, present: Array, gap: Any, empty: Empty) -> Array:
        """All rows, given an array for those that are present and the value for the others."""
        out = empty((self.size, *present.shape[1:]), present.dtype)
        out[...] = gap
        out[self.places] = present
        return out

    def values(self) -> list[Any]:
        present = samples_of(self.present)
        values = _compiled.kernel.spread(present, self.places, self.size)
        if values is None:
            values = [None] * self.size
            for at, value in zip(self.places.tolist(), present):
                values[at] = value
        return values


class Taken:
    """Rows of several parts, not yet copied: entry ``i`` is row ``rows[i]`` of ``parts[which[i]]``.

    A part is an array with its rows on the first axis, or a pair ``(values, offsets)`` whose row
    ``r`` is ``values[offsets[r]:offsets[r + 1]]``. Anything else is read as ``part[r]``. Parts
    that no row is in are never looked at. ``which=None`` stands for the first part, and
    ``rows=None`` for all of its rows.

    ``form`` says what a row is: numpy values, the Python numbers and lists that ``tolist`` makes
    of them, or the text or bytes that a pair holds as uint8.
    """

    __slots__ = ("form", "parts", "rows", "which", "whole")

    def __init__(
        self,
        parts: list[Any],
        which: Array | None = None,
        rows: Array | None = None,
        form: Form = "numpy",
    ) -> None:
        self.whole = rows is None
        if rows is None:
            first = parts[0]
            rows = np.arange(
                len(first[1]) - 1 if type(first) is tuple else len(first), dtype=_INT64
            )
        self.parts, self.which, self.rows, self.form = parts, which, rows, form

    def __len__(self) -> int:
        return len(self.rows)

    def parts_in_use(self) -> list[Any]:
        numbers = [0] if self.which is None else distinct(self.which, len(self.parts))
        return [self.parts[number] for number in numbers]

    def gives_scalars(self) -> bool:
        """Whether ``values`` are sure to be single numbers."""
        return len(self.parts) <= 8 and all(
            type(part) is np.ndarray and part.ndim == 1 and part.dtype.kind in "biuf"
            for part in self.parts
        )

    def gives_copies(self) -> bool:
        """Whether ``values`` are sure to share nothing at all with the parts."""
        arrays = (part[0] if type(part) is tuple else part for part in self.parts_in_use())
        return all(type(array) is np.ndarray and not array.dtype.hasobject for array in arrays)

    def stacked(self, empty: Empty) -> Array | None:
        """The rows as one array, if they are numbers or arrays of one dtype and shape."""
        if self.form in ("str", "bytes") or not self.rows.size:
            return None
        first = self.parts[0 if self.which is None else self.which.item(0)]
        if type(first) is tuple:
            return self._stacked_pairs(empty)
        if not isinstance(first, np.ndarray):
            return None
        if first.dtype.kind not in "biuf" and _holds_objects(first):
            return None
        if self.form == "python":
            if not first.size or _python_dtype(first.dtype) is None:
                return None
            return _compiled.kernel.take(self.parts, self.which, self.rows, empty, _python_dtype)
        out = _compiled.kernel.take(self.parts, self.which, self.rows, empty)
        return self._stacked_by_numpy(first, empty) if out is None else out

    def _stacked_by_numpy(self, first: Array, empty: Empty) -> Array | None:
        places: dict[int, Any] = {0: ...}
        if self.which is not None and len(self.parts) > 1:
            places = {number: self.which == number for number in set(self.which.tolist())}
        for part in map(self.parts.__getitem__, places):
            is_array = type(part) is type(first)
            if not (is_array and (part.dtype, part.shape[1:]) == (first.dtype, first.shape[1:])):
                return None
        out = empty((len(self.rows), *first.shape[1:]), native(first.dtype))
        for number, chosen in places.items():
            # np.take would first copy the whole of a column that is not contiguous.
            out[chosen] = self.parts[number][self.rows[chosen]]
        return out

    def _stacked_pairs(self, empty: Empty) -> Array | None:
        measured = self.measure()
        if measured is None:
            return None
        lengths, step_shape, dtype = measured
        length = lengths.item(0)
        if (lengths != length).any():
            return None
        out = empty((len(lengths), length, *step_shape), dtype)
        return out if self.lay(out.reshape(len(lengths) * length, *step_shape)) else None

    def measure(self) -> tuple[Array, tuple[int, ...], DType] | None:
        """Of rows that differ in length alone: their lengths, a step's shape, and the dtype."""
        if self.form in ("str", "bytes"):
            return None
        measured = _compiled.kernel.measure_taken(self.parts, self.which, self.rows)
        if measured is None or self.form == "numpy":
            return measured
        lengths, step_shape, stored = measured
        dtype = _python_dtype(stored)
        # Python's lists have no dtype of their own while they are empty.
        if dtype is None or 0 in step_shape or not (lengths.item(0) or lengths.any()):
            return None
        return lengths, step_shape, dtype

    def lay(self, out: Array, padding: bytes | None = None, left: bool = False) -> bool:
        """Write measured rows into ``out``: padded or cut to its second axis, or end to end."""
        return _compiled.kernel.lay_taken(self.parts, self.which, self.rows, out, padding, left)

    def end_to_end(self, empty: Empty) -> tuple[Array, Array] | None:
        """The rows as one pair ``(values, offsets)``, if they differ in length alone."""
        measured = self.measure()
        if measured is None:
            return None
        lengths, step_shape, dtype = measured
        offsets = empty((len(lengths) + 1,), _INT64)
        offsets[0] = 0
        np.cumsum(lengths, out=offsets[1:])
        values = empty((offsets.item(-1), *step_shape), dtype)
        return (values, offsets) if self.lay(values) else None

    def values(self) -> list[Any]:
        """Each row's value, sharing no array with the parts."""
        parts, which, rows, form = self.parts, self.which, self.rows, self.form
        if (taken := _compiled.kernel.take_values(parts, which, rows, form)) is not None:
            return taken
        if (pair := self.end_to_end(SCRATCH.empty)) is not None:
            flat, bounds = pair[0].tolist() if form == "python" else pair[0], pair[1].tolist()
            return [flat[start:stop] for start, stop in itertools.pairwise(bounds)]
        if which is None:
            return _rows_of(parts[0], rows, form)
        places: dict[int, list[int]] = {}
        for at, part in enumerate(which.tolist()):
            places.setdefault(part, []).append(at)
        values: list[Any] = [None] * len(rows)
        for part, ats in places.items():
            for at, value in zip(ats, _rows_of(parts[part], rows[ats], form)):
                values[at] = value
        return values


def distinct(numbers: Array, limit: int) -> list[int]:
    """Each of some numbers from 0 to ``limit - 1``, once."""
    if len(numbers) < 64 or limit > 16 * len(numbers):
        return list(set(numbers.tolist()))
    is_there = np.zeros(limit, bool)
    is_there[numbers] = True
    return is_there.nonzero()[0].tolist()


def _python_dtype(dtype: DType) -> DType | None:
    """The dtype that values are collated to once ``tolist`` has made Python numbers of them."""
    if dtype.kind == "i" or (dtype.kind == "u" and dtype.itemsize < 8):
        return _INT64
    return _FLOAT64 if dtype.char in "fd" else dtype if dtype.kind == "b" else None


def _holds_objects(column: Array) -> bool:
    return column.dtype.hasobject or (column.ndim == 1 and column.dtype.kind in "SUT")


def is_plain(column: Array) -> bool:
    """Whether stacking an array's rows would give the same array again."""
    return column.dtype.isnative and not _holds_objects(column)


def _entries(array: Array, form: Form = "numpy") -> list[Any]:
    as_python = form == "python" or (array.ndim == 1 and array.dtype.kind in "SUT")
    if as_python:
        return array.tolist()  # type: ignore[no-any-return]
    return _compiled.kernel.entries(array) or list(array)


def _rows_of(part: Any, rows: Array, form: Form) -> list[Any]:
    if isinstance(part, np.ndarray):
        return _entries(np.asarray(part[rows]), form)
    if type(part) is not tuple:
        return [part[row] for row in rows.tolist()]
    values, offsets = part
    starts, stops = offsets[:-1][rows], offsets[1:][rows]
    if ((starts < 0) | (stops < starts) | (stops > len(values))).any():
        raise IndexError(f"a row is said to lie outside of the {len(values)} values")
    spans = [values[start:stop] for start, stop in zip(starts.tolist(), stops.tolist())]
    if form in ("str", "bytes"):
        return [span.tobytes().decode() if form == "str" else span.tobytes() for span in spans]
    return [span.tolist() if form == "python" else span.copy() for span in spans]


def samples_of(columns: Columns) -> list[Any]:
    """Columns as one sample a row, or one column as its values. An array's rows are views on it."""
    if isinstance(columns, (Taken, Gapped)):
        return columns.values()
    if isinstance(columns, list):
        return columns
    if isinstance(columns, np.ndarray):
        return _entries(columns)
    if isinstance(columns, Kept):
        return columns.values
    if isinstance(columns, dict):
        keys, parts = list(columns), list(map(samples_of, columns.values()))
        samples = _compiled.kernel.as_dicts(keys, parts)
        return [dict(zip(keys, row)) for row in zip(*parts)] if samples is None else samples
    return list(zip(*map(samples_of, columns)))


def views_of(column: Columns) -> list[Any]:
    """As ``samples_of``, for an op that only reads: rows that are arrays are not copied."""
    if isinstance(column, Taken) and column.form == "numpy":
        which = itertools.repeat(0) if column.which is None else column.which.tolist()
        rows = [(column.parts[part], row) for part, row in zip(which, column.rows.tolist())]
        if all(type(part) is np.ndarray and part.ndim > 1 for part, _ in rows):
            return [part[row] for part, row in rows]
    return samples_of(column)


def take_rows(blocks: Sequence[Columns], which: Array, rows: Array) -> Columns:
    """The columns whose row ``i`` is row ``rows[i]`` of ``blocks[which[i]]``. No array is copied.

    They collate as those rows' samples would, however the blocks differ.
    """
    return _take_rows(blocks, which, rows, [])


def _take_rows(blocks: Sequence[Any], which: Array, rows: Array, places: list[int]) -> Columns:
    """``places`` are those of the rows in all blocks end to end, once a column has needed them."""
    first, kinds = blocks[0], set(map(type, blocks))
    if kinds == {dict} and len(set(map(tuple, blocks))) == 1:
        return {key: _take_rows([it[key] for it in blocks], which, rows, places) for key in first}
    if kinds == {tuple} and len(set(map(len, blocks))) == 1:
        return tuple(_take_rows(parts, which, rows, places) for parts in zip(*blocks))
    if kinds == {np.ndarray}:
        return Taken(list(blocks), which, rows)
    if kinds <= {np.ndarray, Taken}:
        columns = [tree if type(tree) is Taken else Taken([tree]) for tree in blocks]
        if len({column.form for column in columns}) == 1:
            return _merged(columns, which, rows)
    if Gapped in kinds and len(rows) > _FEW_ROWS:
        return _merged_gaps(blocks, which, rows)
    lists = list(map(samples_of, blocks))
    if not places:
        places += (np.array([0, *itertools.accumulate(map(len, lists))])[which] + rows).tolist()
    joined = list(itertools.chain.from_iterable(lists))
    values = _compiled.kernel.pick(joined, places) or [joined[at] for at in places]
    return Kept(values, all(block.own for block in blocks)) if kinds == {Kept} else values


def _merged_gaps(blocks: Sequence[Columns], which: Array, rows: Array) -> Columns:
    rows = rows.copy()
    for number, block in enumerate(blocks):
        if type(block) is Gapped:
            among_present = np.full(block.size, -1, _INT64)
            among_present[block.places] = np.arange(len(block.places))
            own = np.flatnonzero(which == number)
            rows[own] = among_present[rows[own]]
    places = np.flatnonzero(rows >= 0)
    if not len(places):
        return [None] * len(rows)
    inner = [block.present if type(block) is Gapped else block for block in blocks]
    return Gapped(take_rows(inner, which[places], rows[places]), places, len(rows))


def _merged(columns: list[Taken], which: Array, rows: Array) -> Taken:
    form = columns[0].form
    if all(column.whole for column in columns):
        return Taken([column.parts[0] for column in columns], which, rows, form)
    counts = [len(column.rows) for column in columns]
    at = np.array([0, *itertools.accumulate(counts)], _INT64)[which] + rows
    inner = np.concatenate([column.rows for column in columns])[at]
    if all(column.which is None for column in columns):
        return Taken([column.parts[0] for column in columns], which, inner, form)
    parts: list[Any] = []
    numbers = []
    for column, count in zip(columns, counts):
        first = len(parts)
        if column.which is None:
            parts.append(column.parts[0])
            numbers.append(np.full(count, first, _INT64))
        elif len(column.parts) <= count:
            parts += column.parts
            numbers.append(column.which + first)
        else:  # A source of many files: only the parts that these rows are in.
            parts += map(column.parts.__getitem__, column.which.tolist())
            numbers.append(np.arange(first, first + count, dtype=_INT64))
    return Taken(parts, np.concatenate(numbers)[at], inner, form)
