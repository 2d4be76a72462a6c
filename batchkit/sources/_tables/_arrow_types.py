"""What the types of an Arrow column in several files have in common."""

from __future__ import annotations

from typing import Any

from batchkit._core._errors import SourceError
from batchkit._core._versions import failing_if_old


@failing_if_old("pyarrow", SourceError)
def as_read(kind: Any) -> Any:
    """One type for all those that writers choose between and that give the same values."""
    import pyarrow as pa

    if pa.types.is_dictionary(kind):
        return as_read(kind.value_type)
    if pa.types.is_large_string(kind) or pa.types.is_string_view(kind):
        return pa.string()
    if pa.types.is_large_binary(kind) or pa.types.is_binary_view(kind):
        return pa.binary()
    if pa.types.is_large_list(kind):
        kind = pa.list_(kind.value_type)
    return _with_parts(kind, [as_read(part) for part in _parts(kind)])


def common_type(one: Any, other: Any) -> Any:
    """The type that both are, where ``null`` at any depth stands for any; None if there is none."""
    import pyarrow as pa

    if one == other or pa.types.is_null(other):
        return one
    if pa.types.is_null(one):
        return other
    if one.id != other.id or len(_parts(one)) != len(_parts(other)):
        return None
    if pa.types.is_struct(one) and _names(one) != _names(other):
        if sorted(_names(one)) != sorted(set(_names(other))):
            return None
        other = pa.struct([other.field(name) for name in _names(one)])
    parts = list(map(common_type, _parts(one), _parts(other)))
    if any(part is None for part in parts) or _with_parts(one, parts) != _with_parts(other, parts):
        return None
    return _with_parts(one, parts)


def with_nulls_typed(array: Any, kind: Any) -> Any:
    """``array``, with ``kind``'s types where it has ``null``, and ``kind``'s order of fields.

    pyarrow casts only some of these.
    """
    import pyarrow as pa

    own = as_read(array.type)
    if own == kind:
        return array
    if pa.types.is_null(own):
        return pa.nulls(len(array), kind)
    if isinstance(array, pa.ChunkedArray):
        return pa.chunked_array([with_nulls_typed(chunk, kind) for chunk in array.chunks])
    if pa.types.is_dictionary(array.type):
        array.validate(full=True)  # Decoding would follow a damaged offset.
        return with_nulls_typed(array.dictionary_decode(), kind)
    if pa.types.is_struct(kind):
        keys = range(kind.num_fields) if _names(own) == _names(kind) else _names(kind)
        fields = [with_nulls_typed(array.field(key), part) for key, part in zip(keys, _parts(kind))]
        mask = array.is_null() if array.null_count else None
        return pa.StructArray.from_arrays(fields, _names(kind), mask=mask)
    if pa.types.is_map(kind):
        entries = array.values
        fields = [with_nulls_typed(entries.field(i), part) for i, part in enumerate(_parts(kind))]
        typed = _with_parts(array.type, [field.type for field in fields])
        items = pa.StructArray.from_arrays(fields, fields=[typed.key_field, typed.item_field])
    else:
        items = with_nulls_typed(array.values, kind.value_type)
        typed = _with_parts(array.type, [items.type])
    buffers = array.buffers()[: typed.num_buffers]
    return pa.Array.from_buffers(typed, len(array), buffers, offset=array.offset, children=[items])


def _names(struct: Any) -> list[str]:
    return [field.name for field in struct]


def _parts(kind: Any) -> list[Any]:
    import pyarrow as pa

    if pa.types.is_map(kind):
        return [kind.key_type, kind.item_type]
    if pa.types.is_union(kind) or pa.types.is_run_end_encoded(kind):
        return []
    return [kind.field(i).type for i in range(kind.num_fields)]


def _with_parts(kind: Any, parts: list[Any]) -> Any:
    import pyarrow as pa

    if pa.types.is_struct(kind):
        return pa.struct([(field.name, part) for field, part in zip(kind, parts)])
    if pa.types.is_map(kind):
        return pa.map_(*parts)
    if pa.types.is_fixed_size_list(kind):
        return pa.list_(*parts, kind.list_size)
    if pa.types.is_list(kind):
        return pa.list_(*parts)
    if pa.types.is_large_list(kind):
        return pa.large_list(*parts)
    if pa.types.is_list_view(kind):
        return pa.list_view(*parts)
    if pa.types.is_large_list_view(kind):
        return pa.large_list_view(*parts)
    return kind
