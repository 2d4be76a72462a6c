"""What a function or a class of the user's consists of, and what stands for a library's."""

from __future__ import annotations

import functools
import importlib.metadata
import importlib.util
import os
import sys
import types
from collections.abc import Iterator
from typing import Any

from batchkit._core._own_code import cells, is_installed, is_own_module, uses

# Python adds these to a class, some of them only once it is pickled, and none changes what it does.
_BOOKKEEPING = {
    "__dict__", "__weakref__", "__doc__", "__module__", "__slotnames__", "__firstlineno__",
    "__annotations__", "__annotate_func__", "__annotations_cache__", "__dataclass_fields__",
    "__orig_bases__", "__parameters__", "_abc_impl",
}  # fmt: skip
_READS_ANY_GLOBAL = frozenset({"eval", "exec", "globals", "__import__"})


class NoKey(Exception):
    """Says what cannot be hashed exactly."""


def form_of(value: Any, texts: list[str]) -> str:
    """Code without its names or line numbers. Its constant strings are added to ``texts``."""
    if type(value) is str:
        texts.append(value)
    if type(value) in (tuple, frozenset):
        parts = value if type(value) is tuple else sorted(value, key=repr)
        return f"{type(value).__name__}({','.join(form_of(part, texts) for part in parts)})"
    if type(value) is not types.CodeType:
        return ascii(value)
    counts = value.co_argcount, value.co_posonlyargcount, value.co_kwonlyargcount
    names = value.co_names, value.co_varnames, value.co_freevars, value.co_cellvars
    flow = value.co_code, value.co_flags, getattr(value, "co_exceptiontable", b"")
    return ascii((counts, names, flow)) + form_of(value.co_consts, texts)


def captured(function: types.FunctionType) -> dict[str, Any]:
    """The values of its closure and defaults, and in the user's own code of its globals."""
    scope = function.__globals__
    found = {f"default {at}": value for at, value in enumerate(function.__defaults__ or ())}
    held = {"named": function.__kwdefaults__ or {}, "own": vars(function), "cell": cells(function)}
    found |= {f"{kind} {name}": value for kind in held for name, value in held[kind].items()}
    if not is_own_function(function):
        return {**found, "library": library(scope["__name__"])}
    variables, imports, _ = uses(function.__code__)
    for name in sorted(_READS_ANY_GLOBAL.intersection(variables).difference(scope)):
        raise NoKey(f"{function.__qualname__} calls {name}")
    found |= {f"import {name}": library(name) for name in imports}
    return found | {f"global {name}": scope[name] for name in variables if name in scope}


def is_own(module: str) -> bool:
    # A module inside a compiled library has no file that tells where it is installed.
    return is_own_module(module) and is_own_module(module.partition(".")[0])


def is_own_function(function: types.FunctionType) -> bool:
    # Not __module__, which a library's decorator copies from the function that it wraps.
    return is_own(function.__globals__.get("__name__", "__main__"))


def members(cls: type) -> Iterator[tuple[str, Any]]:
    return ((name, value) for name, value in vars(cls).items() if name not in _BOOKKEEPING)


def library(module: str) -> str:
    """The release of the installed library that a module is in, found without importing it."""
    return _release(module.partition(".")[0])


@functools.cache
def _release(package: str) -> str:
    if package in sys.stdlib_module_names:
        return f"Python {sys.version_info[:2]}"
    if package == "batchkit":
        return f"batchkit {getattr(sys.modules[package], '__version__', '')}"
    spec = importlib.util.find_spec(package) if package else None
    places = [] if spec is None else [spec.origin, *(spec.submodule_search_locations or ())]
    place = next(filter(None, places), None)
    if place is None or not is_installed(place):
        raise NoKey(f"the module {package or '.'} is not an installed library, nor held by a name")
    try:
        return f"{package} {importlib.metadata.version(package)}"
    except ImportError:  # It is installed under another name, as PIL is.
        return f"{package} {os.stat(place).st_mtime_ns}"
