"""Reading a source's rows, and one field of them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypeAlias

from batchkit._core._batch import TupleBatch
from batchkit._core._checks import row_numbers
from batchkit._core._errors import SourceError, name_type
from batchkit._core._tree import children
from batchkit.sources._recognise import never_a_stream
from batchkit.sources._source import reads_many, rotates
from batchkit.transforms._fields import _at, _keys

from ._arrays import on_host

Path: TypeAlias = str | int | None


def numbered(source: Any, purpose: str) -> Any:
    """``source`` as rows by number, each of which stands for one row for good."""
    rows = never_a_stream(source, purpose, "Wrap it in bk.sources.Cached.")
    if rotates(rows):
        raise SourceError(
            f"{purpose} needs fixed rows, and those of a Mix with a length change with the epoch.\n"
            "Use the Mix's own sources, or leave its length out."
        )
    return rows


def batch_rows(indices: Any, length: int) -> list[int]:
    """A batch's ``indices``, of any backend, as rows of a source of that length."""
    if isinstance(indices, (Mapping, TupleBatch)):
        raise TypeError("indices is a whole batch. Pass batch.indices.")
    rows: list[int] = row_numbers("indices", on_host(indices, "indices"), length).tolist()
    return rows


def read_rows(source: Any, rows: list[int]) -> list[Any]:
    if rows and reads_many(source):
        samples = source.__getitems__(rows)
        # Some give a collated batch.
        if isinstance(samples, list) and len(samples) == len(rows):
            return samples
    return [source[row] for row in rows]


def is_path(value: Any) -> bool:
    return value is None or isinstance(value, (str, int))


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
        return _at(sample, _keys(sample, path))
    return (children(sample) or {})[key_of(sample, path)]
