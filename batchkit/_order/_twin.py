"""A copy of a user's sampler or stream, which can be opened without moving the original."""

from __future__ import annotations

import io
import pickle
import types
from typing import Any, TypeVar

_T = TypeVar("_T")
_MOST_OBJECTS = 200_000
_MOST_BYTES = 1 << 25


def twin_of(value: _T, shared: object) -> _T | None:
    """A copy of all but ``shared`` and code. None if that is impossible, or would take long."""
    file = io.BytesIO()
    copier = _Copier(file, shared)
    try:
        copier.dump(value)
        file.seek(0)
        twin: _T = _Maker(file, copier.kept).load()
    except Exception:  # Any object may refuse, in its own way.
        return None
    return twin


class _Copier(pickle.Pickler):
    def __init__(self, file: io.BytesIO, shared: object) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.kept: list[Any] = []
        self._shared = shared
        self._objects = self._bytes = 0

    def persistent_id(self, value: Any) -> int | None:
        self._objects += 1
        if self._objects > _MOST_OBJECTS:
            raise pickle.PicklingError
        if value is None or type(value) in (int, float):
            return None
        if isinstance(value, types.FunctionType) and value.__closure__:
            raise pickle.PicklingError  # Both would use its variables.
        if value is self._shared or isinstance(value, (type, types.FunctionType, str, bytes)):
            self.kept.append(value)
            return len(self.kept) - 1
        self._bytes += value.nbytes if hasattr(type(value), "nbytes") else 0
        if self._bytes > _MOST_BYTES:
            raise pickle.PicklingError
        return None


class _Maker(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, kept: list[Any]) -> None:
        super().__init__(file)
        self._kept = kept

    def persistent_load(self, number: int) -> Any:
        return self._kept[number]
