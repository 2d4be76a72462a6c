"""The module that speaks for each framework. Each imports its framework, so they load late.

Such a module has:

- ``forget_mult(f, x, h0, lengths, reverse)`` for checked arguments, some of which may be numpy
  arrays that nobody else holds;
- ``is_traced(tensor)``: whether its values cannot be read yet;
- ``pullback(fn, inputs)``, which calls ``fn(inputs)`` for a list of float tensors. It returns that
  list, and a function from gradients for it, None where there is none, to those of ``inputs``.
  That function returns None if the outputs lead nowhere.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, TypeVar

from batchkit._core._tensors import owner
from batchkit.backends import Batcher

_F = TypeVar("_F", bound=Callable[..., Any])


def without_autograph(function: _F) -> _F:
    """Mark a function as TensorFlow's ``do_not_convert`` does, without importing TensorFlow."""
    function.__dict__["autograph_info__"] = None
    return function


def framework_of(value: Any) -> str | None:
    """The framework that can differentiate ``value``, in a way that torch.compile can trace."""
    if _is_a(value, "torch", "Tensor"):
        return "torch"
    if _is_a(value, "jax", "Array"):
        return "jax"
    if _is_a(value, "mxnet.ndarray", "NDArray"):
        return "mxnet"
    if _is_a(value, "tensorflow", "Tensor") or _is_a(value, "tensorflow", "Variable"):
        return "tensorflow"
    return None


def batcher_of(tensor: Any) -> Batcher:
    found = owner(tensor)
    assert isinstance(found, Batcher)
    return found


def unwrapped(value: Any) -> Any:
    """The framework's own tensor or variable behind one of Keras 3's variables."""
    wraps = framework_of(value) is None and _is_a(value, "keras", "Variable")
    return value.value if wraps else value


def _is_a(value: Any, module: str, name: str) -> bool:
    """``isinstance``, without importing the module."""
    kind = getattr(sys.modules.get(module), name, None)
    return kind is not None and isinstance(value, kind)


def module_for(framework: str) -> Any:
    # Statements, since torch.compile cannot trace importlib.
    if framework == "torch":
        from . import _torch

        return _torch
    if framework == "jax":
        from . import _jax

        return _jax
    if framework == "mxnet":
        from . import _mxnet

        return _mxnet
    from . import _tensorflow

    return _tensorflow
