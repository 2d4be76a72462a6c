"""The files of a folder of cached samples, and reading them."""

from __future__ import annotations

import bisect
import mmap
import struct
from collections.abc import Mapping
from typing import Any

import msgpack
import numpy as np

from batchkit._collate._columns import Columns, Empty, Taken
from batchkit._collate._rules import Rules
from batchkit._collate._snapshot import snapshot
from batchkit._core._errors import SerdeError, SourceError
from batchkit._core._stored_folder import MANIFEST, Format, StoredFolder
from batchkit._core._tensors import Array

from .._identity._survey import digest
from .._read import split
from .._reader import Reader
from ._record import RecordDecoder

SAMPLES, INDEX = "samples.bin", "index.bin"
FORMAT = Format(
    "batchkit.cached",
    2,
    "a set of cached rows",
    "call bk.sources.Cached(source, transform, path=...)",
    {"rows": 0, "bytes": 0, "source_rows": 0, "source": dict, "sequences": list},
    added={"keys": list},
)
# A line of the index: the record's start, its source row, and then a Place for each sequence.
START, SOURCE_ROW, FIRST_PLACE, PLACE_WIDTH = 0, 1, 2, 3
NUMBER = np.dtype("<i8")


def index_width(manifest: Mapping[str, Any]) -> int:
    return FIRST_PLACE + PLACE_WIDTH * len(manifest["sequences"])


class StoredSamples(Reader):
    """The samples that a manifest counts. The files may go on beyond them during a build."""

    gives_columns = is_fixed = True

    def __init__(self, folder: StoredFolder, manifest: Mapping[str, Any]) -> None:
        if not all(type(name) is str for name in manifest["sequences"]):
            raise folder.damaged(MANIFEST, "it has no valid 'sequences'")
        self.folder, self.manifest = folder, manifest
        rows, width = manifest["rows"], index_width(manifest)
        self.data = self._mapped(SAMPLES, manifest["bytes"])
        self._view = self.data.data
        index = self._mapped(INDEX, rows * width * NUMBER.itemsize)
        self._index = index.view(NUMBER).reshape(rows, width)
        self.source_rows, self.length = self._index[:, SOURCE_ROW], rows
        if manifest["complete"]:
            folder.verify(manifest, self.files())

    def _mapped(self, name: str, size: int) -> Array:
        if not size:
            return np.empty(0, np.uint8)
        try:
            with open(self.folder.path / name, "rb") as file:
                memory = mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ)
        except (ValueError, OverflowError):
            raise self.folder.damaged(name, f"it has fewer than {size} bytes") from None
        except FileNotFoundError as cause:
            raise self.folder.damaged(name, cause.strerror) from cause
        return np.frombuffer(memory, np.uint8)

    def __reduce__(self) -> tuple[Any, ...]:
        # A worker maps the files again, and the manifest's checks notice any others in their place.
        return type(self), (self.folder, self.manifest)

    def describe(self) -> str:
        return f"rows={self.length}, bytes={len(self.data)}"

    def files(self) -> dict[str, Array]:
        return {SAMPLES: self.data, INDEX: self._index}

    def made_of(self) -> tuple[list[str], Any]:
        return [str(self.folder.path / name) for name in self.files() if self.length], None

    def identity(self) -> str:
        return digest([self.length, len(self.data), self.manifest["checks"]])

    def row(self, row: int, *, views: bool = False) -> Any:
        try:
            return RecordDecoder(self._view, self._index.item(row, START), views=views).sample()
        except SerdeError as error:
            raise SourceError(f"row {row} of {self.folder.path} cannot be read: {error}") from error
        except (ValueError, TypeError, OverflowError, struct.error, msgpack.UnpackException) as why:
            raise self.folder.damaged(SAMPLES, f"row {row} cannot be read, since {why}") from why

    def columns(self, rows: Array, empty: Empty, rules: Rules | None) -> Columns:
        """Large arrays stay in the file until they are copied into a batch, or an op reads them."""
        columns = split([self.row(row, views=True) for row in rows.tolist()])
        if isinstance(columns, dict):
            return {name: _column(values) for name, values in columns.items()}
        return tuple(map(_column, columns)) if isinstance(columns, tuple) else snapshot(columns)

    def made_from(self, first: int, stop: int) -> tuple[range, Array]:
        """The samples that these rows of the source became, and their bytes."""
        rows = [bisect.bisect_left(self.source_rows, row) for row in (first, stop)]
        start, end = (self._index[r, START] if r < self.length else len(self.data) for r in rows)
        return range(*rows), self.data[start:end]

    def sequences(self, field: str) -> tuple[Array, Array, Array, Array] | None:
        """``data``, and each row's offset, length and kind, if ``field`` is always integers."""
        names = self.manifest["sequences"]
        if field not in names:
            return None
        first = FIRST_PLACE + PLACE_WIDTH * names.index(field)
        offsets, lengths, kinds = self._index[:, first : first + PLACE_WIDTH].T
        return None if lengths.min(initial=0) < 0 else (self.data, offsets, lengths, kinds)


def _column(values: list[Any]) -> Columns:
    """The read-only views of the file are wrapped or copied, so that none reaches user code."""
    views = [type(value) is np.ndarray and not value.flags.writeable for value in values]
    if all(views):
        which = np.arange(len(values), dtype=np.int64)
        return Taken([value[None] for value in values], which, np.zeros_like(which))
    return [value.copy() if is_view else value for value, is_view in zip(values, views)]
