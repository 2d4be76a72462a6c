"""Telling sources apart by a few of their rows, where only user code can read them."""

from __future__ import annotations

import contextlib
import io
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeAlias

import numpy as np

from batchkit._core._own_code import attributes_of
from batchkit._core._tree import children, class_names, held_fields
from batchkit._random._global import OwnGlobals
from batchkit._random._held import Held
from batchkit._random._rng import derive_key

from .._rows._row_context import RowContext
from ._fingerprint import probes
from ._survey import Survey

_ROWS = 16  # Of all the sources together.
_FIELDS, _DEPTH = 32, 3
_FURTHER_READINGS = 16  # A rare draw may well be missing from two.
_NUMERIC = {int, float, bool, np.ndarray, *(np.dtype(code).type for code in "?bBhHiIlLqQefd")}

# By a source's number and a field's path: a short hash for each row, or "" if it has none.
Probes: TypeAlias = dict[tuple[int, str], list[str]]


class _Unseeded(Held):
    """The seeds that the user gave do not count, since they may be the rank or the time."""

    def __init__(self, holder: object) -> None:
        super().__init__(holder)
        self._seeded = [(path, "", one) for path, _, one in self._seeded]


class Prober:
    def __init__(self, sources: Sequence[Any], *, restores: bool) -> None:
        """With ``restores``, which needs the sources to itself, reading leaves no trace in them."""
        distinct = list({id(source): source for source in sources}.values())
        self._sources = [distinct[number] for number in probes(len(distinct))]
        self._restores = restores

    def take(self) -> Probes:
        """The fields that are the same in two readings."""
        with self._untouched():
            first, second = self._read(), self._read()
        steady = {field: row for field, row in first.items() if not _differ(row, second.get(field))}
        return dict(sorted(steady.items())[:: -(-len(steady) // _FIELDS) or 1])

    def changes(self, saved: Probes) -> dict[tuple[int, str], int]:
        """The fields that are steadily not what they were, each with a row that shows it."""
        with self._untouched():
            now = self._read()
            changed = {f: at for f, row in saved.items() if (at := _differ(row, now.get(f)))}
            for _ in range(_FURTHER_READINGS):
                again = self._read() if changed else {}
                changed = {f: at for f, at in changed.items() if not _differ(now[f], again.get(f))}
        return {f: self._rows(self._sources[f[0]])[at[0]] for f, at in changed.items()}

    def _untouched(self) -> AbstractContextManager[None]:
        return _restored(Held(self._sources).scopes() if self._restores else [])

    def _rows(self, source: Any) -> list[int]:
        rows = list(probes(len(source)))
        return rows[:: -(-len(rows) * len(self._sources) // _ROWS) or 1]

    def _read(self) -> Probes:
        found: Probes = {}
        for number, source in enumerate(self._sources):
            rows, held = self._rows(source), _Unseeded(source)
            # Such a source ignores the row's number, and what is read of it would be lost.
            if any(_is_cursor(scope[name]) for scope, names in held.scopes() for name in names):
                continue
            hashes = [_hashes(source, row, held) for row in rows]
            if (made := _Unseeded(source)).has_more_than(held):  # It was made on first use.
                hashes = [_hashes(source, row, made) for row in rows]
            for at, fields in enumerate(hashes):
                for path, text in fields.items():
                    found.setdefault((number, path), [""] * len(rows))[at] = text
        return found


def _is_cursor(value: Any) -> bool:
    return hasattr(type(value), "__next__") and not isinstance(value, io.IOBase)


@contextlib.contextmanager
def _restored(scopes: list[tuple[dict[str, Any], list[str]]]) -> Iterator[None]:
    """What reading opens, counts or keeps in a cache is gone again after ``with``."""
    saved = [(scope, set(scope), {name: scope[name] for name in names}) for scope, names in scopes]
    caches = [x for *_, old in saved for x in old.values() if type(x) is dict and not x]
    try:
        yield
    finally:
        for scope, names, old in saved:
            scope.update(old)
            for name in scope.keys() - names:
                del scope[name]
        for cache in caches:
            cache.clear()


def _differ(one: list[str], other: list[str] | None) -> list[int]:
    """Where they do. A row that could not be read says nothing."""
    return [at for at, pair in enumerate(zip(one, other or ())) if all(pair) and len(set(pair)) > 1]


def _hashes(source: Any, row: int, held: Held) -> dict[str, str]:
    with (
        OwnGlobals(derive_key("probe", row), held=held),
        RowContext(("probe",), [row], [row]) as context,
    ):
        try:
            samples, _ = context.read(source)
            fields = _fields(samples[0], "", _DEPTH) if samples else {}
            return {path: Survey().value(_comparable(value))[:4] for path, value in fields.items()}
        except Exception:  # A bad row is the pass's to report.
            return {}


def _fields(value: Any, path: str, depth: int) -> dict[str, Any]:
    if type(value) in _NUMERIC:
        return {path: value}
    is_long = isinstance(value, (list, tuple)) and len(value) > _FIELDS // 4
    parts = (
        held_fields(value) if isinstance(value, Mapping) else None if is_long else children(value)
    )
    if parts is None and not is_long:
        parts = attributes_of(value)
    if parts is None or not depth:
        return {path: value}
    found: dict[str, Any] = {}
    for key, part in parts.items():
        if isinstance(key, (str, int)):  # Any other may print its address.
            found |= _fields(part, f"{path}.{key}" if path else str(key), depth - 1)
    return found


def _comparable(value: Any) -> Any:
    if type(value) in _NUMERIC:
        return value
    if isinstance(value, (str, os.PathLike)) and os.path.isabs(value) and os.path.exists(value):
        return os.path.basename(value)  # The folder may lie elsewhere on another machine.
    return np.asarray(value) if "PIL.Image" in class_names(value) else value
