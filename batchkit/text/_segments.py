"""Reading the segments of some packed rows, and joining those of one field."""

from __future__ import annotations

import array
import itertools
import operator
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from batchkit._collate._arrays import ragged
from batchkit._collate._columns import Taken, samples_of
from batchkit._collate._field import Field
from batchkit._collate._rules import Ragged
from batchkit._collate._snapshot import snapshot
from batchkit._core._errors import SourceError, name_type
from batchkit._core._offsets import edges_of
from batchkit._core._tensors import Array, as_numpy
from batchkit._memory._arena import SCRATCH
from batchkit.sources._reader import reader_of
from batchkit.sources._rows._wrapped import read_rows
from batchkit.sources._source import reads_many
from batchkit.sources._tokens._gather import NO_EOS, Table, gather
from batchkit.sources._tokens._ids import KINDS
from batchkit.sources._tokens._sequences import arrays_of, plain_columns, runs_user_code, table_of

from ._carry import carried
from ._packing import Packing
from ._rows import Path, name_path, value_at
from ._tokens import Token

# The segments of a field: end to end already, or each by itself.
Steps: TypeAlias = "Array | list[Any]"

_INT64 = np.dtype(np.int64)
_ITEM_SIZES = np.array([np.dtype(kind).itemsize for kind in KINDS], np.int64)
_RAGGED = Ragged()
_dtype_of, _first_of = operator.attrgetter("dtype"), operator.itemgetter(0)


class Segments(NamedTuple):
    """Those of a ``Packing``, with their sizes, and the lengths that their sequences must have."""

    plan: Packing
    sizes: Array
    wholes: Array

    def read(
        self, source: Any, paths: Mapping[Path, bool], carry: Sequence[str | int]
    ) -> tuple[list[Steps], list[list[Any]]]:
        """The steps and the carried values. ``paths`` says which fields are to become int64."""
        rows = self.plan.rows
        stored = [self._stored(source, path, wide) for path, wide in paths.items()]
        unread = [path for path, steps in zip(paths, stored) if steps is None]
        if not (unread or carry):
            return stored, []  # type: ignore[return-value]
        if runs_user_code(source):
            read, values = self._by_user_code(source, unread, carry)
        elif (found := self._of_columns(plain_columns(source, rows), unread, carry)) is not None:
            read, values = found
        else:
            samples = read_rows(source, rows.tolist())
            read = [self._of_values(self._field(samples, path), path) for path in unread]
            values = [[carried(sample, path) for sample in samples] for path in carry]
        return [read.pop(0) if steps is None else steps for steps in stored], values

    def _stored(self, source: Any, path: Path, wide: bool) -> Array | None:
        """The steps end to end, if they can be had without the other fields."""
        if lists := reader_of(source).lists(path):
            dtype = _INT64 if wide else lists.dtype
            return None if dtype is None else self._of_taken(lists.take(self.plan.rows), dtype)
        table = table_of(source, path) if wide else None
        if table is None:
            return None
        offsets, lengths, kinds = (column[self.plan.rows] for column in table[1:])
        if (lengths != self.wholes).any():
            return None
        offsets += self.plan.starts * _ITEM_SIZES.take(kinds, mode="clip")
        begins = edges_of(self.sizes)
        joined = np.empty((1, begins.item(-1)), _INT64)
        parts: Any = Table(table.data, offsets, self.sizes, kinds)
        gather(begins, parts, NO_EOS, np.zeros(1, _INT64), joined, None)
        return joined.reshape(-1)

    def _of_columns(
        self, columns: Any, paths: list[Path], carry: Sequence[str | int]
    ) -> tuple[list[Steps], list[list[Any]]] | None:
        if type(columns) is not dict or not all(path in columns for path in (*paths, *carry)):
            return None
        read: list[Steps] = []
        for path in paths:
            column = columns[path]
            joined = self._of_taken(column, None) if isinstance(column, Taken) else None
            read.append(self._of_values(samples_of(column), path) if joined is None else joined)
        return read, [samples_of(columns[path]) for path in carry]

    def _of_taken(self, column: Taken, dtype: Any) -> Array | None:
        measured = column.measure()
        if measured is None or measured[2].kind not in "biuf" or (measured[0] != self.wholes).any():
            return None
        dtype = measured[2] if dtype is None else dtype
        joined = np.empty((int(self.sizes.sum()), *measured[1]), dtype)
        if (self.sizes != self.wholes).any():
            return np.concatenate(self._cut(arrays_of(column)), out=joined)
        return joined if column.lay(joined) else None

    def _field(self, samples: list[Any], path: Path) -> list[Any]:
        if path is None:
            return samples
        if {dict}.issuperset(map(type, samples)):
            try:
                return list(map(operator.itemgetter(path), samples))
            except KeyError:
                pass
        return list(map(field_of, samples, itertools.repeat(path), self.plan.rows.tolist()))

    def _of_values(self, values: list[Any], path: Path) -> list[Any]:
        wholes = self.wholes.tolist()
        try:
            are_plain = are_alike(values) and list(map(len, values)) == wholes
        except (TypeError, IndexError):  # An array with no axis, or an empty list.
            are_plain = False
        if not are_plain:
            rows = self.plan.rows.tolist()
            values = list(map(as_planned, values, itertools.repeat(path), rows, wholes))
        return self._cut(values)

    def _cut(self, sequences: list[Any]) -> list[Any]:
        cut, plan = sequences.copy(), self.plan
        for at in (self.sizes != self.wholes).nonzero()[0].tolist():
            cut[at] = cut[at][plan.starts.item(at) : plan.stops.item(at)]
        return cut

    def _by_user_code(
        self, source: Any, paths: list[Path], carry: Sequence[str | int]
    ) -> tuple[list[Steps], list[list[Any]]]:
        """Each row is copied before the next is read, which may be into the same buffer."""
        read: list[Any] = [[] for _ in paths]
        values: list[list[Any]] = [[] for _ in carry]
        numbers = (column.tolist() for column in (*self.plan[1:], self.wholes))
        for row, start, stop, whole, sample in zip(*numbers, self._samples(source)):
            for path, steps in zip(paths, read):
                sequence = as_planned(field_of(sample, path, row), path, row, whole)[start:stop]
                steps.append(sequence.copy() if type(sequence) is np.ndarray else sequence)
            for name, own in zip(carry, values):
                own.append(snapshot(carried(sample, name), sys.maxsize))
        return read, values

    def _samples(self, source: Any) -> Iterator[Any]:
        rows = self.plan.rows.tolist()
        if not reads_many(type(source)):
            return (source[row] for row in rows)
        # A source that draws once a call must be called alike, whatever else is in the batch.
        spans = itertools.pairwise(self.plan.edges.tolist())
        return (sample for first, stop in spans for sample in read_rows(source, rows[first:stop]))


