"""Places to put a batch's arrays."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable, Sequence

import numpy as np

from batchkit._core._dtypes import DType
from batchkit._core._kernels import has_kernel
from batchkit._core._tensors import Array

# TensorFlow aborts on data that is not 64-byte aligned, and JAX copies it.
ALIGNMENT = 64
_BYTE = np.dtype(np.uint8)


def round_up(size: int, unit: int = ALIGNMENT) -> int:
    return -(-size // unit) * unit


def _address(array: Array) -> int:
    if array.flags.writeable and array.flags.c_contiguous and array.dtype.kind in "biufc":
        # Twice as fast as array.ctypes.data.
        return ctypes.addressof((ctypes.c_char * 0).from_buffer(array))  # type: ignore[arg-type]
    return int(array.ctypes.data)


def is_small(nbytes: int, batch_bytes: int) -> bool:
    """Whether a field should have memory of its own, so that keeping it holds no large slot."""
    return batch_bytes > 1 << 18 and nbytes <= min(1 << 16, batch_bytes // 8)


def small_fields(shapes: Sequence[Sequence[int]], dtypes: Sequence[DType]) -> list[int]:
    """The places of the small fields. A wide batch has none, since such fields are most of it."""
    sizes = [math.prod(shape) * dtype.itemsize for shape, dtype in zip(shapes, dtypes)]
    total = sum(sizes)
    small = [at for at, size in enumerate(sizes) if is_small(size, total)]
    return small if 2 * sum(sizes[at] for at in small) <= total else []


def _aligned(shape: Sequence[int], dtype: DType) -> Array:
    raw = np.empty(math.prod(shape) * dtype.itemsize + ALIGNMENT, _BYTE)
    return np.ndarray(shape, dtype, raw, -_address(raw) % ALIGNMENT)


address: Callable[[Array], int] = _address
# Neither is for a dtype that holds objects, and `base` is always contiguous bytes.
aligned: Callable[[Sequence[int], DType], Array] = _aligned
view: Callable[[Sequence[int], DType, Array, int], Array] = np.ndarray
if has_kernel("_memory._kernel"):
    from . import _kernel

    address, aligned, view = _kernel.address, _kernel.aligned, _kernel.view


class Arena:
    """Gives out uninitialised arrays, each with aligned memory of its own."""

    pinnable = False  # Asks for large arrays in memory that a device can be given to read.

    def empty(self, shape: Sequence[int], dtype: DType) -> Array:
        if dtype.hasobject or not dtype.itemsize:
            return np.empty(shape, dtype)
        return aligned(shape, dtype)

    def copy(self, array: Array, dtype: DType | None = None) -> Array:
        copied = self.empty(array.shape, array.dtype if dtype is None else dtype)
        copied[...] = array
        return copied

    def release(self) -> None:
        """Give back any memory that is kept for reuse."""


class Scratch(Arena):
    """Plain numpy memory, for when alignment is of no use."""

    def empty(self, shape: Sequence[int], dtype: DType) -> Array:
        return np.empty(shape, dtype)


HEAP = Arena()
SCRATCH = Scratch()
