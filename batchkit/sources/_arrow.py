"""Parquet and Arrow IPC files as rows by number."""

from __future__ import annotations

import functools
import hashlib
import os
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from batchkit._collate._columns import Columns, Empty, Form, Taken, samples_of
from batchkit._collate._rules import Rules
from batchkit._core._checks import row_numbers
from batchkit._core._errors import SourceError, require
from batchkit._core._tensors import Array

from ._arrow_file import ArrowFile, format_of
from ._arrow_types import as_read, common_type, with_nulls_typed
from ._arrow_values import form_of, object_lists
from ._file import File
from ._file_rows import FileRows
from ._shards import Paths, find_shards
from ._spool import Spool
from ._table_folders import check_folders, partition_column, partitions_of, warn_of_partitions
from ._tables import arrow_column, column_names, for_collation, from_offsets, pair_of

_SUFFIXES = (".parquet", ".parq", ".pq", ".arrow", ".arrows", ".feather", ".ipc")
_SAMPLED_BYTES = 1 << 25
_SAMPLE = 1 << 12
# Linux allows a process 65,530 mappings, which libraries and other sources need too.
_MOST_MAPPED = 8192


class _Loaded:
    """The chunks that a process has looked into: for each column, a list with an entry a chunk.

    To let go of them, the source takes a new one, so a batch that is being made keeps its own.
    """

    def __init__(self, columns: int, chunks: int) -> None:
        self.ready = np.zeros(chunks, bool)
        self.parts: list[list[Any]] = [[None] * chunks for _ in range(columns)]
        self.pairs: list[list[Any]] = [[None] * chunks for _ in range(columns)]
        self.not_arrays: dict[int, Array] = {}  # For a column that has any, which chunks those are.
        self.mapped: set[ArrowFile] = set()

    def put(self, chunk: int, columns: list[Any]) -> None:
        for i, column in enumerate(columns):
            # Another thread may be copying from the part that it put there first.
            if self.parts[i][chunk] is None:
                self.parts[i][chunk] = column
            if not isinstance(column, np.ndarray):
                self.pairs[i][chunk] = self.pairs[i][chunk] or pair_of(column)
                if i not in self.not_arrays:
                    self.not_arrays.setdefault(i, np.zeros_like(self.ready))
                self.not_arrays[i][chunk] = True
        self.ready[chunk] = True


