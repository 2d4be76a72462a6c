"""The bytes of a remote Parquet file that a row group needs, and the room that it takes."""

from __future__ import annotations

import io
from collections.abc import Sequence
from typing import Any

from batchkit._files import File

_TAIL = 1 << 13  # Most footers come with the first request.
_WIDTHS = {"BOOLEAN": 1, "INT32": 4, "FLOAT": 4, "INT64": 8, "DOUBLE": 8, "INT96": 8}


def fetch_footer(file: File) -> bytes:
    """The footer, with its length and mark. Of a file that is not Parquet, just its end."""
    [tail] = file.read([(max(file.size - _TAIL, 0), file.size)])
    size = min(int.from_bytes(tail[-8:-4], "little") + 8, file.size)
    if not tail.endswith(b"PAR1"):
        return tail[-8:]
    if size > len(tail):
        tail = file.read([(file.size - size, file.size - len(tail))])[0] + tail
    return tail[-size:]


def leaves_of(metadata: Any, columns: Sequence[str] | None) -> list[int]:
    """The numbers of the stored columns that these are made of."""
    paths = [metadata.schema.column(i).path + "." for i in range(metadata.num_columns)]
    wanted = ("",) if columns is None else tuple(f"{name}." for name in columns)
    return [i for i, path in enumerate(paths) if path.startswith(wanted)]


def decoded_size(group: Any, leaves: list[int]) -> int:
    """An estimate, since a footer does not tell how long the text in a dictionary comes out."""
    size = 512
    for column in map(group.column, leaves):
        width = _WIDTHS.get(column.physical_type)
        size += width * column.num_values if width else _text_size(column)
        has_offsets = not width or column.num_values != group.num_rows
        size += 256 + group.num_rows // 8 + 4 * group.num_rows * has_offsets
    return max(int(size), 0)


def _text_size(column: Any) -> int:
    stored: int = column.total_uncompressed_size
    known = column.statistics if column.has_dictionary_page else None
    if known is None or not known.has_min_max:
        return stored
    values = column.num_values - (known.null_count or 0)
    return max(stored, int(values * (len(known.min_raw) + len(known.max_raw)) // 2))


def spans_of(group: Any, leaves: list[int]) -> list[tuple[int, int]]:
    """Where these columns lie. Those that are close together are fetched by one request."""
    found = []
    for column in map(group.column, leaves):
        start = min(
            filter(None, [column.dictionary_page_offset, column.data_page_offset]), default=0
        )
        if start < 0 or column.total_compressed_size < 0:
            raise ValueError("a column's place in its footer is impossible")
        found.append((start, start + column.total_compressed_size))
    spans: list[tuple[int, int]] = []
    for start, stop in sorted(found):
        if spans and start - spans[-1][1] <= 256 + (stop - start) // 8:
            start, stop = spans[-1][0], max(stop, spans.pop()[1])
        spans.append((start, stop))
    return spans


class Fetched(io.RawIOBase):
    """A remote file for pyarrow, of which the spans that it will read were fetched side by side."""

    def __init__(self, file: File, spans: list[tuple[int, int]]) -> None:
        self._file = file
        self._held = [(start, data) for (start, _), data in zip(spans, file.read(spans))]
        self._at = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._at = offset + (0, self._at, self._file.size)[whence]
        return self._at

    def read(self, size: int | None = -1) -> Any:
        start = self._at
        rest = max(self._file.size - start, 0)
        self._at = stop = start + (rest if size is None or size < 0 else min(size, rest))
        for first, data in self._held:
            if first <= start and stop <= first + len(data):
                return memoryview(data)[start - first : stop - first]
        return self._file.read([(start, stop)])[0]  # pyarrow reads on past some old writers' ends.
