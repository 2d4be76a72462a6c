"""JAX."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from . import _host
from ._scan import Operations, scan

try:
    from jax.experimental.buffer_callback import buffer_callback
except ImportError:  # Before JAX 0.6.1. Then JAX's own operations serve on the CPU too.
    buffer_callback = None  # type: ignore[assignment, unused-ignore]

OPERATIONS = Operations(
    where=jnp.where,
    flip=lambda a: a[::-1],
    concat=jnp.concatenate,
    interleave=lambda a, b: jnp.stack([a, b], 1).reshape(2 * len(a), *a.shape[1:]),
    steps_left=lambda n, f: n.astype(int)[None, :, None] - jnp.arange(len(f))[:, None, None],
)


def is_traced(tensor: Any) -> bool:
    return isinstance(tensor, jax.core.Tracer)


def forget_mult(f: Any, x: Any, h0: Any, lengths: Any, reverse: bool) -> Any:
    return _compiled(reverse)(f, x, h0, lengths)


def pullback(fn: Callable[[list[Any]], list[Any]], inputs: list[Any]) -> Any:
    outputs, back = jax.vjp(fn, inputs)

    def pull(gradients: list[Any]) -> Any:
        filled = [jnp.zeros_like(y) if dy is None else dy for y, dy in zip(outputs, gradients)]
        return back(filled)[0]

    return outputs, pull


@functools.cache
def _compiled(reverse: bool) -> Any:
    def own_forward(f: Any, x: Any, h0: Any, lengths: Any) -> list[Any]:
        return [scan(OPERATIONS, f, x, h0, lengths, reverse)]

    def own_backward(f: Any, x: Any, h0: Any, lengths: Any, h: Any, dh: Any) -> list[Any]:
        return list(jax.vjp(functools.partial(own_forward, lengths=lengths), f, x, h0)[1]([dh]))

    forward = _by_platform(_host.forward, own_forward, 1, reverse)
    backward = _by_platform(_host.backward, own_backward, 3, reverse)

    def saving(*inputs: Any) -> tuple[Any, Any]:
        (h,) = forward(*inputs)
        return h, (*inputs, h)

    recurrence = jax.custom_vjp(lambda *inputs: forward(*inputs)[0])
    recurrence.defvjp(saving, lambda saved, dh: (*backward(*saved, dh), None))

    def forget_mult(f: Any, x: Any, h0: Any, lengths: Any) -> Any:
        zero = jax.lax.stop_gradient(x)[:0].sum(0)  # Unlike jnp.zeros, this is split as x is.
        dtype, wide = x.dtype, jnp.promote_types(x.dtype, jnp.float32)
        f, x, h0 = (a.astype(wide) for a in (f, x, zero if h0 is None else zero + h0))
        if _suits_the_kernel(f, x, h0):
            return recurrence(f, x, h0, lengths).astype(dtype)
        return own_forward(f, x, h0, lengths)[0].astype(dtype)

    return jax.jit(forget_mult)


def _suits_the_kernel(*arrays: Any) -> bool:
    # A call to the host would gather what is split over devices.
    return buffer_callback is not None and all(jax.typeof(a).sharding.mesh.empty for a in arrays)


def _by_platform(run: Callable[..., Any], own: Any, results: int, reverse: bool) -> Any:
    """``run`` on the CPU. ``own`` on other devices, and for derivatives of this function."""

    def callback(context: Any, out: list[Any], *buffers: Any) -> None:
        run(buffers, reverse, [np.asarray(buffer) for buffer in out])

    def on_cpu(*arrays: Any) -> Any:
        # jax.pure_callback would copy every result.
        shapes = [jax.ShapeDtypeStruct(a.shape, a.dtype) for a in arrays[:results]]
        return buffer_callback(callback, shapes, vmap_method="sequential")(*arrays)

    either = jax.custom_jvp(lambda *a: jax.lax.platform_dependent(*a, cpu=on_cpu, default=own))
    either.defjvp(lambda primals, tangents: jax.jvp(own, primals, tangents))
    return either
