"""``forget_mult`` and its gradients on CUDA. They follow ``_steps.py``, step for step.

Each thread keeps one state in a register and walks along the time axis, so a pass reads and writes
each element once.
"""

# Triton reads these annotations as objects, so this module does not postpone them.

import functools
from typing import Any

import torch
import triton
import triton.language as tl

from ._checks import check_shapes

_BLOCK = 128


@triton.jit  # type: ignore[untyped-decorator]
def _forward(  # type: ignore[no-untyped-def]
    f, x, h0, lengths, h, steps, width, hidden, REVERSE: tl.constexpr, BLOCK: tl.constexpr
):
    own = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    real = own < width
    length = tl.load(lengths + own // hidden, real, 0)
    state = tl.load(h0 + own, real, 0)
    for step in tl.range(steps, num_stages=4):
        t = steps - 1 - step if REVERSE else step
        at = tl.cast(t, tl.int64) * width + own
        gate = tl.load(f + at, real, 0)
        state = tl.where(t < length, gate * tl.load(x + at, real, 0) + (1 - gate) * state, state)
        tl.store(h + at, state, real)


@triton.jit  # type: ignore[untyped-decorator]
def _backward(  # type: ignore[no-untyped-def]
    f, x, h0, lengths, h, dh, df, dx, dh0, steps, width, hidden,
    REVERSE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    own = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    real = own < width
    length = tl.load(lengths + own // hidden, real, 0)
    first = tl.load(h0 + own, real, 0)
    carry = tl.full([BLOCK], 0, first.dtype)
    for step in tl.range(steps, num_stages=4):
        t = step if REVERSE else steps - 1 - step
        at = tl.cast(t, tl.int64) * width + own
        has_earlier = step < steps - 1
        back = tl.where(has_earlier, width, 0)
        earlier = tl.load(h + (at + back if REVERSE else at - back), real, 0)
        change = tl.load(x + at, real, 0) - tl.where(has_earlier, earlier, first)
        gate, total = tl.load(f + at, real, 0), carry + tl.load(dh + at, real, 0)
        live = t < length
        tl.store(df + at, tl.where(live, total * change, 0), real)
        tl.store(dx + at, tl.where(live, total * gate, 0), real)
        carry = tl.where(live, total * (1 - gate), total)
    tl.store(dh0 + own, carry, real)


def _run(kernel: Any, results: int, *arguments: Any) -> list[Any]:
    f, x, h0, lengths, *more, reverse = arguments
    # In a compiled function, this may be the first sight of the shapes.
    check_shapes(f, x, h0, lengths)
    steps, rows, hidden = f.shape
    if lengths is None:
        lengths = torch.full((rows,), steps, device=f.device)
    given = [tensor.contiguous() for tensor in (f, x, h0, lengths.to(torch.int64), *more)]
    made = [like.new_empty(like.shape) for like in (f, x, h0)[:results]]
    if not f.numel():
        return [tensor.zero_() for tensor in made]
    width = rows * hidden
    # Triton launches on the current device. Its interpreter's tensors have the number -1.
    with torch.cuda.device(f.get_device()):
        kernel[(triton.cdiv(width, _BLOCK),)](*given, *made, steps, width, hidden, reverse, _BLOCK)
    return made


forward = functools.partial(_run, _forward, 1)  # [h] from f, x, h0, lengths, reverse.
backward = functools.partial(_run, _backward, 3)  # [df, dx, dh0] from those with h and dh.
