"""The recurrence in numpy, for where the kernel was not compiled. They agree to the last bit."""

from __future__ import annotations

import numpy as np

from batchkit._core._tensors import Array


def forward(
    f: Array, x: Array, h0: Array, lengths: Array, reverse: bool, h: Array, start: int, stop: int
) -> None:
    """Fill the examples from ``start`` to ``stop`` of ``h``."""
    rows = slice(start, stop)
    state = h0[rows]
    with np.errstate(all="ignore"):  # Padding may hold anything.
        for t in range(len(f))[:: -1 if reverse else 1]:
            mixed = f[t, rows] * x[t, rows] + (1 - f[t, rows]) * state
            h[t, rows] = state = np.where(t < lengths[rows, None], mixed, state)


def backward(
    f: Array,
    x: Array,
    h0: Array,
    lengths: Array,
    reverse: bool,
    h: Array,
    dh: Array,
    df: Array,
    dx: Array,
    dh0: Array,
    start: int,
    stop: int,
) -> None:
    """Fill the examples from ``start`` to ``stop`` of ``df``, ``dx`` and ``dh0``."""
    rows = slice(start, stop)
    carry = np.zeros_like(h0[rows])
    with np.errstate(all="ignore"):
        for t in range(len(f))[:: 1 if reverse else -1]:
            earlier = t + 1 if reverse else t - 1
            before = h[earlier, rows] if 0 <= earlier < len(f) else h0[rows]
            live, total = t < lengths[rows, None], carry + dh[t, rows]
            df[t, rows] = np.where(live, total * (x[t, rows] - before), 0)
            dx[t, rows] = np.where(live, total * f[t, rows], 0)
            carry = np.where(live, total * (1 - f[t, rows]), total)
    dh0[rows] = carry
