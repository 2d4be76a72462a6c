"""Finding the random generators that user code can reach, without running any of it.

The search follows attributes, items, closures and defaults. In the user's own code it also follows
classes and the globals that a function names. A pickle's walk would stop at an open file, and would
miss the globals of every module that it names by reference.

A generator is known by the path that leads to it, so that it is seeded alike in every process,
whatever else the program holds by then.

Rows, tries and trees are left out, since their parts are alike: of the objects of one class that
are held in one way, only a few are opened, unless one of those leads to a generator.

The search runs in every pass. It keeps what cannot change about a class or a function's code, and
reads all else anew.
"""

from __future__ import annotations

import collections
import functools
import itertools
import random
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from batchkit._core._own_code import cells, is_own_module, names_in
from batchkit._core._tree import ATOMS

_Parts = Iterable[tuple[object, Any]]
# The step before, the name that leads on from there, the place, and the value. A place is the
# value's class and its way: the nearest object's class and attribute, and the containers since.
_Step = tuple[Any, object, tuple[type, tuple[Any, ...]], Any]

_ALIKE, _ITEMS = 64, 256  # The objects that are opened; a longer container shows only a few items.
_FEW = 16
_NESTED = 6  # Containers that lie deeper within each other all count as held in one way.
_INERT = ATOMS | {range, slice, *np.sctypeDict.values()}
_CONTAINERS = (list, tuple, dict, set, frozenset, collections.deque)
_CLOSED = (
    "logging", "threading", "pyarrow", "datasets.table", "datasets.info", "datasets.features",
    "batchkit._loader", "batchkit._random", "batchkit._files", "batchkit.sources._tables._arrow",
    "batchkit.sources._tables._chunked_column", "batchkit.sources._mix._run",
    "batchkit.sources._mix._leg",
)  # fmt: skip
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
_FUNCTION, _MODULE = types.FunctionType, types.ModuleType


class _Rest(NamedTuple):
    items: Iterator[tuple[object, Any]]


def is_generator(value: Any) -> bool:
    # By type, since isinstance would ask a proxy for its __class__.
    return bool(_traits(type(value))[0])


def objects_in(root: object) -> list[Any]:
    """All that the search comes by."""
    seen: dict[int, object] = {}
    generators_in(root, seen)
    return list(seen.values())


def generators_in(root: object, seen: dict[int, object]) -> dict[str, Any]:
    """The generators by their paths. ``seen`` gets all that the search comes by, under its id."""
    found: dict[str, Any] = {}
    steps: list[_Step] = [(None, "", (type(root), (None, None)), root)]
    opened: dict[object, int] = {}
    fruitful: set[object] = set()
    put_off: dict[object, list[_Step]] = {}
    for step in steps:  # It grows meanwhile.
        before, name, place, value = step
        if type(value) is _Rest:
            _add(steps, step, value.items, False)
            continue
        if (number := id(value)) in seen:
            continue
        draws, base, parts_of = _traits(place[0])
        if draws:
            path, seen[number] = _spelt(step), value
            found[path + "'" * len(found) * (path in found)] = value
            while step is not None:
                fruitful.add(step[2])
                steps.extend(put_off.pop(step[2], ()))
                step = step[0]
        elif place[0] is np.ndarray:  # Rows are full of them.
            seen[number] = value
        elif (count := opened.get(place, 0)) >= _ALIKE and place not in fruitful:
            put_off.setdefault(place, []).append(step)
        else:
            seen[number], opened[place] = value, count + 1
            try:
                if base is None:
                    _add(steps, step, parts_of(value), False)
                elif (length := base.__len__(value)) <= _ITEMS or place in fruitful:
                    if not _is_flat(value):  # As most rows are.
                        _add(steps, step, parts_of(value), length <= _FEW)
                else:
                    rest = _Rest(iter(parts_of(value)))
                    put_off.setdefault(place, []).append((before, name, place, rest))
                    _add(steps, step, itertools.islice(rest.items, _FEW), False)
            except RuntimeError:  # Another thread may be changing the object.
                pass
    return found


def _add(steps: list[_Step], step: _Step, parts: _Parts, are_few: bool) -> None:
    kind, way = step[2]
    is_container = _traits(kind)[1] is not None
    # The few items of an attribute, such as a config's, are as unlike as attributes are.
    by_name = are_few and len(way) == 2
    deeper = (*way[:_NESTED], "") if is_container else None
    holder = id(step[3]) if kind is _FUNCTION or kind is type else kind
    try:
        for name, part in parts:
            if type(part) in _INERT:
                continue
            further: tuple[Any, ...] = deeper or (holder, name)
            if by_name:
                further = (*way, name if type(name) in (str, int) else "")
            steps.append((step, name, (type(part), further), part))
    except RuntimeError:  # As above.
        pass


def _spelt(step: _Step) -> str:
    names = []
    while step[0] is not None:
        names.append(str(step[1]) if type(step[1]) in (str, int) else "")
        step = step[0]
    return ".".join(reversed(names))


def _is_flat(value: Any) -> bool:
    """Whether this is a plain container of values that lead nowhere."""
    if type(value) is dict:
        value = value.values()
    elif type(value) is not list and type(value) is not tuple:
        return False
    return _INERT.issuperset(map(type, value))


