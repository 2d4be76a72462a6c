"""Cutting windows out of tables: by the kernel where it was compiled, and else by numpy."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from batchkit._core._tensors import Array


class Track(NamedTuple):
    """Step ``t`` of series ``i`` is ``table[firsts[i] + t]``, for ``0 <= t < lengths[i]``."""

    table: Array
    firsts: Array
    lengths: Array


def with_numpy(
    tracks: tuple[tuple[Array, Array, Array], ...],
    items: Array,
    points: Array,
    offset: int,
    out: Array,
) -> None:
    """Fill ``out[w]`` with series ``items[w]`` from step ``points[w] + offset`` on.

    The tracks lie side by side on the last axis. Steps that a track lacks are zero.
    """
    steps = (points + offset)[:, None] + np.arange(out.shape[1])
    column = 0
    for table, firsts, lengths in tracks:
        part = out[:, :, column : column + table.shape[1]]
        if len(table):
            part[...] = table.take(steps + firsts[items, None], axis=0, mode="clip")
        part[(steps < 0) | (steps >= lengths[items, None])] = 0
        column += table.shape[1]


try:
    from ._kernel import cut
except ImportError:
    cut = with_numpy

__all__ = ["Track", "cut", "with_numpy"]
