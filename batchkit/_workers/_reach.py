"""What a pipeline holds, as far as that decides how its workers start."""

from __future__ import annotations

import contextlib
import io
import types
from collections.abc import Iterator
from typing import Any

from batchkit._core._own_code import is_own_module, names_in
from batchkit._pipeline._pipeline import Pipeline
from batchkit._random._held_search import objects_in, own_scopes

_ABSENT = object()


def objects_of(pipeline: Pipeline) -> list[Any]:
    parts = pipeline.ops, pipeline.rules, pipeline.collate_fn, pipeline.batch_transform
    return objects_in([pipeline.source, *parts])


def files_among(objects: list[Any]) -> list[io.IOBase]:
    return [value for value in objects if type(value).__module__ == "_io"]


def libraries_of(objects: list[Any]) -> set[str]:
    """The libraries whose objects these are, and all that the user's functions may import."""
    names = {str(kind.__module__) for kind in set(map(type, objects))}
    for value in objects:
        if type(value) is types.ModuleType:
            names.add(value.__name__)
        elif type(value) is types.FunctionType and is_own_module(value.__module__):
            for name in names_in(value.__code__):
                found = value.__globals__.get(name)
                names.add(found.__name__ if type(found) is types.ModuleType else name)
    return {name.partition(".")[0] for name in names}


class FirstUses:
    """What the user's objects have opened on first use, when the loader read rows by itself.

    Later workers must not get it. They would share one connection, or it could not be pickled.
    """

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        # An object's attributes, and for each that reading has set, the old value and the new one.
        self._set: list[tuple[dict[str, Any], dict[str, tuple[Any, Any]]]] = []

    @contextlib.contextmanager
    def noting(self) -> Iterator[None]:
        """Inside ``with``, the loader reads rows. It must not change the source's epoch."""
        objects = objects_of(self._pipeline) if self._pipeline.runs_user_code else []
        scopes = {id(scope): scope for scope, _ in own_scopes(objects)}
        for noted, _ in self._set:
            scopes.pop(id(noted), None)
        before: list[tuple[dict[str, Any], dict[str, Any]]] = [
            (scope, {name: {} if _is_empty(x) else x for name, x in list(scope.items())})
            for scope in scopes.values()
        ]
        try:
            yield
        finally:
            for scope, old in before:
                changes = {
                    name: (old.get(name, _ABSENT), new)
                    for name, new in list(scope.items())
                    if old.get(name, _ABSENT) is not new and not _is_empty(new)
                }
                if any(x is None or x is _ABSENT or _is_empty(x) for x, _ in changes.values()):
                    self._set.append((scope, changes))

    @contextlib.contextmanager
    def undone(self) -> Iterator[None]:
        """Inside ``with``, the objects are as before, but for what has been set anew since."""
        self._set = [
            (scope, kept)
            for scope, changes in self._set
            if (kept := {name: x for name, x in changes.items() if scope.get(name) is x[1]})
        ]
        try:
            self._switch(0)
            yield
        finally:
            self._switch(1)

    def _switch(self, side: int) -> None:
        for scope, changes in self._set:
            for name, values in changes.items():
                if values[side] is _ABSENT:
                    scope.pop(name, None)
                else:
                    scope[name] = values[side]


def _is_empty(value: Any) -> bool:
    return type(value) is dict and not value
