"""The values of Arrow data as numpy arrays, whatever its chunks, offsets and padding."""

from __future__ import annotations

import os
from typing import Any

import numpy as np


def arrow_content(array: Any) -> Any:
    """Those of a table or a column."""
    import pyarrow as pa

    if isinstance(array, (pa.Table, pa.RecordBatch)):
        return {name: arrow_content(part) for name, part in zip(array.schema.names, array.columns)}
    if not len(array):
        return None
    if isinstance(array, pa.ChunkedArray):
        array = array.chunk(0) if array.num_chunks == 1 else pa.concat_arrays(array.chunks)
    kind, types = array.type, pa.types
    if isinstance(array, pa.ExtensionArray):
        return arrow_content(array.storage)
    if types.is_dictionary(kind):
        return arrow_content(array.dictionary_decode())
    if types.is_null(kind):
        return len(array)
    if str(kind).endswith("_view"):  # Arrow's functions do not take these.
        return array.to_pylist()
    if array.null_count:
        return [array.is_null().to_numpy(zero_copy_only=False), arrow_content(array.drop_null())]
    if types.is_struct(kind):
        fields = dict(zip((field.name for field in kind), array.flatten()))
        if fields.keys() == {"bytes", "path"} and types.is_string(fields["path"].type):
            return [arrow_content(fields["bytes"]), _without_folder(fields["path"].to_pylist())]
        return {name: arrow_content(part) for name, part in fields.items()}
    if types.is_fixed_size_list(kind):
        return [kind.list_size, arrow_content(array.flatten())]
    if types.is_list(kind) or types.is_large_list(kind):
        return [np.diff(array.offsets.to_numpy()).astype(np.int64), arrow_content(array.flatten())]
    if str(kind).endswith(("string", "binary")):
        array = array.cast(pa.large_binary())
        _, offsets, data = array.buffers()
        ends = np.frombuffer(offsets, np.int64)[array.offset :][: len(array) + 1]
        return [np.diff(ends), np.frombuffer(data or b"", np.uint8)[ends[0] : ends[-1]]]
    if types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind):
        return array.to_numpy(zero_copy_only=False)
    if types.is_temporal(kind) and kind.bit_width <= 64:
        return [str(kind), array.view(f"int{kind.bit_width}").to_numpy()]
    return array.to_pylist()


def _without_folder(paths: list[str | None]) -> list[str | None]:
    """Pictures, sounds and the like are named from the folder that they share."""
    found = [path for path in paths if path and os.path.isabs(path)]
    if not found:
        return paths
    folder = os.path.commonpath([os.path.dirname(path) for path in (min(found), max(found))])
    return [path and path.removeprefix(folder) for path in paths]
