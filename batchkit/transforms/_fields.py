"""Transforms of the fields of mapping samples. A dotted path reaches into nested mappings."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from batchkit._collate._casts import cast_column
from batchkit._collate._columns import Columns, samples_of
from batchkit._collate._field import Field
from batchkit._collate._numbers import as_arrays
from batchkit._core._dtypes import DType, as_dtype

from ._chain import Op, RowsAtHand
from ._paths import field_at, keys_to, with_field


@dataclass(frozen=True, init=False)
class Select(Op, fixed=True):
    """Keep only these fields, in this order: ``Select("x", "meta.id")``.

    >>> import batchkit as bk
    >>> list(bk.Loader([{"x": 1, "y": 2}], transform=bk.transforms.Select("y")).peek())
    ['y']
    """

    paths: tuple[Any, ...]

    def __init__(self, *paths: Any) -> None:
        if len(paths) == 1 and isinstance(paths[0], Iterable) and not isinstance(paths[0], str):
            paths = tuple(paths[0])
        if not paths:
            raise ValueError("Select needs the name of at least one field.")
        object.__setattr__(self, "paths", paths)

    def _apply(self, sample: Any) -> Any:
        if type(sample) is dict and all(map(sample.__contains__, self.paths)):
            return {path: sample[path] for path in self.paths}
        selected: dict[Any, Any] = {}
        for path in self.paths:
            keys = keys_to(sample, path)
            selected = with_field(selected, keys, field_at(sample, keys))
        return selected

    def _on_columns(self, columns: Columns, rows: RowsAtHand) -> Columns | None:
        return self._apply(columns) if type(columns) is dict else None


@dataclass(frozen=True, init=False)
class Rename(Op, fixed=True):
    """Rename fields where they are: ``Rename({"old": "new"})`` or ``Rename(old="new")``.

    >>> import batchkit as bk
    >>> list(bk.Loader([{"x": 1}], transform=bk.transforms.Rename(x="input")).peek())
    ['input']
    """

    names: dict[Any, Any]

    def __init__(self, names: Mapping[Any, Any] | None = None, /, **more: Any) -> None:
        object.__setattr__(self, "names", {**(names or {}), **more})

    def _apply(self, sample: Any) -> Any:
        names = self.names
        if type(sample) is dict and names.keys() <= sample.keys():
            renamed = dict(zip(map(names.get, sample, sample), sample.values()))
            if len(renamed) == len(sample):
                return renamed
        return _renamed(sample, [(keys_to(sample, old), new) for old, new in names.items()])

    def _on_columns(self, columns: Columns, rows: RowsAtHand) -> Columns | None:
        return self._apply(columns) if type(columns) is dict else None


def _renamed(mapping: Any, changes: list[tuple[list[Any], Any]]) -> dict[Any, Any]:
    renamed = {}
    for key, value in mapping.items():
        below = [(keys[1:], new) for keys, new in changes if keys[0] == key]
        name = next((new for keys, new in below if not keys), key)
        if name in renamed:
            raise ValueError(f"two fields would be named {name!r}. Leave one out with Select.")
        deeper = [(keys, new) for keys, new in below if keys]
        renamed[name] = _renamed(value, deeper) if deeper else value
    return renamed


@dataclass(frozen=True, init=False)
class Cast(Op, fixed=True):
    """Make fields numpy values of a dtype: ``Cast({"x": "float32"})`` or ``Cast(x="float32")``.

    A cast may round to the nearest float; one that would change a value otherwise is an error.

    >>> import batchkit as bk
    >>> bk.Loader([{"x": 1}], transform=bk.transforms.Cast(x="float32")).peek()["x"]
    array([1.], dtype=float32)
    """

    dtypes: dict[Any, Any]

    def __init__(self, dtypes: Mapping[Any, Any] | None = None, /, **more: Any) -> None:
        given = {**(dtypes or {}), **more}
        object.__setattr__(self, "dtypes", {path: as_dtype(d) for path, d in given.items()})

    def _apply(self, sample: Any) -> Any:
        for path, dtype in self.dtypes.items():
            keys = keys_to(sample, path)
            sample = with_field(sample, keys, _cast_value(field_at(sample, keys), path, dtype))
        return sample

    def _on_columns(self, columns: Columns, rows: RowsAtHand) -> Columns | None:
        if type(columns) is not dict:
            return None
        for path, dtype in self.dtypes.items():
            keys = keys_to(columns, path)
            column = field_at(columns, keys)
            cast: Columns | None = cast_column(column, dtype, rows.empty)
            if cast is None:
                cast = [_cast_value(value, path, dtype) for value in samples_of(column)]
            columns = with_field(columns, keys, cast)
        return columns


def _cast_value(value: Any, path: Any, dtype: DType) -> Any:
    (array,) = as_arrays([value], Field(str(path), None), dtype)
    return array if array.ndim else array[()]
