"""Telling the user's own modules from installed libraries, and what a function names and holds."""

from __future__ import annotations

import contextlib
import dis
import functools
import os
import site
import sys
import sysconfig
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType, MemberDescriptorType
from typing import Any, NamedTuple

import numpy as np


class Uses(NamedTuple):
    variables: list[str]  # The global ones that it reads.
    imports: list[str]  # With a dot for each level of a relative import.
    assigned: list[str]  # The global variables that it sets, apart from its inner functions.


def is_own_module(name: object) -> bool:
    """Whether a module is the program's own: not Python's, batchkit's or an installed library's."""
    if not isinstance(name, str):
        return False
    package = name.partition(".")[0]
    if package == "batchkit":
        return False
    # A library's compiled part, such as torch._C._nn, may have no file of its own.
    own, top = (
        getattr(sys.modules.get(x), "__dict__", {}).get("__file__") for x in (name, package)
    )
    file = own or top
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
    # An environment may be laid over another, and take its libraries from there.
    beside_numpy = os.path.dirname(os.path.dirname(np.__file__))
    if os.path.basename(beside_numpy) == "site-packages":
        folders.add(beside_numpy)
    return tuple(folder + os.sep for folder in folders)


def nested(code: CodeType) -> Iterator[CodeType]:
    """A function's code, and that of the functions and classes in it."""
    yield code
    for constant in code.co_consts:
        if type(constant) is CodeType:
            yield from nested(constant)


def names_in(code: CodeType) -> list[str]:
    """Of attributes and globals alike. It is much quicker than ``uses``."""
    return [name for part in nested(code) for name in part.co_names]


@functools.lru_cache(4096)
def uses(code: CodeType) -> Uses:
    found = Uses([], [], [])
    for part in nested(code):
        steps = [step for step in dis.get_instructions(part) if step.opname != "EXTENDED_ARG"]
        for at, step in enumerate(steps):
            if step.opname in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"):
                found.variables.append(step.argval)
            elif step.opname == "STORE_GLOBAL" and part is code:
                found.assigned.append(step.argval)
            elif step.opname == "IMPORT_NAME":
                found.imports.append("." * steps[at - 2].argval + step.argval)
    return found


def cells(function: FunctionType) -> dict[str, Any]:
    """The variables of a function's closure that have a value."""
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        with contextlib.suppress(ValueError):
            found[name] = cell.cell_contents
    return found
