"""The table of tensor types. Backends fill it in; the layers below them only look things up."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from ._errors import BackendError, log, name_field
from ._tree import UNCHANGING, children

Array = NDArray[Any]
_WALKED = UNCHANGING | {dict, list, tuple, np.ndarray}


class Framework(Protocol):
    """The part of a ``Batcher`` that is needed to handle its tensors."""

    device: Any

    def owns(self, value: Any) -> bool: ...
    def to_numpy(self, tensor: Any) -> Array: ...
    def _move(self, tensor: Any, *args: Any, **kwargs: Any) -> Any: ...
    def _moves_whole(self, value: Any) -> bool: ...
    def _subclass(self, tensor: Any) -> Any: ...
    def _unshared(self, tensor: Any) -> Any: ...
    def _tensor_types(self) -> tuple[type, ...]: ...
    def _on(self, device: Any) -> Framework: ...


_frameworks: dict[type, Framework] = {}
_awaited: dict[str, Callable[[], Framework]] = {}
_owners: dict[type, Framework | None] = {}
# The copier adds types such as paths, which holds only while no framework claims them.
_unchanging = set(UNCHANGING)


def add_framework(framework: Framework) -> None:
    if type(framework) not in _frameworks:
        # The entry serves all tensors of its type, so it must not have one caller's device.
        plain = framework if framework.device is None else framework._on(None)
        _frameworks[type(framework)] = plain
        _reset_owners()


def _reset_owners() -> None:
    _owners.clear()
    _unchanging.intersection_update(UNCHANGING)
    # torch.compile can trace a look-up in the table, but not the search that fills it.
    _owners.update({cls: known for known in frameworks() for cls in known._tensor_types()})


def frameworks() -> list[Framework]:
    return list(_frameworks.values())


def framework_of_class(cls: type) -> Any:
    if cls not in _frameworks:
        add_framework(cls())
    return _frameworks[cls]


def await_framework(module: str, make: Callable[[], Framework]) -> None:
    """Add ``make()`` to the table once somebody else has imported ``module``."""
    _awaited[module] = make


def notice_frameworks() -> None:
    """Add the awaited frameworks that have been imported since the last call."""
    for module in tuple(_awaited):
        if module in sys.modules:
            make = _awaited.get(module)  # Another thread may have got here first.
            if make is not None and sys.modules[module] is not None:
                try:
                    add_framework(make())
                except Exception:  # It was merely imported. Choosing it raises the error again.
                    log.debug("The tensors of %s will not be recognised.", module, exc_info=True)
            _awaited.pop(module, None)


def owner(value: Any) -> Framework | None:
    """The framework whose tensor or array ``value`` is, if any."""
    try:
        return _owners[type(value)]
    except KeyError:
        notice_frameworks()
        # Latest first, so that a framework whose tensors subclass ndarray comes before numpy.
        found = next((f for f in reversed(frameworks()) if f.owns(value)), None)
        if len(_owners) > 1024:  # Programs that make a class for each row must not fill memory.
            _reset_owners()
        _owners[type(value)] = found
        return found


def mover(value: Any) -> Framework | None:
    """The framework that takes a tensor, or an object with its own ``to``, to a device."""
    if not hasattr(value, "to") or owner(value) is not None:
        return owner(value)
    return next((known for known in frameworks() if known._moves_whole(value)), None)


def as_numpy(value: Any, path: str) -> Array | None:
    """A plain ndarray over ``value`` if it is an array or any framework's tensor, else None."""
    if type(value) is np.ndarray:
        return value
    framework = owner(value)
    if framework is None:
        return None
    try:
        return framework.to_numpy(value)
    except BackendError as error:
        raise in_field(error, path) from error.__cause__


def are_opaque(values: list[Any]) -> bool:
    """Whether they are objects such as paths, in which a walk would find no array and no parts.

    It says False of plain values, which a walk passes over more quickly than this could tell.
    """
    if not values or type(values[0]) in _WALKED:
        return False
    return all(
        children(value) is None and owner(value) is None and not isinstance(value, np.void)
        for value in dict(zip(map(type, values), values)).values()
    )


def in_field(error: BackendError, path: str) -> BackendError:
    return BackendError(f"{name_field(path)}: {error}")
