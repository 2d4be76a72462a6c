"""numpy."""

from __future__ import annotations

from typing import Any

import numpy as np

from batchkit._core._dtypes import is_numeric
from batchkit._core._errors import BackendError
from batchkit._core._tensors import Array, notice_frameworks

from ._batcher import Batcher


class NumpyBatcher(Batcher):
    """Batches of numpy arrays. The only device is ``"cpu"``."""

    name = "numpy"

    def __init__(self, *, device: Any = None) -> None:
        if device is not None and str(device).lower() not in ("cpu", "cpu:0"):
            raise BackendError(
                f"numpy arrays cannot go to {device!r}.\n"
                "For a framework's devices and dtypes, choose its backend, as in backend='torch'."
            )
        super().__init__(device=device)

    def from_numpy(self, array: Array) -> Array:
        return array

    def to_numpy(self, tensor: Any) -> Array:
        if type(tensor) is not np.ndarray and hasattr(tensor, "mask") and np.any(tensor.mask):
            raise BackendError(
                "a masked array would lose its mask.\n"
                "Use array.filled(...), and give the mask a field of its own."
            )
        return np.asarray(tensor)

    def owns(self, value: Any) -> bool:
        return isinstance(value, np.ndarray)

    def _wrap(self, tree: Any) -> Any:
        notice_frameworks()
        return tree if type(self) is NumpyBatcher else super()._wrap(tree)

    def _on(self, device: Any) -> Batcher:
        return super()._on(NumpyBatcher(device=device).device)

    def _move(self, tensor: Any, *args: Any, **kwargs: Any) -> Any:
        # Strings and dates stay on the host in every framework's batches, wherever those go.
        return super()._move(tensor, *args, **kwargs) if is_numeric(tensor.dtype) else tensor
