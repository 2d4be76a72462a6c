"""The nulls of a Hugging Face dataset, which its formats "numpy" and "torch" turn into NaN."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from batchkit._core._nulls import null_of
from batchkit._core._tensors import as_numpy


def with_nulls(dataset: Any, rows: Sequence[int], samples: list[Any]) -> list[Any]:
    """The samples of these rows, in which each NaN that stands for a null has become one."""
    if dataset.format["type"] not in ("numpy", "torch") or not samples:
        return samples
    for name in samples[0]:
        column = dataset.data.column(name)
        if not column.null_count:
            continue
        mapping = dataset._indices  # What shuffle, select and filter leave; it has no public name.
        for row, sample in zip(map(int, rows), samples):
            if not column[row if mapping is None else mapping.column(0)[row].as_py()].is_valid:
                sample[name] = _as_null(sample[name])
    return samples


def _as_null(value: Any) -> Any:
    if isinstance(value, np.floating):
        return null_of(value.dtype)
    is_on_host = hasattr(value, "new_tensor") and value.device.type == "cpu"
    if not is_on_host or value.ndim or (array := as_numpy(value, "")) is None:
        return value
    if array.dtype.char in "efd":
        value = value.clone()
        value.numpy()[()] = null_of(array.dtype)
    return value
