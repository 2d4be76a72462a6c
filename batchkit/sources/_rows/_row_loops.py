"""The loops over rows. ``_row_kernel.pyx`` compiles this very file, and its types make it quick."""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import numpy as np

from batchkit._collate import _compiled
from batchkit._collate._guard import Guard, Loan, Refills
from batchkit._collate._snapshot import shares_memory, snapshot
from batchkit._core import _cython as cython
from batchkit._core._errors import BatchkitError
from batchkit._core._tensors import Array
from batchkit._random import _rng
from batchkit.transforms._chain import FILTER, MANY, MAP, BlockOp, Op, returned_none

from .._source import reads_many
from ._private import is_private
from ._several_rows import NeedsOneRow, read_several

# Samples, and for each the number of its row among those that are being made.
Samples = tuple[list[Any], Sequence[int]]

_WARMED_ROWS = 32
_TOO_DEEP = "the sample contains itself, or is nested too deeply to be copied for the transform."


@cython.cclass
@dataclass(init=False, repr=False, eq=False)
class RowLoops:
    """What a ``RowContext`` does for every task and every row."""

    rows: Sequence[int]
    failures: dict[int, BatchkitError]
    emptied: cython.Py_ssize_t  # The last transform that left a row with no samples.
    seconds: list[float]  # For each transform, if there are several.
    at: Any  # Below 0, the batch as a whole; None, several rows at once.
    generators: dict[int, np.random.Generator]
    # If there is one, it is called at the first row from `reseeds` on, and gives the next limit.
    reseed: Callable[[int], int] | None
    reseeds: cython.Py_ssize_t
    _guard: Guard | None
    _key: tuple[int | str, ...]
    _places: Sequence[int] | Array
    _tolerance: Any
    _suffix: str
    _source: Any  # It tells errors which file a row is from. `read` also sets it.
    _handled: BaseException | None  # The loop may run inside an `except` of the program.
    _outer: Any

    def __init__(
        self,
        key: tuple[int | str, ...],
        rows: Sequence[int],
        places: Sequence[int] | Array,
        guard: Guard | None = None,
        tolerance: Any = sys.maxsize,
        suffix: str = "",
        source: Any = None,
    ) -> None:
        self._key, self.rows, self._places, self._guard = key, rows, places, guard
        self._tolerance, self._suffix, self._source = tolerance, suffix, source
        self.failures, self.generators, self.seconds = {}, {}, []
        self.emptied = self.at = -1
        self.reseed, self.reseeds = None, 0
        self._handled = sys.exc_info()[1]

    def __enter__(self) -> Any:
        current = _rng.current
        self._outer, current.provider = current.provider, self.rng
        return self

    def __exit__(self, *error: object) -> None:
        _rng.current.provider = self._outer

    def fail(self, error: Exception, doing: str) -> bool:
        """Note that the row at hand is bad. True if that is one too many."""
        raise NotImplementedError

    def _whole_block(self, given: Samples, op: BlockOp, number: int) -> Samples:
        raise NotImplementedError

    def rng(self, at: Any = None) -> np.random.Generator:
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

    @cython.cfunc
    def _own_guard(self) -> Guard:
        if self._guard is None:
            self._guard = Guard()
        return self._guard

    def read(self, source: Any, first: Any = 0, stop: Any = None) -> Samples:
        """The samples of ``rows[first:stop]``, without those that fail."""
        stop = len(self.rows) if stop is None else stop
        samples, self._source, refills = None, source, self._own_guard().reads
        ats = range(first, stop)
        try:
            if type(source) is list:
                samples = _compiled.kernel.pick(source, self.rows[first:stop])
            elif reads_many(type(source)) and not (refills and refills.was_seen):
                self.at = None
                samples = read_several(source, list(self.rows[first:stop]))
                if samples and refills and _may_share(samples):
                    samples = samples if refills.admits(samples, ats, self.rows) else None
            if samples is None:  # One at a time, each row has its own generator and its own error.
                return self._read_each(source, ats, refills)
            return samples, ats
        finally:
            self.at = -1

    @cython.cfunc
    def _read_each(self, source: Any, wanted: Sequence[int], refills: Refills | None) -> Samples:
        samples = []
        ats = []
        rows = self.rows
        copies: cython.bint = refills is not None and refills.copies
        for at in wanted:
            self.at = at
            try:
                sample = source[rows[at]]
                if copies and refills is not None:
                    sample, copies = refills.keep(sample), refills.copies
                samples.append(sample)
            except Exception as error:
                if self.fail(error, "reading"):
                    break
            else:
                ats.append(at)
        if refills is not None:
            # Shuffled rows lie all over the memory, and the check would wait for each in turn.
            _compiled.kernel.warm(samples, 0, len(samples))
            sample = None
            if copies or _may_share(samples):
                refills.check(samples, ats, rows)
        return samples, wanted if len(ats) == len(wanted) else ats

    def transform(
        self,
        samples: list[Any],
        ats: Sequence[int],
        ops: Sequence[Op],
        *,
        guard: cython.bint,
        first: cython.Py_ssize_t = 0,
        stop: Any = None,
    ) -> Samples:
        """What ``ops[first:stop]`` make of samples. With ``guard``, user code gets a copy.

        The list is used up: a sample that only it holds is not copied, and may be taken out of it.
        """
        made = samples, ats
        end: cython.Py_ssize_t = len(ops) if stop is None else stop
        self.start_clocks(ops)
        by_row: list[Op] = []
        guarded: cython.bint = False
        number: cython.Py_ssize_t
        for number in range(first, end):
            if not isinstance(op := ops[number], BlockOp):
                by_row.append(op)
                guarded = guarded or (guard and op._user_code)
                continue
            if by_row:
                made = self._by_row(made, by_row, first, guarded, False)
            made = self._whole_block(made, op, number)
            by_row, first, guard, guarded = [], number + 1, False, False
        if by_row:
            made = self._by_row(made, by_row, first, guarded, end == len(ops))
        self.at = -1
        return made

    @cython.ccall
    def start_clocks(self, ops: Sequence[Op]) -> None:
        if len(ops) > 1 and not self.seconds:
            self.seconds = [0.0] * len(ops)

    @cython.cfunc
    def _by_row(
        self,
        given: Samples,
        ops: list[Op],
        first: cython.Py_ssize_t,
        guarded: cython.bint,
        last: cython.bint,
    ) -> Samples:
        """Put each row's samples through ``ops``, of which the first has the number ``first``.

        If ``guarded``, they get copies. With ``last``, no op follows them, and so a row's generator
        can go with the row.
        """
        if not guarded:
            return self._each(given, ops, first, None, last)
        loan = Loan(self._own_guard())
        try:
            return self._each(given, ops, first, loan, last)
        finally:
            loan.end()

    @cython.cfunc
    def _each(
        self,
        given: Samples,
        ops: list[Op],
        first: cython.Py_ssize_t,
        loan: Loan | None,
        last: cython.bint,
    ) -> Samples:
        samples: list[Any] = given[0]
        ats: list[Any] = list(given[1])
        pairs = [op._call() for op in ops]
        kinds, calls = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
        seconds = self.seconds
        timed: cython.bint = len(seconds) > 1
        up_to, lend = (None, None) if loan is None else (loan.up_to, loan.lend)
        refills: Refills = self._own_guard().results
        watched: cython.bint = MAP in kinds  # Of all ops, only the user's own may refill a buffer.
        copies: cython.bint = watched and refills.copies
        made: list[Any] = []
        made_ats: list[int] = []
        filtering, many, mapping, copy, private = FILTER, MANY, MAP, snapshot, is_private
        start: cython.Py_ssize_t = 0
        number: cython.Py_ssize_t = 0
        kept: cython.Py_ssize_t = 0
        warmed: cython.Py_ssize_t = 0
        row: cython.Py_ssize_t
        shared: cython.bint = False  # After one such sample, the rest are copied unseen.
        while start < len(samples):
            if loan is not None and start >= warmed:
                _compiled.kernel.warm(samples, start, _WARMED_ROWS)
                warmed = start + _WARMED_ROWS
            at = ats[start]
            row = at
            if self.reseed is not None and row >= self.reseeds:
                self.reseeds = self.reseed(at)
            self.at = at
            shared = shared or (loan is not None and not private(samples, start))
            sample = samples[start]
            if loan is not None and not shared:  # What is made of it may then be private too.
                samples[start] = None
            several: list[Any] | None = None  # The row's samples, once it has other than one.
            start += 1
            while start < len(ats) and ats[start] == at:
                several = several or [sample]
                several.append(samples[start])
                start += 1
            number = 0
            try:
                if shared:
                    try:
                        sample = copy(sample, up_to, lend)
                    except RecursionError:
                        raise ValueError(_TOO_DEEP) from None
                before = perf_counter() if timed else 0.0
                while number < len(calls):
                    kind, call = kinds[number], calls[number]
                    if several is not None:
                        several = _apply(kind, call, several, refills if copies else None)
                        kept = len(several)
                    elif kind is many:
                        several, sample = [sample], None
                        several = _copies(call, several)
                        kept = len(several)
                    elif kind is filtering:
                        kept = 1 if call(sample) else 0
                    else:
                        sample, kept = call(sample), 1
                        if sample is None and kind is mapping:
                            raise returned_none()
                    if timed:
                        now = perf_counter()
                        seconds[first + number] += now - before
                        before = now
                    if not kept:
                        self.emptied = max(self.emptied, first + number)
                        break
                    number += 1
                if copies and kept:
                    sample = refills.keep(sample) if several is None else None
                    copies = refills.copies
            except Exception as error:
                if loan is not None:
                    loan.failed()
                if self.fail(error, f"the transform {ops[number]!r} on"):
                    break
                kept = 0
            if last and self.generators:
                self.generators.pop(at, None)
            if kept and several is None:
                made.append(sample)
                made_ats.append(at)
            elif kept and several is not None:
                for sample in several:
                    made.append(sample)
                    made_ats.append(at)
        sample = several = None
        if watched and (copies or _may_share(made)):
            refills.check(made, made_ats, self.rows)
        return made, given[1] if made_ats == ats else made_ats


