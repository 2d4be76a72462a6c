"""Checks of ``forget_mult``'s arguments, in any framework."""

from __future__ import annotations

from typing import Any

import numpy as np

from batchkit._core._tensors import Array

HALVES = ("float16", "bfloat16")


def dtype_name(tensor: Any) -> str:
    dtype = tensor.dtype
    if isinstance(dtype, type):  # MXNet's.
        return np.dtype(dtype).name
    return str(getattr(dtype, "name", dtype)).removeprefix("torch.")


def check_dtypes(f: Any, x: Any, h0: Any, lengths: Any) -> None:
    names = {name: dtype_name(a) for name, a in (("f", f), ("x", x), ("h0", h0)) if a is not None}
    if len(set(names.values())) > 1 or names["f"] not in ("float32", "float64", *HALVES):
        found = ", ".join(f"{name} is {dtype}" for name, dtype in names.items())
        raise TypeError(f"forget_mult needs one float dtype, but {found}.\nCast them to one.")
    if lengths is not None and not dtype_name(lengths).startswith(("int", "uint")):
        raise TypeError(
            f"lengths must be integers, not {dtype_name(lengths)}.\n"
            "bk.Pad(lengths=...) gives them, and so does the sum of a mask over time."
        )


def check_shapes(f: Any, x: Any, h0: Any, lengths: Any) -> None:
    shape, other = _shape(f, 3), _shape(x, 3)
    if len(shape) != 3 or _differ(shape, other):
        raise ValueError(
            f"f has shape {shape} and x has shape {other}.\n"
            "Both must be (time, batch, hidden), as bk.Pad(time_major=True) gives."
        )
    if h0 is not None and _differ(_shape(h0, 2), shape[1:]):
        raise ValueError(
            f"h0 has shape {_shape(h0, 2)}, but f and x have shape {shape}.\n"
            f"It must be (batch, hidden): {shape[1:]}."
        )
    if lengths is not None and _differ(_shape(lengths, 1), shape[1:2]):
        raise ValueError(
            f"lengths has shape {_shape(lengths, 1)}, but f and x have shape {shape}.\n"
            f"They are (time, batch, hidden), so it must be {shape[1:2]}."
        )


def check_lengths(lengths: Array, f: Any) -> None:
    steps = _shape(f, 3)[0]
    if steps is None:
        return
    for row in np.flatnonzero((lengths < 0) | (lengths > steps))[:1]:
        raise ValueError(
            f"lengths[{row}] is {lengths[row]}, but f and x have {steps} steps.\n"
            f"Each length must be from 0 to {steps}; time is the first axis."
        )


def _shape(tensor: Any, rank: int) -> tuple[Any, ...]:
    """None stands for a size that ``tf.function`` does not know yet."""
    return (None,) * rank if getattr(tensor.shape, "rank", 0) is None else tuple(tensor.shape)


def _differ(one: tuple[Any, ...], other: tuple[Any, ...]) -> bool:
    return len(one) != len(other) or any(
        a is not None and b is not None and a != b for a, b in zip(one, other)
    )
