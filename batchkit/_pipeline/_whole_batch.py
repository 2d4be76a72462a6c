"""``batch_transform``, and the check on whatever user code makes of a whole batch."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from batchkit._collate._collation import Collation
from batchkit._core._batch import Batch, Origin, TupleBatch, Unaligned, with_origin
from batchkit._core._errors import name_rows, user_failure
from batchkit._core._tensors import Array
from batchkit._core._tree import ATOMS, children, map_leaves

from ._block import Block


def transformed(
    function: Callable[[Any], Any], batch: Any, origin: Origin, collation: Collation
) -> Any:
    """``function(batch)``. The batch's own arrays stay where they are, and others are copied."""
    own = arrays_in(batch)
    try:
        made = function(with_origin(batch, origin))
        if made is None:
            raise TypeError("it returned None. Return the batch.")
    except Exception as error:
        rows = name_rows(origin.indices.tolist())
        raise user_failure(f"batch_transform failed on {rows}", error) from error
    if isinstance(made, (Batch, TupleBatch)):  # The loader gives it its rows, epoch and step.
        made = dict(made) if isinstance(made, dict) else tuple(made)
    collation.own(own)
    return collation.adopt(made, "")


def arrays_in(tree: Any) -> list[Array]:
    found: list[Any] = []
    map_leaves(lambda value, path: found.append(value), tree)
    return [value for value in found if type(value) is np.ndarray]


def origin_of(batch: Any, rows: Array, block: Block) -> Origin:
    """The rows of a batch that user code has made of ``rows``, as far as they can be known."""
    if block.order is not None:
        rows = rows[block.order]
        # Filler repeats the last row, and so may change places with it.
        if block.real and min(block.order[block.real :], default=len(rows)) < block.real - 1:
            return Unaligned(rows, block.real)
    first, second = _lengths(batch, len(rows))
    # The rows may be on the second axis, as in a batch that has time first.
    is_aligned = len(rows) in first or second <= {len(rows)}
    return (Origin if is_aligned else Unaligned)(rows, block.real)


def _lengths(tree: Any, rows: int) -> tuple[set[int], set[int]]:
    """The lengths of a batch's fields on their first and second axes, where -1 is none."""
    if isinstance(tree, np.ndarray):
        shape = (*tree.shape, -1)
        return ({shape[0]}, {shape[1]}) if tree.ndim else (set(), set())
    first, second = ({len(tree)}, {-1}) if isinstance(tree, list) else (set(), set())
    if isinstance(tree, list) and tree and all(isinstance(x, np.ndarray) for x in tree):
        second = set()  # It may be a list of fields.
    for part in (children(tree) or {}).values():
        if rows in first:
            break
        if type(part) not in ATOMS:
            more = _lengths(part, rows)
            first, second = first | more[0], second | more[1]
    return first, second
