"""The base of batchkit's own sources by row number, and what a loader may ask of any source."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from typing import Any

from batchkit._collate._collation import Collation
from batchkit._core._tensors import Array


class Source:
    def __len__(self) -> int:
        raise NotImplementedError

    def __getitem__(self, row: int) -> Any:
        raise NotImplementedError

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def _position(self, row: int) -> int:
        try:
            number = operator.index(row)
        except TypeError:
            raise TypeError(f"Rows of {self!r} are read by number, not by {row!r}.") from None
        length = len(self)
        if not -length <= number < length:
            raise IndexError(f"{self!r} has no row {number}.")
        return number % length

    def _fingerprint(self) -> str:
        """A short text that is the same for the same rows, on any machine."""
        raise NotImplementedError

    def _runs_user_code(self) -> bool:
        return False

    def _rotates(self) -> bool:
        return False

    def _can_gather(self) -> bool:
        return False

    def _gather(self, rows: Array, collation: Collation) -> Any:
        """Fill a whole batch, in ``collation.arena``, with no Python work for each row."""
        raise NotImplementedError


def reads_many(source: Any) -> bool:
    """Whether a source has ``__getitems__``, and no subclass has since changed what a row is."""
    if not hasattr(type(source), "__getitems__"):
        return False
    for base in type(source).__mro__:
        if "__getitems__" in vars(base):
            return vars(base)["__getitems__"] is not None
        if "__getitem__" in vars(base):
            return False
    return False


def _is_ours(source: Any) -> bool:
    return isinstance(source, Source) and type(source).__module__.startswith("batchkit.")


def can_gather(source: Any) -> bool:
    return _is_ours(source) and source._can_gather()


def runs_user_code(source: Any) -> bool:
    if _is_ours(source):
        return bool(source._runs_user_code())
    return type(source) not in (list, tuple, range)


def rotates(source: Any) -> bool:
    """Whether a row's number stands for another row in each epoch."""
    return isinstance(source, Source) and source._rotates()


def class_names(value: Any) -> set[str]:
    """Such as 'pandas.DataFrame', so that no library is imported to ask about it."""
    return {f"{cls.__module__.partition('.')[0]}.{cls.__name__}" for cls in type(value).__mro__}
