"""The values of Arrow data as numpy arrays, whatever its chunks, offsets and padding."""

from __future__ import annotations

import os
from typing import Any

import numpy as np


def arrow_content(array: Any) -> Any:
    """Those of a table or a column."""
    import pyarrow as pa

    if isinstance(array, (pa.Table, pa.RecordBatch)):
        return {name: _content(part, pa) for name, part in zip(array.schema.names, array.columns)}
    return _content(array, pa)


def _content(array: Any, pa: Any) -> Any:
    # It runs for each run of rows, so it calls none of Arrow's compute functions unless it must.
    if not len(array):
        return None
    if type(array) is pa.ChunkedArray:
        array = array.chunk(0) if array.num_chunks == 1 else pa.concat_arrays(array.chunks)
    kind, types, cls = array.type, pa.types, type(array)
    if isinstance(array, pa.ExtensionArray):
        return _content(array.storage, pa)
    if cls is pa.DictionaryArray:
        return _content(array.dictionary_decode(), pa)
    if cls is pa.NullArray:
        return len(array)
    if cls is pa.StringViewArray or cls is pa.BinaryViewArray:  # Arrow's functions refuse these.
        return array.to_pylist()
    if array.null_count:
        return [array.is_null().to_numpy(zero_copy_only=False), _content(array.drop_null(), pa)]
    if cls in (pa.StringArray, pa.LargeStringArray, pa.BinaryArray, pa.LargeBinaryArray):
        _, offsets, data = array.buffers()
        is_large = cls is pa.LargeStringArray or cls is pa.LargeBinaryArray
        lengths, first, size = _spans(array, offsets, is_large)
        return [lengths, np.frombuffer(data or b"", np.uint8)[first : first + size]]
    if cls is pa.ListArray or cls is pa.LargeListArray:
        lengths, first, size = _spans(array, array.buffers()[1], cls is pa.LargeListArray)
        return [lengths, _content(array.values.slice(first, size), pa)]
    if cls is pa.StructArray:
        fields = {kind.field(at).name: array.field(at) for at in range(kind.num_fields)}
        if fields.keys() == {"bytes", "path"} and types.is_string(fields["path"].type):
            return [_content(fields["bytes"], pa), _without_folder(fields["path"].to_pylist())]
        return {name: _content(part, pa) for name, part in fields.items()}
    if cls is pa.FixedSizeListArray:
        size = kind.list_size
        return [size, _content(array.values.slice(array.offset * size, len(array) * size), pa)]
    if types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind):
        return array.to_numpy(zero_copy_only=False)
    if types.is_temporal(kind) and kind.bit_width <= 64:
        return [str(kind), array.view(f"int{kind.bit_width}").to_numpy()]
    return array.to_pylist()


def _spans(array: Any, offsets: Any, is_large: bool) -> tuple[Any, int, int]:
    """The length of each entry, where the first begins, and how long all are together."""
    dtype, width = (np.int64, 8) if is_large else (np.int32, 4)
    ends: Any = np.frombuffer(offsets, dtype, len(array) + 1, array.offset * width)
    first = ends.item(0)
    return (ends[1:] - ends[:-1]).astype(np.int64, copy=False), first, ends.item(-1) - first


def _without_folder(paths: list[str | None]) -> list[str | None]:
    """Pictures, sounds and the like are named from the folder that they share."""
    found = [path for path in paths if path and os.path.isabs(path)]
    if not found:
        return paths
    folder = os.path.commonpath([os.path.dirname(path) for path in (min(found), max(found))])
    return [path and path.removeprefix(folder) for path in paths]
