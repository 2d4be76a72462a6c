"""TensorFlow."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.saved_model.save_context import in_save_context

from batchkit._core._errors import BackendError
from batchkit.backends import TensorFlowBatcher

from . import _host
from ._scan import Operations, in_pairs, scan


def _interleave(a: Any, b: Any) -> Any:
    shape = tf.shape(a)
    return tf.reshape(tf.stack([a, b], 1), [2 * a.shape[0], shape[1], shape[2]])


OPERATIONS = Operations(
    where=lambda mask, a, b: tf.where(mask, a, tf.cast(b, a.dtype)),
    flip=lambda a: tf.reverse(a, [0]),
    concat=lambda parts: tf.concat(parts, 0),
    interleave=_interleave,
    steps_left=lambda n, f: (tf.cast(n, tf.int32) - tf.range(tf.shape(f)[0])[:, None])[..., None],
)


def is_traced(tensor: Any) -> bool:
    return not tf.executing_eagerly()


def forget_mult(f: Any, x: Any, h0: Any, lengths: Any, reverse: bool) -> Any:
    f, x = (
        tf.ensure_shape(a, [None] * 3) if is_traced(a) else tf.convert_to_tensor(a) for a in (f, x)
    )
    # An operation would otherwise go to the default device, wherever its inputs are.
    with tf.device(x.device or None) if tf.executing_eagerly() else tf.name_scope("forget_mult"):
        h0 = tf.zeros(tf.shape(x)[1:], x.dtype) if h0 is None else tf.convert_to_tensor(h0)
        wide = tf.float64 if x.dtype == tf.float64 else tf.float32
        floats = [tf.cast(a, wide) for a in (f, x, h0)]
        lengths = lengths if lengths is None else tf.convert_to_tensor(lengths)
        run = _by_kernel if _suits_the_kernel(x) else by_own_operations
        return tf.cast(run(floats, lengths, reverse), x.dtype)


def pullback(fn: Callable[[list[Any]], list[Any]], inputs: list[Any]) -> Any:
    # A tensor that is passed twice has two gradients. A variable must stay the one that fn reads.
    inputs = [a if isinstance(a, tf.Variable) else tf.identity(a) for a in inputs]
    seen = set()
    for one in inputs:
        if one.ref() in seen:
            raise ValueError(
                f"the variable {one.name!r} is among the inputs twice, and each would get the "
                "gradient of both.\nPass it once."
            )
        seen.add(one.ref())
    with tf.GradientTape(persistent=True, watch_accessed_variables=False) as tape:
        tape.watch(inputs)
        # The tape would keep one gradient only for a tensor that is returned twice.
        outputs = [tf.identity(output) for output in fn(inputs)]

    def pull(gradients: list[Any]) -> list[Any] | None:
        pairs = [(y, dy) for y, dy in zip(outputs, gradients) if dy is not None]
        given = [_shaped(dy, tf.shape(y), "a gradient and its output") for y, dy in pairs]
        found = tape.gradient([y for y, _ in pairs], inputs, given)
        dense = [g if g is None else tf.convert_to_tensor(g) for g in found]
        return dense if any(g is not None for g in dense) else None

    return outputs, pull


def by_own_operations(floats: Sequence[Any], lengths: Any, reverse: bool) -> Any:
    f, x, h0 = floats
    if not all(a is None or a.shape.is_fully_defined() for a in (*floats, lengths)):
        shape = tf.shape(x)
        f, h0 = _shaped(f, shape, "f and x"), _shaped(h0, shape[1:], "h0 and a step of x")
        if lengths is not None:
            lengths = _shaped(lengths, shape[1:2], "lengths and the batch")
    solve = _step_by_step if f.shape[0] is None or x.shape[0] is None else in_pairs
    return scan(OPERATIONS, f, x, h0, lengths, reverse, solve)


def _shaped(tensor: Any, shape: Any, names: str) -> Any:
    """A check for when the graph runs: sizes that it did not know would broadcast."""
    if tf.executing_eagerly():
        return tensor
    found = tf.shape(tensor)
    same = tf.reduce_all(tf.concat([found, shape], 0) == tf.concat([shape, found], 0))
    same &= tf.size(found) == tf.size(shape)
    check = tf.debugging.Assert(same, [f"{names} differ in shape:", found, shape], summarize=-1)
    with tf.control_dependencies([check]):
        return tf.reshape(tensor, shape)  # XLA drops the check, but fails here.


def _step_by_step(ops: Operations, keep: Any, add: Any, h0: Any) -> Any:
    state = tf.ensure_shape(h0[0], add.shape[1:])
    return tf.scan(lambda h, step: step[0] * h + step[1], (keep, add), state)


def _suits_the_kernel(x: Any) -> bool:
    if tf.executing_eagerly():
        return bool(tf.DeviceSpec.from_string(x.device).device_type == "CPU")
    # A graph is placed later. Neither XLA nor a SavedModel can call Python.
    return (
        all(device.device_type == "CPU" for device in tf.config.get_visible_devices())
        and tf.__internal__.get_enclosing_xla_context() is None
        and not in_save_context()
    )


def _by_kernel(floats: Sequence[Any], lengths: Any, reverse: bool) -> Any:
    def on_host(run: Callable[..., Any], results: int, *tensors: Any) -> list[Any]:
        def call(*arrays: Any) -> Any:
            given = None if lengths is None else arrays[-1]
            return run([*arrays[:3], given, *arrays[3 : len(tensors)]], reverse)

        inputs = [*tensors] if lengths is None else [*tensors, lengths]
        if tf.executing_eagerly():
            return list(map(TensorFlowBatcher().from_numpy, call(*inputs)))
        found = tf.numpy_function(call, inputs, [a.dtype for a in tensors[:results]], False)
        return [tf.ensure_shape(a, like.shape) for a, like in zip(tf.nest.flatten(found), tensors)]

    def forward(*inputs: Any) -> Any:
        (h,) = on_host(_host.forward, 1, *inputs)

        def backward(f: Any, x: Any, h0: Any, dh: Any) -> Any:
            def second(*weights: Any) -> Any:
                return _second_derivatives([f, x, h0], dh, weights, lengths, reverse)

            return on_host(_host.backward, 3, f, x, h0, h, dh), second

        return h, lambda dh: tf.custom_gradient(backward)(*inputs, tf.convert_to_tensor(dh))

    return tf.custom_gradient(forward)(*floats)


def _second_derivatives(
    floats: list[Any], dh: Any, weights: Sequence[Any], lengths: Any, reverse: bool
) -> Any:
    *floats, dh = inputs = [tf.identity(a) for a in (*floats, dh)]
    with tf.GradientTape() as outer:
        outer.watch(inputs)
        with tf.GradientTape() as inner:
            inner.watch(floats)
            h = by_own_operations(floats, lengths, reverse)
        gradients = inner.gradient(h, floats, dh)
    if any(gradient is None for gradient in gradients):  # A ForwardAccumulator stops all tapes.
        raise BackendError("forget_mult has no forward-mode gradient here.\nUse tf.GradientTape.")
    return outer.gradient(gradients, inputs, list(weights), unconnected_gradients="zero")
