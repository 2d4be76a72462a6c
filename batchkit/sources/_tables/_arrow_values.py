"""Arrow arrays as numpy arrays and Python values.

A value's type follows from its Arrow type and the value alone, never from its neighbours, so it is
the same however the rows are cut into chunks.
"""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from batchkit._collate._columns import Form
from batchkit._core._dtypes import DType
from batchkit._core._errors import SourceError
from batchkit._core._kernels import has_kernel
from batchkit._core._nulls import null_of
from batchkit._core._tensors import Array
from batchkit._core._versions import failing_if_old

from ._cells import Bitmap, Bounds, Reader, span

if TYPE_CHECKING or not has_kernel("sources._tables._cells_kernel"):
    from . import _cells as cells
else:
    from . import _cells_kernel as cells

read_cells = cells.read_cells

_TENSOR = "arrow.fixed_shape_tensor"
_NUMBERS = "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8"
# Each worker keeps the text of a dictionary of up to so many bytes, if it is used so many times.
_SMALL, _REPEATS = 1 << 14, 16


def dense(array: Any, *, in_list: bool = False) -> Array | None:
    """All of ``array``, rows on axis 0, as a view if possible; None if numpy cannot hold it.

    ``missing=`` stands for whole rows, so a null among the floats ``in_list`` is a plain NaN.
    """
    import pyarrow as pa

    kind = array.type
    if kind.id in _numbers() and not array.null_count:
        return stored(array)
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
        items = dense(items_of(array), in_list=True)
        return None if items is None else _in_rows(items, array)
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
        flat = _items_as_view(array, as_python)
        return None if flat is None else _in_rows(flat, array)
    dtype = _dtype(kind)
    if dtype is None or dtype.itemsize * 8 != kind.bit_width:
        return None
    return stored(array) if not as_python or dtype.kind in "iu" or dtype.char in "fd" else None


def items_of(lists: Any) -> Any:
    """Those that the offsets count in, or with a fixed size, those of these very lists."""
    size = getattr(lists.type, "list_size", None)
    values = lists.values
    return values if size is None else values.slice(lists.offset * size, len(lists) * size)


def _items_as_view(lists: Any, as_python: bool) -> Array | None:
    """``as_view`` of ``items_of``, unless a row that is not null may have a null among them."""
    items, size = items_of(lists), getattr(lists.type, "list_size", None)
    view = as_view(items, as_python)
    if view is None or not items.null_count:
        return view
    # With a fixed size, a null row has items too, which writers make null.
    if size is None or items.null_count != lists.null_count * size:
        return None
    gaps = np.flatnonzero(~_flags(lists, 0)).tolist()
    return view if all(items.slice(row * size, size).null_count == size for row in gaps) else None


def _in_rows(items: Array, lists: Any) -> Array:
    return items.reshape(len(lists), lists.type.list_size, *items.shape[1:])


def as_pair(array: Any, as_python: bool = False) -> tuple[Array, Array] | None:
    """As ``as_view``, for strings and for lists of what it takes: ``(values, offsets)``."""
    import pyarrow as pa

    kind = array.type
    if form_of(kind):
        return _bytes(array.buffers()[2]), _string_offsets(array)
    if not (pa.types.is_list(kind) or pa.types.is_large_list(kind)):
        return None
    values = _items_as_view(array, as_python)
    return None if values is None else (values, stored(array.offsets))


def reader(array: Any, as_python: bool = False) -> Reader:
    """A function from a position in ``array`` to a fresh value. Making it copies no values.

    With ``as_python``, the values are those of pyarrow's ``to_pylist``.
    """
    if isinstance(array, np.ndarray):
        return cells.numbers(array, False) if array.ndim == 1 else lambda row: array[row].copy()
    import pyarrow as pa

    kind = array.type
    if as_python and (is_rare(kind, True) or pa.types.is_run_end_encoded(kind)):
        # The arrays of datasets' own types have their own to_pylist, but no scalar of their own.
        return lambda row: array.slice(row, 1).to_pylist()[0]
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
    if len(array) and (read := _of_present(array, as_python)) is not None:
        return _or_missing(array, read, None if as_python else null_in(kind))
    if pa.types.is_primitive(kind) or pa.types.is_decimal(kind):
        return lambda row: array[row].as_py()
    return _validated(array, lambda row: array[row].as_py())


