"""``vjp``: one framework's function on another's arrays, with gradients handed back."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from batchkit._core._dtypes import as_dtype
from batchkit._core._errors import BackendError, name_type
from batchkit._core._tensors import as_numpy, owner
from batchkit._core._tree import ATOMS, children, rebuild
from batchkit._memory._arena import HEAP
from batchkit.backends import Batcher, MXNetBatcher
from batchkit.backends._across import copy_on_device
from batchkit.backends._choice import resolve

from ._checks import differ, dtype_name, shape_of
from ._frameworks import batcher_of, framework_of, module_for, unwrapped, without_autograph


@without_autograph
def vjp(
    fn: Callable[..., Any], *inputs: Any, backend: str | Batcher
) -> tuple[Any, Callable[[Any], tuple[Any, ...]]]:
    """Run ``fn(*inputs)``, written in ``backend``, on arrays of any framework.

    Returns ``(outputs, backprop)``. Inputs and outputs are arrays, or tuples, lists, mappings and
    dataclasses of them. The outputs are in the inputs' framework; if the inputs are of several,
    in the first that is not ``backend``.

    ``backprop(output_gradients)`` takes a gradient for each output, or None for one that has none.
    It returns a tuple with the gradient of each input, in that input's framework and dtype, or
    None for what is not an array of floats. The parameters of a torch or MXNet model collect
    theirs as usual; pass TensorFlow's variables and JAX's parameters as inputs.

    An input that the outputs do not depend on gets None, or zeros from JAX. An ``fn`` through which
    no gradient can pass is a ``BackendError``, but JAX gives zeros for a constant or a
    ``stop_gradient``, and so does MXNet for a ``BlockGrad``. Complex numbers are refused, and JAX
    computes float64 in float32 unless ``jax_enable_x64`` is set.

    ``backprop`` keeps the graph alive and may be called again, but only once through
    ``torch.compile``.
    """
    if not callable(fn):
        raise TypeError(f"fn must be a function or a model, not {name_type(type(fn))}.")
    batcher = resolve(backend)
    if batcher.name not in ("torch", "tensorflow", "jax", "mxnet"):
        raise BackendError(
            f"the {batcher.name} backend has no gradients.\n"
            "backend is what fn is written in: 'torch', 'tensorflow', 'jax' or 'mxnet'."
        )
    given = _map(_input, inputs, "inputs")
    arrays = {path: value for path, value in _leaves(given, "inputs") if _kind(value)}
    floats = {path: value for path, value in arrays.items() if _kind(value) == "float"}
    if isinstance(backend, str) and batcher.name == "mxnet" and sys.modules["mxnet"].is_np_array():
        batcher = MXNetBatcher(api="np")  # After npx.set_np(), gluon takes no other.
    candidates = [*floats.values(), *arrays.values()]
    home = next((value for value in candidates if not batcher.owns(value)), None)

    results: dict[str, Any] = {}
    returned: Any = None

    def on_floats(watched: list[Any]) -> list[Any]:
        nonlocal returned
        arguments = dict(zip(floats, watched))
        for path in arrays.keys() - floats.keys():
            arguments[path] = _inward(arrays[path], path, batcher, copy=True)
        returned = fn(*_map(lambda value, path: arguments.get(path, value), given, "inputs"))
        for path, value in _leaves(returned, "outputs"):
            if _kind(value, path) == "float":
                if not batcher.owns(value):
                    raise _cut_off(f"{path} is a {name_type(type(value))}", batcher)
                results[path] = value
        return list(results.values())

    tensors = [_inward(value, path, batcher, copy=False) for path, value in floats.items()]
    found, pull = module_for(batcher.name).pullback(on_floats, tensors)
    results.update(zip(list(results), found))
    outputs = _map(lambda value, path: results.get(path, value), returned, "outputs")

    def outward(value: Any, path: str) -> Any:
        if not _kind(value):
            return value
        # A copy, since the backward pass may need the values that the caller will change.
        return batcher_of(value)._unshared(value) if home is None else _like(home, value, path)

    @without_autograph
    def backprop(output_gradients: Any) -> tuple[Any, ...]:
        wanted = dict(_paired(outputs, output_gradients, "outputs"))
        if not wanted:
            raise ValueError("every output's gradient is None.\nGive one for a float output.")
        pulled = pull([wanted.get(path) for path in results])
        if pulled is None:
            raise _cut_off("the outputs depend on no float input", batcher)
        gradients = {
            path: _like(floats[path], gradient, path, cast=True)
            for path, gradient in zip(floats, pulled)
            if gradient is not None
        }
        return tuple(_map(lambda _, path: gradients.get(path), given, "inputs"))

    return _map(outward, outputs, "outputs"), backprop


def _parts(tree: Any) -> Mapping[Any, Any] | None:
    return None if hasattr(type(tree), "__array__") else children(tree)


def _map(leaf: Callable[[Any, str], Any], tree: Any, path: str) -> Any:
    """Unlike ``map_leaves``, this visits Python's numbers too, and no two paths are equal."""
    parts = _parts(tree)
    if parts is None:
        return leaf(tree, path)
    return rebuild(tree, {k: _map(leaf, part, f"{path}[{k!r}]") for k, part in parts.items()})


