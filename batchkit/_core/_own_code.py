"""Telling the user's own modules from installed libraries."""

from __future__ import annotations

import functools
import os
import site
import sys
import sysconfig
from collections.abc import Callable
from types import MemberDescriptorType
from typing import Any


def is_own_module(name: object) -> bool:
    """Whether a module is the program's own: not Python's, batchkit's or an installed library's."""
    if not isinstance(name, str):
        return False
    package = name.partition(".")[0]
    if package == "batchkit":
        return False
    file = getattr(sys.modules.get(name), "__dict__", {}).get("__file__")
    if isinstance(file, str):
        return not is_installed(file)
    # A notebook's code has no file, and neither has a module that is built into Python.
    return package not in sys.stdlib_module_names


def is_installed(path: str) -> bool:
    return path.startswith(_installed())


def attributes_of(value: Any) -> dict[str, Any] | None:
    """Those of a plain holder of values, such as a sample of the user's own class; else None."""
    slots = _slots(type(value))
    if slots is None:
        return None
    held = {name: getattr(value, name) for name in slots if hasattr(value, name)}
    return {**getattr(value, "__dict__", {}), **held}


def _slots_of(kind: type) -> tuple[str, ...] | None:
    """None for a class that does more than hold values: a dataset, a function or a handle."""
    if kind.__qualname__ in ("SimpleNamespace", "Namespace") and not is_own_module(kind.__module__):
        return ()
    is_own = all(is_own_module(base.__module__) for base in kind.__mro__[:-1])
    acts = any(name in vars(base) for base in kind.__mro__ for name in ("__del__", "__call__"))
    if kind is object or not is_own or acts:
        return None
    members = (item for base in kind.__mro__ for item in vars(base).items())
    return tuple(name for name, member in members if type(member) is MemberDescriptorType)


_slots: Callable[[Any], tuple[str, ...] | None] = functools.lru_cache(maxsize=256)(_slots_of)


@functools.cache
def _installed() -> tuple[str, ...]:
    folders = {sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")}
    folders.update(site.getsitepackages(), [site.getusersitepackages()])
    return tuple(folder + os.sep for folder in folders)
