"""Chosen rows of several sources, read from the one reader that joins those sources."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence

import numpy as np

from batchkit._collate._columns import Columns, Empty, Taken
from batchkit._collate._rules import Rules
from batchkit._core._tensors import Array

from ._parts import locate
from ._reader import Reader


def renumbered(whole: Reader, lengths: Sequence[int], chosen: Sequence[range | Array]) -> Reader:
    """``whole`` has parts of these ``lengths`` end to end. This has the ``chosen`` rows of each."""
    if all(type(rows) is range and rows == range(n) for n, rows in zip(lengths, chosen)):
        return whole
    return _Renumbered(whole, lengths, chosen)


def _starts(lengths: Iterable[int]) -> Array:
    return np.fromiter(itertools.accumulate(lengths, initial=0), np.int64)


class _Renumbered(Reader):
    """It makes no array of all row numbers, which every worker would hold for itself."""

    def __init__(
        self, whole: Reader, lengths: Sequence[int], chosen: Sequence[range | Array]
    ) -> None:
        self._whole, self._chosen, self._starts = whole, list(chosen), _starts(map(len, chosen))
        self._is_listed = np.array([type(rows) is not range for rows in chosen])
        ranges = [rows if type(rows) is range else range(0) for rows in chosen]
        self._firsts = _starts(lengths)[:-1] + [rows.start if rows else 0 for rows in ranges]
        self._steps = np.array([rows.step for rows in ranges], np.int64)

    def is_outdated(self) -> bool:
        return self._whole.is_outdated()

    def _in_whole(self, rows: Array) -> Array:
        which, places = locate(self._starts, rows)
        if len(at := self._is_listed[which].nonzero()[0]):
            places[at] = Taken(self._chosen, which[at], places[at]).stacked(np.empty)
        numbers: Array = self._firsts[which] + self._steps[which] * places
        return numbers

    def rows(self, rows: Array) -> list[object]:
        return self._whole.rows(self._in_whole(rows))

    def columns(self, rows: Array, empty: Empty, rules: Rules | None) -> Columns:
        return self._whole.columns(self._in_whole(rows), empty, rules)