def _leaves(tree: Any, path: str) -> list[tuple[str, Any]]:
    found: list[tuple[str, Any]] = []
    _map(lambda value, path: found.append((path, value)), tree, path)
    return found


def _input(value: Any, path: str) -> Any:
    value = np.asarray(value) if isinstance(value, (np.number, np.bool_)) else unwrapped(value)
    if owner(value) is None and not isinstance(value, (*ATOMS, np.generic)):
        raise TypeError(
            f"{path} is a {name_type(type(value))}, which vjp cannot look into.\n"
            "Pass its arrays, in a list or a dict, or let fn close over it."
        )
    _kind(value, path)
    return value


def _kind(value: Any, path: str = "") -> str | None:
    """For an array of numbers, "float" or "whole". None for anything else."""
    if owner(value) is None:
        return None
    name = dtype_name(value if framework_of(value) else as_numpy(value, path))
    if "complex" in name:
        raise BackendError(
            f"{path} is {name}, and the frameworks disagree on the gradients of complex numbers.\n"
            "Pass the real and imaginary parts."
        )
    if "float" in name:
        return "float"
    return "whole" if name.startswith(("int", "uint", "bool")) else None


def _inward(value: Any, path: str, batcher: Batcher, *, copy: bool) -> Any:
    """An input as ``fn`` gets it."""
    if not batcher.owns(value):
        return _copy(value, path, batcher)
    if batcher.name == "tensorflow" and hasattr(value, "assign"):
        return value  # A model reads the variable itself.
    if batcher.device is not None:
        value = batcher._move(value, device=batcher.device)
    return batcher._unshared(value) if copy else value


def _is_traced(value: Any) -> bool:
    framework = framework_of(value)
    return framework in ("jax", "tensorflow") and module_for(framework).is_traced(value)


def _copy(value: Any, path: str, batcher: Batcher, dtype: Any = None) -> Any:
    if _is_traced(value):
        raise BackendError(
            f"{path} is being traced, so it has no values to hand over.\n"
            "Call vjp outside jax.jit and tf.function, and compile fn itself."
        )
    if dtype is None and (copied := copy_on_device(value, batcher)) is not None:
        return copied
    array = as_numpy(value, path)
    assert array is not None
    return batcher._wrap_leaf(HEAP.copy(array, dtype), path)


def _like(model: Any, value: Any, path: str, cast: bool = False) -> Any:
    """A copy of ``value`` in the framework and on the device of ``model``; if cast, its dtype."""
    batcher = batcher_of(model) if _is_traced(model) else batcher_of(model)._beside(model, None)
    if cast and dtype_name(value) != dtype_name(model):
        return _copy(value, path, batcher, as_dtype(dtype_name(model)))
    if not batcher._has_made(value):
        return _copy(value, path, batcher)
    return batcher._unshared(batcher._move(value, device=batcher.device))


def _paired(output: Any, gradient: Any, path: str) -> Iterator[tuple[str, Any]]:
    """The gradient of each output that has one, as a tensor like that output."""
    if gradient is None:
        return
    parts, given = _parts(output), _parts(gradient)
    if parts is not None:
        if given is None or given.keys() != parts.keys():
            found = f"a {name_type(type(gradient))}" if given is None else f"for {list(given)}"
            raise ValueError(
                f"{path} has the parts {list(parts)}, but its gradient is {found}.\n"
                "Give a gradient for each part, or None."
            )
        for key, part in parts.items():
            yield from _paired(part, given[key], f"{path}[{key!r}]")
        return
    if _kind(output) != "float":
        raise ValueError(f"{path} is not an array of floats.\nGive None as its gradient.")
    if isinstance(gradient, (int, float, np.generic)):
        gradient = np.asarray(gradient)
    if not _kind(gradient, f"the gradient of {path}"):
        raise TypeError(
            f"{path} is one array, but its gradient is a {name_type(type(gradient))}.\n"
            f"Give an array of shape {shape_of(output)}."
        )
    shape, other = shape_of(output), shape_of(gradient)
    if differ(shape, other):
        raise ValueError(
            f"{path} has shape {shape}, but its gradient has shape {other}.\n"
            "They must be equal; nothing is broadcast."
        )
    yield path, _like(output, gradient, path, cast=True)


def _cut_off(problem: str, batcher: Batcher) -> BackendError:
    return BackendError(
        f"{problem}, so no gradient can pass through fn.\n"
        f"Use {batcher.name}'s differentiable operations only, with no detach and no numpy, and "
        "pass TensorFlow's variables as inputs."
    )
