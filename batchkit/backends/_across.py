"""From torch to JAX without leaving the GPU."""

from __future__ import annotations

import sys
from typing import Any

from ._batcher import Batcher
from ._jax import JaxBatcher

_PLATFORMS = {"cuda": "gpu"}  # JAX's name for each of torch's kinds of device.
# The others may need narrowing, which is checked on the host.
_DTYPES = {"bool", "uint8", "int8", "int16", "int32", "float16", "bfloat16", "float32"}


def copy_on_device(tensor: Any, batcher: Batcher) -> Any:
    """A copy of ``tensor`` as ``batcher`` would make it, or None if it must go through the host."""
    torch = sys.modules.get("torch")
    if torch is None or type(batcher) is not JaxBatcher or not isinstance(tensor, torch.Tensor):
        return None
    jax = sys.modules["jax"]
    name = str(tensor.dtype).removeprefix("torch.")
    if (
        _PLATFORMS.get(tensor.device.type) != jax.default_backend()
        or type(tensor) not in (torch.Tensor, torch.nn.Parameter)
        or tensor.layout != torch.strided
        or tensor.is_nested
        or not tensor.numel()
        or not (name in _DTYPES or (name in ("int64", "float64") and jax.config.jax_enable_x64))
        or not _is_where_it_belongs(tensor, batcher.device, jax)
    ):
        return None
    # JAX takes only compact and aligned memory, and from_dlpack(copy=True) fails on a GPU.
    compact = tensor.detach().clone(memory_format=torch.contiguous_format)
    with jax.ensure_compile_time_eval():
        try:
            lent = jax.numpy.from_dlpack(compact)
        except BufferError:  # torch hands over only what is on its current device.
            return None
        # JAX gives memory back once the kernels that read it are queued, and torch would then
        # overwrite it from another stream. So JAX gets memory of its own, and is waited for.
        return jax.numpy.array(lent, copy=True).block_until_ready()


def _is_where_it_belongs(tensor: Any, wanted: Any, jax: Any) -> bool:
    """DLPack binds an array to its device, so among several it must be the one that was named."""
    if wanted is None and jax.device_count() == 1:
        wanted = jax.config.jax_default_device or jax.devices()[0]
    if not isinstance(wanted, jax.Device) or wanted.platform != jax.default_backend():
        return False
    return bool(wanted.local_hardware_id == (tensor.device.index or 0))
