"""The base of sources by row number, as users extend it. ``_reader.py`` has the loader's side."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from batchkit._collate._columns import samples_of
from batchkit._core._errors import SourceError
from batchkit._core._tensors import Array
from batchkit._memory._arena import SCRATCH

from ._parts import existing
from ._read import Misuse, checked_read


class ByNumber(Protocol):
    """Any source by row number: a ``Source``, a list, or a user's dataset."""

    def __len__(self) -> int: ...
    def __getitem__(self, row: int, /) -> Any: ...


class Source:
    """Rows by number, read a batch at a time. A subclass defines ``__len__`` and ``read``.

    A source may call ``read``, ``fingerprint`` and ``pieces`` on batchkit's own sources. A subclass
    of one of those may override ``__getitem__`` and ``pieces``, and may use any name that starts
    with one underscore. ``Streams`` and ``Interleave`` keep such names of their own, so wrap those
    in a function instead of extending them.

    >>> import numpy as np
    >>> import batchkit as bk
    >>> class Squares(bk.sources.Source):
    ...     def __len__(self):
    ...         return 5
    ...     def read(self, rows, empty):
    ...         return {"x": np.square(rows, out=empty(len(rows), "int64"))}
    >>> [batch["x"].tolist() for batch in bk.Loader(Squares(), batch_size=3, backend="numpy")]
    [[0, 1, 4], [9, 16]]
    """

    def __len__(self) -> int:
        raise NotImplementedError(f"{type(self).__name__} must define __len__.")

    def read(
        self, rows: NDArray[np.int64], empty: Callable[[Any, Any], Array]
    ) -> Mapping[Any, Any] | tuple[Any, ...]:
        """These rows, as a mapping or a tuple of columns: arrays or lists with one entry a row.

        ``rows`` may be in any order, and may repeat. ``empty(shape, dtype)`` gives memory of the
        batch itself, so an array that it made is not copied again, and is read-only once ``read``
        has returned. If ``read`` raises, the loader reads the rows singly to find the bad one.

        Other arrays are copied, so ``read`` may reuse a buffer for them. Columns may be nested.
        ``bk.rng()`` is an error here, because a source is asked for its rows in any grouping.
        """
        raise Misuse(f"{type(self).__name__} must define read(self, rows, empty).")

    def fingerprint(self) -> str:
        """A short text that is the same for the same rows, on any machine.

        A loader refuses a saved state that was made with another. The default is the class's name,
        and the loader then also compares a few rows.
        """
        return type(self).__name__

    def pieces(self) -> Sequence[int] | NDArray[np.int64] | None:
        """The row counts of the runs that are cheap to read together, in the order of the rows.

        They add up to ``len(self)``, and let the loader take ``shuffle=bk.ByFile()``. The default,
        None, says that there are no such runs.

        A saved state depends on the counts, so they must be the same at a resume.
        """
        return None

    def __getitem__(self, row: int) -> Any:
        return _samples(self, [row])[0]

    def __getitems__(self, rows: Sequence[int]) -> list[Any]:
        return singly(self, rows) if changes_rows(self, Source) else _samples(self, rows)

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"


# These are functions, since every private name belongs to the user's subclass.
def _samples(source: Source, rows: Sequence[int]) -> list[Any]:
    if not len(rows):
        return []
    try:
        numbers = positions(source, rows)
        return samples_of(checked_read(source, numbers, SCRATCH.empty))
    except Misuse as error:
        raise SourceError(str(error)) from None


def singly(source: Source, rows: Sequence[int]) -> list[Any]:
    return [source[row] for row in rows]


def position(source: Source, row: int) -> int:
    """A row's number, which may count from the end, as a checked number from the start."""
    try:
        number = operator.index(row)
    except TypeError:
        raise TypeError(f"Rows of {source!r} are read by number, not by {row!r}.") from None
    length = len(source)
    if not -length <= number < length:
        raise IndexError(f"{source!r} has no row {number}.")
    return number % length


def positions(source: Source, rows: Sequence[int] | Array) -> NDArray[np.int64]:
    if (numbers := existing(rows, len(source))) is not None:
        return numbers
    return np.array([position(source, row) for row in rows], np.int64)


def changes_rows(source: Source, base: type[Source]) -> bool:
    """Whether a subclass overrides how rows are read, so that its base's columns are not them."""
    cls = type(source)
    return cls.__getitem__ is not base.__getitem__ or cls.__getitems__ is not base.__getitems__


def reads_many(cls: type) -> bool:
    """Whether a class has ``__getitems__``, and no subclass has since changed what a row is."""
    if not hasattr(cls, "__getitems__"):
        return False
    for base in cls.__mro__:
        if "__getitems__" in vars(base):
            return vars(base)["__getitems__"] not in (None, singly)
        if "__getitem__" in vars(base):
            return False
    return False