def are_alike(sequences: list[Any]) -> bool:
    """Whether any few of them would be joined to the same dtype as all are."""
    kinds = set(map(type, sequences))
    if kinds == {np.ndarray}:
        dtypes = set(map(_dtype_of, sequences))
        return len(dtypes) == 1 and dtypes.pop().kind in "biufc"
    if kinds == {list}:
        return set(map(type, map(_first_of, sequences))) in ({int}, {float})
    return False


def joined(sequences: list[Any], field: Field) -> Array:
    return ragged(sequences, field, SCRATCH, _RAGGED)[0]


def packed_key(path: Path) -> str | int:
    return "ids" if path is None else path


def field_of(sample: Any, path: Path, row: int) -> Any:
    if type(sample) is dict and path is not None and path in sample:
        return sample[path]
    try:
        return value_at(sample, path)
    except (TypeError, LookupError) as error:
        raise SourceError(f"row {row} of the source cannot be packed: {error}") from None


def as_planned(value: Any, path: Path, row: int, length: int) -> Any:
    sequence = as_sequence(value, path, row)
    if len(sequence) != length:
        raise SourceError(
            f"{name_path(path)} has length {len(sequence)} in row {row} of the source, but Packed "
            f"planned for {length}.\nA row's fields must have the one length that lengths gives, "
            "in every epoch."
        )
    return sequence


def as_sequence(value: Any, path: Path, row: int) -> Any:
    steps = value
    if type(value) is not np.ndarray:
        is_array = isinstance(value, array.array)
        steps = np.asarray(value) if is_array else as_numpy(value, str(packed_key(path)))
    if steps is not None and steps.ndim and steps.dtype.kind not in "SU":
        return steps
    if isinstance(value, (list, tuple, range)) and not (
        value and isinstance(value[0], (str, Token))
    ):
        return value
    raise SourceError(
        f"{name_path(path)} is the {name_type(type(value))} {value!r:.60} in row {row} of the "
        "source, where a sequence of numbers is needed.\nTo pack text, encode it first: "
        "bk.sources.Cached(source, bk.text.Encode(vocab))."
    )