def _of_present(array: Any, as_python: bool) -> Reader | None:
    """The reader of the rows that are not null, unless pyarrow must make them."""
    import pyarrow as pa

    kind, types = array.type, pa.types
    if form := form_of(kind):
        offsets = _string_offsets(array)
        return cells.strings(_bytes(array.buffers()[2]), (offsets[:-1], offsets[1:]), form == "str")
    if types.is_boolean(kind):
        return cells.flags(bitmap(array, 1), as_python)
    if (dtype := _dtype(kind)) is not None:
        if (view := as_view(array, as_python)) is not None:
            return cells.numbers(view, as_python)
        values = stored(array)
        return None if as_python else lambda row: values[row].astype(dtype)
    if types.is_dictionary(kind):
        entries = array.dictionary
        entry, count = reader(entries, as_python), len(entries)
        is_small = count * _REPEATS <= len(array) and entries.get_total_buffer_size() <= _SMALL
        if is_small and form_of(entries.type):
            entry = cells.remembered(entry, count)
        return cells.coded(entry, count, stored(array.indices))
    if types.is_struct(kind):
        fields = [reader(array.field(i), as_python) for i in range(kind.num_fields)]
        return cells.records([field.name for field in kind], fields)
    if types.is_string_view(kind) or types.is_binary_view(kind):
        _, views, *buffers = map(_bytes, array.buffers())
        return cells.string_views(views[16 * array.offset :], buffers, types.is_string_view(kind))
    if (bounds := _bounds(array)) is None or (types.is_map(kind) and is_rare(kind, True)):
        return None
    items = items_of(array)
    if types.is_map(kind):  # Its keys and values are pyarrow's own.
        pairs = cells.records(None, [reader(items.field(i), True) for i in (0, 1)])
        return cells.lists(pairs, len(items), bounds)
    if as_python:
        return cells.lists(reader(items, True), len(items), bounds)
    view = _items_as_view(array, False)
    return _list_reader(items, bounds) if view is None else cells.arrays(view, bounds)


def is_rare(kind: Any, at_any_depth: bool) -> bool:
    """Whether values of this type must be read one by one."""
    import pyarrow as pa

    if isinstance(kind, pa.BaseExtensionType):
        return True
    if pa.types.is_struct(kind) and not 0 < len({one.name for one in kind}) == kind.num_fields:
        return True
    items = getattr(kind, "value_type", kind)
    if items is not kind and pa.types.is_dictionary(items) and is_dense(items):
        return True
    if not at_any_depth:
        return False
    if pa.types.is_dictionary(kind):
        return is_rare(kind.value_type, True)
    return any(is_rare(kind.field(i).type, True) for i in range(kind.num_fields))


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


@functools.cache
def _numbers() -> dict[int, DType]:
    """By the id of their Arrow type."""
    import pyarrow as pa

    return {pa.from_numpy_dtype(dtype).id: dtype for dtype in map(np.dtype, _NUMBERS)}


def _dtype(kind: Any) -> DType | None:
    if (dtype := _numbers().get(kind.id)) is not None:
        return dtype
    import pyarrow as pa

    if pa.types.is_boolean(kind):
        return np.dtype(bool)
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
    kind = array.type
    dtype = _dtype(kind)
    assert dtype is not None
    if dtype.itemsize * 8 != kind.bit_width:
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


def _bytes(buffer: Any) -> Array:
    return np.frombuffer(buffer or b"", np.uint8)


def bitmap(array: Any, buffer: int) -> Bitmap:
    return _bytes(array.buffers()[buffer]), array.offset


def _or_missing(array: Any, read: Reader, missing: Any) -> Reader:
    return cells.or_missing(bitmap(array, 0), read, missing) if array.null_count else read


def _bounds(array: Any) -> Bounds | None:
    """Where each row lies in ``items_of(array)``; None unless the rows are lists or maps."""
    import pyarrow as pa

    kind = array.type
    if pa.types.is_fixed_size_list(kind):
        return int(kind.list_size)
    if pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_map(kind):
        offsets = stored(array.offsets)
        return offsets[:-1], offsets[1:]
    if pa.types.is_list_view(kind) or pa.types.is_large_list_view(kind):
        starts = stored(array.offsets)
        return starts, starts + stored(array.sizes)
    return None


def _validated(array: Any, read: Reader) -> Reader:
    """For offsets that pyarrow follows itself, and trusts: the first read checks them all."""
    validate = functools.cache(lambda: array.validate(full=True))

    def checked(row: int) -> Any:
        validate()
        return read(row)

    return checked


def _string_offsets(array: Any) -> Array:
    import pyarrow as pa

    width = 8 if array.type in (pa.large_string(), pa.large_binary()) else 4
    return np.frombuffer(array.buffers()[1], f"i{width}", len(array) + 1, array.offset * width)


def _list_reader(items: Any, bounds: Bounds) -> Reader:
    import pyarrow as pa

    kind, count = items.type, len(items)
    listed = cells.lists(reader(items), count, bounds)
    may_be_dense = is_dense(kind)
    if not may_be_dense and (pa.types.is_struct(kind) or not _hold_arrays(kind, False)):
        return listed

    def read(row: int) -> Any:
        block = dense(items[span(bounds, row, count)], in_list=True) if may_be_dense else None
        return _stacked_if_alike(listed(row)) if block is None else block.copy()

    return read


def _stacked_if_alike(parts: list[Any]) -> Any:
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
    return _or_missing(array.storage, lambda row: convert(array.slice(row, 1))[0], None)
