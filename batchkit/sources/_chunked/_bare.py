"""zarr arrays that are given to a loader as they are, alone or among other columns."""

from __future__ import annotations

from typing import Any

from batchkit._collate._columns import Empty
from batchkit._collate._rules import Rules
from batchkit._core._errors import SourceError
from batchkit._core._tensors import Array

from .._identity._survey import digest
from .._piece_map import Needs, PieceMap
from .._reader import BuiltIn, Internal
from .._tables._columns import ColumnSource
from . import holds_zarr, is_zarr
from ._chunked import Chunked


def zarr_source(given: Any) -> BuiltIn:
    keys, chunked, others = _split(given)
    return _Beside(keys, Chunked(chunked), ColumnSource(others)) if others else Chunked(chunked)


class _Beside(Internal):
    def __init__(self, keys: Any, chunked: Chunked, others: ColumnSource) -> None:
        self._keys, self._parts, self.length = keys, (chunked, others), len(chunked)
        self._chunks, self._others = chunked.__reader__, others
        if len(others) != self.length:
            raise SourceError(
                f"{chunked!r} and {others!r} differ in length.\n"
                "Give every column one value for each row."
            )

    @property
    def parts(self) -> tuple[Chunked, ColumnSource]:
        return self._parts

    @property
    def gives_columns(self) -> bool:
        return self._others.gives_columns

    def columns(self, rows: Array, empty: Empty, rules: Rules | None) -> Any:
        both = (reader.columns(rows, empty, rules) for reader in (self._chunks, self._others))
        return _joined(self._keys, *both)

    def identity(self) -> str:
        return digest([part.fingerprint() for part in self._parts])

    def made_of(self) -> tuple[list[str], Any]:
        return [], self._keys

    def piece_map(self) -> PieceMap | None:
        return self._chunks.piece_map()

    def needs(self, rows: Array, places: Array) -> Needs:
        return self._chunks.needs(rows, places)

    def __repr__(self) -> str:
        return f"Columns({list(self._keys)}, rows={self.length})"


def _split(given: Any) -> tuple[Any, Any, dict[str, Any]]:
    """The tree of keys, with True for a zarr array; the zarr arrays; and the other columns."""
    if is_zarr(given):
        return True, given, {}
    keys, chunked, others = dict.fromkeys(given, False), {}, {}
    for key, part in given.items():
        if holds_zarr(part):
            keys[key], chunked[key], part = _split(part)
        if keys[key] is False or part:
            others[key] = part
    return keys, chunked, others


def _joined(keys: Any, chunked: Any, others: Any) -> Any:
    if isinstance(keys, bool):
        return chunked if keys else others
    return {k: _joined(part, chunked.get(k), (others or {}).get(k)) for k, part in keys.items()}
