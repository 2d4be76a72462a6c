"""Reading several rows at once through ``__getitems__``, which may give something else."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Mapping, Sized
from typing import Any

from batchkit._core._errors import SourceError, Unavailable, name_rows
from batchkit._random._global import OwnGlobals
from batchkit._random._held import Held

from .._source import Source

# By a source's id: whether its __getitems__ gives a list of fields, and not of samples.
_gives_fields: dict[int, bool] = {}


class NeedsOneRow(BaseException):
    """``rng()`` was called where several rows are read at once."""


def read_several(source: Any, rows: list[int]) -> list[Any] | None:
    """One sample for each row, or None if the rows must be read singly."""
    found = _asked(source, rows)
    if found is None or len(found) < len(rows):
        return None
    if len(found) == len(rows):
        if _is_square(found) and not _are_records(found):
            return None if _are_fields(source, rows, found) else list(found)
        if id(source) not in _gives_fields:
            _remember(source, False)
        return list(found)
    if _are_fields(source, rows, found):
        return None
    raise SourceError(
        f"the source's __getitems__ gave {len(found)} samples for {name_rows(rows)}, and reading "
        "those singly would lose some.\nGive one sample a row, and split it in the loader, with "
        "transform=bk.transforms.FlatMap(function)."
    )


def _asked(source: Any, rows: list[int]) -> list[Any] | None:
    try:
        found = source.__getitems__(list(rows))
    except Unavailable:
        raise
    except (NeedsOneRow, Exception):
        return None
    return found if isinstance(found, list) else None


def _is_square(found: list[Any]) -> bool:
    """Whether as many samples as rows could as well be that many fields."""
    try:
        return len(found) <= 8 and all(
            isinstance(item, Sized) and not isinstance(item, Mapping) and len(item) == len(found)
            for item in found
        )
    except TypeError:  # An array with no axes.
        return False


def _are_records(found: list[Any]) -> bool:
    """Whether each item holds the same unlike things, as pairs of a picture and a label do."""
    if len(found) < 2 or not all(isinstance(item, (tuple, list)) for item in found):
        return False
    first, *others = (
        [(type(x), getattr(x, "ndim", None), str(getattr(x, "dtype", ""))) for x in item]
        for item in found
    )
    return len(set(first)) > 1 and all(kinds == first for kinds in others)


def _are_fields(source: Any, rows: list[int], found: list[Any]) -> bool:
    """Whether the result is like ``[xs, ys]``, which has the same length for twice the rows."""
    if isinstance(source, Source) and len(found) == len(rows):
        return False
    verdict = _gives_fields.get(id(source))
    if verdict is None:
        with OwnGlobals(held=Held(source)):
            twice = _asked(source, rows + rows)
        if twice is None:
            return len(found) != len(rows)
        verdict = len(twice) == len(found)
        _remember(source, verdict)
    return verdict


def _remember(source: Any, gives_fields: bool) -> None:
    with contextlib.suppress(TypeError):  # Without a weak reference, its id may pass to another.
        weakref.finalize(source, _gives_fields.pop, id(source), None)
        _gives_fields[id(source)] = gives_fields
