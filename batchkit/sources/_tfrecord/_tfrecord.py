"""TFRecord files as rows by number."""

from __future__ import annotations

import functools
import os
from collections.abc import Mapping, Sequence
from typing import Any

from batchkit._collate._columns import Columns, Empty, Kept, Taken, samples_of
from batchkit._collate._rules import Rules
from batchkit._core._errors import SourceError
from batchkit._core._kernels import has_kernel
from batchkit._core._tensors import Array
from batchkit._files import NUMBERED, File, Paths, Storage
from batchkit._memory._arena import SCRATCH

from .._file_rows import InFiles
from .._read import split
from .._records._record_reader import RecordReader
from ._example import example_class, parse_example
from ._framing import FOOTER, HEADER, RecordFile, are_whole, crc32c

IS_COMPILED = has_kernel("sources._tfrecord._kernel")
if IS_COMPILED:
    from . import _kernel

_SUFFIXES = (".tfrecord", ".tfrecords", ".tfrec", ".tfr", ".tf_record", ".record", NUMBERED)


class TFRecord(InFiles):
    """The records in TFRecord files, read without TensorFlow. It needs the extra ``tfrecord``.

    ``path`` is a file, a folder, a glob, a URL or a list of those. A row is a dict of the features
    of a ``tf.train.Example``, sorted by name: int64 and float32 arrays on one axis, lists of bytes,
    and None for a feature that has no type. A ``SequenceExample`` adds each feature list, as a list
    of its steps. With ``raw=True``, a row is the record's bytes.

    A file that is cut short, or has a damaged length, is a ``SourceError`` when the source is made.
    A record with damaged data is a bad row. The fingerprint covers each record's checksum.

    A folder gives its ``.tfrecord``, ``.tfrecords``, ``.tfrec``, ``.tfr``, ``.tf_record`` and
    ``.record`` files, and those numbered like ``-00007-of-00128``. They may also be compressed with
    TensorFlow's ``GZIP`` or ``ZLIB``. A batch opens each file that it has a row of, so for small
    records in hundreds of files, ``bk.ByFile`` is quicker than ``shuffle=True``.

    In a rule such as ``bk.Stack("float32", missing=[0])``, the dtype serves a batch in which all
    rows lack the feature. After a transform, a list of bytes that may be empty in a whole batch
    needs ``bk.Keep()``.
    """

    def __init__(
        self,
        path: Paths,
        *,
        raw: bool = False,
        storage_options: Mapping[str, Any] | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        cache_limit: int | str | None = None,
    ) -> None:
        # A library that is missing must not pass for a bad row.
        crc32c()
        if not raw:
            example_class()
        storage = Storage(storage_options, cache_dir, cache_limit)
        reader = _Data if raw else _Examples
        self.__reader__ = reader(storage, storage.find(path, "TFRecord", _SUFFIXES), RecordFile)


class _Checked(RecordReader):
    def _check(self, records: list[bytes], rows: Sequence[int] | Array) -> None:
        if not are_whole(records):
            row = next(row for record, row in zip(records, rows) if not are_whole([record]))
            raise SourceError(
                f"{self.place(row)}: the record is damaged, as its checksum differs.\n"
                "Copy or write the file again, or let the loader skip the row with max_errors."
            )


class _Data(_Checked):
    def identity(self) -> str:
        return f"{super().identity()} raw"

    def made_of(self) -> tuple[list[File], Any]:
        return self._files, self.identity()

    def _parse(self, records: list[bytes], rows: Sequence[int] | Array) -> list[Any]:
        self._check(records, rows)
        return [record[HEADER:-FOOTER] for record in records]


class _Examples(_Checked):
    gives_columns = True

    def columns(self, rows: Array, empty: Empty, rules: Rules | None) -> Columns:
        columns = self._get(rows, functools.partial(self._columns, empty=empty))
        if rules is not None and type(columns) is dict:
            for name, column in columns.items():
                # Empty lists of bytes alone would be taken for lists of numbers.
                if type(column) is list and all(type(one) is list and not one for one in column):
                    columns[name] = Kept(column)
        return columns

    def _parse(self, records: list[bytes], rows: Sequence[int] | Array) -> list[Any]:
        return samples_of(self._columns(records, rows, SCRATCH.empty))

    def _columns(self, records: list[bytes], rows: Sequence[int] | Array, empty: Empty) -> Columns:
        self._check(records, rows)
        return columns_of(records, empty) or split(list(map(self._example, records, rows)))

    def _example(self, record: bytes, row: int) -> dict[str, Any]:
        try:
            return parse_example(record[HEADER:-FOOTER])
        except MemoryError:
            raise
        except Exception as cause:  # protobuf's own error cannot be named without importing it.
            raise SourceError(
                f"{self.place(row)} cannot be read as a tf.train.Example: {cause}.\n"
                "Pass raw=True to get each record's bytes, and parse them in a transform."
            ) from cause


def columns_of(records: list[bytes], empty: Empty) -> dict[str, Any]:
    """Empty unless the kernel takes these records."""
    found = (_kernel.columns(records, empty) if IS_COMPILED else None) or {}
    return {
        name: Taken([one]) if type(one) is tuple else one for name, one in sorted(found.items())
    }
