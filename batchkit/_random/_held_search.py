"""Finding the random generators that user code can reach, without running any of it.

The search follows attributes, items, closures and defaults. In the user's own code it also follows
classes and the globals that a function names. A pickle's walk would stop at an open file, and would
miss the globals of every module that it names by reference.

A generator is known by the path that leads to it, so that it is seeded alike in every process,
whatever else the program holds by then.

Rows, tries and trees are left out, since their parts are alike: of the objects of one class that
are held in one way, only a few are opened, unless one of those leads to a generator.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import os
import random
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from batchkit._core._own_code import cells, is_own_module, names_in
from batchkit._core._tree import ATOMS

_Parts = Iterable[tuple[object, Any]]

_ALIKE, _ITEMS = 64, 256  # The objects that are opened; a longer container shows only a few items.
_FEW = 16
_NESTED = 6  # Containers that lie deeper within each other all count as held in one way.
_INERT = ATOMS | {range, slice, *np.sctypeDict.values()}
_CONTAINERS = (list, tuple, dict, set, frozenset, collections.deque)
_CLOSED = (
    "logging", "threading", "pyarrow", "datasets.table", "datasets.info", "datasets.features",
    "batchkit._loader", "batchkit._random", "batchkit._files", "batchkit.sources._tables._arrow",
)  # fmt: skip
_OPAQUE = (types.ModuleType, np.ndarray, np.dtype)
_LIBRARY_FOLDERS = {"site-packages", "dist-packages"}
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


def _is_own(module: Any) -> bool:
    """An environment may be laid over another, whose libraries are not the user's code either."""
    if not is_own_module(module):
        return False
    file = getattr(sys.modules.get(module.partition(".")[0]), "__dict__", {}).get("__file__")
    return _LIBRARY_FOLDERS.isdisjoint(str(file).split(os.sep))


def objects_in(root: object) -> list[Any]:
    """All that the search comes by."""
    seen: dict[int, object] = {}
    generators_in(root, seen)
    return list(seen.values())


class _Path(NamedTuple):
    before: _Path | None
    name: object
    way: tuple[Any, ...]  # The nearest object's class and attribute, and the containers since.
    kind: type

    def spelt(self) -> str:
        names, path = [], self
        while path.before is not None:
            names.append(str(path.name) if type(path.name) in (str, int) else "")
            path = path.before
        return ".".join(reversed(names))


def generators_in(root: object, seen: dict[int, object]) -> dict[str, Any]:
    """The generators by their paths. ``seen`` gets all that the search comes by, under its id."""
    found: dict[str, Any] = {}
    waiting = collections.deque([(_Path(None, "", (None, None), type(root)), root)])
    opened: dict[object, int] = {}
    fruitful: set[object] = set()
    put_off: dict[object, list[tuple[_Path, Any]]] = {}

    def add(path: _Path, holder: Any, parts: _Parts) -> None:
        is_code = path.kind in (types.FunctionType, type)
        deeper = (*path.way[:_NESTED], "") if issubclass(path.kind, _CONTAINERS) else None
        # The few items of an attribute, such as a config's, are as unlike as attributes are.
        by_name = deeper and len(path.way) == 2 and holder is not None and _length(holder) <= _FEW
        try:
            for name, part in parts:
                if (kind := type(part)) not in _INERT:
                    way = deeper or (id(holder) if is_code else path.kind, name)
                    way = (*path.way, name if type(name) in (str, int) else "") if by_name else way
                    waiting.append((tuple.__new__(_Path, (path, name, way, kind)), part))
        except RuntimeError:  # Another thread may be changing the object.
            pass

    while waiting:
        path, value = waiting.popleft()
        place = path[2:]
        if type(value) is _Rest:
            add(path, None, value.items)
        elif id(value) in seen:
            continue
        elif path.kind is np.ndarray:  # Rows are full of them.
            seen[id(value)] = value
        elif path.kind not in _CONTAINERS and is_generator(value):
            name, seen[id(value)] = path.spelt(), value
            found[name + "'" * len(found) * (name in found)] = value
            before: _Path | None = path
            while before is not None:
                fruitful.add(before[2:])
                waiting.extend(put_off.pop(before[2:], ()))
                before = before.before
        elif opened.get(place, 0) >= _ALIKE and place not in fruitful:
            put_off.setdefault(place, []).append((path, value))
        else:
            seen[id(value)], opened[place] = value, opened.get(place, 0) + 1
            if _is_flat(value):  # As most rows are.
                continue
            parts = _parts(value)
            is_long = issubclass(path.kind, _CONTAINERS) and _length(value) > _ITEMS
            if is_long and place not in fruitful:
                rest = _Rest(iter(parts))
                put_off.setdefault(place, []).append((path, rest))
                parts = itertools.islice(rest.items, _FEW)
            add(path, value, parts)
    return found


class _Rest(NamedTuple):
    items: Iterator[tuple[object, Any]]


def _is_flat(value: Any) -> bool:
    """Whether this is a short container of values that lead nowhere."""
    if type(value) not in (dict, list, tuple) or len(value) > _ITEMS:
        return False
    try:
        return _INERT.issuperset(map(type, value.values() if type(value) is dict else value))
    except RuntimeError:  # Another thread may be changing it.
        return False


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
    return itertools.chain(_attributes(value), items)


def _attributes(value: Any) -> _Parts:
    kind, found = type(value), []
    library = str(kind.__module__).partition(".")[0]
    with contextlib.suppress(AttributeError, TypeError):
        scope = object.__getattribute__(value, "__dict__")
        found = list(scope.items())
        if (reader := scope.get("__reader__")) is not None:
            # Paths decide seeds, and those through a source lead straight to its reader's names.
            found = [*vars(reader).items(), *(pair for pair in found if pair[1] is not reader)]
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
    names = parts if _is_own(cls.__module__) else [n for n in _ENTRIES if n in parts]
    return [(name, parts[name]) for name in names] + [("__base__", x) for x in cls.__bases__]


def _of_function(function: types.FunctionType) -> Iterator[tuple[object, Any]]:
    scope = function.__globals__
    yield from cells(function).items()
    yield from enumerate(function.__defaults__ or ())
    yield from (function.__kwdefaults__ or {}).items()
    yield from vars(function).items()
    names = dict.fromkeys(names_in(function.__code__))
    if not _is_own(function.__module__):
        yield from ((name, scope[name]) for name in names if is_generator(scope.get(name)))
        return
    scopes = [scope]
    for within in scopes:
        for name in names:
            value = within.get(name)
            if type(value) is not types.ModuleType:
                yield name, value
            elif _is_own(value.__name__) and not any(vars(value) is s for s in scopes):
                scopes.append(vars(value))


def own_scopes(objects: Iterable[Any]) -> list[tuple[dict[str, Any], list[str]]]:
    """Where the user's code keeps what it opens on first use, with the names that it has there.

    Those are the attributes of its objects, and the globals that its functions name.
    """
    scopes = []
    for value in objects:
        kind = type(value)
        if kind is types.FunctionType:
            if _is_own(value.__globals__.get("__name__")):
                named = [name for name in names_in(value.__code__) if name in value.__globals__]
                scopes.append((value.__globals__, named))
        elif kind.__dictoffset__ and _is_own(kind.__module__):
            with contextlib.suppress(AttributeError, TypeError):
                if type(scope := object.__getattribute__(value, "__dict__")) is dict:
                    scopes.append((scope, list(scope)))
    return scopes
