"""``batchify`` and ``convert``."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from batchkit._collate._rules import Fields
from batchkit._core._dtypes import is_numeric, native
from batchkit._core._tensors import as_numpy, owner
from batchkit._core._tree import map_leaves
from batchkit._memory._arena import HEAP

from ._across import copy_on_device
from ._batcher import Batcher
from ._choice import resolve


def batchify(
    samples: Iterable[Any],
    backend: str | Batcher | None = None,
    *,
    fields: Fields | None = None,
    device: Any = None,
) -> Any:
    """Collate samples into one batch of ``backend``'s tensors.

    ``fields`` maps paths to [rules](collation.md#rules). The batch's ``indices`` are the samples'
    positions.
    """
    return resolve(backend, device)(samples, fields)


def convert(tree: Any, backend: str | Batcher | None = None, *, device: Any = None) -> Any:
    """``tree`` with every array or tensor, of any framework, as one of ``backend``.

    numpy and torch share memory where they can. Gradients do not follow. A torch tensor goes to JAX
    on the same GPU without leaving it; all others that change frameworks pass through the host.

    Mappings other than a batch become dicts. Sparse and ragged tensors, and arrays with anything
    masked, have no plain numpy form and are refused. MXNet's sparse arrays are made dense.
    """
    batcher = resolve(backend, device)

    def whole(value: Any) -> bool:
        placed = batcher.device is not None and not isinstance(value, Mapping)
        return placed and batcher._moves_whole(value)

    def leaf(value: Any, path: str) -> Any:
        framework = owner(value)
        if framework is None:
            if not whole(value):
                return value
            on_host = convert(value, batcher._on(None))
            return batcher._move(on_host, device=batcher.device)
        if batcher._has_made(value):
            return value if batcher.device is None else batcher._move(value, device=batcher.device)
        if (copied := copy_on_device(value, batcher)) is not None:
            return copied
        array = as_numpy(value, path)
        assert array is not None
        # A tensor that is meant never to change must not share memory with one that can.
        frozen = batcher._immutable or getattr(framework, "_immutable", False)
        if (frozen and is_numeric(array.dtype)) or not array.flags.writeable:
            array = HEAP.copy(array, native(array.dtype))
        return batcher._wrap_leaf(array, path)

    return map_leaves(leaf, tree, "", whole)
