"""One Parquet or Arrow IPC file, as chunks of uncompressed Arrow data in mapped memory.

pyarrow's thread pools are never used: a forked worker should not depend on them.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import io
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import msgpack
import numpy as np

from batchkit._core._errors import (
    MACHINE_ADVICE,
    BatchkitError,
    SourceError,
    Unavailable,
    is_machine_fault,
    require,
)
from batchkit._core._tensors import Array
from batchkit._core._versions import failing_if_old
from batchkit._files import Decoded, File, LocalFile, Piece, Pieces, Span, Storage, undisturbed

from .._other_formats import HEAD, refuse_other_format
from ._parquet_ranges import Fetched, decoded_size, fetch_footer, leaves_of, spans_of

_MAGIC = {b"PAR1": "Parquet", b"ARROW1": "Arrow", b"\xff\xff\xff\xff": "Arrow stream"}
_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"
_PART_BYTES = 1 << 22
_MOST_ROWS = 2**48  # Beyond any real file, and the sum over many still fits in int64.


def format_of(file: File) -> str | None:
    return _format_in(file.read([(0, 8)])[0])


def _format_in(head: bytes) -> str | None:
    return next((name for magic, name in _MAGIC.items() if head.startswith(magic)), None)


class ArrowFile:
    """A chunk is a row group or a record batch; ``lengths`` has the rows in each.

    With ``columns``, only those of them that the file has are read. With ``in_parts``, a row group
    is decoded into several small record batches, so that it need not fit in memory.
    """

    def __init__(
        self,
        file: File | str,
        columns: Sequence[str] | None = None,
        storage: Storage | None = None,
        *,
        in_parts: bool = False,
    ) -> None:
        self._in_parts = in_parts
        self.file = LocalFile(file) if isinstance(file, str) else file
        self._columns = columns
        self._storage = storage or Storage()
        self.lengths: list[int] = []
        self._sizes: list[int] = []  # Of the pieces, once they are decoded.
        self._is_compressed = False
        self._needs_pandas = False
        self._opened: dict[str, Any] = {}
        self._footer_digest = b""
        if self.file.is_remote:
            self._opened["end"] = end = self._remote_end()
            self._format = "Parquet" if end.endswith(b"PAR1") else _format_in(end)
        else:
            self._format = format_of(self.file)
        if self._format is None:
            [head] = self.file.read([(0, HEAD)])
            refuse_other_format(self.file.path, head)
            raise SourceError(
                f"{self.file.path} is not a Parquet or Arrow file: it has {self.file.size} bytes "
                f"and starts with {head[:24]!r}.\n"
                "Write it as Parquet, Arrow IPC or Feather version 2."
            )

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_opened": {}}

    def index(self) -> Any:
        """Count the rows, and return the schema."""
        with self.reading():
            schema = self._index_parquet() if self._format == "Parquet" else self._index_ipc()
            if min(self.lengths, default=0) < 0 or sum(self.lengths) > _MOST_ROWS:
                raise ValueError("a row count is impossible")
        if not self._needs_pandas and _has_pandas_types(schema, self._columns):
            self._needs_pandas = True
            return self.index()
        return schema

    def pieces(self) -> list[tuple[Piece, range]]:
        """Each piece, with the chunks that it holds: a row group, or all of an Arrow file."""
        what = f"Arrow stream of the columns {self._columns!a}"
        if self._format == "Parquet":
            what += ", in parts," if self._in_parts else ""
            fills = [functools.partial(self._decode_group, n) for n in range(len(self.lengths))]
            return [
                (Decoded(self.file, f"{what} of group {n}", size, fill), range(n, n + 1))
                for n, (size, fill) in enumerate(zip(self._sizes, fills))
            ]
        piece: Piece = Span(self.file, 0, self.file.size)
        if self._is_compressed:
            piece = Decoded(self.file, what, self._sizes[0], self._unpack)
        return [(piece, range(len(self.lengths)))]

    def chunk(self, number: int, view: Callable[[], Array]) -> tuple[Any, Array]:
        """A table or record batch, and the memory it is in. ``view`` gives that of its piece."""
        if self._format == "Parquet":
            import pyarrow as pa

            memory = view()
            with self.reading(f", row group {number}"):
                schema, batches = _read_ipc(memory)
                return pa.Table.from_batches(batches, schema), memory
        opened = self._opened.get("batches")
        if opened is None:
            with self.reading():
                memory = self._map() if self.is_mapped else view()
                batches = _read_ipc(memory, None if self._is_compressed else self._columns)[1]
                opened = self._opened.setdefault("batches", (list(batches), memory))
        return opened[0][number], opened[1]

    @property
    def is_mapped(self) -> bool:
        """Whether its chunks are read in place, from a mapping of its own."""
        return self._format != "Parquet" and not self._is_compressed and not self.file.is_remote

    def close(self) -> None:
        """Give up the mapping, once no chunk refers to it any more."""
        self._opened.pop("batches", None)

    def footer_digest(self) -> bytes:
        if not self._footer_digest:
            self._footer_digest = self._digest_footer(lambda *span: self.file.read([span])[0])
        return self._footer_digest

    def _digest_footer(self, read: Callable[[int, int], bytes]) -> bytes:
        """What the file says of itself at its end. A stream has its schema at its start instead."""
        size = self.file.size
        if self._format == "Arrow stream":
            return _digest(read(0, min(8 + int.from_bytes(read(4, 8), "little"), size)))
        end = size - (8 if self._format == "Parquet" else 10)  # Its length and the magic follow.
        return _digest(read(max(end - int.from_bytes(read(end, end + 4), "little"), 0), size))

    def _remote_end(self) -> bytes:
        """The footer of a Parquet file, or the first bytes of any other."""

        def fetch() -> bytes:
            footer = fetch_footer(self.file)
            return footer if footer.endswith(b"PAR1") else self.file.read([(0, 8)])[0]

        return self._storage.index(self.file, "Parquet footer", fetch)

    def _index_parquet(self) -> Any:
        import pyarrow as pa

        stream = None
        if self.file.is_remote:
            footer = self._opened.pop("end", None) or self._remote_end()
            stream, self._footer_digest = pa.BufferReader(footer), _digest(footer)
        with self._parquet(stream, None) as parquet:
            schema, metadata = parquet.schema_arrow, parquet.metadata
        groups = list(map(metadata.row_group, range(metadata.num_row_groups)))
        self.lengths = [group.num_rows for group in groups]
        if sum(self.lengths) != metadata.num_rows:
            raise ValueError("the row counts in its footer disagree")
        leaves = leaves_of(metadata, self._columns) if self._storage.cache_for(self.file) else []
        self._sizes = [decoded_size(group, leaves) for group in groups]
        return schema

    def _index_ipc(self) -> Any:
        if not self.file.is_remote:
            return self._scan(self._map())
        import pyarrow as pa

        def download() -> bytes:
            memory = Pieces(self._storage, [Span(self.file, 0, self.file.size)]).view(0)
            schema = self._scan(memory).serialize().to_pybytes()
            digest = self._digest_footer(lambda start, stop: memory[start:stop].tobytes())
            found = [schema, self.lengths, self._sizes, self._is_compressed, digest]
            return bytes(msgpack.packb(found))

        stored = self._storage.index(self.file, f"Arrow index 1 {self._columns!a}", download)
        schema, self.lengths, self._sizes, *rest = msgpack.unpackb(stored)
        self._is_compressed, self._footer_digest = rest
        return pa.ipc.read_schema(pa.py_buffer(schema))

    def _scan(self, memory: Array) -> Any:
        if self._format == "Arrow stream" and memory[-8:].tobytes() != _END_OF_STREAM:
            raise EOFError("no end marker, so its writer did not finish")
        schema, batches = _read_ipc(memory)[0], _read_ipc(memory, self._columns)[1]
        self.lengths, self._sizes = [], [schema.serialize().size]
        for batch in batches:
            self.lengths.append(batch.num_rows)
            self._sizes[0] += batch.get_total_buffer_size() + 256 * (1 + batch.num_columns)
            self._is_compressed |= not _lies_in(memory, batch)
        return schema

    def _decode_group(self, number: int, sink: io.RawIOBase) -> None:
        place, stream = f", row group {number}", None
        # Parsing the footer for each row group would take time quadratic in their number.
        footer = self._opened.get("footer")
        if self.file.is_remote:
            footer = _remote_metadata(self)
            with self.reading(place):
                spans = spans_of(footer.row_group(number), leaves_of(footer, self._columns))
            stream = Fetched(self.file, spans)
        with self.reading(place):
            with self._parquet(stream, footer) as parquet:
                if len(self.lengths) > 1 and not self.file.is_remote:
                    self._opened["footer"] = parquet.metadata
                write = self._write_in_parts if self._in_parts else self._write_whole
                rows = write(parquet, number, sink)
            del parquet  # In here, where the program cannot end while pyarrow is freeing it.
            if rows != self.lengths[number]:
                raise EOFError(f"{rows} rows where the footer says {self.lengths[number]}")
        self._check_local()

    def _write_whole(self, parquet: Any, number: int, sink: io.RawIOBase) -> int:
        import pyarrow as pa

        table = parquet.read_row_group(number, self._columns, use_threads=False)
        if hasattr(sink, "reserve"):
            _write_ipc(counter := pa.MockOutputStream(), table.schema, table.to_batches())
            sink.reserve(counter.size())
        return _write_ipc(sink, table.schema, table.to_batches())

    def _write_in_parts(self, parquet: Any, number: int, sink: io.RawIOBase) -> int:
        rows = max(self.lengths[number] * _PART_BYTES // max(self._sizes[number], _PART_BYTES), 1)
        parts = parquet.iter_batches(rows, [number], self._columns, use_threads=False)
        schema = parquet.read_row_groups([], self._columns, use_threads=False).schema
        return _write_ipc(sink, schema, parts)

    def _unpack(self, sink: io.RawIOBase) -> None:
        whole = self.file.read([(0, self.file.size)])[0] if self.file.is_remote else None
        with self.reading():
            memory = self._map() if whole is None else np.frombuffer(whole, np.uint8)
            _write_ipc(sink, *_read_ipc(memory, self._columns))
        self._check_local()

    def _check_local(self) -> None:
        if not self.file.is_remote:  # A remote file is checked after each download.
            self.file.check()

    @contextlib.contextmanager
    def _parquet(self, stream: Any, footer: Any) -> Iterator[Any]:
        import pyarrow as pa
        import pyarrow.parquet as pq

        with pa.OSFile(self.file.path) if stream is None else stream as opened:
            yield pq.ParquetFile(
                opened,
                metadata=footer,
                buffer_size=_PART_BYTES if self._in_parts else 0,
                pre_buffer=False,
                page_checksum_verification=True,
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
        self._check_local()
        try:
            with failing_if_old("pyarrow", SourceError), undisturbed():
                yield
        except Exception as cause:  # An extension type parses its metadata, and may raise anything.
            if isinstance(cause, BatchkitError) or type(cause) is MemoryError:
                raise
            self.file.check()
            if is_machine_fault(cause):
                raise Unavailable(
                    f"{self.file.path}{place} cannot be read ({cause}).\n{MACHINE_ADVICE}"
                ) from cause
            raise SourceError(
                f"{self.file.path}{place}: the {self._format} data is damaged or cut short "
                f"({str(cause).strip()}).\nCopy or write the file again."
            ) from cause


@functools.lru_cache(64)
def _remote_metadata(file: ArrowFile) -> Any:
    import pyarrow as pa
    import pyarrow.parquet as pq

    footer = file._remote_end()
    with file.reading():
        return pq.read_metadata(pa.BufferReader(footer))


def _digest(footer: bytes) -> bytes:
    return hashlib.blake2b(footer, digest_size=16).digest()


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


def _write_ipc(sink: io.RawIOBase, schema: Any, batches: Iterable[Any]) -> int:
    """Returns the number of rows."""
    import pyarrow as pa

    rows, options = 0, pa.ipc.IpcWriteOptions(use_threads=False, allow_64bit=True)
    with pa.ipc.new_stream(sink, schema.remove_metadata(), options=options) as writer:
        for batch in batches:
            writer.write_batch(batch)
            rows += batch.num_rows
    return rows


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
