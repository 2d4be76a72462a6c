"""One array as pieces: how a run of its rows is stored once it is decoded, and is read again.

Numbers are stored as they lie in memory. Cells of varying length, such as strings, are stored as
their offsets and then their values.
"""

from __future__ import annotations

import abc
import functools
import io
import math
import os
from typing import Any

import numpy as np

from batchkit._collate._columns import Form, Taken
from batchkit._core._dtypes import DType, native
from batchkit._core._errors import BatchkitError, SourceError, Unavailable, is_machine_fault
from batchkit._core._tensors import Array
from batchkit._files import Decoded, Origin, Piece, undisturbed

_UNCHUNKED = 1 << 20  # The bytes in a piece of an array without chunks. Orders depend on this.
_CELL = 64  # A guess at the bytes in a cell of varying length. Orders depend on this too.


class ChunkedArray(Origin):
    """``step`` is the number of rows in a chunk. ``cell`` is the type of what varies in length.

    Until a subclass finds a ``version`` that it can trust, no other source has the same one.
    """

    is_remote = False
    is_watched = False  # Whether every process would notice a change of the array.

    def __init__(
        self, path: str, shape: tuple[int, ...], dtype: DType, step: int | None, cell: Any
    ) -> None:
        if not shape or not shape[0]:
            raise SourceError(
                f"{path} has the shape {shape}, and so no rows.\n"
                "Leave it out, or check that whatever writes the data has finished."
            )
        if dtype.hasobject and cell is None:
            raise SourceError(
                f"{path} has the dtype {dtype}, which holds objects.\n"
                "Leave it out, or store its numbers and its strings as arrays of their own."
            )
        self.path, self.version = path, os.urandom(16).hex()
        self.shape, self.dtype = (*shape, *dtype.shape), native(dtype.base)
        self._form: Form = "str" if cell is str else "bytes" if cell is bytes else "numpy"
        self._cell = native(np.dtype(cell if self._form == "numpy" else np.uint8))
        self._varies, self._width = cell is not None, math.prod(self.shape[1:])
        self.row_size = self._width * (_CELL if self._varies else self.dtype.itemsize)
        self.size = shape[0] * self.row_size
        self.step = min(step or max(_UNCHUNKED // max(self.row_size, 1), 1), shape[0])
        self.counts: Array = np.diff(np.arange(0, shape[0], self.step), append=shape[0])

    @abc.abstractmethod
    def _read(self, start: int, stop: int) -> Array:
        """These rows, as the library gives them."""

    def check(self) -> None:
        """An array may lie in very many files, so only ``check_chunks`` looks at them."""

    def check_chunks(self, chunks: list[int]) -> None:
        """Raise if one of these has changed, where that can be told without a request."""

    def pieces(self) -> list[Piece]:
        fills = (functools.partial(self._decode, chunk) for chunk in range(len(self.counts)))
        return [
            Decoded(self, f"chunk {chunk}", count * self.row_size, fill)
            for chunk, (count, fill) in enumerate(zip(self.counts.tolist(), fills))
        ]

    def part(self, chunk: int, memory: Array) -> Any:
        """The bytes of a piece as a part of a ``Taken``."""
        count = self.counts.item(chunk)
        if not self._varies:
            return np.ndarray((count, *self.shape[1:]), self.dtype, memory)
        offsets, values = np.split(memory, [8 * (count * self._width + 1)])
        return values.view(self._cell), offsets.view(np.int64)

    def taken(self, parts: list[Any], which: Array, places: Array) -> Taken:
        if not self._varies or len(self.shape) == 1:
            return Taken(parts, which, places, self._form)
        cells = (places[:, None] * self._width + np.arange(self._width)).ravel()
        values = Taken(parts, which.repeat(self._width), cells, self._form).values()
        return Taken([np.fromiter(values, object).reshape(len(places), *self.shape[1:])])

    def _decode(self, chunk: int, sink: io.RawIOBase) -> None:
        start = chunk * self.step
        stop = start + self.counts.item(chunk)
        try:
            with undisturbed():
                rows = self._read(start, stop)
        except (BatchkitError, MemoryError):
            raise
        except Exception as cause:  # Each codec has exceptions of its own.
            self.check_chunks([chunk])
            # Where the library fetches the bytes, a failed network would look like damage.
            is_damage = self.is_watched and not is_machine_fault(cause)
            raise (SourceError if is_damage else Unavailable)(
                f"{self.path}, rows {start} to {stop - 1}: the chunk is damaged or cannot be read "
                f"({type(cause).__name__}: {cause}).\nCopy or write the array again."
            ) from cause
        self.check_chunks([chunk])
        if not self._varies:
            sink.write(np.ascontiguousarray(rows, self.dtype).reshape(-1).view(np.uint8).data)
            return
        cells = rows.ravel().tolist()
        if self._form == "numpy":
            cells = [np.ascontiguousarray(cell, self._cell) for cell in cells]
        elif self._form == "str":
            cells = list(map(str.encode, cells))
        sink.write(np.cumsum([0, *map(len, cells)], dtype=np.int64).tobytes() + b"".join(cells))

    def _rewritten(self) -> Unavailable:
        return Unavailable(
            f"{self.path} has changed since its source was made.\n"
            "Make the source again, once nothing writes to the array."
        )
