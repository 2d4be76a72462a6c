"""Giving a fresh worker the user's own modules as the program has them.

The worker imports such a module, so that its classes keep their identity and whatever the import
sets up is there. The values that the pipeline's code can reach are then laid over it: functions,
globals and the attributes of classes. What cannot be pickled, such as a lock or a connection,
stays as the import made it.
"""

from __future__ import annotations

import argparse
import contextlib
import enum
import importlib
import importlib.util
import io
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

from batchkit._core._own_code import cells, is_own_module, nested, uses
from batchkit._core._tree import ATOMS
from batchkit._random._held_search import objects_in

from ._overlay import DATA, Entry, Left, Step

_METHODS = (types.FunctionType, staticmethod, classmethod, property)
_ABOUT_FUNCTIONS = (
    "__defaults__", "__kwdefaults__", "__dict__", "__doc__", "__module__", "__name__",
    "__qualname__",
)  # fmt: skip
_DEEPEST = 5


class OwnModules:
    """Notes what one pickler meets of the user's modules. ``travels`` tries to pickle a value."""

    def __init__(self, travels: Callable[[Any], bool]) -> None:
        self.modules: dict[str, types.ModuleType] = {}
        self.words: set[str] = set()
        self._travels = travels
        self._variables: dict[tuple[str, str], None] = {}
        self._held: dict[str, None] = {}  # Modules of which any attribute may be asked for.
        self._classes: dict[type, None] = {}
        self._done: set[object] = set()
        self._laying = False

    def reduce(self, value: Any) -> Any:
        """Note the value. Give its pickled form, or None for the usual one."""
        kind = type(value)
        if kind is types.FunctionType:
            module = self.module_of(value)
            if module is not None and (_is_bare(value) or self._travels(value)):
                self._use(module, value)
                return reduce_function(value, module)
            if _is_named(value):
                self._search(value)
            elif is_own_module(value.__globals__.get("__name__")):
                self._use(None, value)
        elif issubclass(kind, types.ModuleType):
            self._hold(vars(value).get("__name__"))
        elif issubclass(kind, type):
            for cls in (*value.__mro__, kind) if _is_named(value) else ():
                if _is_named(cls) and self._reach(cls.__module__):
                    self._classes[cls] = None
        elif kind is object:  # A marker, which only its identity tells from others.
            for home in self.modules.values():
                for name, other in vars(home).items():
                    if other is value:
                        return getattr, (home, name)
        elif callable(value) and "__wrapped__" in _attributes(value):
            self._search(value)
        return None

    def module_of(self, function: types.FunctionType) -> str | None:
        """The module whose globals the function is to have in a worker, if not copies of them.

        A lambda alone is no reason to import its module, which the worker may not find.
        """
        name = _home(function)
        needed = _is_named(function) or (self._laying and name in self.modules)
        return name if needed else None

    def entries(self) -> list[Entry]:
        """What has yet to be laid over the modules. Pickling it may bring up more."""
        self._laying = True
        found: list[Entry] = []
        while not found and (places := [x for x in self._places() if x[:2] not in self._done]):
            for root, name, value in places:
                if (root, name) not in self._done:
                    self._done.add((root, name))
                    found += self._entries(root, ((False, name),), value)
        return found

    def _places(self) -> Iterator[tuple[Any, str, Any]]:
        for module, name in self._variables:
            if name in (scope := vars(self.modules[module])) and not _is_special(name):
                yield module, name, scope[name]
        for module in self._held:
            for name, value in list(vars(self.modules[module]).items()):
                if (name in self.words or type(value) in DATA) and not _is_special(name):
                    yield module, name, value
        for cls in self._classes:
            for name, value in list(vars(cls).items()):
                # These are the work of a metaclass.
                made = _is_special(name) or name == "_abc_impl" or issubclass(cls, enum.Enum)
                # Python's function for the annotations holds the class's whole dict.
                if (type(value) in _METHODS and name != "__annotate_func__") or not made:
                    yield cls, name, value

    def _entries(self, root: Any, steps: tuple[Step, ...], value: Any) -> list[Entry]:
        kind = type(value)
        describes = isinstance(root, type) and hasattr(kind, "__get__") and kind not in _METHODS
        if kind in ATOMS or (not describes and self._travels(value)):
            return [(root, steps, value)]
        if describes or callable(value) or kind in _METHODS:
            self._search(value)
        self.reduce(kind)
        parts: list[tuple[Step, Any]] = []
        if isinstance(value, dict):
            parts = [((True, key), x) for key, x in dict.items(value) if type(key) in ATOMS]
        elif kind in (list, tuple):
            parts = [((True, at), x) for at, x in enumerate(value)]
        if kind in (types.SimpleNamespace, argparse.Namespace) or is_own_module(kind.__module__):
            parts += [((False, name), x) for name, x in _attributes(value).items()]
        if describes:
            return []
        found: list[Entry] = [(root, steps, Left(kind.__qualname__))]
        for step, part in parts if len(steps) < _DEEPEST else ():
            found += self._entries(root, (*steps, step), part)
        return found

    def _search(self, wrapper: Any) -> None:
        """Note the code behind something that travels by its name, or not at all."""
        for found in objects_in(wrapper):
            if type(found) is types.FunctionType and (home := _home(found)):
                self._use(home, found)
            elif issubclass(type(found), type):
                self.reduce(found)

    def _use(self, module: str | None, function: types.FunctionType) -> None:
        variables, imports, assigned = uses(function.__code__)
        for code in nested(function.__code__):  # Any text may name an attribute, too.
            self.words.update(code.co_names, [x for x in code.co_consts if isinstance(x, str)])
        if module is not None and self._reach(module):
            self._variables.update({(module, name): None for name in variables})
            scope = vars(self.modules[module])
            # A flag that says "opened" must not come without the handle that it stands for.
            if not all(self._travels(scope.get(name)) for name in assigned):
                flags = [name for name in assigned if type(scope.get(name)) in ATOMS]
                self._done.update((module, name) for name in flags)
            if "globals" in variables:
                self._hold(module)
        for name in imports:
            with contextlib.suppress(ImportError):
                name = importlib.util.resolve_name(name, function.__globals__.get("__package__"))
                self._hold(name)
                self._hold(name.partition(".")[0])

    def _reach(self, name: Any) -> bool:
        if name not in self.modules and _is_imported(name):
            self.modules[name] = sys.modules[name]
        return name in self.modules

    def _hold(self, name: Any) -> None:
        if self._reach(name):
            self._held[name] = None


