"""The loops over rows. ``_row_kernel.pyx`` compiles this very file, and its types make it quick.

Each takes the ``RowContext`` that calls it.
"""

from collections.abc import Callable, Iterator, Sequence
from time import perf_counter
from typing import TYPE_CHECKING, Any

from batchkit._collate import _compiled
from batchkit._collate._guard import Loan, Refills
from batchkit._collate._snapshot import shares_memory, snapshot
from batchkit.transforms._chain import FILTER, MANY, MAP, Op, returned_none

if TYPE_CHECKING:
    import cython

# Samples, and for each the number of its row among those that are being made.
Samples = tuple[list[Any], Sequence[int]]

_END = object()
_WARMED_ROWS = 32
_TOO_DEEP = "the sample contains itself, or is nested too deeply to be copied for the transform."


def read_each(context: Any, source: Any, first: Any, stop: Any, refills: Refills | None) -> Samples:
    """``source[row]`` for the rows from ``first`` to ``stop``, without those that fail."""
    samples = []
    ats = []
    rows = context.rows
    copies: cython.bint = refills is not None and refills.copies
    for at in range(first, stop):
        context.at = at
        try:
            sample = source[rows[at]]
            if copies and refills is not None:
                sample, copies = refills.keep(sample), refills.copies
            samples.append(sample)
        except Exception as error:
            if context.fail(error, "reading"):
                break
        else:
            ats.append(at)
    if refills is not None:
        # Shuffled rows lie all over the memory, and the check would wait for each in turn.
        _compiled.kernel.warm(samples, 0, len(samples))
    if refills is not None and (copies or shares_memory(samples)):
        refills.check(samples, ats, rows)
    return samples, ats


def transform_each(
    context: Any, given: Samples, ops: list[Op], first: Any, guard: Any, last: Any
) -> Samples:
    """Put each row's samples through ``ops``, of which the first has the number ``first``.

    With ``guard``, they get copies. With ``last``, no op follows them, and so a row's generator
    can go with the row.
    """
    if not guard:
        return _transform_each(context, given, ops, first, None, last)
    loan = Loan(context.guard)
    try:
        return _transform_each(context, given, ops, first, loan, last)
    finally:
        loan.end()


def _transform_each(
    context: Any, given: Samples, ops: list[Op], first: Any, loan: Loan | None, last: Any
) -> Samples:
    samples: list[Any] = given[0]
    ats: list[int] = list(given[1])
    pairs = [op._call() for op in ops]
    kinds, calls = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
    seconds: list[float] = context.seconds
    generators: dict[int, Any] = context.generators if last else {}
    timed: cython.bint = len(seconds) > 1
    guarded: cython.bint = loan is not None
    up_to, lend = (None, None) if loan is None else (loan.up_to, loan.lend)
    refills: Refills = context.guard.results
    watched: cython.bint = MAP in kinds  # Of all ops, only the user's own may refill a buffer.
    copies: cython.bint = watched and refills.copies
    made: list[Any] = []
    made_ats: list[int] = []
    filtering, many, mapping = FILTER, MANY, MAP
    emptied: cython.Py_ssize_t = -1
    reseeds: cython.Py_ssize_t = context.reseeds
    start: cython.Py_ssize_t = 0
    number: cython.Py_ssize_t = 0
    kept: cython.Py_ssize_t = 0
    warmed: cython.Py_ssize_t = 0
    row: cython.Py_ssize_t
    while start < len(samples):
        if guarded and start >= warmed:
            _compiled.kernel.warm(samples, start, _WARMED_ROWS)
            warmed = start + _WARMED_ROWS
        at = ats[start]
        row = at
        if row >= reseeds:
            reseeds = context.reseed(at)
        context.at = at
        sample = samples[start]
        several: Any = None  # The row's samples, once it has other than one.
        start += 1
        while start < len(ats) and ats[start] == at:
            several = several or [sample]
            several.append(samples[start])
            start += 1
        number = 0
        try:
            if guarded:
                try:
                    sample = snapshot(sample, up_to, lend)
                except RecursionError:
                    raise ValueError(_TOO_DEEP) from None
            before = perf_counter() if timed else 0.0
            while number < len(calls):
                kind, call = kinds[number], calls[number]
                if several is not None or kind is many:
                    several = _apply(kind, call, several or [sample], refills if copies else None)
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
                    emptied = max(emptied, number)
                    break
                number += 1
            if copies and kept:
                sample = refills.keep(sample) if several is None else None
                copies = refills.copies
        except Exception as error:
            if loan is not None:
                loan.failed()
            if context.fail(error, f"the transform {ops[number]!r} on"):
                break
            kept = 0
        if generators:
            generators.pop(at, None)
        if kept and several is None:
            made.append(sample)
            made_ats.append(at)
        elif kept:
            made += several
            made_ats += [at] * kept
    if emptied >= 0:
        context.emptied = max(context.emptied, first + emptied)
    if watched and (copies or shares_memory(made)):
        refills.check(made, made_ats, context.rows)
    return made, made_ats


def _apply(kind: object, call: Any, samples: list[Any], refills: Refills | None) -> list[Any]:
    results = []
    for sample in samples:
        result = call(sample)
        if kind is FILTER:
            if result:
                results.append(sample)
        elif kind is MANY:
            results.extend(result)
        elif result is None and kind is MAP:
            raise returned_none()
        else:
            results.append(result if refills is None else refills.keep(result))
    return results


def copying_into(samples: list[Any]) -> Callable[[Any], None]:
    """An ``add`` for ``pull`` that keeps a copy of each sample."""

    def add(sample: Any) -> None:
        samples.append(snapshot(sample))

    return add


def pull(
    context: Any,
    iterator: Iterator[Any],
    span: range,
    wanted: range,
    add: Callable[[Any], object],
    note: Callable[[int, Any], object],
) -> bool:
    """Read a stream's rows at the positions ``span``, and ``add`` those that are ``wanted``.

    The rows at 0 and at the powers of two go to ``note``. ``context.at`` is left at the first row
    that was not read. The result says whether the stream has ended.
    """
    position: cython.longlong = span.start
    stop: cython.longlong = span.stop
    due: cython.longlong = wanted.start if wanted else -1
    stride: cython.longlong = wanted.step
    noted: cython.longlong = 1 << (span.start - 1).bit_length() if position else 0
    end = _END
    while position < stop:
        context.at = position
        sample = next(iterator, end)
        if sample is end:
            return True
        if position == noted:
            note(position, sample)
            noted = 2 * noted or 1
        if position == due:
            add(sample)
            due += stride
        position += 1
    context.at = position
    return False
