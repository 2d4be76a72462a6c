"""Transforms that can change the number of samples."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ._chain import FILTER, MANY, FunctionOp


class Filter(FunctionOp):
    """Keep the samples for which ``function(sample)`` is true.

    >>> import batchkit as bk
    >>> odd = bk.transforms.Filter(lambda number: number % 2)
    >>> [batch.tolist() for batch in bk.Loader(range(6), 2, transform=odd)]
    [[1, 3], [5]]
    """

    _one_to_one = False

    def _call(self) -> tuple[str, Callable[[Any], Any]]:
        return FILTER, self.function


class FlatMap(FunctionOp):
    """Replace each sample by all that ``function(sample)`` yields, or returns in a list.

    >>> import batchkit as bk
    >>> words = bk.transforms.FlatMap(str.split)
    >>> list(bk.Loader(["to be", "or"], 3, transform=words))
    [['to', 'be', 'or']]
    """

    _one_to_one = False

    def _call(self) -> tuple[str, Callable[[Any], Any]]:
        return MANY, self.function
