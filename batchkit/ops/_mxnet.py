"""MXNet."""

from __future__ import annotations

import atexit
import os
from collections.abc import Callable
from typing import Any

import mxnet as mx
import numpy as np

from batchkit.backends import MXNetBatcher

from . import _host
from ._checks import not_dense
from ._scan import Operations, scan

# fork holds the GIL while it waits for MXNet's queue, where a backward pass may wait for the GIL.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=mx.nd.waitall)
# MXNet's own exit hook can hang on a backward pass that is still queued. This one runs before it.
atexit.register(mx.nd.waitall)


def _steps_left(lengths: Any, f: Any) -> Any:
    left = (lengths - np.arange(f.shape[0])[:, None])[..., None]
    return mx.np.array(left, "int32", f.ctx)


OPERATIONS = Operations(
    # With a number for b, MXNet sends the gradient to the wrong side.
    where=lambda mask, a, b: mx.np.where(
        mask, a, b if isinstance(b, type(a)) else mx.np.zeros_like(a)
    ),
    flip=lambda a: mx.np.flip(a, 0),
    concat=mx.np.concatenate,
    interleave=lambda a, b: mx.np.stack([a, b], 1).reshape(2 * len(a), *a.shape[1:]),
    steps_left=_steps_left,
)


def is_traced(tensor: Any) -> bool:
    return False


def forget_mult(f: Any, x: Any, h0: Any, lengths: Any, reverse: bool) -> Any:
    _check_dense([f, x, h0])
    like = next(a for a in (x, f, h0) if isinstance(a, mx.nd.NDArray))
    batcher = MXNetBatcher(api="np", device=like.ctx)
    with mx.np_shape(True):
        h0 = np.zeros(x.shape[1:], x.dtype) if h0 is None else h0
        floats = [
            a.as_np_ndarray() if batcher.owns(a) else batcher.from_numpy(a) for a in (f, x, h0)
        ]
        if any(a.ctx != like.ctx for a in floats):
            found = ", ".join(str(a.ctx) for a in floats)
            raise ValueError(f"forget_mult's arrays are on {found}.\nMove them to one context.")
        half = like.dtype == np.float16
        f, x, h0 = [a.astype("float32") for a in floats] if half else floats
        if _suits_the_kernel(x):
            h = _Kernel(batcher, lengths, reverse)(mx.np.concatenate([f, x, h0[None]]))
        else:
            h = scan(OPERATIONS, f, x, h0, lengths, reverse)
        h = h.astype("float16") if half else h
        return h if isinstance(like, mx.np.ndarray) else h.as_nd_ndarray()


def pullback(fn: Callable[[list[Any]], list[Any]], inputs: list[Any]) -> Any:
    _check_dense(inputs)
    with mx.np_shape(True):
        leaves = [tensor.detach().copy() for tensor in inputs]
        for leaf in leaves:
            leaf.attach_grad()
        needed = any(isinstance(a, mx.np.ndarray) or not a.ndim or not a.size for a in leaves)
    # These need numpy's shapes, which otherwise stay off: they change what an nd function does.
    np_shape = needed or mx.is_np_shape()
    with mx.np_shape(np_shape), mx.autograd.record():
        # Each gets a node of its own, even if it is an input, or is there twice.
        heads = [output * 1 for output in fn(leaves)]
        outputs = [head.detach() for head in heads]

    def pull(gradients: list[Any]) -> list[Any] | None:
        pairs = [(y, dy) for y, dy in zip(heads, gradients) if dy is not None and _recorded(y)]
        if not pairs:
            return None
        for leaf in leaves:
            leaf._fresh_grad = False  # As gluon's Trainer tells which gradients were written.
        with mx.np_shape(np_shape):
            mx.autograd.backward(*map(list, zip(*pairs)), retain_graph=True)
            return [leaf.grad if leaf._fresh_grad else None for leaf in leaves]

    return outputs, pull


def _check_dense(arrays: list[Any]) -> None:
    for array in arrays:
        if isinstance(array, mx.nd.sparse.BaseSparseNDArray):
            raise not_dense(array.stype)


def _recorded(tensor: Any) -> bool:
    try:
        mx.autograd.get_symbol(tensor)
    except mx.MXNetError:
        return False
    return True


def _suits_the_kernel(x: Any) -> bool:
    return bool(x.ctx.device_type != "gpu")


class _Kernel(mx.autograd.Function):  # type: ignore[misc]
    """Takes ``f``, ``x`` and ``h0`` end to end.

    Given several inputs, MXNet writes no gradient after the first that needs none, and none where
    ``grad_req`` is "add".
    """

    def __init__(self, batcher: MXNetBatcher, lengths: Any, reverse: bool) -> None:
        super().__init__()
        self.batcher, self.lengths, self.reverse = batcher, lengths, reverse

    def forward(self, joined: Any) -> Any:
        # Only numpy arrays are kept: MXNet's would keep the graph, which keeps this object.
        self.joined = joined.asnumpy()
        (self.h,) = _host.forward([*_parts(self.joined), self.lengths], self.reverse)
        return self.batcher.from_numpy(self.h)

    def backward(self, dh: Any) -> Any:
        gradients = np.empty_like(self.joined)
        arrays = [*_parts(self.joined), self.lengths, self.h, dh.asnumpy()]
        _host.backward(arrays, self.reverse, _parts(gradients))
        return self.batcher.from_numpy(gradients).as_nd_ndarray()


def _parts(joined: Any) -> list[Any]:
    steps = len(joined) // 2
    return [joined[:steps], joined[steps:-1], joined[-1]]
