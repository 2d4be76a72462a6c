"""What counts as a document's token ids."""

from __future__ import annotations

import array
from collections.abc import Mapping
from typing import Any

import numpy as np

from batchkit._core._errors import SourceError, name_type
from batchkit._core._tensors import Array, as_numpy

# The dtypes that the gather reads. Their numbers are in the kernel and in Cached's stored index.
KINDS = ("|u1", "|i1", "<u2", "<i2", "<u4", "<i4", "<i8")
_LARGEST = np.iinfo(np.int64).max


def token_ids(value: Any, what: str) -> Array:
    """``value`` as integers on one axis that int64 holds, or an error that names ``what``."""
    ids = as_numpy(value, "")
    if ids is None and isinstance(value, (list, tuple, range, array.array)):
        try:
            ids = np.asarray(value)
        except ValueError:  # Lists of several lengths.
            ids = None
    if ids is not None and ids.shape == (0,):
        return np.empty(0, np.int64)
    if ids is not None and ids.ndim == 1 and ids.dtype.kind in "iu":
        if ids.dtype.kind == "i" or ids.itemsize < 8:
            return ids
        if int(ids.max()) <= _LARGEST:
            return ids.astype(np.int64)
    advice = (
        "Give only the field that holds them, such as row['input_ids']."
        if isinstance(value, Mapping)
        else "Tokenise the text first, and give each document as one list or array of integers."
    )
    raise SourceError(
        f"{what} is the {name_type(type(value))} {value!r:.60}, where token ids are needed.\n"
        + advice
    )
