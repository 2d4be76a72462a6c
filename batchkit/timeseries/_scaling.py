"""Scaling windows and laying out their lags: by the kernel where it was compiled, else by numpy.

``values`` and ``observed`` are (windows, steps, dimensions), and an unobserved value is 0. ``loc``
and ``scale`` are (windows, dimensions).
"""

from __future__ import annotations

import numpy as np

from batchkit._core._kernels import has_kernel
from batchkit._core._tensors import Array

_LANES = 16


def measure_with_numpy(
    values: Array, observed: Array, standard: bool, loc: Array, scale: Array
) -> None:
    """Fill ``loc`` and ``scale``: 0 and the mean size, or the mean and the standard deviation."""
    exact, count = values.astype(np.float64), _sum(observed)
    with np.errstate(all="ignore"):
        if standard:
            # Measured from the first value, a constant past has exactly that value as its mean.
            first = np.take_along_axis(exact, observed.argmax(axis=1)[:, None], axis=1)
            mean = first[:, 0] + _sum((exact - first) * observed) / count
            loc[...] = mean
            scale[...] = np.sqrt(_sum(np.square((exact - mean[:, None]) * observed)) / count)
        else:
            loc[...] = 0
            scale[...] = _sum(np.abs(exact)) / count
    loc[~np.isfinite(loc)] = 0
    scale[~np.isfinite(scale) | (scale == 0)] = 1


def _sum(terms: Array) -> Array:
    """Over the steps, in the kernel's order, so that both round alike."""
    windows, steps, width = terms.shape
    padded = np.zeros((windows, steps + -steps % _LANES, width))
    padded[:, :steps] = terms
    lanes = padded.reshape(windows, padded.shape[1] // _LANES, _LANES, width).cumsum(axis=1)[:, -1]
    total: Array = lanes.cumsum(axis=1)[:, -1]
    return total


def rescale_with_numpy(values: Array, observed: Array, loc: Array, scale: Array) -> None:
    with np.errstate(over="ignore"):
        values -= loc[:, None] * observed
        values /= scale[:, None]


def lag_with_numpy(history: Array, starts: Array, out: Array) -> None:
    """Fill ``out[window, step, k]`` with ``history[window, starts[k] + step]``."""
    out[...] = history[:, np.arange(out.shape[1])[:, None] + starts]


if has_kernel("timeseries._kernel"):
    from ._kernel import lag, measure, rescale
else:
    lag, measure, rescale = lag_with_numpy, measure_with_numpy, rescale_with_numpy

__all__ = ["lag", "measure", "rescale"]
