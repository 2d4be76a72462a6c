"""Arrow arrays as numpy arrays and Python values.

A value's type follows from its Arrow type and the value alone, never from its neighbours, so it is
the same however the rows are cut into chunks.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from batchkit._collate._columns import Form
from batchkit._core._dtypes import DType
from batchkit._core._errors import SourceError
from batchkit._core._nulls import null_of
from batchkit._core._tensors import Array
from batchkit._core._versions import failing_if_old

Reader = Callable[[int], Any]
_Bounds = Callable[[int], tuple[int, int]]

_TENSOR = "arrow.fixed_shape_tensor"


def dense(array: Any, *, in_list: bool = False) -> Array | None:
    """All of ``array``, rows on axis 0, as a view if possible; None if numpy cannot hold it.

    ``missing=`` stands for whole rows, so a null among the floats ``in_list`` is a plain NaN.
    """
    import pyarrow as pa

    kind = array.type
    if not is_dense(kind):
        return None
    if pa.types.is_dictionary(kind):
        return dense(array.dictionary_decode(), in_list=in_list)
    if _extension(kind):
        flat = dense(array.storage)
        return None if flat is None else _as_tensors(flat, kind)
    if array.null_count and _missing(kind) is None:
        return None
    if pa.types.is_fixed_size_list(kind):
        size = kind.list_size
        items = dense(array.values.slice(array.offset * size, len(array) * size), in_list=True)
        return None if items is None else items.reshape(len(array), size, *items.shape[1:])
    if pa.types.is_boolean(kind):
        return _flags(array, 1)
    values = stored(array).astype(_dtype(kind), copy=False)
    if array.null_count:
        values = values.copy()
        values[~_flags(array, 0)] = (
            np.nan if in_list and values.dtype.kind == "f" else _missing(kind)
        )
    return values


def form_of(kind: Any) -> Form | None:
    """For the types whose rows are spans of bytes: whether they are text or stay bytes."""
    import pyarrow as pa

    if kind in (pa.string(), pa.large_string()):
        return "str"
    return "bytes" if kind in (pa.binary(), pa.large_binary()) else None


def as_view(array: Any, as_python: bool = False) -> Array | None:
    """Numbers, or lists of a fixed size of them, with anything at all in the places of null rows.

    None for what would have to be converted, since that would be a copy in each worker. With
    ``as_python``, only what numpy's ``tolist`` gives as pyarrow's ``to_pylist`` does.
    """
    import pyarrow as pa

    kind = array.type
    if pa.types.is_fixed_size_list(kind):
        size = kind.list_size
        items = array.values.slice(array.offset * size, len(array) * size)
        flat = None if items.null_count else as_view(items, as_python)
        return None if flat is None else flat.reshape(len(array), size, *flat.shape[1:])
    dtype = _dtype(kind)
    if dtype is None or dtype.itemsize * 8 != kind.bit_width:
        return None
    return stored(array) if not as_python or dtype.kind in "iu" or dtype.char in "fd" else None


def as_pair(array: Any, as_python: bool = False) -> tuple[Array, Array] | None:
    """As ``as_view``, for strings and for lists of what it takes: ``(values, offsets)``."""
    import pyarrow as pa

    kind = array.type
    if form_of(kind):
        return np.frombuffer(array.buffers()[2] or b"", np.uint8), _string_offsets(array)
    if not (pa.types.is_list(kind) or pa.types.is_large_list(kind)) or array.values.null_count:
        return None
    values = as_view(array.values, as_python)
    return None if values is None else (values, stored(array.offsets))


def reader(array: Any) -> Reader:
    """A function from a position in ``array`` to a fresh value. Making it copies no data."""
    import pyarrow as pa

    kind = array.type
    name = _extension(kind)
    if name == _TENSOR:
        return _tensor_reader(array)
    if name.startswith("pandas."):
        return _pandas_reader(array)
    if name and not name.startswith("arrow."):
        return reader(array.storage)
    if pa.types.is_run_end_encoded(kind):
        ends, run = stored(array.run_ends), reader(array.values)
        return lambda row: run(int(ends.searchsorted(array.offset + row, "right")))
    if pa.types.is_dictionary(kind):
        codes, entry = stored(array.indices), reader(array.dictionary)
        code = _within(len(array.dictionary), lambda row: (codes.item(row), codes.item(row) + 1))
        return _or_missing(array.indices, lambda row: entry(code(row)[0]), kind.value_type)
    if pa.types.is_struct(kind):
        fields = [(field.name, reader(array.field(i))) for i, field in enumerate(kind)]
        return _or_missing(array, lambda row: {key: read(row) for key, read in fields}, kind)
    if pa.types.is_boolean(kind):
        flag = _flag_reader(array, 1)
        return _or_missing(array, lambda row: np.bool_(flag(row)), kind)
    if (dtype := _dtype(kind)) is not None:
        values = stored(array)
        if values.dtype == dtype:
            return _or_missing(array, values.__getitem__, kind)
        return _or_missing(array, lambda row: values[row].astype(dtype), kind)
    if (bounds := _bounds(array)) is not None:
        bounds = _within(len(array.values), bounds)
        return _or_missing(array, _list_reader(array.values, bounds), kind)
    if form_of(kind) and len(array):
        return _or_missing(array, _string_reader(array), kind)
    if pa.types.is_primitive(kind) or pa.types.is_decimal(kind):
        return lambda row: array[row].as_py()
    return _validated(array, lambda row: array[row].as_py())


class Traits(NamedTuple):
    """What collation can know of a column from its type."""

    object_lists: bool | dict[str, Any]
    are_objects: bool  # Whether each value is text, a time or a decimal, or else None.
    hold_arrays: bool
    are_words: bool = False  # Whether each value is a list of text.


@failing_if_old("pyarrow", SourceError)
def traits_of(kind: Any, as_python: bool = False) -> Traits:
    import pyarrow as pa

    plain, dtype = _plain(kind), _dtype(_plain(kind))
    is_single = not (plain.num_fields or pa.types.is_nested(plain) or _extension(plain))
    is_object = dtype is None or (as_python and dtype.kind in "mM")
    return Traits(
        not as_python and _object_lists(kind),
        is_single and is_object and not pa.types.is_interval(plain),
        _hold_arrays(kind, as_python),
        hasattr(kind, "value_field") and form_of(kind.value_type) is not None,
    )


def _hold_arrays(kind: Any, as_python: bool) -> bool:
    if _extension(kind) or _extension(kind := _plain(kind)):
        return True
    if not as_python and hasattr(kind, "value_type") and is_dense(_plain(kind.value_type)):
        return True
    return any(_hold_arrays(kind.field(i).type, as_python) for i in range(kind.num_fields))


def _object_lists(kind: Any) -> bool | dict[str, Any]:
    """Whether the values are lists of other than numbers; of a struct with some, which fields."""
    import pyarrow as pa

    kind = _plain(kind)
    if pa.types.is_struct(kind):
        fields = {field.name: _object_lists(field.type) for field in kind}
        return fields if any(fields.values()) else False
    lists = pa.ListType, pa.LargeListType, pa.FixedSizeListType
    views = pa.ListViewType, pa.LargeListViewType
    items = kind
    while isinstance(items, lists + views) and not pa.types.is_map(items):
        items = _plain(items.value_type)
    return bool(pa.types.is_map(items)) or (items is not kind and not is_dense(items))


def _plain(kind: Any) -> Any:
    """The type that ``reader`` reads the values as."""
    import pyarrow as pa

    if pa.types.is_dictionary(kind) or pa.types.is_run_end_encoded(kind):
        return _plain(kind.value_type)
    name = _extension(kind)
    return (
        _plain(kind.storage_type) if name and not name.startswith(("arrow.", "pandas.")) else kind
    )


def _extension(kind: Any) -> str:
    return str(getattr(kind, "extension_name", ""))


def _dtype(kind: Any) -> DType | None:
    import pyarrow as pa

    if pa.types.is_boolean(kind):
        return np.dtype(bool)
    if pa.types.is_integer(kind) or pa.types.is_floating(kind):
        letter = "f" if pa.types.is_floating(kind) else "i"
        letter = "u" if pa.types.is_unsigned_integer(kind) else letter
        return np.dtype(f"{letter}{kind.bit_width // 8}")
    if pa.types.is_timestamp(kind) and kind.tz is None:
        return np.dtype(f"M8[{kind.unit}]")
    if pa.types.is_date(kind):
        return np.dtype("M8[D]" if pa.types.is_date32(kind) else "M8[ms]")
    # A datetime.time would drop the nanoseconds.
    if pa.types.is_duration(kind) or (pa.types.is_time64(kind) and kind.unit == "ns"):
        return np.dtype(f"m8[{kind.unit}]")
    return None


def is_dense(kind: Any) -> bool:
    import pyarrow as pa

    nested = pa.types.is_dictionary(kind) or pa.types.is_fixed_size_list(kind)
    if nested or _extension(kind) == _TENSOR:
        return is_dense(kind.value_type)
    return _dtype(kind) is not None


def null_in(kind: Any) -> Any:
    """What a null of this type is read as."""
    import pyarrow as pa

    return _missing(kind.value_type if pa.types.is_dictionary(kind) else kind)


def _missing(kind: Any) -> Any:
    dtype = _dtype(kind)
    return None if dtype is None or dtype.kind not in "fmM" else null_of(dtype)


def stored(array: Any) -> Array:
    """A view of the values of a primitive array, with anything at all in the places of nulls."""
    dtype = _dtype(array.type)
    assert dtype is not None
    if dtype.itemsize * 8 != array.type.bit_width:
        dtype = np.dtype(np.int32)  # date32
    if not len(array):
        return np.empty(0, dtype)
    return np.frombuffer(array.buffers()[1], dtype, len(array), array.offset * dtype.itemsize)


def _flags(array: Any, buffer: int) -> Array:
    if not len(array):
        return np.empty(0, bool)
    first, skip = divmod(array.offset, 8)
    packed = np.frombuffer(array.buffers()[buffer], np.uint8, offset=first)
    return np.unpackbits(packed, count=skip + len(array), bitorder="little")[skip:].view(bool)


def _flag_reader(array: Any, buffer: int) -> Callable[[int], int]:
    packed = memoryview(array.buffers()[buffer] or b"")
    offset = int(array.offset)
    return lambda row: packed[(offset + row) >> 3] >> ((offset + row) & 7) & 1


def _or_missing(array: Any, read: Reader, kind: Any) -> Reader:
    if not array.null_count:
        return read
    valid, missing = _flag_reader(array, 0), _missing(kind)
    return lambda row: read(row) if valid(row) else missing


def _bounds(array: Any) -> _Bounds | None:
    """Where each row starts and stops in ``array.values``; None unless the rows are lists."""
    import pyarrow as pa

    kind = array.type
    if pa.types.is_fixed_size_list(kind):
        size, first = kind.list_size, array.offset
        return lambda row: ((first + row) * size, (first + row + 1) * size)
    if pa.types.is_list(kind) or pa.types.is_large_list(kind):
        start = stored(array.offsets).item
        return lambda row: (start(row), start(row + 1))
    if pa.types.is_list_view(kind) or pa.types.is_large_list_view(kind):
        start, length = stored(array.offsets).item, stored(array.sizes).item
        return lambda row: (start(row), start(row) + length(row))
    return None


def _within(size: int, bounds: _Bounds) -> _Bounds:
    """pyarrow trusts the offsets in a mapped file, and a damaged one would crash the process."""

    def checked(row: int) -> tuple[int, int]:
        start, stop = bounds(row)
        if not 0 <= start <= stop <= size:
            raise ValueError(f"a value is said to lie from {start} to {stop} of {size}")
        return start, stop

    return checked


def _validated(array: Any, read: Reader) -> Reader:
    """As ``_within``, for offsets that pyarrow follows itself: the first read checks them all."""
    validate = functools.cache(lambda: array.validate(full=True))

    def checked(row: int) -> Any:
        validate()
        return read(row)

    return checked


def _string_offsets(array: Any) -> Array:
    import pyarrow as pa

    width = 8 if array.type in (pa.large_string(), pa.large_binary()) else 4
    return np.frombuffer(array.buffers()[1], f"i{width}", len(array) + 1, array.offset * width)


def _string_reader(array: Any) -> Reader:
    start = _string_offsets(array).item
    data = memoryview(array.buffers()[2] or b"")
    bounds = _within(len(data), lambda row: (start(row), start(row + 1)))
    if form_of(array.type) == "bytes":
        return lambda row: bytes(data[slice(*bounds(row))])
    return lambda row: str(data[slice(*bounds(row))], "utf-8")


def _list_reader(items: Any, bounds: _Bounds) -> Reader:
    dtype = _dtype(items.type)
    if dtype is not None and dtype.kind != "b" and not items.null_count:
        values = stored(items)
        return lambda row: values[slice(*bounds(row))].astype(dtype)
    item, may_be_dense = reader(items), is_dense(items.type)

    def read(row: int) -> Any:
        start, stop = bounds(row)
        block = dense(items.slice(start, stop - start), in_list=True) if may_be_dense else None
        if block is not None:
            return block.copy()
        return stacked_if_alike([item(position) for position in range(start, stop)])

    return read


def stacked_if_alike(parts: list[Any]) -> Any:
    """Left as a list, the rows of a matrix would be collated as separate fields."""
    if parts and all(type(p) is np.ndarray and p.shape == parts[0].shape for p in parts):
        return np.array(parts)
    return parts


def _as_tensors(flat: Array, kind: Any) -> Array:
    axes = kind.permutation or range(len(kind.shape))
    return flat.reshape(len(flat), *kind.shape).transpose(0, *(axis + 1 for axis in axes))


def _tensor_reader(array: Any) -> Reader:
    storage, kind = reader(array.storage), array.type

    def read(row: int) -> Any:
        flat = storage(row)
        if flat is None:
            return None
        if isinstance(flat, list):
            return _as_tensors(np.array([flat], object), kind)[0].tolist()
        return np.asarray(_as_tensors(flat[None], kind)[0], order="C")

    return read


def _pandas_reader(array: Any) -> Reader:
    """Periods and intervals, which pyarrow alone would give as the numbers that store them."""
    convert = array.type.to_pandas_dtype().__from_arrow__
    return _or_missing(array.storage, lambda row: convert(array.slice(row, 1))[0], array.type)
