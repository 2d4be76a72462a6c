"""torch."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from batchkit._core._batch import Batch, TupleBatch
from batchkit._core._dtypes import as_dtype, is_ml_dtype, names_a_dtype, native
from batchkit._core._errors import BackendError, require
from batchkit._core._tensors import Array, notice_frameworks

from . import _cuda
from ._batcher import Batcher, is_flat, lacks_dtype, not_a_float


@functools.cache
def _torch() -> Any:
    torch = require("torch", "The torch backend")
    pytree = require("torch.utils._pytree", "The torch backend")
    # The rows stay out of the tree, or torch.compile and torch.export would specialise on them.
    pytree.register_pytree_node(
        Batch,
        lambda batch: (list(batch.values()), list(batch)),
        lambda values, keys: Batch(zip(keys, values)),
        serialized_type_name="batchkit.Batch",
        flatten_with_keys_fn=lambda batch: (
            [(pytree.MappingKey(key), value) for key, value in batch.items()],
            list(batch),
        ),
    )
    pytree.register_pytree_node(
        TupleBatch,
        lambda batch: (list(batch), None),
        lambda values, _: TupleBatch(values),
        serialized_type_name="batchkit.TupleBatch",
        flatten_with_keys_fn=lambda batch: (
            [(pytree.SequenceKey(at), value) for at, value in enumerate(batch)],
            None,
        ),
    )
    return torch


class TorchBatcher(Batcher):
    """Batches of ``torch.Tensor``. ``device`` is anything that ``torch.device`` takes."""

    name = "torch"

    def __init__(self, *, device: Any = None) -> None:
        torch = _torch()
        try:
            if device is not None:
                device = torch.empty(0, device=device).device
        except (AssertionError, RuntimeError, TypeError) as error:
            raise BackendError(f"torch cannot use the device {device!r}: {error}") from error
        super().__init__(device=device)

    def from_numpy(self, array: Array) -> Any:
        torch = _torch()
        flags = array.flags
        if not (flags.carray and array.dtype.isnative) or min(array.strides, default=0) < 0:
            array = array.astype(native(array.dtype), order="C")
        try:
            tensor = torch.from_numpy(array)
        except TypeError as error:
            dtype = array.dtype
            if dtype.char in "qQ":  # C's long long, where it is as wide as long.
                tensor = torch.from_numpy(array.view(dtype.str))
            elif is_ml_dtype(dtype) and "float" in dtype.name and hasattr(torch, dtype.name):
                bits = torch.from_numpy(array.view(f"i{dtype.itemsize}"))
                tensor = bits.view(getattr(torch, dtype.name))
            else:
                raise lacks_dtype("torch", dtype) from error
        return tensor if self.device is None else tensor.to(self.device)

    def to_numpy(self, tensor: Any) -> Array:
        torch = _torch()
        try:
            array: Array = tensor.numpy(force=True)
        except (TypeError, RuntimeError) as error:
            name = str(tensor.dtype).removeprefix("torch.")
            dense = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_meta)
            if not (dense and name.startswith(("bfloat", "float8"))):
                raise BackendError(
                    f"this torch tensor has no numpy form ({error}).\n"
                    "Make it a dense tensor, of a dtype that numpy has."
                ) from error
            dtype = getattr(require("ml_dtypes", f"A {name} tensor"), name)
            bits = tensor.detach().view(torch.int16 if name == "bfloat16" else torch.int8)
            array = bits.numpy(force=True).view(dtype)
        return array

    def owns(self, value: Any) -> bool:
        return isinstance(value, _torch().Tensor)

    def _tensor_types(self) -> tuple[type, ...]:
        return (_torch().Tensor,)

    def _wrap(self, tree: Any) -> Any:
        if self.device is None and type(self) is TorchBatcher and is_flat(tree):
            # What collation makes needs none of from_numpy's checks, which would double the time.
            notice_frameworks()
            wrap = _torch().from_numpy
            if type(tree) is tuple:
                return tuple(map(wrap, tree))
            return dict(zip(tree, map(wrap, tree.values())))
        return self._send(tree)() if self._sends_ahead else super()._wrap(tree)

    @property
    def _sends_ahead(self) -> bool:
        on_cuda = getattr(self.device, "type", None) == "cuda"
        # A subclass's own from_numpy must not be bypassed.
        return on_cuda and type(self).from_numpy is TorchBatcher.from_numpy

    def _send(self, tree: Any) -> Callable[[], Any]:
        return _cuda.send(tree, TorchBatcher()._wrap_leaf, self.device)

    def _on(self, device: Any) -> Batcher:
        return super()._on(TorchBatcher(device=device).device)

    def _move(self, tensor: Any, *args: Any, **kwargs: Any) -> Any:
        import torch  # torch.compile cannot trace _torch().

        device, dtype = kwargs.pop("device", None), kwargs.pop("dtype", None)
        for argument in args:
            if isinstance(argument, torch.Tensor):
                device, dtype = argument.device, argument.dtype
            elif isinstance(argument, torch.dtype) or names_a_dtype(argument):
                dtype = argument
            elif isinstance(argument, bool):
                kwargs["non_blocking"] = argument
            elif argument is not None:
                device = argument
        if dtype is not None:
            if not isinstance(dtype, torch.dtype):
                # By name first, since torch's own bfloat16 needs no ml_dtypes.
                named = isinstance(dtype, str) and dtype == "bfloat16"
                dtype = getattr(torch, dtype if named else as_dtype(dtype).name, dtype)
            if getattr(dtype, "is_floating_point", False) is not True:
                raise not_a_float(dtype)
        try:
            return tensor.to(device, dtype if tensor.is_floating_point() else None, **kwargs)
        except (AssertionError, RuntimeError):
            TorchBatcher(device=device)  # If the device is at fault, this says so.
            raise

    def _unshared(self, tensor: Any) -> Any:
        return tensor.clone()
