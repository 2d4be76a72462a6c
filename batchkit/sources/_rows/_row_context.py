"""Making samples: reading rows and running transforms, with the row and ``rng()`` of each."""

from __future__ import annotations

from collections.abc import Sequence
from time import perf_counter
from typing import TYPE_CHECKING, Any

from batchkit._collate._columns import Columns, Empty
from batchkit._core._errors import (
    MACHINE_ADVICE,
    SampleError,
    SourceError,
    Unavailable,
    is_machine_fault,
    user_failure,
)
from batchkit._core._kernels import has_kernel
from batchkit.transforms._chain import BlockOp, Op, RowsAtHand

from .._read import is_misuse
from .._reader import reader_of

if TYPE_CHECKING or not has_kernel("sources._rows._row_kernel"):
    from . import _row_loops as loops
else:
    from . import _row_kernel as loops

__all__ = ["RowContext", "row_failure"]


class RowContext(loops.RowLoops):
    """Reads and transforms some rows. Inside ``with``, ``rng()`` belongs to the row at hand.

    ``rows[i]`` has the place ``places[i]`` in the unsharded order that ``key`` names. A row that
    fails is noted in ``failures``, and work stops after more than ``tolerance`` of them. Samples
    come with a sequence that gives each one's ``i``.
    """

    __slots__ = ("empty",)
    empty: Empty  # While ops run on columns.

    if TYPE_CHECKING:

        def __enter__(self) -> RowContext: ...

    def transform_columns(
        self,
        columns: Columns | None,
        ops: Sequence[Op],
        first: int,
        empty: Empty,
        rows: RowsAtHand | None = None,
    ) -> Columns | None:
        """What ``ops[first:]`` make of columns; None if they must go row by row after all."""
        self.start_clocks(ops)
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

    def _add_time(self, number: int, start: float) -> None:
        if self.seconds:
            self.seconds[number] += perf_counter() - start

    def _whole_block(self, given: loops.Samples, op: BlockOp, number: int) -> loops.Samples:
        start, samples = perf_counter(), list(zip(given[1], given[0]))
        made: list[tuple[int, Any]] = []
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
            if not {at for at, _ in made}.issuperset(at for at, _ in samples):
                self.emptied = max(self.emptied, number)
            break
        self._add_time(number, start)
        return [result for _, result in made], [at for at, _ in made]

    def fail(self, error: Exception, doing: str) -> bool:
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
        return bool(len(self.failures) > self._tolerance)


def row_failure(error: Exception, doing: str, row: int) -> SampleError | SourceError:
    """A source's own error names its file and line; any other comes from user code."""
    if type(error) in (SourceError, Unavailable):
        assert isinstance(error, SourceError)
        return error
    return user_failure(f"{doing} failed", error, row)
