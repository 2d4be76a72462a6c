"""What ``Tokens`` asks of the place that its tokens come from."""

from __future__ import annotations

import abc
from typing import Any, NamedTuple

import numpy as np

from batchkit._core._dtypes import DType, native
from batchkit._core._errors import SourceError
from batchkit._core._tensors import Array
from batchkit._files import Pieces

from .._identity._survey import surveying
from .._piece_map import Needs, PieceMap
from ._gather import Parts


class RowShape(NamedTuple):
    """Row ``i`` needs the ``width`` tokens from ``i * length`` on."""

    length: int
    width: int

    def rows_in(self, tokens: int) -> int:
        return max(0, (tokens - self.width) // self.length + 1)

    def rows_before(self, positions: Any, tokens: int) -> Any:
        """How many rows start before each position."""
        return np.minimum(-(-positions // self.length), self.rows_in(tokens))


class Tape(abc.ABC):
    """Parts that lie end to end. ``begins`` has each one's first token, and then the total."""

    begins: Array
    has_uint64 = False
    stored: Pieces | None = None

    @abc.abstractmethod
    def parts(self, rows: Array) -> Parts:
        """The parts, of which only those that hold these rows will be asked for."""

    def count_positions(self, rows: Array, out: Array) -> None:
        """Fill ``out`` with the rows' positions, if the tape knows where its documents start."""
        raise NotImplementedError

    @abc.abstractmethod
    def locate(self, rows: Array) -> Any: ...

    @abc.abstractmethod
    def fingerprint(self) -> Any:
        """Values that serde can encode, and that are the same for the same tokens."""

    def piece_map(self) -> PieceMap | None:
        """How many rows start in each piece, if the tokens lie in pieces of files."""
        return None

    def needs(self, rows: Array, places: Array) -> Needs:
        return ()


class ArrayTape(Tape):
    """One array or memory map of tokens."""

    def __init__(self, array: Array, shape: RowShape) -> None:
        self._tokens, self._shape = array, shape
        if not array.dtype.isnative or not self._tokens.flags.c_contiguous:
            self._tokens = self._tokens.astype(native(array.dtype))
        self.begins = np.array([0, array.size], np.int64)
        self.has_uint64 = self._tokens.dtype == np.uint64

    def parts(self, rows: Array) -> Parts:
        tokens = self._tokens.view(np.int64) if self.has_uint64 else self._tokens
        return lambda number: tokens

    def __repr__(self) -> str:
        return f"{len(self._tokens)} tokens"

    def locate(self, rows: Array) -> Array:
        return rows * self._shape.length

    def fingerprint(self) -> Any:
        with surveying() as survey:
            return survey.tokens(self._tokens)


def refuse_unheld(eos: int, dtype: DType, what: str) -> None:
    if eos > np.iinfo(dtype).max:
        raise SourceError(
            f"eos={eos} cannot be among the {dtype.name} tokens of {what}.\n"
            "Pass the eos and the dtype that they were written with."
        )


def as_read(dtype: DType) -> DType:
    """The gather reads uint64 as int64, and ``Tokens`` looks for negative numbers in the result."""
    return np.dtype(np.int64) if dtype.kind == "u" and dtype.itemsize == 8 else dtype