def _traits_of(kind: type) -> tuple[bool, Any, Callable[[Any], _Parts]]:
    """Whether such objects are generators, their built-in container, and what gives their parts."""
    if issubclass(kind, random.Random):
        draws = not issubclass(kind, random.SystemRandom)
    else:
        draws = kind is getattr(sys.modules.get("torch"), "Generator", None) or issubclass(
            kind, (np.random.Generator, np.random.RandomState, np.random.BitGenerator)
        )
    # Its methods give what is stored, whatever a subclass overrides.
    base = next((each for each in _CONTAINERS if issubclass(kind, each)), None)
    return draws, base, _way_into(kind, base)


_traits: Any = functools.lru_cache(1024)(_traits_of)


def _way_into(kind: type, base: Any) -> Callable[[Any], _Parts]:
    if kind is base:
        return _way_to_items(base)
    if kind is _FUNCTION:
        return _of_function
    if issubclass(kind, type):
        return _of_class
    if kind in _WRAPPERS:
        return lambda value: [(name, getattr(value, name)) for name in _WRAPPERS[kind]]
    if issubclass(kind, _OPAQUE) or str(kind.__module__).startswith(_CLOSED):
        return lambda value: ()
    slots = [
        (name, slot)
        for cls in kind.__mro__
        for name, slot in (vars(cls).items() if "__slots__" in vars(cls) else ())
        if type(slot) is types.MemberDescriptorType
    ]
    has_scope = any("__dict__" in vars(cls) for cls in kind.__mro__)
    library = str(kind.__module__).partition(".")[0]
    attributes = functools.partial(_attributes, has_scope, slots, library)
    if base is None:
        return attributes
    items = _way_to_items(base)
    return lambda value: itertools.chain(attributes(value), items(value))


def _way_to_items(base: Any) -> Callable[[Any], _Parts]:
    if base is dict:
        return dict.items
    if base in (set, frozenset):  # Their order differs between processes.
        return lambda value: zip(itertools.repeat(""), base.__iter__(value))
    return lambda value: enumerate(base.__iter__(value))


def _scope_of(value: Any) -> Any:
    try:
        return object.__getattribute__(value, "__dict__")
    except (AttributeError, TypeError):
        return None


def _attributes(has_scope: bool, slots: list[Any], library: str, value: Any) -> _Parts:
    found: list[tuple[object, Any]] = []
    if has_scope:
        scope = _scope_of(value)
        try:
            found = list(scope.items())
            if (reader := scope.get("__reader__")) is not None:
                # Paths decide seeds, and those through a source go straight to its reader's names.
                found = [*vars(reader).items(), *[pair for pair in found if pair[1] is not reader]]
        except (AttributeError, TypeError):
            pass
    if library == "datasets":  # It draws from copies of its generators, which stand for seeds.
        found = [pair for pair in found if not is_generator(pair[1])]
    for name, slot in slots:
        try:  # noqa: SIM105  With `suppress`, it would take several times as long.
            found.append((name, slot.__get__(value)))
        except AttributeError:
            pass
    if library not in ("batchkit", "builtins"):
        found.append(("__class__", type(value)))
    return found


def _of_class(cls: Any) -> _Parts:
    if str(cls.__module__).partition(".")[0] in ("batchkit", "builtins"):
        return ()
    parts = vars(cls)
    names = parts if is_own_module(cls.__module__) else [name for name in _ENTRIES if name in parts]
    return [(name, parts[name]) for name in names] + [("__base__", x) for x in cls.__bases__]


def _of_function(function: Any) -> _Parts:
    scope, names = function.__globals__, _names(function.__code__)
    found: list[tuple[object, Any]] = []
    if function.__closure__:
        found.extend(cells(function).items())
    if function.__defaults__:
        found.extend(enumerate(function.__defaults__))
    if function.__kwdefaults__:
        found.extend(function.__kwdefaults__.items())
    found.extend(function.__dict__.items())
    is_own, scopes = is_own_module(function.__module__), [scope]
    for within in scopes:
        for name in names:
            if (value := within.get(name)) is None:
                continue
            if type(value) is not _MODULE:
                if is_own or is_generator(value):
                    found.append((name, value))
            elif (
                is_own and is_own_module(value.__name__) and id(vars(value)) not in map(id, scopes)
            ):
                scopes.append(vars(value))
    return found


@functools.lru_cache(4096)
def _names(code: Any) -> tuple[str, ...]:
    return tuple(dict.fromkeys(names_in(code)))


def own_scopes(objects: Iterable[Any]) -> list[tuple[dict[str, Any], list[str]]]:
    """Where the user's code keeps what it opens on first use, with the names that it has there.

    Those are the attributes of its objects, and the globals that its functions name.
    """
    scopes = []
    are_own: dict[Any, bool] = {}
    for value in objects:
        kind: Any = type(value)
        if kind is _FUNCTION:
            scope = value.__globals__
            if is_own_module(scope.get("__name__")):
                scopes.append((scope, [name for name in _names(value.__code__) if name in scope]))
        elif kind.__dictoffset__:
            if kind not in are_own:
                are_own[kind] = is_own_module(kind.__module__)
            if are_own[kind] and type(scope := _scope_of(value)) is dict:
                scopes.append((scope, list(scope)))
    return scopes
