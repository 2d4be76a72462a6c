"""Positions that restart at each row and each document, by the kernel or else by numpy."""

from __future__ import annotations

import bisect
import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from batchkit._core._kernels import has_kernel
from batchkit._core._tensors import Array


class Bounds(NamedTuple):
    """Where documents start in a file, in rising order: ``offsets[picks] // unit`` tokens in.

    Both arrays are int64 and need not be aligned, so that an index of any size is searched where it
    lies. Without ``picks`` all offsets count, and a pick beyond them stands for the file's end.
    """

    offsets: Array
    picks: Array | None = None
    unit: int = 1


def by_bounds_with_numpy(
    firsts: Array, bounds: Callable[[int], Bounds], rows: Array, out: Array
) -> None:
    """Fill ``out[i]`` for row ``rows[i]``. File ``n`` starts a document at token ``firsts[n]``."""
    length = out.shape[1]
    bounds_of = functools.cache(lambda number: bounds(number))
    starts = np.zeros(out.shape, bool)
    for at, start in enumerate((rows * length).tolist()):
        done = 0
        while done < length:
            number = int(firsts.searchsorted(start + done, "right")) - 1
            first, end = firsts[number : number + 2].tolist()
            stop = min(start + length, end)
            inside = _between(bounds_of(number), start + done - first, stop - first)
            starts[at, [done, *(first + bound - start for bound in inside)]] = True
            done = stop - start
    _count_from(starts, out)


def _between(bounds: Bounds, start: int, stop: int) -> list[int]:
    offsets, picks, unit = bounds

    def bound(number: int) -> int:
        pick = number if picks is None else picks.item(number)
        return int(offsets.item(pick)) // unit if 0 <= pick < len(offsets) else stop

    numbers = range(len(offsets if picks is None else picks))
    found = [start]
    for number in numbers[bisect.bisect_right(numbers, start, key=bound) :]:
        if (place := bound(number)) >= stop:
            break
        if place < found[-1]:
            raise IndexError("the documents' bounds are out of order")
        found.append(place)
    return found[1:]


def by_eos_with_numpy(inputs: Array, eos: int, out: Array) -> None:
    """A document ends with each ``eos``."""
    starts = np.zeros(out.shape, bool)
    np.equal(inputs[:, :-1], eos, out=starts[:, 1:])
    _count_from(starts, out)


def _count_from(starts: Array, out: Array) -> None:
    columns = np.arange(out.shape[1])
    np.multiply(starts, columns, out=out)
    np.maximum.accumulate(out, axis=1, out=out)
    np.subtract(columns, out, out=out)


if has_kernel("sources._tokens._kernel"):
    from ._kernel import by_bounds, by_eos
else:
    by_bounds, by_eos = by_bounds_with_numpy, by_eos_with_numpy

__all__ = ["Bounds", "by_bounds", "by_eos"]
