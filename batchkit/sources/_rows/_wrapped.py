"""Reading the rows of a source that another source wraps."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from batchkit._core._errors import SourceError
from batchkit._random._global import OwnGlobals
from batchkit._random._rng import derive_key

from .._combined import held_still
from .._reader import reader_of
from .._recognise import never_a_stream
from .._source import reads_many
from ._row_context import RowContext

_BLOCK = 256


def numbered(source: Any, purpose: str) -> Any:
    """``source`` as rows by number, each of which stands for one row for good."""
    rows = never_a_stream(source, purpose, "Wrap it in bk.sources.Cached.")
    rows = held_still(rows, in_turn=True)
    if reader_of(rows).rotates:
        raise SourceError(
            f"{purpose} needs fixed rows, and those of this Mix change with the epoch.\n"
            "Use the Mix's own sources, or leave out its length, shuffle and then."
        )
    return rows


def read_rows(source: Any, rows: list[int]) -> list[Any]:
    if rows and reads_many(type(source)):
        samples = source.__getitems__(rows)
        # Some give a collated batch.
        if isinstance(samples, list) and len(samples) == len(rows):
            return samples
    return [source[row] for row in rows]


def each_row(source: Any, rows: Sequence[int], key: str) -> Iterator[tuple[int, Any]]:
    """Rows and their samples, read outside a loader, with random seeds that ``key`` fixes."""
    for start in range(0, len(rows), _BLOCK):
        block = rows[start : start + _BLOCK]
        with (
            OwnGlobals(derive_key(key, start)),
            RowContext((key,), block, range(start, len(rows)), tolerance=0) as context,
        ):
            samples, _ = context.read(source)
        if context.failures:
            raise context.failures[min(context.failures)]
        yield from zip(block, samples)
