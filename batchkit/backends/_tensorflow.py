"""TensorFlow."""

from __future__ import annotations

import contextlib
import functools
from typing import Any

import numpy as np

from batchkit._core._dtypes import DType, is_ml_dtype, native
from batchkit._core._errors import BackendError, require
from batchkit._core._tensors import Array
from batchkit._memory._arena import ALIGNMENT, address

from ._batcher import Batcher, lacks_dtype

# numpy 1.23's __dlpack__ crashes when TensorFlow lets go of the array.
_SAFE_DLPACK = int(np.__version__.partition(".")[0]) >= 2


@functools.cache
def _tf() -> Any:
    return require("tensorflow", "The tensorflow backend")


def _can_share(array: Array) -> bool:
    # TensorFlow aborts on data that is not 64-byte aligned.
    return (
        _SAFE_DLPACK
        and array.size > 0
        and array.flags.carray
        and array.dtype.char in "?bBhHiIlLqQefdFD"
        and not is_ml_dtype(array.dtype)
        and address(array) % ALIGNMENT == 0
    )


class TensorFlowBatcher(Batcher):
    """Batches of ``tf.Tensor``. ``device`` is a name such as ``"GPU:0"``."""

    name = "tensorflow"
    _immutable = True

    def __init__(self, *, device: Any = None) -> None:
        tf = _tf()
        if device is not None:
            # TensorFlow would fall back to the CPU without a word.
            known = [found.name for found in tf.config.list_logical_devices()]
            name = device.to_string() if isinstance(device, tf.DeviceSpec) else device
            name = str(getattr(name, "name", name)).upper().rpartition("DEVICE:")[2].strip("/")
            name = f"/device:{name if ':' in name else name + ':0'}"
            if name not in known:
                raise BackendError(f"tensorflow has no device {device!r}.\nIt has: {known}.")
            device = name
        super().__init__(device=device)

    def from_numpy(self, array: Array) -> Any:
        tf = _tf()
        array = array.astype(native(array.dtype), copy=False)
        with contextlib.nullcontext() if self.device is None else tf.device(self.device):
            if _can_share(array):
                tensor = tf.experimental.dlpack.from_dlpack(array.__dlpack__())
            else:
                try:
                    dtype = tf.as_dtype(
                        array.dtype if is_ml_dtype(array.dtype) else array.dtype.name
                    )
                    tensor = tf.constant(array, dtype)
                except (TypeError, ValueError) as error:
                    raise lacks_dtype("tensorflow", array.dtype) from error
            return tensor if self.device is None else tf.identity(tensor)

    def to_numpy(self, tensor: Any) -> Array:
        tf = _tf()
        if isinstance(tensor, (tf.RaggedTensor, tf.SparseTensor)):
            raise BackendError(
                f"a {type(tensor).__name__} has no numpy form.\n"
                "Make it dense, or give its values and indices fields of their own."
            )
        # TensorFlow's __array__ fails on a single bfloat16.
        if isinstance(tensor, tf.Variable) or (tensor.shape.rank == 0 and tensor.dtype.is_floating):
            return np.asarray(tensor.numpy())
        return np.asarray(tensor)

    def owns(self, value: Any) -> bool:
        tf = _tf()
        return isinstance(value, (tf.Tensor, tf.Variable, tf.RaggedTensor, tf.SparseTensor))

    def _on(self, device: Any) -> Batcher:
        return super()._on(TensorFlowBatcher(device=device).device)

    def _moved(self, tensor: Any, device: Any, dtype: DType | None) -> Any:
        tf = _tf()
        if dtype is not None and tensor.dtype.is_floating:
            # The cast would land on the default device. Ragged and sparse tensors name none.
            with tf.device(getattr(tensor, "device", None) or None):
                tensor = tf.cast(tensor, dtype)
        if device is None or tensor.dtype == tf.string:
            return tensor
        with tf.device(self._on(device).device):
            return tf.identity(tensor)

    def _unshared(self, tensor: Any) -> Any:
        tf = _tf()
        if isinstance(tensor, tf.Variable):
            tensor = tensor.read_value()
        if isinstance(tensor, tf.Tensor) and tensor.dtype == tf.string:
            # Workers get no string tensors, so a transform must get none without them either.
            return np.array(tensor.numpy(), object).tolist()
        return tensor
