"""What is more than a plain torch tensor: subclasses, and objects with a ``to`` of their own."""

from __future__ import annotations

import copy
import inspect
import warnings
from types import MemberDescriptorType
from typing import Any

from batchkit._core._batch import Batch, TupleBatch
from batchkit._core._errors import name_type
from batchkit._core._subclasses import Subclass
from batchkit._core._tree import children, map_leaves


def as_subclass(tensor: Any, subclass: Subclass) -> Any:
    made = tensor.as_subclass(subclass.cls)
    for name, value in subclass.attributes.items():
        object.__setattr__(made, name, value)
    return made


def attributes_of(tensor: Any) -> dict[str, Any]:
    slots = [
        name
        for cls in type(tensor).__mro__
        for name, member in vars(cls).items()
        if isinstance(member, MemberDescriptorType) and hasattr(tensor, name)
    ]
    return {**vars(tensor), **{name: getattr(tensor, name) for name in slots}}


def with_attributes(made: Any, original: Any) -> Any:
    """torch gives the result of ``to`` or ``clone`` the subclass, but not its attributes."""
    if made is not original and type(made) is type(original):
        for name, value in {**attributes_of(original), **attributes_of(made)}.items():
            object.__setattr__(made, name, value)
    return made


def has_own_to(value: Any) -> bool:
    return callable(getattr(type(value), "to", None)) and not isinstance(value, (Batch, TupleBatch))


def moved_by_itself(value: Any, device: Any, non_blocking: bool = False) -> Any:
    """``value.to(device)``. A method of that name may also be about units, or time zones."""
    import torch

    try:
        options = {"non_blocking": True} if non_blocking and _takes_non_blocking(value.to) else {}
        # Many such methods work in place, and the object may still be the source's own.
        own = copy.copy(value)
        moved = own.to(device, **options)
        return own if moved is None else moved
    except RuntimeError:  # torch's own failures, such as a full device.
        raise
    except Exception as error:
        if children(value) is None:
            warnings.warn(
                f"a {name_type(type(value))} stays where it is, since its to() does not take "
                f"the device: {error!r:.200}.\nMove it yourself, or leave it out with bk.Drop().",
                stacklevel=2,
            )
    return map_leaves(
        lambda part, _: part.to(device) if isinstance(part, torch.Tensor) else part, value
    )


def _takes_non_blocking(method: Any) -> bool:
    try:
        inspect.signature(method).bind(None, non_blocking=True)
    except (TypeError, ValueError):
        return False
    return True
