"""One Parquet or Arrow IPC file, as chunks of uncompressed Arrow data in mapped memory.

pyarrow's thread pools are never used: a forked worker should not depend on them.
"""

from __future__ import annotations

import contextlib
import io
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from batchkit._core._errors import BatchkitError, SourceError, require
from batchkit._core._tensors import Array
from batchkit._core._versions import failing_if_old

from ._file import File
from ._spool import Spool

_MAGIC = {b"PAR1": "Parquet", b"ARROW1": "Arrow", b"\xff\xff\xff\xff": "Arrow stream"}
_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"
_MOST_ROWS = 2**48  # Beyond any real file, and the sum over many still fits in int64.


def format_of(file: File) -> str | None:
    [head] = file.read([(0, 8)])
    return next((name for magic, name in _MAGIC.items() if head.startswith(magic)), None)


class ArrowFile:
    """A chunk is a row group or a record batch; ``lengths`` has the rows in each.

    With ``columns``, only those of them that the file has are read.
    """

    def __init__(self, path: str, columns: Sequence[str] | None = None) -> None:
        self.file = File(path)
        self._columns = columns
        self.lengths: list[int] = []
        self._format = format_of(self.file)
        self._is_compressed = False
        self._needs_pandas = False
        self._opened: dict[str, Any] = {}
        if self._format is None:
            raise SourceError(
                f"{path} is not a Parquet or Arrow file: it has {self.file.size} bytes and starts "
                f"with {self.file.read([(0, 24)])[0]!r}.\n"
                "Write it as Parquet, Arrow IPC or Feather version 2."
            )

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_opened": {}}

    def index(self) -> Any:
        """Count the rows, and return the schema."""
        with self.reading():
            if self._format == "Parquet":
                with self._parquet(None) as parquet:
                    schema, groups = parquet.schema_arrow, range(parquet.num_row_groups)
                    self.lengths = [parquet.metadata.row_group(i).num_rows for i in groups]
                    if sum(self.lengths) != parquet.metadata.num_rows:
                        raise ValueError("the row counts in its footer disagree")
            else:
                memory = self._map()
                if self._format == "Arrow stream" and memory[-8:].tobytes() != _END_OF_STREAM:
                    raise EOFError("no end marker, so its writer did not finish")
                schema, batches = _read_ipc(memory)[0], _read_ipc(memory, self._columns)[1]
                self.lengths = []
                for batch in batches:
                    self.lengths.append(batch.num_rows)
                    self._is_compressed |= not _lies_in(memory, batch)
            if min(self.lengths, default=0) < 0 or sum(self.lengths) > _MOST_ROWS:
                raise ValueError("a row count is impossible")
        if not self._needs_pandas and _has_pandas_types(schema, self._columns):
            self._needs_pandas = True
            return self.index()
        return schema

    def chunk(self, number: int, spool: Spool, keys: range) -> tuple[Any, Array]:
        """A table or record batch, and the memory it is in. ``keys`` has one for each chunk."""
        if self._format == "Parquet":
            import pyarrow as pa

            with self.reading(f", row group {number}"):
                memory = spool.view(keys[number], lambda sink: self._decode_group(number, sink))
                schema, batches = _read_ipc(memory)
                return pa.Table.from_batches(batches, schema), memory
        opened = self._opened.get("batches")
        if opened is None:
            with self.reading():
                memory = spool.view(keys[0], self._unpack) if self._is_compressed else self._map()
                batches = _read_ipc(memory, None if self._is_compressed else self._columns)[1]
                opened = self._opened.setdefault("batches", (list(batches), memory))
        return opened[0][number], opened[1]

    @property
    def is_mapped(self) -> bool:
        """Whether its chunks are read in place, from a mapping of its own."""
        return self._format != "Parquet" and not self._is_compressed

    def close(self) -> None:
        """Give up the mapping, once no chunk refers to it any more."""
        self._opened.pop("batches", None)

    def footer(self) -> bytes:
        """What the file says of itself at its end. A stream has its schema at its start instead."""
        size = self.file.size
        if self._format == "Arrow stream":
            [head] = self.file.read([(4, 8)])
            return self.file.read([(0, min(8 + int.from_bytes(head, "little"), size))])[0]
        tail = 8 if self._format == "Parquet" else 10  # The footer's length, then the magic.
        [length] = self.file.read([(size - tail, size - tail + 4)])
        return self.file.read([(max(size - tail - int.from_bytes(length, "little"), 0), size)])[0]

    def _decode_group(self, number: int, sink: io.RawIOBase) -> None:
        # Parsing the footer for each row group would take time quadratic in their number.
        with self._parquet(self._opened.get("footer")) as parquet:
            if len(self.lengths) > 1:
                self._opened["footer"] = parquet.metadata
            table = parquet.read_row_group(number, self._columns, use_threads=False)
        if table.num_rows != self.lengths[number]:
            raise EOFError(f"{table.num_rows} rows where the footer says {self.lengths[number]}")
        _write_ipc(sink, table.schema, table.to_batches())
        self.file.check()

    def _unpack(self, sink: io.RawIOBase) -> None:
        _write_ipc(sink, *_read_ipc(self._map(), self._columns))
        self.file.check()

    @contextlib.contextmanager
    def _parquet(self, footer: Any) -> Iterator[Any]:
        import pyarrow as pa
        import pyarrow.parquet as pq

        with pa.OSFile(self.file.path) as stream:
            yield pq.ParquetFile(
                stream, metadata=footer, pre_buffer=False, page_checksum_verification=True
            )

    def _map(self) -> Array:
        import pyarrow as pa

        # The mapping outlives the descriptor.
        with pa.memory_map(self.file.path) as mapped:
            return np.frombuffer(mapped.read_buffer(), np.uint8)

    @contextlib.contextmanager
    def reading(self, place: str = "") -> Iterator[None]:
        """Turns what pyarrow raises into an error that names the file."""
        pa = require("pyarrow", "bk.sources.Arrow", SourceError)
        if self._needs_pandas:
            # pandas tells pyarrow of its types at the first conversion. Until then, periods would
            # be read as integers.
            pd = require(
                "pandas", f"Reading the periods or intervals in {self.file.path}", SourceError
            )
            pa.array(pd.array([], "period[D]"))
        self.file.check()
        try:
            with failing_if_old("pyarrow", SourceError):
                yield
        except Exception as cause:  # An extension type parses its metadata, and may raise anything.
            if isinstance(cause, BatchkitError) or type(cause) is MemoryError:
                raise
            self.file.check()
            raise SourceError(
                f"{self.file.path}{place}: the {self._format} data is damaged or cut short "
                f"({str(cause).strip()}).\nCopy or write the file again."
            ) from cause


