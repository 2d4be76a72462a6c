"""torch has no read-only tensors, and writes through a read-only array that it has wrapped."""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np
import torch

_OPERATORS = "add and floordiv lshift matmul mod mul or pow rshift sub truediv div xor"
_ASSIGNMENTS = {"__setitem__", *(f"__i{name}__" for name in _OPERATORS.split())}
_AS_ARRAY = ("numpy", "__array__")

# torch warns of a read-only array once in a process. For one that is lent, the warning is untrue.
with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    torch.from_numpy(np.frombuffer(b"\0", np.uint8))


class RefuseWrites(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Inside ``with``, an op of this thread that would write to ``lent`` raises ``refusal``."""

    def __init__(self, lent: list[Any], refusal: type[BaseException]) -> None:
        super().__init__()
        self._lent, self._refusal = lent, refusal

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        in_place = name.endswith("_") and not name.endswith("__")
        target = kwargs.get("out")
        if in_place or name in _ASSIGNMENTS or kwargs.get("inplace"):
            target = args[0] if args else list(kwargs.values())
        if target is not None and self._is_lent(target):
            raise self._refusal
        result = function(*args, **kwargs)
        if name in _AS_ARRAY and self._is_lent(args[0]):
            result.flags.writeable = False
        return result

    def _is_lent(self, value: Any) -> bool:
        if isinstance(value, (list, tuple)):
            return any(map(self._is_lent, value))
        if not isinstance(value, torch.Tensor) or value.layout != torch.strided:
            return False
        address = value.data_ptr()
        return any(first <= address <= last for first, last in map(_bounds, self._lent))


def _bounds(value: Any) -> tuple[int, int]:
    """The addresses of the first and of the last item."""
    if isinstance(value, np.ndarray):
        start, steps = value.ctypes.data, value.strides
    else:
        start, steps = value.data_ptr(), tuple(step * value.itemsize for step in value.stride())
    spans = [step * (size - 1) for step, size in zip(steps, value.shape)]
    return start + sum(min(span, 0) for span in spans), start + sum(max(span, 0) for span in spans)
