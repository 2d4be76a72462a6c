"""From a step's numpy arrays to the batch that the user gets."""

from __future__ import annotations

from typing import Any

import numpy as np

from batchkit._core._batch import Origin, with_origin
from batchkit._core._errors import CollateError, name_type
from batchkit._memory._arena import HEAP
from batchkit._workers._job import filled
from batchkit.backends._batcher import Batcher

from ._ahead import made_for
from ._feed import Delivery
from ._settings import Settings


def finish(
    delivery: Delivery, settings: Settings, batcher: Batcher, epoch: int, step: int
) -> tuple[Origin, Any]:
    assert delivery.make is not None
    tree, rows = made_for(delivery.make, batcher), delivery.rows
    if settings.pad_last and len(rows) < settings.batch_size:
        rows = np.array(filled(rows.tolist(), settings.batch_size), np.int64)
    origin = Origin(rows, delivery.real, epoch, step)
    if settings.index_field is not None:
        tree = _with_index(tree, settings.index_field, origin)
    return origin, with_origin(batcher._wrap(tree), origin)


def _with_index(tree: Any, name: str, origin: Origin) -> Any:
    index = HEAP.copy(origin.indices)
    index[origin.real :] = -1
    if not isinstance(tree, dict):
        if isinstance(tree, tuple) and not hasattr(tree, "_fields"):
            return (*tree, index)
        raise CollateError(
            f"index_field needs samples that are mappings or plain tuples, and the batch is a "
            f"{name_type(type(tree))}.\nUse loader.indexed(), which works for any sample."
        )
    if name in tree:
        raise CollateError(
            f"index_field is {name!r}, but the samples have that field.\nChoose another name."
        )
    return {**tree, name: index}
