"""Reading a source's rows, and one field of them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypeAlias

from batchkit._core._batch import TupleBatch
from batchkit._core._checks import row_numbers
from batchkit._core._errors import name_field, name_type
from batchkit._core._tree import children
from batchkit.transforms._paths import field_at, keys_to

from ._arrays import on_host

Path: TypeAlias = str | int | None


def batch_rows(indices: Any, length: int) -> list[int]:
    """A batch's ``indices``, of any backend, as rows of a source of that length."""
    if isinstance(indices, (Mapping, TupleBatch)):
        raise TypeError("indices is a whole batch. Pass batch.indices.")
    rows: list[int] = row_numbers("indices", on_host(indices, "indices"), length).tolist()
    return rows


def is_path(value: Any) -> bool:
    return value is None or isinstance(value, (str, int))


def name_path(path: Path) -> str:
    return name_field("" if path is None else str(path))


def key_of(sample: Any, path: str | int) -> Any:
    """A field's key among the ``children`` of a sample that is not a mapping."""
    keys = list(children(sample) or ())
    if isinstance(path, int) and -len(keys) <= path < len(keys):
        return keys[path]
    if path in keys:
        return path
    raise LookupError(
        f"a {name_type(type(sample))} has no field {path!r}. Pass field=None for the whole sample, "
        "or a position in a tuple."
    )


def value_at(sample: Any, path: Path) -> Any:
    if path is None:
        return sample
    if isinstance(sample, Mapping):
        return field_at(sample, keys_to(sample, path))
    return (children(sample) or {})[key_of(sample, path)]
