"""The rows of series that lie end to end in one table."""

import numpy as np

from batchkit._core._tensors import Array


def first_rows(lengths: Array) -> Array:
    firsts: Array = np.cumsum(lengths) - lengths
    return firsts


def ranges(firsts: Array, lengths: Array) -> Array:
    """``range(first, first + length)`` for each pair, end to end."""
    rows: Array = np.arange(lengths.sum()) + (firsts - first_rows(lengths)).repeat(lengths)
    return rows
