"""Naming a class so that the other end of a loader finds the very same one."""

from __future__ import annotations

import collections
import contextlib
import functools
import importlib
import pickle
import sys
from typing import Any

from batchkit._core._errors import SerdeError

_MAX_REMEMBERED = 1024  # Some programs make a class for each row.


class ClassList:
    """Names classes by their place in a list, which travels with whatever it names them for."""

    def __init__(self) -> None:
        self._classes: list[type] = []

    def refer(self, cls: type) -> Any:
        if cls not in self._classes:
            self._classes.append(cls)
        return self._classes.index(cls)

    def find(self, reference: Any) -> type:
        return self._classes[int(reference)]


class Classes:
    """One process's side of the naming.

    A class goes by its ``id`` in the loader's process. A forked worker shares those ids. A fresh
    one is told them, with its copies of the classes that cannot be imported. Unpickling such a
    class back in the loader's process would not do: cloudpickle would overwrite the original's
    methods with copies.
    """

    def __init__(self, *, in_worker: bool, copies: dict[int, type] | None = None) -> None:
        self._in_worker = in_worker
        self._references: dict[type, list[Any]] = {}
        self._found: dict[tuple[Any, ...], type] = {}
        self._home_ids = {cls: home_id for home_id, cls in (copies or {}).items()}

    def refer(self, cls: type) -> list[Any]:
        if cls not in self._references:
            if len(self._references) > _MAX_REMEMBERED:
                self._references.clear()
            copy = None
            if not self._in_worker and not is_importable(cls):
                copy = _pickled(cls)
            self._references[cls] = [
                cls.__module__,
                cls.__qualname__,
                self._home_ids.get(cls, id(cls)),
                " ".join(getattr(cls, "_fields", ())) if issubclass(cls, tuple) else None,
                copy,
            ]
        return self._references[cls]

    def find(self, reference: list[Any]) -> type:
        key = tuple(reference[:4])
        if key not in self._found:
            if len(self._found) > _MAX_REMEMBERED:
                self._found.clear()
            cls = self._found[key] = self._search(*reference)
            if self._in_worker:
                self._home_ids[cls] = reference[2]
        return self._found[key]

    def _search(
        self, module: str, name: str, home_id: int, fields: str | None, copy: bytes | None
    ) -> type:
        for cls, known_id in self._home_ids.items():
            if known_id == home_id and cls.__name__ == name.rpartition(".")[2]:
                return cls
        found = _imported(module, name)
        if found is None:
            found = _alive(home_id, module, name)
        if found is None and copy is not None:
            found = pickle.loads(copy)
        if found is None:
            with contextlib.suppress(ImportError):
                importlib.import_module(module)
                found = _imported(module, name)
        if found is None and fields is not None:
            found = _namedtuple(name.rpartition(".")[2], fields)
        if found is None:
            raise SerdeError(
                f"the class {name} was made inside a worker, so no other process has it.\n"
                "Define it outside the source and the transform, or use a dict."
            )
        return found


def is_importable(cls: type) -> bool:
    return cls.__module__ == "builtins" or _imported(cls.__module__, cls.__qualname__) is cls


def _imported(module: str, name: str) -> type | None:
    """The class of that name, unless it is in a script, which a fresh worker does not run."""
    found: Any = None if module == "__main__" else sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, part, None)
    return found if isinstance(found, type) else None


def _alive(home_id: int, module: str, name: str) -> type | None:
    seen: set[int] = set()
    waiting: list[type] = [object]
    while waiting:
        cls = waiting.pop()
        # cloudpickle's copy of a local class may have lost the rest of its qualified name.
        if id(cls) == home_id and (cls.__module__, cls.__name__) == (module, name.split(".")[-1]):
            return cls
        subclasses: list[type] = type.__subclasses__(cls)
        new = [sub for sub in subclasses if id(sub) not in seen]
        seen.update(map(id, new))
        waiting += new
    return None


def _pickled(cls: type) -> bytes | None:
    import cloudpickle

    try:
        return bytes(cloudpickle.dumps(cls))
    except Exception:  # A forked worker has the class anyway.
        return None


@functools.cache
def _namedtuple(name: str, fields: str) -> type:
    return collections.namedtuple(name, fields, rename=True)