def _read_ipc(memory: Array, columns: Sequence[str] | None = None) -> tuple[Any, Iterable[Any]]:
    import pyarrow as pa

    fields = None
    if columns is not None:
        names = _read_ipc(memory)[0].names
        # To pyarrow, no fields means all of them.
        fields = [at for at, name in enumerate(names) if name in columns] or [0][: len(names)]
    options = pa.ipc.IpcReadOptions(use_threads=False, included_fields=fields)
    buffer = pa.py_buffer(memory)
    if memory[:6].tobytes() == b"ARROW1":
        reader = pa.ipc.open_file(buffer, options=options)
        batches = map(reader.get_batch, range(reader.num_record_batches))
        return reader.schema, map(_validated, batches)
    source = pa.BufferReader(buffer)
    reader = pa.ipc.open_stream(source, options=options)

    def to_the_end() -> Iterator[Any]:
        yield from map(_validated, reader)
        if source.tell() < len(memory):
            raise EOFError(f"{len(memory) - source.tell()} bytes follow the end of the stream")

    return reader.schema, to_the_end()


def _validated(batch: Any) -> Any:
    batch.validate()
    return batch


def _write_ipc(sink: io.RawIOBase, schema: Any, batches: Iterable[Any]) -> None:
    import pyarrow as pa

    options = pa.ipc.IpcWriteOptions(use_threads=False, allow_64bit=True)
    with pa.ipc.new_stream(sink, schema.remove_metadata(), options=options) as writer:
        for batch in batches:
            writer.write_batch(batch)


def _lies_in(memory: Array, batch: Any) -> bool:
    """False for a batch that was compressed, which pyarrow has no direct way to tell."""
    start = memory.ctypes.data
    buffers = itertools.chain.from_iterable(column.buffers() for column in batch.columns)
    return all(start <= buffer.address < start + len(memory) for buffer in buffers if buffer)


def _has_pandas_types(schema: Any, columns: Sequence[str] | None) -> bool:
    import pyarrow as pa

    if columns is not None:
        schema = pa.schema([field for field in schema if field.name in columns])
    described = schema.remove_metadata().serialize().to_pybytes()
    return b"pandas.period" in described or b"pandas.interval" in described
