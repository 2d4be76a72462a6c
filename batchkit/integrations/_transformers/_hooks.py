"""Putting methods of ours in the place of one Trainer's."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Iterable, Mapping
from typing import Any

from batchkit._core._errors import BackendError, name_type, require


def check_trainer(trainer: Any, who: str) -> None:
    purpose = f"bk.integrations.transformers.{who}"
    transformers = require("transformers", purpose)
    require("torch", purpose)
    require("accelerate", purpose)
    if not isinstance(trainer, transformers.Trainer):
        raise TypeError(
            f"{who} needs a transformers.Trainer, not a {name_type(type(trainer))}.\n"
            "Build the Trainer first, and pass it in."
        )


def check_hooks(trainer: Any, hooks: Mapping[str, tuple[str, ...]], who: str, of: str = "") -> None:
    """Each method of the Trainer, or of its attribute ``of``, has these leading parameters."""
    import transformers

    owner = getattr(trainer, of, None) if of else trainer
    cls = type(owner) if of else transformers.Trainer
    for name, leading in hooks.items():
        try:
            base = tuple(inspect.signature(getattr(cls, name)).parameters)
            inspect.signature(getattr(owner, name)).bind_partial(*leading)
            fits = base[1 : len(leading) + 1] == leading
        except (AttributeError, TypeError):
            fits = False
        if not fits:
            raise BackendError(
                f"{who} relies on {name}({', '.join(leading)}), which "
                f"{name_type(type(trainer))} lacks in transformers {transformers.__version__}.\n"
                "Keep those parameters in a subclass, or install transformers 5.27."
            )


def reroute(owner: Any, names: Iterable[str], attribute: str, stand_in: object) -> None:
    """``owner.name(...)`` becomes ``stand_in.name(owner, the old method, ...)``."""
    # Wrappers on the instance would make a cycle. A dropped Trainer would then keep its model until
    # a collection, and that would wait five seconds for each persistent worker.
    cls = type(owner)
    members = {name: _wrap(cls, name, vars(owner).pop(name, None), attribute) for name in names}
    members.update({attribute: stand_in}, __module__=cls.__module__, __qualname__=cls.__qualname__)
    owner.__class__ = type(cls.__name__, (cls,), members)


def _wrap(cls: type, name: str, assigned: Any, attribute: str) -> Any:
    """``assigned`` is what the user had put on the instance in place of the method, if anything."""
    method = getattr(cls, name)

    @functools.wraps(method)
    def wrapper(owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        call = assigned or method.__get__(owner)
        return getattr(getattr(owner, attribute), name)(owner, call, *args, **kwargs)

    return wrapper
