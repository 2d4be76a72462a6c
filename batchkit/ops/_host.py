"""``forget_mult`` and its gradients on arrays in host memory."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from batchkit._core._dtypes import native
from batchkit._core._kernels import has_kernel
from batchkit._core._tensors import Array
from batchkit._memory._private import Buffers

from . import _steps, _threads
from ._checks import check_lengths, check_shapes

_forward: Callable[..., None] = _steps.forward
_backward: Callable[..., None] = _steps.backward
if _IS_COMPILED := has_kernel("ops._kernel"):
    from ._kernel import backward as _backward
    from ._kernel import forward as _forward

_BUFFERS = Buffers()


def forward(
    arrays: Sequence[Any], reverse: bool, out: Sequence[Array] = (), most_threads: int | None = None
) -> Sequence[Array]:
    """``[h]`` from ``f, x, h0, lengths``."""
    return _run(_forward, 1, arrays, reverse, out, most_threads)


def backward(
    arrays: Sequence[Any], reverse: bool, out: Sequence[Array] = (), most_threads: int | None = None
) -> Sequence[Array]:
    """``[df, dx, dh0]`` from ``f, x, h0, lengths, h, dh``."""
    return _run(_backward, 3, arrays, reverse, out, most_threads)


def _run(
    sweep: Callable[..., None],
    results: int,
    arrays: Sequence[Any],
    reverse: bool,
    out: Sequence[Array],
    most_threads: int | None,
) -> Sequence[Array]:
    f, x, h0, lengths, *more = map(_plain, arrays)
    # In a compiled function, this is the first sight of the lengths, and perhaps of the shapes.
    check_shapes(f, x, h0, lengths)
    steps, rows, _ = f.shape
    if lengths is None:
        lengths = np.full(rows, steps, np.int64)
    else:
        check_lengths(lengths, f)
    out = out or [_BUFFERS.empty(like.shape, like.dtype) for like in (f, x, h0)[:results]]
    work = functools.partial(sweep, f, x, h0, lengths.astype(np.int64), reverse, *more, *out)
    threads = _threads.threads_for(f.nbytes, steps) if _IS_COMPILED else 1
    _threads.share(work, rows, min(threads, most_threads or threads))
    return out


def _plain(value: Any) -> Any:
    if value is None:
        return None
    array = np.asarray(value)
    if array.flags.c_contiguous and array.flags.aligned and array.dtype.isnative:
        return array
    return _BUFFERS.copy(array, native(array.dtype))
