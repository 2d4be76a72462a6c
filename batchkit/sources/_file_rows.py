"""Row numbers that run through several files."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from batchkit._core._tensors import Array


class FileRows:
    """Rows by number, held in parts of the given lengths."""

    def __init__(self, paths: Sequence[str], lengths: Sequence[int]) -> None:
        self._starts = np.cumsum([0, *lengths], dtype=np.int64)
        self._length = int(self._starts[-1])
        more = f" and {len(paths) - 1} more" if len(paths) > 1 else ""
        self._origin = f"{paths[0]!r}{more}"

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, row: int) -> Any:
        raise NotImplementedError

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(self._length))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._origin}, rows={self._length})"

    def _position(self, row: int) -> int:
        try:
            number = operator.index(row)
        except TypeError:
            raise TypeError(f"Rows of {self!r} are read by number, not by {row!r}.") from None
        if not -self._length <= number < self._length:
            raise IndexError(f"{self!r} has no row {number}.")
        return number % self._length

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
