"""MXNet."""

from __future__ import annotations

import functools
import importlib
from typing import Any, Literal

import numpy as np

from batchkit._core._dtypes import DType, is_ml_dtype
from batchkit._core._errors import BackendError
from batchkit._core._tensors import Array

from ._batcher import Batcher, lacks_dtype, narrowed

_KEPT = ("bool", "int8", "uint8", "int32", "int64", "float16", "float32", "float64")
_DTYPES = {**{name: name for name in _KEPT}, "int16": "int32", "uint16": "int32", "uint32": "int64"}


@functools.cache
def _mx() -> Any:
    try:
        return importlib.import_module("mxnet")
    except (ImportError, AttributeError) as error:  # The second is what a newer numpy gives.
        raise BackendError(
            f"The mxnet backend needs mxnet, which cannot be imported ({error}).\n"
            "To install it, with the numpy that it needs: pip install mxnet numpy==1.23.5"
        ) from error


class MXNetBatcher(Batcher):
    """Batches of ``mx.nd`` arrays, or with ``api="np"`` of ``mx.np`` arrays.

    ``device`` is an ``mx.Context`` or a name such as ``"gpu:0"``.
    """

    name = "mxnet"

    def __init__(self, *, api: Literal["nd", "np"] = "nd", device: Any = None) -> None:
        if api not in ("nd", "np"):
            raise ValueError(f"api must be 'nd' or 'np', not {api!r}.")
        mx = _mx()
        if device is not None:
            given = device
            try:
                if isinstance(device, str):
                    kind, _, number = device.partition(":")
                    device = mx.Context(kind, int(number or 0))
                if device.device_id < 0:
                    raise ValueError("MXNet would take another device.")
                mx.nd.zeros(1, device).wait_to_read()
            except (AttributeError, KeyError, ValueError, mx.MXNetError) as error:
                raise BackendError(
                    f"mxnet cannot use the device {given!r}.\nPass a context or a name such as "
                    f"'cpu' or 'gpu:0'; it sees {mx.context.num_gpus()} GPUs."
                ) from error
        super().__init__(device=device)
        self.api = api

    def from_numpy(self, array: Array) -> Any:
        mx = _mx()
        if array.dtype.name == "uint64":
            array = narrowed(array, "int64", "mxnet", "Cast the field with bk.Stack(dtype=...).")
        if array.dtype.name not in _DTYPES or is_ml_dtype(array.dtype):
            raise lacks_dtype("mxnet", array.dtype)
        # By name, because MXNet tells C's long from its long long. It always gets a copy: when an
        # asynchronous op is the last to hold shared memory, fork hangs and exit aborts.
        dtype = _DTYPES[array.dtype.name]
        array = array.astype(dtype, order="C", copy=False).view(dtype)
        with mx.np_shape(True):
            tensor = mx.nd.array(array, self.device, dtype)
            return tensor.as_np_ndarray() if self.api == "np" else tensor

    def to_numpy(self, tensor: Any) -> Array:
        # np.asarray would walk the elements one by one.
        with _mx().np_shape(True):
            array: Array = tensor.asnumpy()
        return array

    def owns(self, value: Any) -> bool:
        return isinstance(value, _mx().nd.NDArray)

    def _has_made(self, value: Any) -> bool:
        return self.owns(value) and isinstance(value, _mx().np.ndarray) == (self.api == "np")

    def _on(self, device: Any) -> Batcher:
        return super()._on(MXNetBatcher(device=device).device)

    def _moved(self, tensor: Any, device: Any, dtype: DType | None) -> Any:
        with _mx().np_shape(True):
            if dtype is not None and np.dtype(tensor.dtype).kind == "f":
                if dtype.name not in _DTYPES:
                    raise lacks_dtype("mxnet", dtype)
                tensor = tensor.astype(dtype.name, copy=False)
            if device is None or (context := self._on(device).device) == tensor.ctx:
                return tensor
            return tensor.copyto(context)

    def _beside(self, tensor: Any, device: Any) -> Batcher:
        api: Any = "np" if isinstance(tensor, _mx().np.ndarray) else "nd"
        return MXNetBatcher(api=api, device=tensor.ctx if device is None else device)
