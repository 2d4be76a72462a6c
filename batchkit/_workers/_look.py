"""One bounded look at what the source and the transforms hold. It runs none of their code."""

from __future__ import annotations

import collections
import contextlib
import functools
import io
import itertools
import mmap
import os
import pickle
import random
import sys
import sysconfig
import types
import weakref
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from ._maps import root_of

_MOST_OBJECTS = 1000
_MOST_NAMES = 256  # Of one object.
# A container of up to _OPENED items is opened wholly, and a longer one at a few places. Up to
# _COMPARED items are told apart by identity, and of more than that, _SAMPLED are.
_OPENED, _FEW, _COMPARED, _SAMPLED = 32, 3, 4096, 1024
_ARRAY_BYTES, _ALL_ARRAY_BYTES = 1 << 20, 2 << 20

_PLAIN = frozenset({type(None), bool, int, str, bytes, range})
# What these hold is shared between processes anyway, or is no part of any row.
_CLOSED = (
    "asyncio", "concurrent", "logging", "multiprocessing", "queue", "threading", "tqdm",
    "weakref", "batchkit._files", "batchkit._loader", "batchkit._workers",
)  # fmt: skip
_INSTALLED = tuple({sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib")})


class Look:
    """What could be reached from some named roots, at one moment.

    It follows attributes and items, and in the user's own code also classes, closures and globals.
    ``generators`` are the random generators that it found, by path. ``names`` are the libraries
    whose objects it found, and the names that the user's code mentions outside ``__init__``.
    ``files`` are the file objects that it found.

    A mark is a small value that stands for an attribute or an item, and differs once that changes.
    """

    def __init__(self, roots: Mapping[str, object]) -> None:
        self.generators: dict[str, object] = {}
        self.names: set[str] = set()
        self.files: weakref.WeakSet[io.IOBase] = weakref.WeakSet()
        self._marked_by_id: dict[str, weakref.ref[object]] = {}
        self._marks: dict[str, dict[str, object]] = {}
        self._array_bytes = 0
        waiting = collections.deque(roots.items())
        seen: dict[int, object] = {}
        while waiting and len(seen) < _MOST_OBJECTS:
            path, value = waiting.popleft()
            if id(value) in seen:
                continue
            seen[id(value)] = value
            # A thread may be changing the object, or it may be too odd to be looked at.
            with contextlib.suppress(Exception):
                marks, parts = self._open(path, value)
                compared = not _is_ours(type(value))  # batchkit's own attributes are not settings.
                for name, part in parts:
                    kind = type(part)
                    if kind in _PLAIN:
                        mark = hash(part) if kind in (str, bytes) else part
                    elif issubclass(kind, (float, complex, np.generic)):
                        mark = repr(part)
                    else:
                        mark = id(part)
                        waiting.append((path + name, part))
                        if compared and kind.__weakrefoffset__ and not _resents_weak_refs(kind):
                            self._marked_by_id[path + name] = weakref.ref(part)
                    if compared:
                        marks[name] = kind.__name__, mark
                self._marks[path] = marks

    def changes(self, since: Look) -> set[str]:
        """The paths at which this look differs from an earlier one."""
        # The id of an object that has gone often passes to the one that replaces it.
        paths = {path for path, found in since._marked_by_id.items() if found() is None}
        for path, marks in self._marks.items():
            before = since._marks.get(path, marks)
            if before != marks:
                names = marks.keys() | before.keys()
                paths.update(path + name for name in names if marks.get(name) != before.get(name))
        return paths

    def state_of(self, generator_path: str) -> object:
        """A hash of the generator's state."""
        return self._marks[generator_path][".state"]

    def _open(self, path: str, value: Any) -> tuple[dict[str, object], Iterable[tuple[str, Any]]]:
        """Marks that stand for what the value holds, and the parts to look at, with their names."""
        kind = type(value)
        module = str(kind.__module__)
        library = module.partition(".")[0]
        self.names.add(library)
        if issubclass(kind, (list, tuple, dict, set, frozenset, collections.deque)):
            mark, items = _items(value)
            return {"": mark}, (*items, *_attributes(value))
        if issubclass(kind, np.ndarray):
            return {"": (value.shape, self._checksum(value))}, ()
        if (state := _generator_state(value)) is not None:
            self.generators[path] = value
            return {".state": state}, ()
        if library == "torch" and hasattr(kind, "_version"):
            # torch counts the changes to a tensor.
            return {"": value.is_shared() or value._version}, ()
        if library == "pandas" and kind.__name__.endswith("BlockManager"):
            return self._of_frame(value)
        if module == "_io":
            self.files.add(value)
        elif kind is types.ModuleType:
            self.names.add(value.__name__.partition(".")[0])
        elif kind is types.FunctionType:
            return {}, self._of_function(value)
        elif kind is types.MethodType:
            return {}, ((".__self__", value.__self__), (".__func__", value.__func__))
        elif kind is property:
            return {}, ((".fget", value.fget),)
        elif kind is functools.partial:
            return {}, ((".func", value.func), (".args", value.args), (".keywords", value.keywords))
        elif issubclass(kind, type):
            return {}, _of_class(value)
        elif library == "pandas":  # It fills caches whenever the program reads a frame.
            return {}, [pair for pair in _attributes(value) if not pair[0].endswith("_cache")]
        elif not _is_closed(module):
            own_class = ((".__class__", kind),) if _is_users(module) else ()
            return {}, (*_attributes(value), *own_class)
        return {}, ()

    def _of_frame(self, manager: Any) -> tuple[dict[str, object], list[tuple[str, Any]]]:
        """The values and labels of a pandas frame or series, which compiled objects hold."""
        arrays = [getattr(block.values, "_ndarray", block.values) for block in manager.blocks]
        parts = [(f".axes[{at}]", axis) for at, axis in enumerate(manager.axes)]
        parts += [
            (f".arrays[{at}]", array)
            for at, array in enumerate(arrays[:_MOST_NAMES])
            if not isinstance(array, np.ndarray)
        ]
        return {"": tuple(map(self._checksum, arrays))}, parts

    def _of_function(self, function: types.FunctionType) -> list[tuple[str, Any]]:
        code = function.__code__
        found = {}
        for name, cell in zip(code.co_freevars, function.__closure__ or ()):
            with contextlib.suppress(ValueError):  # The variable has no value.
                found[name] = cell.cell_contents
        if _is_users(str(function.__module__)):
            from cloudpickle.cloudpickle import _extract_code_globals

            mentioned = list(_names_in(code))
            self.names.update(name.partition(".")[0] for name in (*mentioned, *found))
            known = function.__globals__
            found |= {name: known[name] for name in _extract_code_globals(code) if name in known}
            for name, value in list(found.items()):
                if type(value) is types.ModuleType and _is_users(value.__name__):
                    held = vars(value)  # As in `config.SIZE`.
                    found |= {f"{name}.{key}": held[key] for key in mentioned if key in held}
            found["__defaults__"] = function.__defaults__
        return [(f".{name}", value) for name, value in found.items()]

    def _checksum(self, array: Any) -> int:
        if not isinstance(array, np.ndarray):
            return 0
        root = root_of(array)
        if _is_mapped(root.base) and getattr(root, "mode", None) != "c":
            return 0  # Workers see the same memory, and looking could mean reading a disk.
        array = np.asarray(array)
        self._array_bytes += min(array.nbytes, _ARRAY_BYTES)
        if array.nbytes > _ARRAY_BYTES or self._array_bytes > _ALL_ARRAY_BYTES:
            # An odd step does not keep to one column of a table.
            array = array.flat[:: array.size // _SAMPLED | 1]
        return zlib.crc32(array.tobytes())


def _names_in(code: types.CodeType) -> Iterator[str]:
    """The globals, attributes and imports that a function and the functions inside it mention."""
    yield from code.co_names
    for constant in code.co_consts:
        if type(constant) is types.CodeType:
            yield from _names_in(constant)


def _resents_weak_refs(kind: type) -> bool:
    """numpy would refuse to resize such an array, and torch to swap such a parameter."""
    return issubclass(kind, np.ndarray) or kind.__name__ == "Parameter"


def _is_mapped(base: object) -> bool:
    owner = base.obj if isinstance(base, memoryview) else base
    return isinstance(owner, mmap.mmap) or hasattr(owner, "_b_base_")  # The latter is of ctypes.


def _items(container: Any) -> tuple[object, list[tuple[str, Any]]]:
    """A mark of which items a container has, and some of them."""
    base: Any = next(
        kind
        for kind in (list, tuple, dict, set, frozenset, collections.deque)
        if isinstance(container, kind)
    )
    length = base.__len__(container)
    if base in (list, tuple):
        step = 1 if length <= _COMPARED else length // _SAMPLED
        compared = base.__getitem__(container, slice(None, None, step))
        places = range(0, length, 1 if length <= _OPENED else length // _FEW)
        opened = [(f"[{at}]", base.__getitem__(container, at)) for at in places]
    elif base is dict:
        compared = list(itertools.islice(dict.values(container), _COMPARED))
        pairs = itertools.islice(dict.items(container), _OPENED if length <= _OPENED else _FEW)
        opened = [
            (f"[{key!r:.80}]" if type(key) in _PLAIN else f"[{at}]", item)
            for at, (key, item) in enumerate(pairs)
        ]
    else:
        compared, opened = list(itertools.islice(base.__iter__(container), _COMPARED)), []
    # Items that are opened have marks of their own.
    return (length, length > len(opened) and hash(tuple(map(id, compared)))), opened


def _attributes(value: object) -> list[tuple[str, Any]]:
    found: dict[str, Any] = {}
    kind = type(value)
    if kind.__dictoffset__:
        found = object.__getattribute__(value, "__dict__")
    pairs = list(itertools.islice(found.items(), _MOST_NAMES))
    if hasattr(kind, "__slots__"):
        for base in kind.__mro__:
            for name, slot in vars(base).items() if "__slots__" in vars(base) else ():
                if type(slot) is types.MemberDescriptorType:
                    with contextlib.suppress(AttributeError):
                        pairs.append((name, slot.__get__(value)))
    return [(f".{name}", part) for name, part in pairs]


def _of_class(cls: type) -> list[tuple[str, Any]]:
    found: dict[str, Any] = {}
    for base in reversed(cls.__mro__):
        if _is_users(str(base.__module__)):
            found |= vars(base)
    # What `__init__` used is in the attributes, if it still matters.
    return [
        (f".{name}", part.__func__ if type(part) in (staticmethod, classmethod) else part)
        for name, part in found.items()
        if not name.startswith(("__", "_abc_"))
        or (type(part) is types.FunctionType and not name.endswith("init__"))
    ]


def _generator_state(value: Any) -> int | None:
    """A hash of the state of a generator, unless it is a global one, which the loader seeds."""
    kind, torch = type(value), sys.modules.get("torch")
    if issubclass(kind, random.Random):
        if value is random.random.__self__ or issubclass(kind, random.SystemRandom):  # type: ignore[attr-defined]
            return None
        return hash(random.Random.getstate(value)[1])
    # numpy loads its generators only when they are asked for.
    if "numpy.random" in sys.modules and issubclass(
        kind, (np.random.Generator, np.random.RandomState)
    ):
        if value is np.random.mtrand._rand:
            return None
        return zlib.crc32(pickle.dumps(value._bit_generator.state))
    if torch is not None and kind is torch.Generator and value is not torch.default_generator:
        return zlib.crc32(value.get_state().numpy().tobytes())
    return None


@functools.lru_cache(1024)
def _is_closed(module: str) -> bool:
    return f"{module}.".startswith(tuple(f"{package}." for package in _CLOSED))


def _is_ours(kind: type) -> bool:
    return str(kind.__module__).partition(".")[0] == "batchkit"


@functools.lru_cache(1024)
def _is_users(module: str) -> bool:
    """Whether a module is part of the program, and not of Python or of an installed library."""
    if module == "__main__":
        return True
    package = module.partition(".")[0]
    if package == "batchkit" or package in sys.stdlib_module_names:
        return False
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    return not (file.startswith(_INSTALLED) or "-packages" in file)
