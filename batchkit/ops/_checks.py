"""Checks of arguments, in any framework."""

from __future__ import annotations

from typing import Any

import numpy as np

from batchkit._core._tensors import Array

HALVES = ("float16", "bfloat16")
_ANY = (None, None, None)


def dtype_name(tensor: Any) -> str:
    dtype = tensor.dtype
    if isinstance(dtype, type):  # MXNet's.
        return np.dtype(dtype).name
    return str(getattr(dtype, "name", dtype)).removeprefix("torch.")


def check_dtypes(f: Any, x: Any, h0: Any, lengths: Any) -> None:
    names = {name: dtype_name(a) for name, a in (("f", f), ("x", x), ("h0", h0)) if a is not None}
    if len(set(names.values())) > 1 or names["f"] not in ("float32", "float64", *HALVES):
        found = ", ".join(f"{name} is {dtype}" for name, dtype in names.items())
        raise TypeError(
            f"forget_mult needs one float dtype, but {found}.\n"
            "Cast them all to float32, float64, float16 or bfloat16."
        )
    if lengths is not None and not dtype_name(lengths).startswith(("int", "uint")):
        raise TypeError(
            f"lengths must be integers, not {dtype_name(lengths)}.\n"
            "bk.Pad(lengths=...) gives them, and so does the sum of a mask over time."
        )


def check_shapes(f: Any, x: Any, h0: Any, lengths: Any) -> None:
    shape, other = shape_of(f), shape_of(x)
    if differ(shape, _ANY) or differ(other, _ANY) or differ(shape, other):
        raise ValueError(
            f"f has shape {shape} and x has shape {other}.\n"
            "Both must be (time, batch, hidden), as bk.Pad(time_major=True) gives."
        )
    shape = shape or _ANY
    if h0 is not None and differ(shape_of(h0), shape[1:]):
        raise ValueError(
            f"h0 has shape {shape_of(h0)}, but f and x have shape {shape}.\n"
            f"It must be (batch, hidden): {shape[1:]}."
        )
    if lengths is not None and differ(shape_of(lengths), shape[1:2]):
        raise ValueError(
            f"lengths has shape {shape_of(lengths)}, but f and x have shape {shape}.\n"
            f"They are (time, batch, hidden), so it must be {shape[1:2]}."
        )


def not_dense(kind: object) -> TypeError:
    return TypeError(f"an array is stored as {kind}, which is not supported.\nMake it dense.")


def check_lengths(lengths: Array, f: Any) -> None:
    steps = (shape_of(f) or _ANY)[0]
    if steps is None:
        return
    for row in np.flatnonzero((lengths < 0) | (lengths > steps))[:1]:
        raise ValueError(
            f"lengths[{row}] is {lengths[row]}, but f and x have {steps} steps.\n"
            f"Each length must be from 0 to {steps}; time is the first axis."
        )


def shape_of(tensor: Any) -> Any:
    """None stands for a size, or a whole shape, that ``tf.function`` does not know yet."""
    return None if getattr(tensor.shape, "rank", 0) is None else tuple(tensor.shape)


def differ(one: Any, other: Any) -> bool:
    """Whether two shapes are known to be unequal."""
    if one is None or other is None:
        return False
    return len(one) != len(other) or any(
        a is not None and b is not None and a != b for a, b in zip(one, other)
    )
