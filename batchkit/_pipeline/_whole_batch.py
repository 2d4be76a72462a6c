"""``batch_transform``, and the check on whatever user code makes of a whole batch."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from batchkit._collate._collation import Collation
from batchkit._core._batch import Batch, Origin, TupleBatch, Unaligned, with_origin
from batchkit._core._errors import name_rows, user_failure
from batchkit._core._tensors import Array
from batchkit._core._tree import ATOMS, children, is_json_like, map_changing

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
    found: list[Array] = []

    def note(value: Any, path: str) -> None:
        if type(value) is np.ndarray:
            found.append(value)

    for part in tree.values() if type(tree) is dict else [tree]:
        if type(part) is np.ndarray:
            found.append(part)
        elif not is_json_like(part):
            map_changing(note, part)
    return found


def origin_of(batch: Any, rows: Array, block: Block) -> Origin:
    """The rows of a batch that user code has made of ``rows``, as far as they can be known."""
    if block.order is not None:
        rows = rows[block.order]
        # Filler repeats the last row, and so may change places with it.
        if block.real and min(block.order[block.real :], default=len(rows)) < block.real - 1:
            return Unaligned(rows, block.real)
    kind = Unaligned if _has_other_rows(batch, len(rows)) else Origin
    return tuple.__new__(kind, (rows, block.real, None, None))


def _has_other_rows(batch: Any, rows: int) -> bool:
    """Graphs and sequences that lie end to end have lengths of their own, and lack no row."""
    for part in batch.values() if type(batch) is dict else batch if type(batch) is tuple else ():
        if (type(part) is list or (type(part) is np.ndarray and part.ndim)) and len(part) == rows:
            return False
    shapes = [] if rows == 1 else _shapes(batch, rows, True)
    # The rows may be on the second axis, as in a batch that has time first.
    if any(shape[0] == rows for shape in shapes) or all(s[1:2] == (rows,) for s in shapes):
        return False
    agree = len({shape[0] for shape in shapes}) == 1
    return agree or any(len(shape) == 1 and shape[0] < rows for shape in shapes)


def _shapes(tree: Any, rows: int, is_whole: bool) -> list[tuple[int, ...]]:
    """Those of a batch's fields. A list or a tuple has an entry for each row, or else fields."""
    if isinstance(tree, np.ndarray):
        return [tree.shape] if tree.ndim else []
    is_column = type(tree) is list or (type(tree) is tuple and not is_whole)
    if is_column and len(tree) == rows:
        return [(rows,)]
    parts = [part for part in (children(tree) or {}).values() if type(part) not in ATOMS]
    inner = [shape for part in parts for shape in _shapes(part, rows, False)]
    are_fields = inner and all(rows in shape[:2] for shape in inner)
    return [(len(tree),)] if is_column and not are_fields else inner
