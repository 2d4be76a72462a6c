"""Parquet and Arrow IPC files as rows by number."""

from __future__ import annotations

import functools
import hashlib
import os
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from batchkit._collate._columns import Columns, Empty, Made, Taken, distinct, samples_of
from batchkit._collate._rules import Hash, PartRules, Rules
from batchkit._core._errors import BatchkitError, SourceError, require
from batchkit._core._tensors import Array
from batchkit._files import File, Paths, Storage, as_given

from .._classes import Classes, classes_in_schema, joined_classes
from .._file_rows import FileRows, InFiles
from .._identity._survey import digest as digest_of
from .._identity._survey import surveying
from .._parts import locate
from ._arrow_buckets import StoredBuckets
from ._arrow_chunks import Chunks, Loaded
from ._arrow_file import ArrowFile
from ._arrow_rules import for_rules
from ._arrow_types import as_read, common_type, with_nulls_typed
from ._arrow_values import Traits, traits_of
from ._frames import arrow_part, column_names
from ._partitions import partition_column, partition_names, partitions_of

SUFFIXES = (
    *(".parquet", ".parq", ".pq", ".arrow", ".arrows", ".feather", ".ipc"),
    *(".parquet.snappy", ".parquet.lz4", ".parquet.br"),  # These name the codec within the file.
)
_SAMPLED_BYTES = 1 << 25
_SAMPLE = 1 << 12
_MANY_ROWS = 256  # In a smaller batch, the calls cost more than the cache misses.
# Linux allows a process 65,530 mappings, which libraries and other sources need too.
_MOST_MAPPED = 8192


class Arrow(InFiles):
    """The rows of Parquet, Arrow IPC or Feather files, as dicts.

    ``path`` is a file, a folder, a glob, a URL or a list of those. With ``columns``, only those
    are read. Hive partitions are columns too, as the folders ``year=2031`` give ``"year"``.

    Uncompressed Arrow files are mapped. A row group or a compressed file is decoded once, when a
    row of it is first read, into a temporary file or the cache, which the workers share.

    A partition's values are int64 if all of them are plain integers, and otherwise text.
    ``__HIVE_DEFAULT_PARTITION__`` is None.

    Files may differ in the order of their columns and of a struct's fields, in dictionary encoding
    and in the ``large_`` variants of a type. The type ``null``, which pandas writes for a column of
    None, matches any type, and the schema of a file with no rows is ignored.

    The fingerprint covers the files' sizes and row counts, and about 32 MiB spread over them. With
    ``columns`` or a URL, it covers the footers in place of those 32 MiB.

    A folder that ``path`` itself spells is a column only if ``columns`` names it, or if the paths
    of a list give it several values. A truncated file is refused when the source is made, and a
    damaged row group fails when one of its rows is read.

    >>> import batchkit as bk
    >>> import pyarrow as pa, pyarrow.parquet as pq, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     pq.write_table(pa.table({"x": [1, 2], "y": [3, 4]}), f"{folder}/a.parquet")
    ...     bk.Loader(bk.sources.Arrow(folder, columns=["y"]), 2).peek()
    Batch of rows 0, 1 (epoch 0, step 0)
      y  numpy int64 (2,)
    """

    def __init__(
        self,
        path: Paths,
        *,
        columns: Iterable[str] | None = None,
        storage_options: Mapping[str, Any] | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        cache_limit: int | str | None = None,
    ) -> None:
        require("pyarrow", "bk.sources.Arrow", SourceError)
        wanted = None if columns is None else _checked_names(columns)
        self.__reader__ = _Tables(path, wanted, Storage(storage_options, cache_dir, cache_limit))


