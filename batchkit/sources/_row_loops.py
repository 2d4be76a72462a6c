"""The loops over rows. ``_row_kernel.pyx`` compiles this very file."""

import typing as _typing
from time import perf_counter

from batchkit._collate._snapshot import GUARDED_BYTES, snapshot
from batchkit.transforms._chain import FILTER, MANY, MAP, returned_none

if _typing.TYPE_CHECKING:
    from batchkit.transforms._chain import Op

    from ._making import Making

_END = object()


def read_each(making: "Making", source: _typing.Any, first: int, stop: int) -> "Samples":
    """``source[row]`` for the rows from ``first`` to ``stop``, without those that fail."""
    samples = []
    ats = []
    rows = making.rows
    for at in range(first, stop):
        making.at = at
        try:
            samples.append(source[rows[at]])
        except Exception as error:
            if making.fail(error, "reading"):
                break
        else:
            ats.append(at)
    return samples, ats


def transform_each(
    making: "Making", given: "Samples", ops: "list[Op]", first: int, guard: bool
) -> "Samples":
    """Put each row's samples through ``ops``, of which the first has the number ``first``."""
    samples = list(given[0])
    ats = list(given[1])
    calls = [op._call() for op in ops]
    seconds = making.seconds
    timed = len(seconds) > 1
    made = []
    made_ats = []
    count = len(samples)
    start = 0
    while start < count:
        at = ats[start]
        stop = start + 1
        while stop < count and ats[stop] == at:
            stop += 1
        results = samples[start:stop]
        start = stop
        making.at = at
        number = first
        try:
            if guard:
                results = [_guarded(results[0])]
            before = perf_counter() if timed else 0.0
            for kind, call in calls:
                results = _apply(kind, call, results)
                if timed:
                    now = perf_counter()
                    seconds[number] += now - before
                    before = now
                if not results:
                    making.emptied = max(making.emptied, number)
                    break
                number += 1
        except Exception as error:
            if making.fail(error, f"the transform {ops[number - first]!r} on"):
                break
        else:
            for result in results:
                made.append(result)
                made_ats.append(at)
    return made, made_ats


def _guarded(sample: object) -> object:
    try:
        return snapshot(sample, GUARDED_BYTES)
    except RecursionError:
        raise ValueError(
            "the sample contains itself, or is nested too deeply to be copied for the transform."
        ) from None


def _apply(kind: object, call: _typing.Any, samples: "list[_typing.Any]") -> "list[_typing.Any]":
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
            results.append(result)
    return results


def pull(
    making: "Making",
    iterator: "_typing.Iterator[_typing.Any]",
    span: range,
    wanted: range,
    add: _typing.Any,
    note: _typing.Any,
) -> bool:
    """Read a stream's rows at the positions ``span``, and ``add`` those that are ``wanted``.

    The rows at 0 and at the powers of two go to ``note``. ``making.at`` is left at the first row
    that was not read. The result says whether the stream has ended.
    """
    position = span.start
    stop = span.stop
    due = wanted.start if wanted else -1
    stride = wanted.step
    noted = 1 << (position - 1).bit_length() if position else 0
    while position < stop:
        making.at = position
        sample = next(iterator, _END)
        if sample is _END:
            return True
        if position == noted:
            note(position, sample)
            noted = 2 * noted or 1
        if position == due:
            add(sample)
            due += stride
        position += 1
    making.at = position
    return False


# Samples, and for each the number of its row among those that are being made.
Samples = tuple[list[_typing.Any], list[int]]
