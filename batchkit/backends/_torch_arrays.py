"""What torch's ways to the host and to a device share."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from batchkit._core._dtypes import DType, is_ml_dtype, native
from batchkit._core._errors import BackendError
from batchkit._core._tensors import Array

from ._batcher import lacks_dtype


def on_host(array: Array) -> Any:
    """The array as a tensor, over the same memory if torch can use that."""
    import torch

    flags = array.flags
    if not (flags.carray and array.dtype.isnative) or min(array.strides, default=0) < 0:
        array = array.astype(native(array.dtype), order="C")
    try:
        return torch.from_numpy(array)
    except TypeError as error:
        dtype = array.dtype
        if dtype.char in "qQ":  # C's long long, where it is as wide as long.
            return torch.from_numpy(array.view(dtype.str))
        if is_ml_dtype(dtype) and "float" in dtype.name and hasattr(torch, dtype.name):
            bits = torch.from_numpy(array.view(f"i{dtype.itemsize}"))
            return bits.view(getattr(torch, dtype.name))
        raise lacks_dtype("torch", dtype) from error


@functools.cache
def torch_dtype(dtype: DType) -> Any:
    return on_host(np.empty(0, dtype)).dtype


def unusable(device: Any, error: Exception) -> BackendError:
    return BackendError(f"torch cannot use the device {device!r}: {error}")
