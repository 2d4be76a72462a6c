"""Resizing a box of a picture: by the kernel where it was compiled, and else by numpy.

The filter is the triangle of Pillow's ``BILINEAR``, which widens as a picture shrinks, so that it
antialiases. The sums are of integers, so the result is the same on every processor.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from batchkit._core._kernels import has_kernel
from batchkit._core._tensors import Array

from ._boxes import Box

_BITS = 14  # A weight of 1 is 1 << _BITS.


def with_numpy(pixels: Array, box: Box, out: Array, levels: Array | None) -> None:
    """Fill ``out`` with ``box`` of ``pixels``. Both are (height, width, channels).

    ``out`` may be a mirrored or transposed view. It is uint8, or with ``levels`` it is float32 and
    gets ``value * levels[0] + levels[1]``.
    """
    rows = _resized(pixels, box.top, box.height, out.shape[0])
    result = _resized(rows.swapaxes(0, 1), box.left, box.width, out.shape[1]).swapaxes(0, 1)
    out[...] = result if levels is None else result * levels[0] + levels[1]


def _resized(pixels: Array, start: float, extent: float, count: int) -> Array:
    firsts, weights = _weights(start, extent, len(pixels), count)
    sums = np.full((count, *pixels.shape[1:]), 1 << (_BITS - 1), np.int32)
    for tap, weight in enumerate(weights.T):
        sums += pixels[firsts + tap] * weight[:, None, None]
    return (sums >> _BITS).astype(np.uint8)


def _weights(start: float, extent: float, size: int, count: int) -> tuple[Array, Array]:
    """For each new pixel along an axis, the first old one that it is made from, and the weights."""
    scale = extent / count
    reach = max(scale, 1.0)
    taps = min(math.ceil(2 * reach), size)
    centres = start + (np.arange(count) + 0.5) * scale
    firsts = np.floor(centres - reach + 0.5).astype(np.intp).clip(0, size - taps)
    distances = np.abs(firsts[:, None] + np.arange(taps) + 0.5 - centres[:, None])
    # Rounding the running sum, and not each weight, keeps their total at exactly 1.
    so_far = np.maximum(reach - distances, 0).cumsum(axis=1)
    rounded = (so_far / so_far[:, -1:] * (1 << _BITS) + 0.5).astype(np.int32)
    return firsts, np.diff(rounded, axis=1, prepend=np.int32(0))


resample: Callable[[Array, Box, Array, Array | None], None]
if has_kernel("images._kernel"):
    from ._kernel import resample
else:
    resample = with_numpy

__all__ = ["resample", "with_numpy"]