class Arrow(FileRows):
    """The rows of Parquet, Arrow IPC or Feather files, as dicts.

    ``path`` is a file, a folder, a glob or a list of those. With ``columns``, only those are read,
    and they may name hive partitions, as ``"year"`` does the folders ``year=2031``.

    Uncompressed Arrow files are mapped. A row group or a compressed file is decoded once, when a
    row of it is first read, into a temporary file that forked workers share.
    """

    def __init__(self, path: Paths, *, columns: Iterable[str] | None = None) -> None:
        require("pyarrow", "bk.sources.Arrow", SourceError)
        self._wanted = wanted = None if columns is None else _checked_names(columns)
        paths = find_shards(path, "Parquet or Arrow", _SUFFIXES, _recognise)
        entries = [path] if isinstance(path, (str, os.PathLike)) else path
        given = [os.path.abspath(os.path.expanduser(entry)) for entry in entries]
        check_folders(set(given), paths)
        self._files = [ArrowFile(shard, wanted) for shard in paths]
        found, has = {}, []
        for shard, file in zip(paths, self._files):
            schema = file.index()
            # With no values to go by, a writer guesses the types.
            if any(file.lengths):
                with file.reading():
                    found[shard], has = _column_types(schema, shard, wanted), schema.names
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
        self._forms: list[Form] = [form_of(kind) or "numpy" for kind in types.values()]
        counts = [len(file.lengths) for file in self._files]
        self._names = list(types)
        self._first_chunk = np.cumsum([0, *counts])
        self._file_of = np.repeat(np.arange(len(paths), dtype=np.int64), counts)
        if wanted is None:
            warn_of_partitions(given, list(found), self._names)
        self._partitions = {
            name: _partition(name, paths, found, has) for name in wanted or () if name not in types
        }
        # A key for each chunk, then one for each of its columns.
        self._spool = Spool(sum(counts) * (1 + len(types)))
        self._digest: str | None = None
        self._forget_chunks()

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "_loaded"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._forget_chunks()

    def __getitem__(self, row: int) -> dict[str, Any]:
        chunk, place = self._locate(row)
        number = self._file_of[chunk]
        self._files[number].file.check()
        loaded = self._loaded if self._loaded.ready[chunk] else self._with(np.array([chunk]))
        sample = {name: self._value(loaded, i, chunk, place) for i, name in enumerate(self._names)}
        sample.update({name: values[number] for name, values in self._partitions.items()})
        return self._in_order(sample)

    def __getitems__(self, rows: Sequence[int]) -> list[dict[str, Any]]:
        samples: list[dict[str, Any]] = [{} for _ in rows]
        for name, column in self._take(rows, False).items():
            for sample, value in zip(samples, samples_of(column)):
                sample[name] = value
        return samples

    def locate(self, indices: ArrayLike) -> tuple[list[str], NDArray[np.int64]]:
        """For each of a batch's ``indices``: the path of its file, and its row there."""
        rows = row_numbers("indices", indices, len(self))
        numbers = self._file_of[self._locate_all(rows)[0]]
        paths = [self._files[number].file.path for number in numbers.tolist()]
        return paths, rows - self._starts[self._first_chunk[numbers]]

    def _gives_columns(self) -> bool:
        return True

    def _lazy_columns(self, rows: Array, empty: Empty, rules: Rules | None) -> Columns:
        return self._take(rows, rules is not None)

    def _take(self, rows: Sequence[int] | Array, collated: bool) -> dict[str, Any]:
        chunks, places = self._locate_all(rows)
        numbers = self._file_of[chunks]
        for number in set(numbers.tolist()) if len(self._files) > 1 else [0]:
            self._files[number].file.check()
        loaded = self._with(chunks)
        columns: dict[str, Any] = {}
        for i, name in enumerate(self._names):
            if i not in loaded.not_arrays or not loaded.not_arrays[i][chunks].any():
                columns[name] = Taken(loaded.parts[i], chunks, places)
                continue
            columns[name] = from_offsets(loaded.pairs[i], chunks, places, self._forms[i])
            if columns[name] is None:
                pairs = zip(chunks.tolist(), places.tolist())
                values = [self._value(loaded, i, chunk, place) for chunk, place in pairs]
                columns[name] = for_collation(values, collated and self._object_lists[name])
        for name, partition in self._partitions.items():
            columns[name] = Taken([partition], None, numbers)
        return self._in_order(columns)

    def _in_order(self, fields: dict[str, Any]) -> dict[str, Any]:
        return {name: fields[name] for name in self._wanted or ()} if self._partitions else fields

    def _fingerprint(self) -> str:
        if self._digest is None:
            digest = hashlib.blake2b(digest_size=8)
            count = max(_SAMPLED_BYTES // _SAMPLE // len(self._files), 8)
            for shard in self._files:
                digest.update(repr((shard.file.size, shard.lengths)).encode())
                digest.update(shard.footer() if self._wanted else _sample(shard.file, count))
            if self._wanted:
                values = [list(map(str, column)) for column in self._partitions.values()]
                digest.update(ascii((self._wanted, values)).encode())
            self._digest = digest.hexdigest()
        return self._digest

    def _forget_chunks(self) -> None:
        self._loaded = _Loaded(len(self._names), len(self._file_of))

    def _with(self, chunks: Array) -> _Loaded:
        """What is loaded, once that includes these chunks."""
        loaded = self._loaded
        if loaded.ready[chunks].all():
            return loaded
        if len(loaded.mapped) >= _MOST_MAPPED:
            self._forget_chunks()
            for file in list(loaded.mapped):
                file.close()
            loaded = self._loaded
        for chunk in dict.fromkeys(chunks[~loaded.ready[chunks]].tolist()):
            file = self._files[self._file_of[chunk]]
            if file.is_mapped:
                loaded.mapped.add(file)
            loaded.put(chunk, self._load(chunk) if self._names else [])
        return loaded

    def _load(self, chunk: int) -> list[Any]:
        number = self._file_of[chunk]
        keys = range(*self._first_chunk[number : number + 2])
        table, memory = self._files[number].chunk(chunk - keys.start, self._spool, keys)
        with self._files[number].reading():
            stored = {name: table.column(name) for name in self._names}
            for name, kind in self._partly_null.items():
                stored[name] = with_nulls_typed(stored[name], kind)
            named = {name: arrow_column(column) for name, column in stored.items()}
        return [
            self._shared(named[name], memory, chunk + (i + 1) * len(self._file_of))
            for i, name in enumerate(self._names)
        ]

    def _shared(self, column: Any, memory: Array, key: int) -> Any:
        """Move a column that had to be converted to disk, or every worker would come to hold it."""
        if not isinstance(column, np.ndarray) or not column.size:
            return column
        if column.flags.c_contiguous and np.may_share_memory(column, memory):
            return column
        stored = self._spool.view(key, lambda sink: sink.write(column.ravel().view(np.uint8).data))
        return stored.view(column.dtype).reshape(column.shape)

    def _value(self, loaded: _Loaded, column: int, chunk: int, place: int) -> Any:
        values = loaded.parts[column][chunk]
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


def _sample(file: File, count: int) -> bytes:
    """All of a small file, or ``count`` spans spread over a large one."""
    if file.size <= count * _SAMPLE:
        return b"".join(file.read([(0, file.size)]))
    starts = [i * (file.size - _SAMPLE) // (count - 1) for i in range(count)]
    return b"".join(file.read([(start, start + _SAMPLE) for start in starts]))


def _checked_names(columns: Iterable[str]) -> list[str]:
    is_list = isinstance(columns, Iterable) and not isinstance(columns, (str, set, frozenset))
    names = list(columns) if is_list else []
    if not is_list or not all(isinstance(name, str) for name in names):
        raise TypeError(f"columns must be a list of names, as in ['x', 'y'], not {columns!r}.")
    if not names or len(set(names)) < len(names):
        raise ValueError(f"columns must name at least one column, and each once, not {names}.")
    return list(map(str, names))


def _partition(name: str, paths: list[str], with_rows: Iterable[str], has: list[str]) -> Array:
    """The value of a hive partition for each file."""
    known = dict.fromkeys(key for path in with_rows for key in partitions_of(path))
    if name not in known:
        raise SourceError(
            f"There is no column {name!r} in {paths[0]}.\nChoose columns from {[*has, *known]}."
        )
    numbers = {path: number for number, path in enumerate(with_rows)}
    return partition_column(name, list(numbers))[[numbers.get(path, 0) for path in paths]]


def _recognise(path: str) -> bool | None:
    return True if format_of(File(path)) else None


def _column_types(schema: Any, path: str, wanted: list[str] | None) -> dict[str, Any]:
    types = dict(zip(schema.names, schema.types))
    return {name: as_read(types[name]) for name in column_names(schema, path, wanted)}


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
