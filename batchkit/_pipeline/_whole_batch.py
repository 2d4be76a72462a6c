"""``batch_transform``, and the check on whatever user code makes of a whole batch."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from batchkit._collate._collation import Collation
from batchkit._core._batch import Batch, Origin, TupleBatch, with_origin
from batchkit._core._errors import name_rows, user_failure
from batchkit._core._tensors import Array
from batchkit._core._tree import map_leaves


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


def rows_left(batch: Any, rows: int) -> int | None:
    """The number of rows that a batch seems to have, if all its arrays agree on fewer."""
    shapes = [array.shape for array in arrays_in(batch) if array.ndim]
    # The rows may be on the second axis, as in a batch that has time first.
    if not shapes or any(rows in shape[:2] for shape in shapes):
        return None
    length = shapes[0][0]
    return length if length < rows and all(shape[0] == length for shape in shapes) else None
