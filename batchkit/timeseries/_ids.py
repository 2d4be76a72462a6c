"""Which field or column tells series apart, and refusing data in which that is unclear."""

from __future__ import annotations

import re
from collections.abc import Collection, Hashable, Iterable
from typing import Any

from batchkit._core._errors import SourceError

_LIKE_AN_ID = re.compile(
    r"(?!(?i:(\w*day|month|season|event).name))"  # These describe a time, not a series.
    r"((?i:(.*[ _.-])?(id|name|key)|item|series|sku|symbol|ticker)|.*[a-z]I[Dd])"
)


def name_series(item_id: Any) -> str:
    return f"series {item_id!r:.80}"


def like_ids(names: Iterable[Any]) -> list[Any]:
    return [name for name in names if name != "item_id" and _LIKE_AN_ID.fullmatch(str(name))]


def id_fields(item_id: Any) -> tuple[str, ...] | None:
    """The argument ``item_id`` of records: one field, none, or None if it was left out."""
    if item_id is None:
        return None
    names = tuple(item_id) if isinstance(item_id, (list, tuple)) else (item_id,)
    if len(names) > 1 or not all(isinstance(name, str) for name in names):
        raise TypeError(f"item_id must be the name of one field, or [], not {item_id!r:.80}.")
    return names


def check_unnamed_record(
    number: int, names: Iterable[Any], given: tuple[str, ...] | None, others_have_ids: bool
) -> None:
    """Positions serve as ids, which is no surprise only where the data has none at all."""
    likely = like_ids(names)
    if given == () or not (given or likely or others_have_ids):
        return
    field = given[0] if given else "item_id"
    advice = f"Pass item_id={likely[0]!r} if that is its id" if likely else "Give it one"
    raise SourceError(
        f"record {number} has no {field!r}.\n{advice}, or pass item_id=[] to number all series "
        "by position."
    )


def check_one_series(frame: Any, used: Collection[Any], has_times: bool, is_wide: bool) -> None:
    """Raise if a column seems to divide the rows of a frame that names no ``item_id``.

    Times would come twice in most such frames. Without times, any column of labels may be the id.
    """
    levels = [name for name in frame.index.names if name is not None]
    columns = [*frame.items(), *((name, frame.index.get_level_values(name)) for name in levels)]
    for name, column in columns:
        if name in used or (is_wide and column.dtype.kind == "f"):
            continue
        may_be_id = like_ids([name]) or (column.dtype.kind in "OU" and not (has_times or is_wide))
        if not may_be_id or not isinstance(column.array[0], Hashable):
            continue
        if 1 < len(distinct := column.unique()) < len(column):
            labels = [str(label) for label in distinct[:2]]
            raise SourceError(
                f"item_id names no column, but {name!r} seems to tell series apart, such as "
                f"{labels[0]!r:.80} and {labels[1]!r:.80}.\nPass item_id={name!r}"
                f"{' and target' * is_wide}, or item_id=[] if it does not."
            )
