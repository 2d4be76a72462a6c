"""What users pass as ids, indices or weights, on the host."""

from __future__ import annotations

from typing import Any

import numpy as np

from batchkit._core._tensors import Array, as_numpy


def on_host(value: Any, name: str) -> Array:
    """Any framework's tensor, or lists of numbers or of tensors, as a numpy array."""
    array = as_numpy(value, name)
    if array is not None:
        return array
    if not isinstance(value, (list, tuple)) or {int, float, bool}.issuperset(map(type, value)):
        return np.asarray(value)
    parts = [on_host(part, name) for part in value]
    if len({part.shape for part in parts}) > 1:
        raise ValueError(f"the rows of {name} differ in length.\nPad them to one shape.")
    return np.stack(parts)
