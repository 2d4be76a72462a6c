"""torch."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from batchkit._collate._snapshot import snapshot
from batchkit._core._batch import Batch, TupleBatch
from batchkit._core._dtypes import as_dtype, is_numeric, names_a_dtype
from batchkit._core._errors import BackendError, require
from batchkit._core._subclasses import Subclass, subclasses
from batchkit._core._tensors import Array, in_field, notice_frameworks, owner
from batchkit._core._tree import children, map_leaves, map_leaves_traceably

from ._batcher import Batcher, is_flat, not_a_float
from ._packed_rows import as_arguments
from ._stage import Stage, unpinned
from ._torch_arrays import on_host, torch_dtype, unusable
from ._torch_objects import as_subclass, attributes_of, has_own_to, moved_by_itself, with_attributes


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


def _checked(device: Any) -> Any:
    if device.type != "cuda":
        return _torch().empty(0, device=device).device
    from . import _cuda

    return _cuda.checked(device)


class TorchBatcher(Batcher):
    """Batches of ``torch.Tensor``. ``device`` is anything that ``torch.device`` takes."""

    name = "torch"

    def __init__(self, *, device: Any = None) -> None:
        torch = _torch()
        try:
            if device is not None:
                device = _checked(torch.device(device))
        except (AssertionError, RuntimeError, TypeError) as error:
            raise unusable(device, error) from error
        super().__init__(device=device)

    def from_numpy(self, array: Array) -> Any:
        tensor = on_host(array)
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

    @property
    def _reads_tensors_in_place(self) -> bool:
        """Whether collation may read a tensor's memory itself, past a subclass's ``to_numpy``."""
        return type(self).to_numpy is TorchBatcher.to_numpy

    def owns(self, value: Any) -> bool:
        return isinstance(value, _torch().Tensor)

    def _tensor_types(self) -> tuple[type, ...]:
        return (_torch().Tensor,)

    def _wrap(self, tree: Any) -> Any:
        if self.device is not None and (stage := self._stage(pins=False)) is not None:
            return stage.send(tree)()
        if type(tree) is dict and "use_cache" in tree:
            tree = as_arguments(tree)
        if self.device is None and type(self) is TorchBatcher and is_flat(tree) and not subclasses:
            # What collation makes needs none of from_numpy's checks, which would double the time.
            notice_frameworks()
            wrap = _torch().from_numpy
            if type(tree) is tuple:
                return tuple(map(wrap, tree))
            return dict(zip(tree, map(wrap, tree.values())))
        if self.device is None:
            return super()._wrap(tree)
        notice_frameworks()
        return self._placed(tree, None)

    def _stage(self, *, pins: bool = True) -> Stage | None:
        on_cuda = self.device is not None and self.device.type == "cuda"
        # A subclass's own from_numpy must not be bypassed.
        if not on_cuda or type(self).from_numpy is not TorchBatcher.from_numpy:
            return None
        from ._cuda import CudaStage

        return CudaStage(self, pins=pins)

    def _wrap_leaf(self, value: Any, path: object) -> Any:
        return self._as_it_was(super()._wrap_leaf(value, path), value)

    def _as_it_was(self, tensor: Any, array: Any) -> Any:
        """The tensor as the subclass that its array was made from, if there was one."""
        if not subclasses or id(array) not in subclasses:
            return tensor
        tensor = as_subclass(tensor, subclasses[id(array)])
        # Its own `to` may move its attributes.
        return tensor if self.device is None else self._move(tensor, self.device)

    def _placed(self, tree: Any, sent: Iterator[Any] | None) -> Any:
        """The tree on the device. ``sent`` are the tensors of its ``_fields``, if already there."""

        def place(value: Any, path: str) -> Any:
            if _is_field(value):
                if sent is None:
                    return self._wrap_leaf(value, path)
                return self._as_it_was(next(sent), value)
            if self.owns(value):  # It had no numpy form, as a sparse one has none.
                return self._move(value, self.device)
            if owner(value) is None and has_own_to(value):
                here = map_leaves(self._on(None)._wrap_leaf, unpinned(value), path)
                return moved_by_itself(here, self.device, sent is not None)
            return value

        return map_leaves(place, tree, "", has_own_to)

    def _fields(self, tree: Any) -> list[Array]:
        """The arrays that go to the device together."""
        fields: list[Array] = []

        def note(value: Any, path: str) -> None:
            if _is_field(value):
                try:
                    torch_dtype(value.dtype)
                except BackendError as error:
                    raise in_field(error, path) from error.__cause__
                fields.append(value)

        map_leaves(note, tree, "", has_own_to)
        return fields

    def _moves_whole(self, value: Any) -> bool:
        # A container of another framework's tensors is left to that framework.
        return has_own_to(value) and (children(value) is None or self._is_in(value))

    def _is_in(self, value: Any) -> bool:
        return self.owns(value) or any(map(self._is_in, (children(value) or {}).values()))

    def _subclass(self, tensor: Any) -> Subclass | None:
        cls = type(tensor)
        # A Parameter is one for the sake of its gradients, which do not follow.
        if cls is _torch().Tensor or cls is _torch().nn.Parameter:
            return None
        return Subclass(cls, snapshot(attributes_of(tensor), sys.maxsize))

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
        if not isinstance(tensor, torch.Tensor):
            return self._move_object(tensor, device, dtype, kwargs.get("non_blocking", False))
        try:
            if "non_blocking" not in kwargs and _need_not_wait(tensor, device):
                kwargs["non_blocking"] = True
            if type(tensor) is torch.Tensor:
                return tensor.to(device, dtype if tensor.is_floating_point() else None, **kwargs)
            if dtype is not None and tensor.is_floating_point():
                kwargs["dtype"] = dtype
            return with_attributes(tensor.to(device, **kwargs), tensor)
        except (AssertionError, RuntimeError):
            TorchBatcher(device=device)  # If the device is at fault, this says so.
            raise

    def _move_object(self, value: Any, device: Any, dtype: Any, non_blocking: bool) -> Any:
        if device is not None:
            try:
                value = moved_by_itself(value, TorchBatcher(device=device).device, non_blocking)
            except BackendError:
                if self._is_in(value):  # Else the device may be another framework's.
                    raise
        if dtype is None:
            return value
        # Its own `to` would cast integers too.
        return map_leaves_traceably(
            lambda it, _: self._move(it, dtype) if self.owns(it) else it, value
        )

    def _unshared(self, tensor: Any) -> Any:
        copied = tensor.clone()
        if type(tensor) is not _torch().Tensor and type(copied) is type(tensor):
            kept = attributes_of(copied)
            for name, value in attributes_of(tensor).items():
                if name not in kept:
                    object.__setattr__(copied, name, snapshot(value, sys.maxsize))
        return copied


def _is_field(value: Any) -> bool:
    return type(value) is np.ndarray and is_numeric(value.dtype)


def _need_not_wait(tensor: Any, device: Any) -> bool:
    """Memory is pinned for the sake of such copies, and Lightning asks only tensors for them."""
    import torch

    if device is None or not tensor.is_cpu or torch.device(device).type in ("cpu", "mps"):
        return False
    return (
        not torch.compiler.is_compiling() and tensor.layout == torch.strided and tensor.is_pinned()
    )
