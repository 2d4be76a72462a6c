"""The fields that ride along with packed sequences."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from batchkit._collate._kinds import is_numbers
from batchkit._core._entries import Entries
from batchkit._core._errors import SourceError
from batchkit._core._tensors import Array
from batchkit.sources._rows._wrapped import each_row

from ._rows import value_at


def carried_paths(carry: Any) -> list[str | int]:
    paths = list(carry) if isinstance(carry, (list, tuple)) else [carry]
    if not all(isinstance(path, (str, int)) for path in paths):
        raise TypeError(f"carry must name a field, or be a list of names, not {carry!r:.100}.")
    return list(dict.fromkeys(paths))


def carried(sample: Any, path: str | int, default: Any = None) -> Any:
    """A row of text alone may well lack the field of the others' pictures."""
    try:
        return value_at(sample, path)
    except (TypeError, LookupError):
        return default


def _entries(value: Any) -> list[Any]:
    if value is None or (isinstance(value, np.ndarray) and value.shape == (0,)):
        return []
    # A list of numbers is one value, as it is where a table gives it as an array.
    return value if isinstance(value, list) and not (value and is_numbers(value)) else [value]


def gathered(values: list[Any], edges: Array) -> list[Entries]:
    """For each packed row, the entries of its segments' ``values``."""
    each = list(map(_entries, values))
    spans = itertools.pairwise(edges.tolist())
    return [Entries(itertools.chain.from_iterable(each[first:stop])) for first, stop in spans]


def refuse_unless_whole(value: Any, path: str | int, row: int, length: int, room: int) -> None:
    if 0 < length <= room or not _entries(value):
        return
    if not length:
        raise SourceError(
            f"row {row} of the source carries {path!r}, but has no steps and so is in no packed "
            "row.\nGive it a token, or leave it out with bk.sources.Subset."
        )
    raise SourceError(
        f"row {row} of the source carries {path!r}, so it cannot be cut, but it has {length} "
        f"steps, more than length={room}.\nRaise the length, shorten the row yourself, or leave it "
        "out with bk.sources.Subset."
    )


def refuse_unknown(source: Any, paths: Sequence[str | int], key: str) -> None:
    """Reads on until each field has been seen, which is usually in the first row."""
    rows, unseen, lacking = range(len(source)), list(paths), object()
    for _, sample in itertools.chain(
        *(each_row(source, some, key) for some in (rows[:1], rows[1:]))
    ):
        unseen = [path for path in unseen if carried(sample, path, lacking) is lacking]
        if not unseen:
            return
    if rows:
        raise SourceError(
            f"carry names {unseen[0]!r}, but no row of the source has that field.\n"
            "Correct the name, or leave it out."
        )
