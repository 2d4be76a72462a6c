"""``forget_mult``: its arguments, and the choice of framework."""

from __future__ import annotations

from typing import Any

import numpy as np

from batchkit._core._dtypes import native
from batchkit._core._errors import name_type
from batchkit._core._tensors import as_numpy, owner

from . import _host
from ._checks import HALVES, check_dtypes, check_lengths, check_shapes, dtype_name
from ._frameworks import batcher_of, framework_of, module_for, unwrapped, without_autograph


@without_autograph
def forget_mult(
    f: Any, x: Any, h0: Any = None, *, lengths: Any = None, reverse: bool = False
) -> Any:
    """The recurrence of quasi-recurrent networks: ``h[t] = f[t] * x[t] + (1 - f[t]) * h[t - 1]``.

    ``f`` and ``x`` are (time, batch, hidden) floats of any backend, and so is the result ``h``, on
    their device. ``h0``, (batch, hidden), is the state before the first step, or zero. torch,
    TensorFlow, JAX and MXNet can differentiate ``h`` with respect to all three.

    ``lengths`` has an integer for each row of a batch that is padded on the right. Past its length
    a row's state is carried unchanged, so ``h[-1]`` holds each row's last state. With ``reverse``,
    each row runs from its last step to its first, and its last state is in ``h[0]``.

    Padding may hold anything, and its gradient is zero. ``f``, ``x`` and ``h0`` share one dtype,
    and nothing is broadcast. float16 and bfloat16 are computed in float32. numpy arrays beside a
    framework's tensors are constants. Keep ``lengths`` on the host, where it is checked. If it is
    traced and the CPU's kernel does not run, a length out of range counts as the nearest in range.

    On the CPU, the kernel uses further threads once each gets 4 MB of ``x``, within the process's
    CPUs, ``OMP_NUM_THREADS`` and ``torch.get_num_threads()``. It does not run in every case:

    - torch runs it eagerly and under ``torch.compile``, where ``fullgraph=True`` needs every array
      to be a tensor. ``torch.func``, forward mode, second derivatives, ``torch.export`` and
      ``torch.jit.trace`` use torch's own operations. On CUDA, a Triton kernel takes its place.
    - JAX runs it from version 0.6.1 on, also under ``jit``, ``vmap`` and ``checkpoint``. Second
      derivatives, arrays on a mesh and ``shard_map`` use JAX's own operations. ``jax.jvp`` and
      ``jax.export`` are errors where the kernel would run.
    - TensorFlow runs it eagerly and in a ``tf.function`` where no GPU is visible. Second
      derivatives, ``jit_compile=True`` and a SavedModel use TensorFlow's own operations, step by
      step if the number of steps is unknown. ``ForwardAccumulator`` is an error where the kernel
      would run. So is calling, from a function with ``jit_compile=True``, a ``tf.function`` that
      was traced with the kernel.
    - MXNet runs it for ``mx.nd`` and ``mx.np``. Second derivatives on a CPU and ``hybridize()`` are
      errors. The backward pass runs in the background, so a fork or an exit first waits for it.
    """
    if not isinstance(reverse, (bool, np.bool_)):
        raise TypeError(f"reverse must be True or False, not {reverse!r:.80}.")
    given = x
    f, x, h0 = _array("f", f), _array("x", x), None if h0 is None else _array("h0", h0)
    held = {"f": framework_of(f), "x": framework_of(x), "h0": framework_of(h0)}
    frameworks = [framework for framework in held.values() if framework is not None]
    if len(set(frameworks)) > 1:
        found = ", ".join(f"{name} is of {held[name]}" for name in held if held[name])
        raise TypeError(
            f"forget_mult needs tensors of one framework, but {found}.\n"
            "bk.convert takes values across, and bk.ops.vjp takes gradients too."
        )
    # Traced lengths with numpy's f and x also make a traced result.
    counter = framework_of(lengths)
    traced = counter is not None and module_for(counter).is_traced(lengths)
    framework = frameworks[0] if frameworks else counter if traced else None
    if lengths is not None and not traced:
        lengths = _on_host(lengths)
    check_dtypes(f, x, h0, lengths)
    check_shapes(f, x, h0, lengths)
    if lengths is not None and not traced:
        check_lengths(lengths, f)
        lengths = lengths.astype(np.int64)
    if framework is not None:
        # Copies, since the backward pass, or JAX's forward pass, reads them after this returns.
        f, x, h0 = (a if a is None or framework_of(a) else _copy(a) for a in (f, x, h0))
        return module_for(framework).forget_mult(f, x, h0, lengths, bool(reverse))
    h = _without_gradients(f, x, h0, lengths, bool(reverse))
    return batcher_of(given)._beside(given, None).from_numpy(h)


def _array(name: str, value: Any) -> Any:
    if framework_of(value) is not None:
        return value
    value = unwrapped(value)
    if owner(value) is None:
        raise TypeError(
            f"{name} must be an array or a tensor, not {name_type(type(value))}.\n"
            "For a list, use np.array. A symbol has no values: call forget_mult inside a Keras "
            "layer, and outside gluon's hybridize()."
        )
    return value if framework_of(value) else as_numpy(value, name)


def _on_host(lengths: Any) -> Any:
    array = None if isinstance(lengths, (list, np.ndarray)) else as_numpy(lengths, "lengths")
    if array is None:
        array = np.asarray(lengths)
    return array if array.size else array.astype(np.int64)


def _copy(array: Any) -> Any:
    return array.astype(native(array.dtype), order="C")


def _without_gradients(f: Any, x: Any, h0: Any, lengths: Any, reverse: bool) -> Any:
    dtype = f.dtype
    h0 = np.zeros(f.shape[1:], dtype) if h0 is None else h0
    if dtype_name(f) in HALVES:
        wide = [array.astype(np.float32) for array in (f, x, h0)]
        return _host.forward([*wide, lengths], reverse)[0].astype(dtype)
    return _host.forward([f, x, h0, lengths], reverse)[0]
