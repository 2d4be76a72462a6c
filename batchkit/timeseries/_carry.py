"""A real feature keeps its last value through a gap. Before its first it is 0, as padding is."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from batchkit._core._tensors import Array

_STEPS_BACK = 1024


def last_known(known: Array, firsts: Array) -> Array:
    """For each place, the last known one up to it in its series, or else the series' first."""
    places = np.arange(len(known)) * known
    firsts = firsts[firsts < len(known)]
    places[firsts] = firsts
    found: Array = np.maximum.accumulate(places)
    return found


def carry_in_table(table: Array, missing: Array, firsts: Array) -> None:
    table[missing] = 0
    for column in np.flatnonzero(missing.any(axis=0)):
        table[:, column] = table[last_known(~missing[:, column], firsts), column]


def carry_in_windows(out: Array, read: Callable[[Array, int, Array], None]) -> None:
    """Close the gaps in ``out``, which is (windows, steps, features).

    ``read(windows, offset, into)`` reads those windows from ``offset`` steps after their start.
    It gives 0 before a series begins, so the search for a last value always ends.
    """
    heads, offset = out[:, 0], 0
    while len(windows := np.flatnonzero(np.isnan(heads).any(axis=1))):
        offset -= _STEPS_BACK
        earlier = np.empty((len(windows), _STEPS_BACK, out.shape[2]), out.dtype)
        read(windows, offset, earlier)
        heads[windows] = np.where(
            np.isnan(heads[windows]), _carried(earlier)[:, -1], heads[windows]
        )
    out[...] = _carried(out)


def _carried(windows: Array) -> Array:
    steps = np.arange(windows.shape[1])[:, None] * ~np.isnan(windows)
    return np.take_along_axis(windows, np.maximum.accumulate(steps, axis=1), axis=1)