class _Tables(FileRows):
    gives_columns = True

    def __init__(self, path: Paths, wanted: list[str] | None, storage: Storage) -> None:
        self._wanted = wanted
        files = storage.find(path, "Parquet or Arrow", SUFFIXES)
        paths = [file.path for file in files]

        def index(file: File) -> tuple[ArrowFile, Any]:
            opened = ArrowFile(file, wanted, storage)
            return opened, opened.index()

        indexed = storage.each(index, files, "Reading footers")
        self._files = [file for file, _ in indexed]
        found, classes, all_columns, last = {}, {}, [], None
        for file_path, (file, schema) in zip(paths, indexed):
            if not any(file.lengths):  # With no values to go by, a writer guesses the types.
                continue
            if last is None or not schema.equals(last, check_metadata=True):
                with file.reading():
                    own_types = _column_types(schema, file_path, wanted)
                    own_classes = classes_in_schema(schema, wanted)
                    all_columns, last = schema.names, schema
            found[file_path], classes[file_path] = own_types, own_classes
        lengths = [length for file in self._files for length in file.lengths]
        super().__init__(paths, lengths, [len(file.lengths) for file in self._files])
        if not self.length:
            raise SourceError(
                f"There are no rows in {self._paths_shown}.\n"
                "Check that whatever writes the data has finished."
            )
        types = _common_types(found)
        self._classes = joined_classes(
            classes, "Write the files with one numbering, or leave the column out with columns=."
        )
        self._partly_null = {
            name: kind
            for name, kind in types.items()
            if any(own[name] is not kind and own[name] != kind for own in found.values())
        }
        self._traits = list(map(traits_of, types.values()))
        self._names = list(types)
        self._chunks = Chunks(storage, self._files)
        self._file_of = self._chunks.file_of
        self._is_remote = all(file.is_remote for file in files)
        self._is_spooled = not any(f.is_mapped or storage.cache_for(f.file) for f in self._files)
        self._hold(self._chunks.pieces, self._chunks.piece_lengths)
        named = wanted or partition_names(as_given(path, "Parquet or Arrow"), list(found))
        self._partitions = {
            name: _partition(name, paths, found, all_columns) for name in named if name not in types
        }
        self._digest: str | None = None
        self._forget_chunks()

    def __getstate__(self) -> dict[str, Any]:
        state = {key: value for key, value in vars(self).items() if key != "_loaded"}
        return {**state, "_traits": list(map(tuple, self._traits))}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _traits=list(map(Traits._make, state["_traits"])))
        self._forget_chunks()

    @property
    def label_names(self) -> Classes:
        return self._classes

    def row(self, row: int) -> dict[str, Any]:
        chunk, place = self._part_of(row)
        number = self._file_of[chunk]
        loaded = self._loaded
        if not self._held.may_change and loaded.ready[chunk]:
            self._files[number].file.check()
        else:
            loaded = self._with(np.array([chunk]))
        sample = {name: self._value(loaded, i, chunk, place) for i, name in enumerate(self._names)}
        sample.update({name: values[number] for name, values in self._partitions.items()})
        return self._in_order(sample)

    def rows(self, rows: Array) -> list[dict[str, Any]]:
        columns = self._take(rows, None, None) if len(rows) else {}
        return samples_of(columns) if columns else [{} for _ in rows]

    def columns(self, rows: Array, empty: Empty, rules: Rules | None) -> Columns:
        return self._take(rows, rules, empty)

    def _take(self, rows: Array, rules: Rules | None, empty: Empty | None) -> dict[str, Any]:
        """With no ``empty``, the columns are to become samples."""
        chunks, places = locate(self._starts, rows)
        loaded = self._with(chunks)
        columns: dict[str, Any] = {}
        made = self._hashed(loaded, rules, chunks, places, empty) if rules and empty else {}
        for i, (name, column) in enumerate(zip(self._names, loaded.columns)):
            if name in made:
                columns[name] = made[name]
                continue
            if empty and (numbers := column.numbers) is not None:
                columns[name] = Taken(numbers, chunks, places)
                continue
            try:
                if empty is None:
                    columns[name] = column.values(chunks, places)
                else:
                    columns[name] = for_rules(column, chunks, places, self._traits[i], rules, name)
            except MemoryError:
                raise
            except Exception:
                for chunk, place in zip(chunks.tolist(), places.tolist()):
                    self._value(loaded, i, chunk, place)  # It names the file and the row.
                raise
        for name, partition in self._partitions.items():
            columns[name] = Taken([partition], None, self._file_of[chunks])
        return self._in_order(columns)

    def _hashed(
        self, loaded: Loaded, rules: Rules, chunks: Array, places: Array, empty: Empty
    ) -> dict[str, Made]:
        is_last = type(rules) is not PartRules and "" not in rules
        if len(chunks) < _MANY_ROWS or not (is_last and self._is_spooled):
            return {}
        wanted = [
            (name, column, rule.buckets)
            for name, column, traits in zip(self._names, loaded.columns, self._traits)
            if traits.are_objects and isinstance(rule := rules.get(name), Hash)
        ]
        key = tuple(wanted)
        if wanted and key not in loaded.buckets:
            loaded.buckets[key] = StoredBuckets(self._chunks, wanted)
        stored: StoredBuckets | None = loaded.buckets.get(key)
        try:
            return stored.take(chunks, places, empty) if stored else {}
        except (BatchkitError, ValueError):  # The fault may lie in a row that is never read.
            loaded.buckets[key] = None
            return {}

    def _in_order(self, fields: dict[str, Any]) -> dict[str, Any]:
        return {n: fields[n] for n in self._wanted} if self._wanted and self._partitions else fields

    def identity(self) -> str:
        if self._digest is None:
            digest = hashlib.blake2b(digest_size=8)
            count = max(_SAMPLED_BYTES // _SAMPLE // len(self._files), 8)
            for one in self._files:
                digest.update(repr((one.file.size, one.lengths)).encode())
                by_footer = self._wanted or one.file.is_remote
                digest.update(one.footer_digest() if by_footer else _sample(one.file, count))
            if self._wanted:
                digest.update(ascii((self._wanted, self._partition_values())).encode())
            self._digest = digest.hexdigest()
        with surveying() as survey:
            # Under the earlier rules, the rows had only those partitions that `columns` named.
            if self._partitions and not self._wanted and survey.edition > 2:
                return digest_of([self._digest, list(self._partitions), self._partition_values()])
        return self._digest

    def _partition_values(self) -> list[list[str]]:
        return [list(map(str, column)) for column in self._partitions.values()]

    def made_of(self) -> tuple[list[File], Any]:
        return [one.file for one in self._files], (self._wanted, self._partition_values())

    def _forget_chunks(self) -> None:
        self._loaded = Loaded(len(self._names), len(self._file_of))

    def _forget_pieces(self, pieces: list[int]) -> None:
        dropped = np.flatnonzero(np.isin(self._chunks.piece_of, pieces))
        for number in set(self._file_of[dropped].tolist()):
            self._files[number].close()
        self._loaded = self._loaded.without(dropped.tolist())

    def _with(self, chunks: Array) -> Loaded:
        """What is loaded, once that includes these chunks, whose files are checked."""
        if not self._is_remote:
            self._check_files(chunks)
        if self._held.may_change:
            self._held.use(self._chunks.piece_of[chunks], self._forget_pieces)
        loaded = self._loaded
        if loaded.is_whole or loaded.ready[chunks].all():
            return loaded
        if len(loaded.mapped) >= _MOST_MAPPED:
            self._forget_chunks()
            for file in list(loaded.mapped):
                file.close()
        loaded = self._loaded
        missing = chunks[~loaded.ready[chunks]]
        self._held.need(self._chunks.piece_of[missing].tolist())
        for chunk in dict.fromkeys(missing.tolist()):
            file = self._files[self._file_of[chunk]]
            if file.is_mapped:
                loaded.mapped.add(file)
            loaded.put(chunk, self._load(chunk) if self._names else [])
        return loaded

    def _check_files(self, chunks: Array) -> None:
        files = self._files
        if len(files) == 1:
            return files[0].file.check()
        recent = self._loaded.rechecks.recent() if self._is_spooled and len(chunks) > 1 else set()
        if len(recent) < len(files):
            for number in distinct(self._file_of[chunks], len(files)):
                if number not in recent and not files[number].file.is_remote:
                    files[number].file.check()
                    recent.add(number)

    def _load(self, chunk: int) -> list[Any]:
        table, memory = self._chunks.table(chunk)
        with self._files[self._file_of[chunk]].reading():
            stored = {name: table.column(name) for name in self._names}
            for name, kind in self._partly_null.items():
                stored[name] = with_nulls_typed(stored[name], kind)
            named = {name: arrow_part(column) for name, column in stored.items()}
        return self._chunks.shared(chunk, named, memory)

    def _value(self, loaded: Loaded, column: int, chunk: int, place: int) -> Any:
        try:
            return loaded.columns[column].value(chunk, place)
        except MemoryError:
            raise
        except Exception as cause:  # Those of pyarrow, pandas and pytz have no other common base.
            number = self._file_of[chunk]
            row = self._starts[chunk] - self._file_starts[number] + place
            raise SourceError(
                f"{self._files[number].file.path}, row {row}: the value of "
                f"{self._names[column]!r} cannot be read ({cause}).\n"
                "Write the file again, or let the loader skip the row with max_errors."
            ) from cause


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


def _partition(name: str, paths: list[str], with_rows: Iterable[str], columns: list[str]) -> Array:
    """The value of a hive partition for each file."""
    known = dict.fromkeys(key for path in with_rows for key in partitions_of(path))
    if name not in known:
        raise SourceError(
            f"There is no column {name!r} in {paths[0]}.\nChoose columns from {[*columns, *known]}."
        )
    numbers = {path: number for number, path in enumerate(with_rows)}
    return partition_column(name, list(numbers))[[numbers.get(path, 0) for path in paths]]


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
                        "Write the files with one schema, make a source of each, or leave the "
                        "column out with columns=."
                    )
            kinds[path] = kind
        common[name] = functools.reduce(common_type, kinds.values())
    return common
