"""``forget_mult`` by a framework's own operations, which that framework can differentiate."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple


class Operations(NamedTuple):
    """What the frameworks spell differently. ``flip`` and ``concat`` work on the first axis."""

    where: Callable[[Any, Any, Any], Any]
    flip: Callable[[Any], Any]
    concat: Callable[[list[Any]], Any]
    # a[0], b[0], a[1], b[1], ...
    interleave: Callable[[Any, Any], Any]
    # For each step, the lengths less its number, as (time, batch, 1).
    steps_left: Callable[[Any, Any], Any]


def in_pairs(ops: Operations, keep: Any, add: Any, h0: Any) -> Any:
    """``h[t] = keep[t] * h[t - 1] + add[t]``, where ``h0`` has a time axis of one.

    Two steps make one of the same form, so this needs about log2(time) rounds of operations. On a
    GPU, a round for each step would spend its time in launching them.
    """
    steps = add.shape[0]
    if steps <= 1:
        return keep * h0 + add
    if steps % 2:
        h = in_pairs(ops, keep[:-1], add[:-1], h0)
        return ops.concat([h, keep[-1:] * h[-1:] + add[-1:]])
    keep0, keep1, add0, add1 = keep[::2], keep[1::2], add[::2], add[1::2]
    odd = in_pairs(ops, keep1 * keep0, keep1 * add0 + add1, h0)
    return ops.interleave(keep0 * ops.concat([h0, odd])[:-1] + add0, odd)


def scan(
    ops: Operations,
    f: Any,
    x: Any,
    h0: Any,
    lengths: Any,
    reverse: bool,
    solve: Callable[[Operations, Any, Any, Any], Any] = in_pairs,
) -> Any:
    if lengths is not None:
        left = ops.steps_left(lengths, f)
        # Before any arithmetic, or a NaN in the padding would reach the gradients.
        f, x = ops.where(left > 0, f, 0), ops.where(left > 0, x, 0)
    if reverse:
        return ops.flip(solve(ops, ops.flip(1 - f), ops.flip(f * x), h0[None]))
    h = solve(ops, 1 - f, f * x, h0[None])
    # Each step is rounded in its own way, but a carried state must be the same at all of them.
    return h if lengths is None else ops.where(left > 1, h, h[-1:])
