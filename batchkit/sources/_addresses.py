"""Gathering rows from many separate arrays in one numpy operation."""

from __future__ import annotations

from types import SimpleNamespace

import numpy as np

from batchkit._core._tensors import Array

# Wider rows could overflow the size of the window, and take longer to copy than to loop over.
WIDEST_ROW = 1 << 14


def gather(addresses: Array, like: Array) -> Array:
    """A copy of the rows at ``addresses``, each with the dtype and shape of a row of ``like``.

    The caller keeps the arrays that hold them alive. There must be at least one address.
    """
    low = int(addresses.min())
    # One item starts at every byte. Most of them are not mapped, so the window must only ever be
    # indexed: ``take`` would copy all of it first.
    window = {
        "version": 3,
        "data": (low, True),
        "shape": (int(addresses.max()) - low + 1,),
        "strides": (1,),
        "typestr": f"|V{like[:1].nbytes}",
    }
    rows: Array = np.asarray(SimpleNamespace(__array_interface__=window))[addresses - low]
    return rows.view(like.dtype).reshape(len(addresses), *like.shape[1:])
