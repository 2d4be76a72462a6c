"""Finding the random generators that user code can reach, without running any of it.

The search follows attributes, items, closures and defaults. In the user's own code it also follows
classes and the globals that a function names. A pickle's walk would stop at an open file, and would
miss the globals of every module that it names by reference.

A generator is known by the path that leads to it, so that it is seeded alike in every process,
whatever else the program holds by then.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import random
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from batchkit._core._own_code import is_own_module
from batchkit._core._tree import ATOMS

_Parts = Iterable[tuple[object, Any]]

# A longer container is searched only if one of a few of its items leads to a generator.
_OPENED, _PROBED = 64, 8
_INERT = ATOMS | {range, slice, *np.sctypeDict.values()}
_CONTAINERS = (list, tuple, dict, set, frozenset, collections.deque)
_CLOSED = ("logging", "threading", "batchkit._loader", "batchkit._random", "batchkit._files")
_OPAQUE = (types.ModuleType, np.ndarray, np.dtype)
_ENTRIES = ("__call__", "__getitem__", "__getitems__", "__iter__")
_WRAPPERS = {
    functools.partial: ("func", "args", "keywords"),
    types.MethodType: ("__self__", "__func__"),
    types.BuiltinMethodType: ("__self__",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget",),
}


def is_generator(value: Any) -> bool:
    # By type, since isinstance would ask a proxy for its __class__.
    kind, torch = type(value), sys.modules.get("torch")
    if issubclass(kind, random.Random):
        return not issubclass(kind, random.SystemRandom)
    if issubclass(kind, (np.random.Generator, np.random.RandomState, np.random.BitGenerator)):
        return True
    return kind is getattr(torch, "Generator", None)


def generators_in(root: object) -> dict[str, Any]:
    """The generators by their shortest paths."""
    return _search(root, {})


def objects_in(root: object) -> list[Any]:
    """All that the search comes by."""
    seen: dict[int, object] = {}
    _search(root, seen)
    return list(seen.values())


def _search(root: object, seen: dict[int, object]) -> dict[str, Any]:
    # The values of `seen` keep their ids from being used again.
    found: dict[str, Any] = {}
    waiting: collections.deque[tuple[Any, Any]] = collections.deque([(None, root)])
    long: list[tuple[Any, Any]] = []

    def search() -> None:
        while waiting:
            path, value = waiting.popleft()
            if id(value) in seen:
                continue
            seen[id(value)] = value
            if is_generator(value):
                name = _spelt(path)
                found[name + "'" * len(found) * (name in found)] = value
            elif issubclass(type(value), _CONTAINERS) and _length(value) > _OPENED:
                long.append((path, value))
                add(path, _attributes(value))
            else:
                add(path, _parts(value))

    def add(path: Any, parts: _Parts) -> None:
        # Another thread may be changing the object.
        with contextlib.suppress(RuntimeError):
            waiting.extend([((path, name), x) for name, x in parts if type(x) not in _INERT])

    search()
    while long:
        (path, container), count = long.pop(), len(found)
        add(path, itertools.islice(_items(container), _PROBED))
        search()
        if len(found) > count:
            add(path, _items(container))
            search()
    return found


def _spelt(path: Any) -> str:
    names = []
    while path is not None:
        path, name = path
        names.append(str(name) if type(name) in (str, int) else "")
    return ".".join(reversed(names))


def _base(container: Any) -> Any:
    """The built-in class, whose methods give what is stored whatever a subclass overrides."""
    kind = type(container)
    return kind if kind in _CONTAINERS else next(x for x in _CONTAINERS if issubclass(kind, x))


def _length(container: Any) -> int:
    return int(_base(container).__len__(container))


def _items(container: Any) -> _Parts:
    base = _base(container)
    if base is dict:
        return dict.items(container)
    if base in (set, frozenset):  # Their order differs between processes.
        return zip(itertools.repeat(""), base.__iter__(container))
    return enumerate(base.__iter__(container))


def _parts(value: Any) -> _Parts:
    kind = type(value)
    if kind in _CONTAINERS:
        return _items(value)
    if kind is types.FunctionType:
        return _of_function(value)
    if issubclass(kind, type):
        return _of_class(value)
    if kind in _WRAPPERS:
        return [(name, getattr(value, name)) for name in _WRAPPERS[kind]]
    if issubclass(kind, _OPAQUE) or str(kind.__module__).startswith(_CLOSED):
        return ()
    items = _items(value) if issubclass(kind, _CONTAINERS) else ()
    return itertools.chain(items, _attributes(value))


def _attributes(value: Any) -> _Parts:
    kind, found = type(value), []
    library = str(kind.__module__).partition(".")[0]
    with contextlib.suppress(AttributeError, TypeError):
        found = list(object.__getattribute__(value, "__dict__").items())
    if library == "datasets":  # It draws from copies of its generators, which stand for seeds.
        found = [(name, part) for name, part in found if not is_generator(part)]
    for cls in kind.__mro__ if hasattr(kind, "__slots__") else ():
        for name, slot in vars(cls).items() if "__slots__" in vars(cls) else ():
            if type(slot) is types.MemberDescriptorType:
                with contextlib.suppress(AttributeError):
                    found.append((name, slot.__get__(value)))
    return found if library in ("batchkit", "builtins") else [*found, ("__class__", kind)]


def _of_class(cls: type) -> _Parts:
    library = str(cls.__module__).partition(".")[0]
    if library in ("batchkit", "builtins"):
        return ()
    parts = vars(cls)
    names = parts if is_own_module(cls.__module__) else [n for n in _ENTRIES if n in parts]
    return [(name, parts[name]) for name in names] + [("__base__", x) for x in cls.__bases__]


def _of_function(function: types.FunctionType) -> Iterator[tuple[object, Any]]:
    code, scope = function.__code__, function.__globals__
    for name, cell in zip(code.co_freevars, function.__closure__ or ()):
        with contextlib.suppress(ValueError):  # The variable has no value yet.
            yield name, cell.cell_contents
    yield from enumerate(function.__defaults__ or ())
    yield from (function.__kwdefaults__ or {}).items()
    yield from vars(function).items()
    names = dict.fromkeys(_names(code))
    if not is_own_module(function.__module__):
        yield from ((name, scope[name]) for name in names if is_generator(scope.get(name)))
        return
    scopes = [scope]
    for within in scopes:
        for name in names:
            value = within.get(name)
            if type(value) is not types.ModuleType:
                yield name, value
            elif is_own_module(value.__name__) and not any(vars(value) is s for s in scopes):
                scopes.append(vars(value))


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant)
