"""JAX."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from batchkit._core._batch import Batch, TupleBatch
from batchkit._core._dtypes import DType, is_float, native
from batchkit._core._errors import BackendError, require
from batchkit._core._tensors import Array

from ._batcher import Batcher, lacks_dtype, narrowed


@functools.cache
def _jax() -> Any:
    jax = require("jax", "The jax backend")
    trees = jax.tree_util

    # The rows stay out of the tree: there they would retrace at every step, or go stale.
    def flatten(batch: Batch) -> tuple[list[Any], tuple[Any, ...]]:
        # As for a dict, the order of the keys is not part of the structure.
        keys = tuple(sorted(batch, key=repr))
        return [(trees.DictKey(key), batch[key]) for key in keys], keys

    trees.register_pytree_with_keys(Batch, flatten, lambda keys, values: Batch(zip(keys, values)))
    trees.register_pytree_with_keys(
        TupleBatch,
        lambda batch: ([(trees.SequenceKey(at), value) for at, value in enumerate(batch)], None),
        lambda _, values: TupleBatch(values),
    )
    return jax


class JaxBatcher(Batcher):
    """Batches of ``jax.Array``. ``device`` is a ``jax.Device`` or a name such as ``"gpu:0"``."""

    name = "jax"
    _immutable = True

    def __init__(self, *, device: Any = None) -> None:
        jax = _jax()
        if isinstance(device, str):
            platform, _, number = device.partition(":")
            try:
                device = jax.local_devices(backend=platform)[int(number or 0)]
            except (RuntimeError, IndexError, ValueError) as error:
                known = jax.local_devices()
                raise BackendError(f"jax has no device {device!r}.\nIt has: {known}.") from error
        super().__init__(device=device)

    def from_numpy(self, array: Array) -> Any:
        jax = _jax()
        dtype = array.dtype
        if dtype.kind in "iu" and dtype.itemsize == 8 and not jax.config.jax_enable_x64:
            # JAX would wrap the values around without a word.
            mend = "To keep 64 bits: jax.config.update('jax_enable_x64', True)."
            array = narrowed(array, f"{dtype.kind}4", "jax", mend)
        try:
            return jax.device_put(array.astype(native(array.dtype), copy=False), self.device)
        except (TypeError, RuntimeError) as error:
            if isinstance(error, RuntimeError) and "dtype" not in str(error):
                raise
            raise lacks_dtype("jax", dtype) from error

    def to_numpy(self, tensor: Any) -> Array:
        try:
            return np.asarray(tensor)
        except TypeError as error:
            raise BackendError(f"this jax array has no numpy form: {error}") from error

    def owns(self, value: Any) -> bool:
        return isinstance(value, _jax().Array)

    def _on(self, device: Any) -> Batcher:
        return super()._on(JaxBatcher(device=device).device)

    def _moved(self, tensor: Any, device: Any, dtype: DType | None) -> Any:
        jax = _jax()
        if dtype is not None and isinstance(tensor.dtype, np.dtype) and is_float(tensor.dtype):
            tensor = tensor.astype(jax.dtypes.canonicalize_dtype(dtype))
        return tensor if device is None else jax.device_put(tensor, self._on(device).device)
