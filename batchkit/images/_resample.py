"""Resizing a box of a picture: by the kernel where it was compiled, and else by numpy.

The filters are Pillow's ``BILINEAR`` and ``BICUBIC``, which widen as a picture shrinks, so that
they antialias. The sums are of integers, so the result is the same on every processor.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from batchkit._core._kernels import has_kernel
from batchkit._core._tensors import Array

from ._boxes import Box

_BITS = 14  # A weight of 1 is 1 << _BITS.


def resample(pixels: Array, box: Box, out: Array, levels: Array | None, cubic: bool) -> None:
    """Fill ``out`` with ``box`` of ``pixels``. Both are (height, width, channels).

    ``out`` may be a mirrored or transposed view. It is uint8, or with ``levels`` it is float32 and
    gets ``value * levels[0] + levels[1]``. With ``levels``, the pixels may be uint16.
    """
    (_of_bytes if pixels.itemsize == 1 else with_numpy)(pixels, box, out, levels, cubic)


def with_numpy(pixels: Array, box: Box, out: Array, levels: Array | None, cubic: bool) -> None:
    rows = _resized(pixels, box.top, box.height, out.shape[0], cubic)
    result = _resized(rows.swapaxes(0, 1), box.left, box.width, out.shape[1], cubic).swapaxes(0, 1)
    if pixels.itemsize == 2:
        result = result / np.float32(257)  # The levels are for bytes.
    out[...] = result if levels is None else result * levels[0] + levels[1]


def _resized(pixels: Array, start: float, extent: float, count: int, cubic: bool) -> Array:
    firsts, weights = _weights(start, extent, len(pixels), count, cubic)
    sums = np.full((count, *pixels.shape[1:]), 1 << (_BITS - 1), np.int32)
    for tap, weight in enumerate(weights.T):
        sums += pixels[firsts + tap] * weight[:, None, None]
    return (sums >> _BITS).clip(0, np.iinfo(pixels.dtype).max).astype(pixels.dtype)


def _weights(
    start: float, extent: float, size: int, count: int, cubic: bool
) -> tuple[Array, Array]:
    """For each new pixel along an axis, the first old one that it is made from, and the weights."""
    scale = extent / count
    widening = max(scale, 1.0)
    reach = 2 * widening if cubic else widening
    taps = min(math.ceil(2 * reach), size)
    centres = start + (np.arange(count) + 0.5) * scale
    firsts = np.floor(centres - reach + 0.5).astype(np.intp).clip(0, size - taps)
    distances = np.abs(firsts[:, None] + np.arange(taps) + 0.5 - centres[:, None])
    # Rounding the running sum, and not each weight, keeps their total at exactly 1.
    so_far = _filtered(distances, widening, cubic).cumsum(axis=1)
    rounded = np.floor(so_far / so_far[:, -1:] * (1 << _BITS) + 0.5).astype(np.int32)
    return firsts, np.diff(rounded, axis=1, prepend=np.int32(0))


def _filtered(distances: Array, widening: float, cubic: bool) -> Array:
    if not cubic:
        return np.maximum(widening - distances, 0)
    x = distances / widening
    near, far = (1.5 * x - 2.5) * x * x + 1, ((2.5 - 0.5 * x) * x - 4) * x + 2
    return np.where(x < 1, near, np.where(x < 2, far, 0))


_of_bytes: Callable[[Array, Box, Array, Array | None, bool], None]
if has_kernel("images._kernel"):
    from ._kernel import resample as _of_bytes
else:
    _of_bytes = with_numpy
