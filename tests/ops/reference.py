"""The recurrence as a plain loop, and each framework's own way of taking a gradient."""

import numpy as np

import batchkit as bk

LENGTHS = np.array([7, 0, 3, 6])


def case(shape=(7, 4, 3), dtype="float32", seed=0):
    """f, x, h0 and weights for h."""
    rng = np.random.default_rng(seed)
    made = rng.random(shape), rng.normal(size=shape), rng.normal(size=shape[1:])
    return [array.astype(dtype) for array in (*made, rng.normal(size=shape))]


def loop(f, x, h0=None, lengths=None, reverse=False):
    h = np.empty(f.shape, np.result_type(f, x, np.float64, np.float64 if h0 is None else h0))
    for row in range(f.shape[1]):
        state = 0 if h0 is None else h0[row]
        for t in reversed(range(len(f))) if reverse else range(len(f)):
            if lengths is None or t < lengths[row]:
                state = f[t, row] * x[t, row] + (1 - f[t, row]) * state
            h[t, row] = state
    return h


def differences(function, arrays, step=1e-5):
    """The gradients of a function to one number, by central differences in float64."""
    arrays = [array.astype(np.float64) for array in arrays]
    gradients = [np.empty_like(array) for array in arrays]
    for array, gradient in zip(arrays, gradients):
        for at in np.ndindex(array.shape):
            kept = array[at]
            array[at] = kept + step
            above = function(*arrays)
            array[at] = kept - step
            gradient[at] = (above - function(*arrays)) / (2 * step)
            array[at] = kept
    return gradients


def loop_gradients(f, x, h0, weights, **options):
    return differences(lambda *a: (loop(*a, **options) * weights).sum(), [f, x, h0])


def autodiff(backend, function, arrays, weights):
    """``function``'s result and its weighted gradients, by the framework alone, as numpy arrays."""
    *tensors, weights = bk.convert([*arrays, weights], backend)
    name = getattr(backend, "name", backend)
    if name == "torch":
        import torch

        result = function(*[tensor.requires_grad_() for tensor in tensors])
        gradients = torch.autograd.grad(result, tensors, weights)
    elif name == "tensorflow":
        import tensorflow as tf

        with tf.GradientTape() as tape:
            tape.watch(tensors)
            result = function(*tensors)
        gradients = tape.gradient(result, tensors, weights)
    elif name == "jax":
        import jax

        result, back = jax.vjp(function, *tensors)
        gradients = back(weights)
    else:
        import mxnet as mx

        for tensor in tensors:
            tensor.attach_grad()
        with mx.autograd.record():
            result = function(*tensors)
        result.backward(weights)
        gradients = [tensor.grad for tensor in tensors]
    assert type(result) is type(weights)
    return bk.convert([result, *gradients], "numpy")


def expected(f, x, h0, weights, **options):
    """What ``autodiff`` should give."""
    return [loop(f, x, h0, **options), *loop_gradients(f, x, h0, weights, **options)]


def assert_close(found, wanted, tolerance=2e-5):
    found, wanted = bk.convert([found, wanted], "numpy")
    if isinstance(wanted, np.ndarray):
        found, wanted = [found], [wanted]
    assert [array.shape for array in found] == [array.shape for array in wanted]
    for one, other in zip(found, wanted):
        np.testing.assert_allclose(one.astype(float), other, tolerance, tolerance, equal_nan=False)
