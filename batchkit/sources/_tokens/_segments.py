"""The numbers and positions of the segments of packed rows, by the kernel or else by numpy."""

from __future__ import annotations

import itertools

import numpy as np

from batchkit._core._kernels import has_kernel
from batchkit._core._tensors import Array


def with_numpy(edges: Array, sizes: Array, numbers: Array | None, positions: Array | None) -> None:
    """Row ``i`` has segments of ``sizes[edges[i]:edges[i + 1]]``, and then zeros."""
    for row, (first, stop) in enumerate(itertools.pairwise(edges.tolist())):
        own = sizes[first:stop]
        ends = np.cumsum(own)
        used = int(own.sum())
        if numbers is not None:
            numbers[row, :used] = np.repeat(np.arange(1, len(own) + 1), own)
            numbers[row, used:] = 0
        if positions is not None:
            positions[row, :used] = np.arange(used) - np.repeat(ends - own, own)
            positions[row, used:] = 0


if has_kernel("sources._tokens._kernel"):
    from ._kernel import number_segments
else:
    number_segments = with_numpy

__all__ = ["number_segments"]
