"""Row numbers that run through several files."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from batchkit._core._tensors import Array

from ._source import Source


class FileRows(Source):
    """Rows by number, held in parts of the given lengths."""

    def __init__(self, paths: Sequence[str], lengths: Sequence[int]) -> None:
        self._starts = np.cumsum([0, *lengths], dtype=np.int64)
        self._length = int(self._starts[-1])
        more = f" and {len(paths) - 1} more" if len(paths) > 1 else ""
        self._origin = f"{paths[0]!r}{more}"

    def __len__(self) -> int:
        return self._length

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._origin}, rows={self._length})"

    def _locate(self, row: int) -> tuple[int, int]:
        """The part that holds ``row``, and its place there."""
        position = self._position(row)
        part = int(self._starts.searchsorted(position, "right")) - 1
        return part, position - self._starts.item(part)

    def _locate_all(self, rows: Sequence[int] | Array) -> tuple[Array, Array]:
        positions = np.asarray(rows)
        plain = positions.dtype == np.int64 and positions.ndim == 1 and len(positions)
        if not (plain and positions.min() >= 0 and positions.max() < self._length):
            positions = np.array([self._position(row) for row in rows], np.int64)
        parts = self._starts.searchsorted(positions, "right") - 1
        return parts, positions - self._starts[parts]
