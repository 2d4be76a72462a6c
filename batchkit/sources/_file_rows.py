"""Row numbers that run through several files."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from batchkit._core._checks import row_numbers
from batchkit._core._tensors import Array
from batchkit._files import Pieces

from ._source import Source, positions


class FileRows(Source):
    """Rows by number, held in parts of the given lengths.

    Each file is one part, unless ``counts`` says how many parts each has.
    """

    def __init__(
        self, paths: Sequence[str], lengths: Sequence[int], counts: Sequence[int] | None = None
    ) -> None:
        self._paths = paths
        self._starts = np.cumsum([0, *lengths], dtype=np.int64)
        self._file_starts = self._starts[np.cumsum([0, *counts])] if counts else self._starts
        self._length = int(self._starts[-1])
        more = f" and {len(paths) - 1} more" if len(paths) > 1 else ""
        self._paths_shown = f"{paths[0]!r}{more}"

    def __len__(self) -> int:
        return self._length

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._paths_shown}, rows={self._length})"

    def locate(self, indices: ArrayLike) -> tuple[list[str], NDArray[np.int64]]:
        """For each of a batch's ``indices``: the path of its file, and its row there."""
        rows = row_numbers("indices", indices, self._length)
        files = self._file_starts.searchsorted(rows, "right") - 1
        return [self._paths[file] for file in files.tolist()], rows - self._file_starts[files]

    def _whence(self, row: int) -> str | None:
        """Where a row is stored, for an error about it."""
        [path], [place] = self.locate([row])
        return f"row {place} of {path}"

    def _hold(self, pieces: Pieces, lengths: Sequence[int] | Array) -> None:
        """Note the pieces that the rows are in, and how many rows each has."""
        self._held = pieces
        self._piece_starts = np.concatenate([[0], np.cumsum(lengths)]).astype(np.int64)

    def _pieces(self) -> Array:
        """The number of rows in each piece, in the order of the rows."""
        return np.diff(self._piece_starts)

    def _stored(self) -> Pieces:
        return self._held

    def _expect(self, rows: Array) -> None:
        """These rows will be read next, after those of earlier calls. No rows end the reading."""
        if self._held.limit is not None:
            self._held.expect(self._piece_of(rows))

    def _piece_of(self, rows: Array) -> Array:
        pieces: Array = self._piece_starts.searchsorted(rows, "right") - 1
        return pieces

    def _part_of(self, row: int) -> tuple[int, int]:
        """The part that holds ``row``, and its place there."""
        position = self._position(row)
        part = int(self._starts.searchsorted(position, "right")) - 1
        return part, position - self._starts.item(part)

    def _parts_of(self, rows: Sequence[int] | Array) -> tuple[Array, Array]:
        numbers = positions(self, rows)
        parts = self._starts.searchsorted(numbers, "right") - 1
        return parts, numbers - self._starts[parts]

    def _is_fixed(self) -> bool:
        return True
