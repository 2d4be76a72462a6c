"""What a function or a class of the user's consists of, and what stands for a library's."""

from __future__ import annotations

import dis
import functools
import importlib.metadata
import importlib.util
import os
import sys
import types
from collections.abc import Iterator
from typing import Any

from batchkit._core._own_code import is_installed, is_own_module

# Python adds these to a class, some of them only once it is pickled, and none changes what it does.
_BOOKKEEPING = {
    "__dict__", "__weakref__", "__doc__", "__module__", "__slotnames__", "__firstlineno__",
    "__annotations__", "__annotate_func__", "__annotations_cache__", "__dataclass_fields__",
    "__orig_bases__", "__parameters__", "_abc_impl",
}  # fmt: skip
_READS_ANY_GLOBAL = frozenset({"eval", "exec", "globals", "__import__"})


class NoKey(Exception):
    """Says what cannot be hashed exactly."""


class Code:
    """A function's code and that of the functions in it, without their names or line numbers."""

    def __init__(self, function: types.FunctionType) -> None:
        self.texts: list[str] = []  # Its constants that are strings.
        self.names: set[str] = set()  # Of attributes and globals.
        self._function = function
        self._globals: dict[str, None] = {}
        self._imports: list[str] = []
        self.form = self._form(function.__code__)

    def _form(self, value: Any) -> str:
        if type(value) is str:
            self.texts.append(value)
        if type(value) is tuple:
            return f"({','.join(map(self._form, value))})"
        if type(value) is frozenset:
            return f"{{{','.join(map(self._form, sorted(value, key=repr)))}}}"
        if type(value) is not types.CodeType:
            return ascii(value)
        self.names.update(value.co_names)
        steps = [step for step in dis.get_instructions(value) if step.opname != "EXTENDED_ARG"]
        for at, step in enumerate(steps):
            if step.opname in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"):
                self._globals[step.argval] = None
            elif step.opname == "IMPORT_NAME":
                self._imports.append("." * steps[at - 2].argval + step.argval)
        counts = value.co_argcount, value.co_posonlyargcount, value.co_kwonlyargcount
        names = value.co_names, value.co_varnames, value.co_freevars, value.co_cellvars
        flow = value.co_code, value.co_flags, getattr(value, "co_exceptiontable", b"")
        return ascii((counts, names, flow)) + self._form(value.co_consts)

    def captured(self) -> dict[str, Any]:
        """The values of its closure and defaults, and in the user's own code of its globals."""
        function, scope = self._function, self._function.__globals__
        found = {f"default {at}": value for at, value in enumerate(function.__defaults__ or ())}
        for prefix, named in ("default", function.__kwdefaults__ or {}), ("own", vars(function)):
            found |= {f"{prefix} {name}": value for name, value in named.items()}
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
            try:
                found[f"cell {name}"] = cell.cell_contents
            except ValueError:  # The variable has no value yet.
                continue
        if not is_own_function(function):
            return {**found, "library": library(scope["__name__"])}
        for name in sorted(_READS_ANY_GLOBAL.intersection(self._globals).difference(scope)):
            raise NoKey(f"{function.__qualname__} calls {name}")
        found |= {f"import {name}": library(name) for name in self._imports}
        return found | {f"global {name}": scope[name] for name in self._globals if name in scope}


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
    except (
        importlib.metadata.PackageNotFoundError
    ):  # It is installed under another name, as PIL is.
        return f"{package} {os.stat(place).st_mtime_ns}"
