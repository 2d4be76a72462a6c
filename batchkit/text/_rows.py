"""Reading a source's rows, and one field of them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypeAlias

from batchkit._core._errors import SourceError, name_type
from batchkit._core._tree import is_namedtuple
from batchkit.sources._recognise import by_number
from batchkit.sources._source import reads_many, rotates
from batchkit.transforms._fields import _at, _keys

Path: TypeAlias = str | int | None


def numbered(source: Any, purpose: str) -> Any:
    """``source`` as rows by number, each of which stands for one row for good."""
    rows = by_number(source)
    if rows is None:
        raise SourceError(
            f"{purpose} needs rows by number, and the source is a stream.\n"
            "Wrap it in bk.sources.Cached."
        )
    if rotates(rows):
        raise SourceError(
            f"{purpose} needs fixed rows, and those of a Mix with a length change with the epoch.\n"
            "Use the Mix's own sources, or leave its length out."
        )
    return rows


def read_rows(source: Any, rows: list[int]) -> list[Any]:
    if rows and reads_many(source):
        return list(source.__getitems__(rows))
    return [source[row] for row in rows]


def value_at(sample: Any, path: Path) -> Any:
    if path is None:
        return sample
    if isinstance(sample, Mapping):
        return _at(sample, _keys(sample, path))
    if isinstance(path, str):
        if is_namedtuple(sample) and path in sample._fields:
            return getattr(sample, path)
    elif isinstance(sample, (tuple, list)) and -len(sample) <= path < len(sample):
        return sample[path]
    raise LookupError(
        f"a {name_type(type(sample))} has no field {path!r}. Pass field=None for the whole sample, "
        "or a position in a tuple."
    )
