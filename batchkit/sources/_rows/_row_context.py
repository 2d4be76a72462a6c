"""Making samples: reading rows and running transforms, with the row and ``rng()`` of each."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import TYPE_CHECKING, Any

import numpy as np

from batchkit._collate import _compiled
from batchkit._collate._columns import Columns, Empty
from batchkit._collate._guard import Guard
from batchkit._core._errors import (
    MACHINE_ADVICE,
    BatchkitError,
    SampleError,
    SourceError,
    Unavailable,
    is_machine_fault,
    user_failure,
)
from batchkit._core._kernels import has_kernel
from batchkit._core._tensors import Array
from batchkit._random import _rng
from batchkit.transforms._chain import BlockOp, Op, RowsAtHand

from .._read import is_misuse
from .._reader import reader_of
from .._source import reads_many
from ._several_rows import NeedsOneRow, read_several

if TYPE_CHECKING or not has_kernel("sources._rows._row_kernel"):
    from . import _row_loops as loops
else:
    from . import _row_kernel as loops

__all__ = ["RowContext", "loops", "row_failure"]


class RowContext:
    """Reads and transforms some rows. Inside ``with``, ``rng()`` belongs to the row at hand.

    ``rows[i]`` has the place ``places[i]`` in the unsharded order that ``key`` names. A row that
    fails is noted in ``failures``, and work stops after more than ``tolerance`` of them. Samples
    come with a sequence that gives each one's ``i``.
    """

    __slots__ = (
        "_handled", "_key", "_outer", "_places", "_source", "_suffix", "_tolerance",
        "at", "emptied", "empty", "failures", "generators", "guard", "reseed", "reseeds",
        "rows", "seconds",
    )  # fmt: skip

    def __init__(
        self,
        key: tuple[int | str, ...],
        rows: Sequence[int],
        places: Sequence[int] | Array,
        guard: Guard | None = None,
        tolerance: float = float("inf"),
        suffix: str = "",
        source: Any = None,
    ) -> None:
        self.guard = guard or Guard()
        self.rows = rows
        self.failures: dict[int, BatchkitError] = {}
        self.emptied = -1  # The last transform that left a row with no samples.
        self.seconds: list[float] = []  # For each transform, if there are several.
        self.at: Any = -1  # Below 0, the batch as a whole; None, several rows at once.
        self.empty: Empty  # While ops run on columns.
        # At the first row from `reseeds` on, `reseed(at)` is called, and gives the next limit.
        self.reseeds = sys.maxsize
        self.reseed: Callable[[int], int]
        self._handled = sys.exc_info()[1]  # The loop may run inside an `except` of the program.
        self._key = key
        self._source = source  # It tells errors which file a row is from. `read` also sets it.
        self._places = places
        self._tolerance = tolerance
        self._suffix = suffix
        self.generators: dict[int, np.random.Generator] = {}

    def __enter__(self) -> RowContext:
        self._outer, _rng.current.provider = _rng.current.provider, self.rng
        return self

    def __exit__(self, *error: object) -> None:
        _rng.current.provider = self._outer

    def rng(self, at: int | None = None) -> np.random.Generator:
        """The generator of a row; by default, of the one at hand."""
        if at is None and (at := self.at) is None:
            raise NeedsOneRow
        generator = self.generators.get(at)
        if generator is None:
            whose, first = ("batch", 0) if at < 0 else ("row", at)
            # With the row in the key, ranks whose own samplers give other rows draw other numbers.
            generator = _rng.generator(*self._key, whose, self._places[first], self.rows[first])
            self.generators[at] = generator
        return generator

    def read(self, source: Any, first: int = 0, stop: int | None = None) -> loops.Samples:
        """The samples of ``rows[first:stop]``, without those that fail."""
        stop = len(self.rows) if stop is None else stop
        samples, self._source, refills = None, source, self.guard.reads
        try:
            if type(source) is list:
                samples = _compiled.kernel.pick(source, self.rows[first:stop])
            elif reads_many(type(source)) and not (refills and refills.was_seen):
                self.at = None
                samples = read_several(source, list(self.rows[first:stop]))
                if (
                    samples
                    and refills
                    and not refills.admits(samples, range(first, stop), self.rows)
                ):
                    samples = None
            if samples is None:  # One at a time, each row has its own generator and its own error.
                return loops.read_each(self, source, first, stop, refills)
            return samples, range(first, stop)
        finally:
            self.at = -1

    def transform(
        self,
        samples: list[Any],
        ats: Sequence[int],
        ops: Sequence[Op],
        *,
        guard: bool,
        first: int = 0,
        stop: int | None = None,
    ) -> loops.Samples:
        """What ``ops[first:stop]`` make of samples. With ``guard``, user code gets a copy."""
        made = samples, ats
        if len(ops) > 1:
            self._start_clocks(ops)
        by_row: list[Op] = []
        guarded = False
        for number, op in enumerate(ops[first:stop], first):
            if not isinstance(op, BlockOp):
                by_row.append(op)
                guarded |= guard and op._user_code
                continue
            if by_row:
                made = loops.transform_each(self, made, by_row, first, guarded, False)
            start = perf_counter()
            made = self._whole_block(made, op, number)
            self._add_time(number, start)
            by_row, first, guard, guarded = [], number + 1, False, False
        if by_row:
            last = stop is None or stop == len(ops)
            made = loops.transform_each(self, made, by_row, first, guarded, last)
        self.at = -1
        return made

    def transform_columns(
        self,
        columns: Columns | None,
        ops: Sequence[Op],
        first: int,
        empty: Empty,
        rows: RowsAtHand | None = None,
    ) -> Columns | None:
        """What ``ops[first:]`` make of columns; None if they must go row by row after all."""
        self._start_clocks(ops)
        self.empty = empty
        for number in range(first, len(ops)):
            start = perf_counter()
            try:
                columns = (
                    None if columns is None else ops[number]._on_columns(columns, rows or self)
                )
            except Unavailable:
                raise
            except Exception:
                columns = None
            self._add_time(number, start)
        return columns

    def _start_clocks(self, ops: Sequence[Op]) -> None:
        if len(ops) > 1 and not self.seconds:
            self.seconds = [0.0] * len(ops)

    def _add_time(self, number: int, start: float) -> None:
        if self.seconds:
            self.seconds[number] += perf_counter() - start

    def _whole_block(self, given: loops.Samples, op: BlockOp, number: int) -> loops.Samples:
        samples = list(zip(given[1], given[0]))
        while samples:
            self.at = samples[0][0]
            try:
                made = [(self.at, result) for result in op._apply_block(samples, self)]
            except Exception as error:
                if self.fail(error, f"the transform {op!r} on"):
                    break
                # An iterator ends with its error, and may take other rows that it held with it.
                samples = [pair for pair in samples if pair[0] != self.at]
                continue
            made.sort(key=lambda pair: pair[0])
            ats = [at for at, _ in made]
            if not set(ats).issuperset(at for at, _ in samples):
                self.emptied = max(self.emptied, number)
            return [result for _, result in made], ats
        return [], []

    def fail(self, error: Exception, doing: str) -> bool:
        """Note that the row at hand is bad. True if that is one too many."""
        if is_misuse(error):
            raise error
        row = self.rows[self.at]
        failure = row_failure(error, f"{doing} row {row}{self._suffix}", row)
        if isinstance(failure, SampleError) and (place := reader_of(self._source).whence(row)):
            failure.args = (f"{failure}\nThat row is {place}.",)
        if is_machine_fault(error, self._handled):
            if not isinstance(error, Unavailable):
                failure.args = (f"{failure}\n{MACHINE_ADVICE}",)
            raise failure
        self.failures[self.at] = failure
        return len(self.failures) > self._tolerance


def row_failure(error: Exception, doing: str, row: int) -> SampleError | SourceError:
    """A source's own error names its file and line; any other comes from user code."""
    if type(error) in (SourceError, Unavailable):
        assert isinstance(error, SourceError)
        return error
    return user_failure(f"{doing} failed", error, row)
