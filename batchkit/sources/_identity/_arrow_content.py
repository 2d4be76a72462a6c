"""The values of Arrow data as numpy arrays, whatever its chunks, offsets and padding."""

from __future__ import annotations

import bisect
import itertools
import os
from collections.abc import Callable
from typing import Any

import numpy as np

_Runs = Callable[[int, int], Any]  # Gives the content of the rows from `start` to `stop`, if any.


def arrow_content(data: Any) -> Any:
    """Those of a table or a column."""
    return arrow_runs(data)(0, len(data))


def arrow_runs(data: Any) -> _Runs:
    """What gives ``arrow_content(data[start:stop])``, and looks into each chunk only once."""
    import pyarrow as pa

    if isinstance(data, (pa.Table, pa.RecordBatch)):
        return _by_name(dict(zip(data.schema.names, map(arrow_runs, data.columns))))
    chunks = data.chunks if isinstance(data, pa.ChunkedArray) else [data]
    starts = [0, *itertools.accumulate(map(len, chunks))]
    opened: dict[int, _Runs] = {}

    def run(start: int, stop: int) -> Any:
        if start == stop:
            return None
        at, after = bisect.bisect_right(starts, start) - 1, bisect.bisect_left(starts, stop)
        start, stop = start - starts[at], stop - starts[at]
        if after > at + 1:
            parts = pa.chunked_array(chunks[at:after])[start:stop].chunks
            return _of_array(pa.concat_arrays(parts))(0, stop - start)
        if at not in opened:
            opened[at] = _of_array(chunks[at])
        return opened[at](start, stop)

    return run


def _of_array(array: Any) -> _Runs:
    """It copies no value, and reads none before its row is asked for."""
    import pyarrow as pa

    kind, types = array.type, pa.types
    if not len(array):
        return lambda start, stop: None
    if isinstance(array, pa.ExtensionArray):
        return _of_array(array.storage)
    if types.is_dictionary(kind):
        return lambda start, stop: _whole(array[start:stop].dictionary_decode())
    if types.is_null(kind):
        return lambda start, stop: stop - start
    if types.is_string_view(kind) or types.is_binary_view(kind):  # Arrow's functions refuse these.
        return lambda start, stop: array[start:stop].to_pylist()
    if array.null_count:
        return lambda start, stop: _with_nulls(array[start:stop])
    if types.is_integer(kind) or types.is_floating(kind):
        return _of_numbers(array.to_numpy())
    is_large = types.is_large_string(kind) or types.is_large_binary(kind)
    if is_large or types.is_string(kind) or types.is_binary(kind):
        _, offsets, data = array.buffers()
        ends = np.frombuffer(offsets, "i8" if is_large else "i4", array.offset + len(array) + 1)
        return _of_spans(ends[array.offset :], _of_numbers(np.frombuffer(data or b"", np.uint8)))
    if types.is_list(kind) or types.is_large_list(kind):
        return _of_spans(array.offsets.to_numpy(), _of_items(array))
    if types.is_fixed_size_list(kind):
        size, first, items = kind.list_size, array.offset, _of_items(array)
        return lambda start, stop: [size, items((first + start) * size, (first + stop) * size)]
    if types.is_struct(kind):
        fields = dict(zip((field.name for field in kind), array.flatten()))
        if fields.keys() == {"bytes", "path"} and types.is_string(fields["path"].type):
            files, paths = _of_array(fields["bytes"]), fields["path"]
            return lambda a, b: [files(a, b), _without_folder(paths[a:b].to_pylist())]
        return _by_name({name: _of_array(part) for name, part in fields.items()})
    if types.is_boolean(kind):
        return lambda start, stop: array[start:stop].to_numpy(zero_copy_only=False)
    if types.is_temporal(kind) and kind.bit_width <= 64:
        name, counts = str(kind), array.view(f"int{kind.bit_width}").to_numpy()
        return lambda start, stop: [name, counts[start:stop]]
    return lambda start, stop: array[start:stop].to_pylist()


def _whole(array: Any) -> Any:
    return _of_array(array)(0, len(array))


def _with_nulls(array: Any) -> Any:
    if not array.null_count:
        return _whole(array)
    return [array.is_null().to_numpy(zero_copy_only=False), _whole(array.drop_null())]


def _of_numbers(values: Any) -> _Runs:
    return lambda start, stop: values[start:stop]


def _of_items(lists: Any) -> _Runs:
    items = _of_array(lists.values)
    return lambda start, stop: items(start, stop) if start < stop else None


def _of_spans(ends: Any, items: _Runs) -> _Runs:
    def run(start: int, stop: int) -> Any:
        lengths = (ends[start + 1 : stop + 1] - ends[start:stop]).astype(np.int64, copy=False)
        return [lengths, items(ends.item(start), ends.item(stop))]

    return run


def _by_name(parts: dict[str, _Runs]) -> _Runs:
    return lambda start, stop: {name: part(start, stop) for name, part in parts.items()}


def _without_folder(paths: list[str | None]) -> list[str | None]:
    """Pictures, sounds and the like are named from the folder that they share."""
    found = [path for path in paths if path and os.path.isabs(path)]
    if not found:
        return paths
    folder = os.path.commonpath([os.path.dirname(path) for path in (min(found), max(found))])
    return [path and path.removeprefix(folder) for path in paths]