def _is_imported(name: object) -> bool:
    """Whether it is a module of the user's that a worker gets by importing it."""
    if name in ("__main__", "__mp_main__") or not is_own_module(name):
        return False
    scope = _attributes(sys.modules.get(str(name)))
    return str(scope.get("__file__") or "").endswith(".py") or "__path__" in scope


def _home(function: types.FunctionType) -> str | None:
    name = function.__globals__.get("__name__")
    at_home = _is_imported(name) and vars(sys.modules[str(name)]) is function.__globals__
    return name if at_home else None


def _is_named(value: Any) -> bool:
    """Whether a function or a class is found under its name in a module of the user's."""
    found: Any = sys.modules[value.__module__] if _is_imported(value.__module__) else None
    for name in value.__qualname__.split(".") if found else ():
        found = getattr(found, name, None)
    return found is value


def _is_special(name: object) -> bool:
    return not isinstance(name, str) or name.startswith("__")


def _attributes(value: Any) -> dict[str, Any]:
    try:
        found = object.__getattribute__(value, "__dict__")
        return found if type(found) is dict else {}
    except (AttributeError, TypeError):
        return {}


def _is_bare(function: types.FunctionType) -> bool:
    """Whether it holds nothing that may fail to be pickled."""
    defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
    parts = (*defaults, *cells(function).values(), *vars(function).values())
    return ATOMS.issuperset(map(type, parts))


def check_return(value: Any) -> None:
    """Raise for a value that can be pickled, but is better left to the import."""
    kind: Any = type(value)
    if kind is io.TextIOWrapper:
        raise TypeError("cloudpickle would send the file's whole text")
    if hasattr(kind, "__getattr__") and is_own_module(kind.__module__):
        # Unpickling asks an empty object for this, which sends many a config class into a loop.
        getattr(kind.__new__(kind), "__setstate__", None)


def reduce_function(function: types.FunctionType, module: str) -> tuple[Any, ...]:
    """Unlike cloudpickle's copy, this one shares its globals with the rest of its module."""
    state = {name: getattr(function, name) for name in _ABOUT_FUNCTIONS}, cells(function)
    return _function, (function.__code__, module), state, None, None, _fill


def _function(code: types.CodeType, module: str) -> types.FunctionType:
    empty = tuple(types.CellType() for _ in code.co_freevars)
    return types.FunctionType(code, vars(importlib.import_module(module)), closure=empty)


def _fill(function: Any, state: tuple[dict[str, Any], dict[str, Any]]) -> None:
    for name, value in state[0].items():
        setattr(function, name, value)
    for name, value in state[1].items():
        function.__closure__[function.__code__.co_freevars.index(name)].cell_contents = value
