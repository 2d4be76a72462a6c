"""Telling sparse series from a mistyped time and from a frequency that is too fine.

The times alone cannot prove either, so these rules refuse only what sparse data hardly ever looks
like, and ``max_gap`` replaces them all.
"""

from __future__ import annotations

import numpy as np

from batchkit._core._errors import SourceError
from batchkit._core._tensors import Array

from ._timeline import Timeline

# Beyond both of these limits, the steps that fill the gaps could exhaust memory.
_MANY_STEPS, _STEPS_FOR_A_ROW = 10_000_000, 1000
_LONG_GAP = 50
_MOST_OF_A_YEAR = np.timedelta64(300, "D")


def check_gaps(line: Timeline, max_gap: int | None, is_filled: bool) -> None:
    """``is_filled``: the user has said what the target is between the rows."""
    runs, gaps, rows = line.runs, line.runs.gaps(line.ticks), len(line.runs.codes)
    total = line.lengths.sum(dtype=np.float64)
    growth = f"so that {rows:,} rows become {total:,.0f} steps of {str(line.freq)!r}"
    is_huge = total > max(_MANY_STEPS, _STEPS_FOR_A_ROW * rows)
    if is_huge and runs.by_row(gaps, 1).clip(1).sum(dtype=np.float64) < total / 2:
        raise SourceError(f"end is far beyond most rows, {growth}.\nCheck end and freq.")
    longest = int(gaps.max(initial=-1))
    allow = f"If the gaps are real, pass max_gap={longest}."
    jump = f"jumps from {{last}} to {{time}}, {growth}.\nCorrect or drop the wrong time. {allow}"
    if max_gap is not None:
        line.refuse(gaps > max_gap, jump)
    elif longest > 1:
        is_coarser = not (gaps == 1).any() and _is_coarser(gaps.repeat(runs.weights * (gaps > 0)))
        if is_coarser and not is_filled:
            line.refuse(
                gaps > 0,
                f"has {{time}} after {{last}}, and no series has rows one step apart, {growth}.\n"
                f"Pass the frequency of the rows as freq, or leave freq out. {allow}",
            )
        if longest > _LONG_GAP:
            step = gaps[gaps > 0].min() if is_coarser else 1
            if is_huge:
                line.refuse(gaps == longest, jump)
            line.refuse_rows(_strays(line, runs.by_row(gaps // step, -1)), jump)


def _is_coarser(gaps: Array) -> bool:
    """Whether the rows keep to a longer step, more often than a few of them might by chance."""
    step, usual = int(np.gcd.reduce(gaps)), np.median(gaps)
    if np.mean(np.abs(gaps - usual) <= usual / 8) >= 0.75:  # Months differ in length.
        step = int(gaps.min())
    return bool(step ** min(len(gaps) - 1, 6) >= 48)


def _strays(line: Timeline, gaps: Array) -> Array:
    """The rows after gaps that cut a few rows off from the rest, or that dwarf all the data."""
    runs, at = line.runs, np.flatnonzero(gaps > _LONG_GAP)
    items, long = runs.heads.searchsorted(at, "right") - 1, gaps[at]
    rows, before = runs.rows[items], at - runs.heads[items]
    cut_off = np.minimum(before, rows - before)
    data = np.add.reduceat(gaps.clip(0, _LONG_GAP), runs.heads).max() + _LONG_GAP
    strays = np.zeros(len(gaps), bool)
    strays[at] = (long > 20 * data) | ((long > data) & (10 * cut_off <= rows))
    if line.clock is not None:
        # In years of dense data, a wrong year makes a shorter gap, at an end of the whole frame.
        for gap in at[(cut_off == 1) & (rows > _LONG_GAP)]:
            strays[gap] |= _is_alone(line, gaps, int(gap))
    return np.flatnonzero(strays)


def _is_alone(line: Timeline, gaps: Array, gap: int) -> bool:
    clock, codes = line.clock.to_numpy(), line.runs.codes
    if clock[codes[gap]] - clock[codes[gap - 1]] < _MOST_OF_A_YEAR:
        return False
    clock = clock[codes]
    row = gap - 1 if gaps[gap - 1] < 0 else gap
    is_dense = np.count_nonzero(_LONG_GAP * gaps > gaps[gap]) == 1
    return bool(is_dense and np.count_nonzero(abs(clock - clock[row]) < _MOST_OF_A_YEAR) == 1)
