"""The rows of runs that lie end to end in one table."""

import numpy as np

from ._tensors import Array


def first_rows(lengths: Array) -> Array:
    firsts: Array = np.cumsum(lengths) - lengths
    return firsts


def edges_of(lengths: Array) -> Array:
    """The first row of each, and then the end of the last."""
    return np.append(0, np.cumsum(lengths, dtype=np.int64))


def ranges(firsts: Array | int, lengths: Array) -> Array:
    """``range(first, first + length)`` for each pair, end to end."""
    rows: Array = np.arange(lengths.sum()) + (firsts - first_rows(lengths)).repeat(lengths)
    return rows