@cython.cfunc
def _may_share(samples: list[Any]) -> cython.bint:
    at: cython.Py_ssize_t
    for at in range(len(samples)):
        if not is_private(samples, at):
            return shares_memory(samples)
    return False


@cython.cfunc
def _apply(kind: object, call: Any, samples: list[Any], refills: Refills | None) -> list[Any]:
    results = []
    for sample in samples:
        if kind is MANY:
            results.extend(_copies(call, [sample]))
            continue
        result = call(sample)
        if kind is FILTER:
            if result:
                results.append(sample)
        elif result is None and kind is MAP:
            raise returned_none()
        else:
            results.append(result if refills is None else refills.keep(result))
    return results


@cython.cfunc
def _copies(call: Any, given: list[Any]) -> list[Any]:
    """The samples that a function makes of the one in ``given``, sharing nothing."""
    results = call(given.pop())
    if type(results) is not list:
        if isinstance(results, (Mapping, str, bytes)):
            kind = type(results).__name__
            raise TypeError(f"it returned one {kind}. Yield the samples, or use Map.")
        return [snapshot(result) for result in results]  # A generator may refill a buffer for each.
    samples: list[Any] = list(results)
    results = None
    at: cython.Py_ssize_t
    for at in range(len(samples)):
        if not is_private(samples, at):
            samples[at] = snapshot(samples[at])
    return samples
