"""Backends by name."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from batchkit._core._errors import BackendError
from batchkit._core._tensors import add_framework, await_framework, notice_frameworks

from ._batcher import Batcher
from ._jax import JaxBatcher
from ._mxnet import MXNetBatcher
from ._numpy import NumpyBatcher
from ._tensorflow import TensorFlowBatcher
from ._torch import TorchBatcher

_FRAMEWORKS = (TorchBatcher, TensorFlowBatcher, MXNetBatcher, JaxBatcher)
_BUILT_IN: dict[str, Callable[..., Batcher]] = {
    "numpy": NumpyBatcher,
    **{batcher.name: batcher for batcher in _FRAMEWORKS},
    "tf": TensorFlowBatcher,
}
_factories = dict(_BUILT_IN)
_made: dict[str, Batcher] = {}

add_framework(NumpyBatcher())
for _batcher in _FRAMEWORKS:
    await_framework(_batcher.name, _batcher)
notice_frameworks()


def register_backend(name: str, factory: Callable[..., Batcher]) -> None:
    """Make ``backend=name`` work.

    ``factory`` is usually a ``Batcher`` subclass. It is called on first use, with no arguments, or
    with ``device=`` if the user names one. A package can also list it in the entry point group
    ``batchkit.backends``.
    """
    if not isinstance(name, str) or not callable(factory) or isinstance(factory, Batcher):
        raise TypeError(
            "register_backend takes a name and a Batcher subclass, or a function that makes one."
        )
    if name in _BUILT_IN:
        raise BackendError(f"{name!r} is a built-in backend.\nRegister yours under another name.")
    _factories[name] = factory
    _made.pop(name, None)


def make_backend(name: str, device: Any = None) -> Batcher:
    if device is None and name in _made:
        return _made[name]
    try:
        factory = _factories.get(name) or _entry_point(name)
        batcher = factory() if device is None else factory(device=device)
    except ImportError as error:
        raise BackendError(
            f"the {name} backend cannot be loaded ({error}).\n"
            f"Install {error.name or 'its library'}."
        ) from error
    if not isinstance(batcher, Batcher):
        raise BackendError(f"the factory of backend {name!r} gave {batcher!r}, not a Batcher.")
    add_framework(batcher)
    if device is None:
        _made[name] = batcher
    return batcher


def _entry_point(name: str) -> Callable[..., Batcher]:
    from importlib.metadata import entry_points  # It takes a third as long to import as numpy.

    points = {point.name: point for point in entry_points(group="batchkit.backends")}
    if name not in points:
        choices = ", ".join(map(repr, {**_factories, **points}))
        raise BackendError(f"there is no backend {name!r}.\nThe choices are: {choices}.")
    _factories[name] = points[name].load()
    return _factories[name]
