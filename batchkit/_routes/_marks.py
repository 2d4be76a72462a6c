"""Positions on the routes whose batches are cut out of blocks.

A position is counted in the entries of a span, so it does not depend on how many spans came in one
block.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from batchkit._core._tensors import Array
from batchkit._random._permutation import Permutation

from ._route import Route


class Mark(NamedTuple):
    """A position in one cycle.

    ``start`` is where a span starts in the order. Shuffle window number ``window`` begins
    ``offset`` entries into that span, and ``taken`` of its entries have been used. Without shuffle
    windows, ``taken`` counts the entries of the span.
    """

    cycle: int
    start: int = 0
    offset: int = 0
    window: int = 0
    taken: int = 0


class Spans(NamedTuple):
    """The note of a block that is to be cut. It may hold several spans, or a part of one."""

    starts: Sequence[int]  # Where each starts in the order.
    firsts: Sequence[int]  # The number of its first entry; below 0 if it began earlier.


def cycles_from(mark: Mark, route: Route) -> Iterator[Mark]:
    """Where each pass over the source starts."""
    yield mark
    if route.per_epoch is not None:
        yield from map(Mark, itertools.count(mark.cycle + 1))


def window_order(count: int, *key: int) -> Array:
    """How every route shuffles a window. Saved states depend on each route's key."""
    return Permutation(count, *key, "window")(np.arange(count))
