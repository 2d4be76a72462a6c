"""Row numbers that run through several files."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from batchkit._core._checks import row_numbers
from batchkit._core._tensors import Array
from batchkit._files import Pieces

from ._piece_map import Needs, PieceMap
from ._reader import BuiltIn, Reader


class InFiles(BuiltIn):
    __reader__: FileRows

    def locate(self, indices: ArrayLike) -> tuple[list[str], NDArray[np.int64]]:
        """For each of a batch's ``indices``: the path of its file, and its row there."""
        return self.__reader__.locate(row_numbers("indices", indices, len(self)))


class FileRows(Reader):
    """Rows by number, held in parts of the given lengths.

    Each file is one part, unless ``counts`` says how many parts each has.
    """

    is_fixed = True

    def __init__(
        self, paths: Sequence[str], lengths: Sequence[int], counts: Sequence[int] | None = None
    ) -> None:
        self._paths = paths
        self._starts = np.cumsum([0, *lengths], dtype=np.int64)
        self._file_starts = self._starts[np.cumsum([0, *counts])] if counts else self._starts
        self.length = int(self._starts[-1])
        more = f" and {len(paths) - 1} more" if len(paths) > 1 else ""
        self._paths_shown = f"{paths[0]!r}{more}"

    def describe(self) -> str:
        return f"{self._paths_shown}, rows={self.length}"

    def locate(self, rows: Array) -> tuple[list[str], NDArray[np.int64]]:
        files = self._file_starts.searchsorted(rows, "right") - 1
        return [self._paths[file] for file in files.tolist()], rows - self._file_starts[files]

    def whence(self, row: int) -> str | None:
        [path], [place] = self.locate(np.array([row]))
        return f"row {place} of {path}"

    def _hold(self, pieces: Pieces, lengths: Sequence[int] | Array) -> None:
        """Note the pieces that the rows are in, and how many rows each has."""
        self._held = self.stored = pieces
        self._piece_starts = np.concatenate([[0], np.cumsum(lengths)]).astype(np.int64)

    def piece_map(self) -> PieceMap:
        return PieceMap(np.diff(self._piece_starts), [(0, self._held)])

    def needs(self, rows: Array, places: Array) -> Needs:
        if self._held.limit is not None:
            yield self._held, self._piece_of(rows), places

    def _piece_of(self, rows: Array) -> Array:
        pieces: Array = self._piece_starts.searchsorted(rows, "right") - 1
        return pieces

    def _part_of(self, row: int) -> tuple[int, int]:
        """The part that holds ``row``, and its place there."""
        part = int(self._starts.searchsorted(row, "right")) - 1
        return part, row - self._starts.item(part)

    def _parts_of(self, rows: Array) -> tuple[Array, Array]:
        parts = self._starts.searchsorted(rows, "right") - 1
        return parts, rows - self._starts[parts]
