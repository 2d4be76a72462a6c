"""Parquet and Arrow IPC files as rows by number."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from batchkit._collate._columns import Columns, Empty, Taken, samples_of
from batchkit._collate._rules import Rules
from batchkit._core._errors import SourceError, require
from batchkit._core._tensors import Array

from ._arrow_file import ArrowFile, format_of
from ._arrow_types import as_read, common_type, with_nulls_typed
from ._arrow_values import object_lists
from ._file import File
from ._file_rows import FileRows
from ._shards import Paths, find_shards
from ._spool import Spool
from ._tables import arrow_column, column_names, for_collation

_SUFFIXES = (".parquet", ".parq", ".pq", ".arrow", ".arrows", ".feather", ".ipc")
_SAMPLED_BYTES = 1 << 25
_SAMPLE = 1 << 12


class Arrow(FileRows):
    """The rows of Parquet, Arrow IPC or Feather files, as dicts.

    ``path`` is a file, a folder, a glob or a list of those. Uncompressed Arrow files are mapped.
    A row group or a compressed file is decoded once, when a row of it is first read, into a
    temporary file that forked workers share.
    """

    def __init__(self, path: Paths) -> None:
        require("pyarrow", "bk.sources.Arrow", SourceError)
        paths = find_shards(path, "Parquet or Arrow", _SUFFIXES, _recognise)
        self._files = [ArrowFile(shard) for shard in paths]
        found = {}
        for shard, file in zip(paths, self._files):
            schema = file.index()
            # With no values to go by, a writer guesses the types.
            if any(file.lengths):
                with file.reading():
                    found[shard] = _column_types(schema, shard)
        super().__init__(paths, [length for file in self._files for length in file.lengths])
        if not len(self):
            raise SourceError(
                f"There are no rows in {self._origin}.\n"
                "Check that whatever writes the data has finished."
            )
        types = _common_types(found)
        self._partly_null = {
            name: kind
            for name, kind in types.items()
            if any(own[name] != kind for own in found.values())
        }
        self._object_lists = {name: object_lists(kind) for name, kind in types.items()}
        counts = [len(file.lengths) for file in self._files]
        self._names = list(types)
        self._first_chunk = np.cumsum([0, *counts])
        self._file_of = np.repeat(np.arange(len(paths)), counts)
        # A key for each chunk, then one for each of its columns.
        self._spool = Spool(sum(counts) * (1 + len(types)))
        self._digest: str | None = None
        self._forget_chunks()

    def __getstate__(self) -> dict[str, Any]:
        return {k: v for k, v in vars(self).items() if k not in ("_parts", "_dense", "_ready")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._forget_chunks()

    def __getitem__(self, row: int) -> dict[str, Any]:
        chunk, place = self._locate(row)
        self._files[self._file_of[chunk]].file.check()
        if not self._ready[chunk]:
            self._load(chunk)
        return {name: self._value(i, chunk, place) for i, name in enumerate(self._names)}

    def __getitems__(self, rows: Sequence[int]) -> list[dict[str, Any]]:
        samples: list[dict[str, Any]] = [{} for _ in rows]
        for name, column in self._take(rows).items():
            for sample, value in zip(samples, samples_of(column)):
                sample[name] = value
        return samples

    def _take(self, rows: Sequence[int] | Array) -> dict[str, Taken | list[Any]]:
        chunks, places = self._locate_all(rows)
        for number in np.unique(self._file_of[chunks]).tolist():
            self._files[number].file.check()
        for chunk in dict.fromkeys(chunks[~self._ready[chunks]].tolist()):
            self._load(chunk)
        return {name: self._take_column(i, chunks, places) for i, name in enumerate(self._names)}

    def _gives_columns(self) -> bool:
        return True

    def _lazy_columns(self, rows: Array, empty: Empty, rules: Rules | None) -> Columns:
        return {
            name: for_collation(column, self._object_lists[name])
            if isinstance(column, list) and rules is not None
            else column
            for name, column in self._take(rows).items()
        }

    def _fingerprint(self) -> str:
        if self._digest is None:
            digest = hashlib.blake2b(digest_size=8)
            count = max(_SAMPLED_BYTES // _SAMPLE // len(self._files), 8)
            for shard in self._files:
                size = shard.file.size
                spans = [(0, size)]
                if size > count * _SAMPLE:
                    starts = [i * (size - _SAMPLE) // (count - 1) for i in range(count)]
                    spans = [(start, start + _SAMPLE) for start in starts]
                digest.update(repr((size, shard.lengths)).encode())
                digest.update(b"".join(shard.file.read(spans)))
            self._digest = digest.hexdigest()
        return self._digest

    def _forget_chunks(self) -> None:
        self._parts: list[list[Any]] = [[None] * len(self._file_of) for _ in self._names]
        self._ready = np.zeros(len(self._file_of), bool)
        self._dense = [True] * len(self._names)  # Whether all chunks so far gave an array.

    def _load(self, chunk: int) -> None:
        number = self._file_of[chunk]
        keys = range(*self._first_chunk[number : number + 2])
        table, memory = self._files[number].chunk(chunk - keys.start, self._spool, keys)
        with self._files[number].reading():
            stored = {name: table.column(name) for name in self._names}
            for name, kind in self._partly_null.items():
                stored[name] = with_nulls_typed(stored[name], kind)
            named = {name: arrow_column(column) for name, column in stored.items()}
        columns = [
            self._shared(named[name], memory, chunk + (i + 1) * len(self._file_of))
            for i, name in enumerate(self._names)
        ]
        for i, column in enumerate(columns):
            self._dense[i] &= isinstance(column, np.ndarray)
            # Another thread may be copying from the part that it put there first.
            if self._parts[i][chunk] is None:
                self._parts[i][chunk] = column
        self._ready[chunk] = True

    def _shared(self, column: Any, memory: Array, key: int) -> Any:
        """Move a column that had to be converted to disk, or every worker would come to hold it."""
        if not isinstance(column, np.ndarray) or not column.size:
            return column
        if column.flags.c_contiguous and np.may_share_memory(column, memory):
            return column
        stored = self._spool.view(key, lambda sink: sink.write(column.ravel().view(np.uint8).data))
        return stored.view(column.dtype).reshape(column.shape)

    def _take_column(self, column: int, chunks: Array, places: Array) -> Taken | list[Any]:
        if self._dense[column]:
            return Taken(self._parts[column], chunks, places)
        pairs = zip(chunks.tolist(), places.tolist())
        return [self._value(column, chunk, place) for chunk, place in pairs]

    def _value(self, column: int, chunk: int, place: int) -> Any:
        values = self._parts[column][chunk]
        try:
            value = values[place]
        except MemoryError:
            raise
        except Exception as cause:  # Those of pyarrow, pandas and pytz have no other common base.
            number = self._file_of[chunk]
            row = self._starts[chunk] - self._starts[self._first_chunk[number]] + place
            raise SourceError(
                f"{self._files[number].file.path}, row {row}: the value of "
                f"{self._names[column]!r} cannot be read ({cause}).\n"
                "Write the file again, or let the loader skip the row with max_errors."
            ) from cause
        return value.copy() if isinstance(values, np.ndarray) and values.ndim > 1 else value


def _recognise(path: str) -> bool | None:
    return True if format_of(File(path)) else None


def _column_types(schema: Any, path: str) -> dict[str, Any]:
    types = dict(zip(schema.names, schema.types))
    return {name: as_read(types[name]) for name in column_names(schema, path)}


def _common_types(files: dict[str, dict[str, Any]]) -> dict[str, Any]:
    common: dict[str, Any] = {}
    for name in dict.fromkeys(name for types in files.values() for name in types):
        # The first file of each type. Any two are compared, so that an error names two that clash.
        kinds: dict[str, Any] = {}
        for path, types in files.items():
            kind = types.get(name)
            if any(kind is seen or kind == seen for seen in kinds.values()):
                continue
            for earlier, other in kinds.items():
                if kind is None or other is None or common_type(other, kind) is None:
                    raise SourceError(
                        f"Column {name!r} is {files[earlier].get(name, 'missing')} in {earlier} "
                        f"but {types.get(name, 'missing')} in {path}.\n"
                        "Write the files with one schema, or make a source of each."
                    )
            kinds[path] = kind
        common[name] = functools.reduce(common_type, kinds.values())
    return common
