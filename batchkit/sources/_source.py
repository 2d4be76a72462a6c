"""The base of sources by row number, and what a loader may ask of any source."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from batchkit._collate._columns import Columns, Empty, samples_of
from batchkit._collate._rules import Rules
from batchkit._core._errors import SourceError, Unavailable
from batchkit._core._tensors import Array
from batchkit._memory._arena import SCRATCH

from ._identity._survey import surveying
from ._read import Misuse, as_plain_columns, checked_read, split

_ROW_METHODS = ("__getitem__", "__getitems__")
# batchkit's own sources define at least one of these, where a user's class defines `read`.
_PRIVATE_METHODS = ("_lazy_columns", "_fingerprint", "_runs_user_code")


class ByNumber(Protocol):
    """Any source by row number: a ``Source``, a list, or a user's dataset."""

    def __len__(self) -> int: ...
    def __getitem__(self, row: int, /) -> Any: ...


class Source:
    """Rows by number, read a batch at a time. A subclass defines ``__len__`` and ``read``.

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

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        read = vars(cls).get("read")
        if (
            inspect.isfunction(read)
            and _is_built_in(cls)
            and list(inspect.signature(read).parameters)[1:] == ["rows", "empty"]
        ):
            raise TypeError(
                f"{cls.__name__} defines read, but the source that it extends reads its rows in "
                "its own way.\nSubclass bk.sources.Source, and call that source's read from yours."
            )

    def __len__(self) -> int:
        raise NotImplementedError(f"{type(self).__name__} must define __len__.")

    def read(
        self, rows: NDArray[np.int64], empty: Callable[[Any, Any], Array]
    ) -> Mapping[Any, Any] | tuple[Any, ...]:
        """These rows, as a mapping or a tuple of columns: arrays or lists with one entry a row.

        ``rows`` may be in any order, and may repeat. ``empty(shape, dtype)`` gives memory of the
        batch itself, so an array that it made is not copied again, and is read-only once ``read``
        has returned. If ``read`` raises, the loader reads the rows singly to find the bad one.
        """
        if not _is_built_in(type(self)):
            raise Misuse(f"{type(self).__name__} must define read(self, rows, empty).")
        numbers = positions(self, rows)
        columns: Mapping[Any, Any] | tuple[Any, ...] = (
            as_plain_columns(self._lazy_columns(numbers, empty, None), empty)
            if len(numbers) and gives_columns(self)
            else split([self[row] for row in numbers.tolist()])
        )
        return columns

    def fingerprint(self) -> str:
        """A short text that is the same for the same rows, on any machine.

        A loader refuses a saved state that was made with another. The default is the class's name,
        and the loader then also compares a few rows.
        """
        with surveying():
            return self._fingerprint() if _is_built_in(type(self)) else type(self).__name__

    def __getitem__(self, row: int) -> Any:
        return _samples(self, [row])[0]

    def __getitems__(self, rows: Sequence[int]) -> list[Any]:
        return _samples(self, rows) if gives_columns(self) else [self[row] for row in rows]

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"

    def _position(self, row: int) -> int:
        return _position(self, row)

    def _fingerprint(self) -> str:
        """What a built-in source gives for ``fingerprint``."""
        return type(self).__name__

    def _runs_user_code(self) -> bool:
        return not _is_built_in(type(self))

    def _rotates(self) -> bool:
        return False

    def _gives_columns(self) -> bool:
        """Whether ``_lazy_columns`` works."""
        return not _is_built_in(type(self))

    def _lazy_columns(self, rows: Array, empty: Empty, rules: Rules | None) -> Columns:
        """At least one row as columns, which may be lazy. ``read_columns`` has the arguments."""
        name, rows = type(self).__name__, positions(self, rows)
        return checked_read(self.read, name, rows, empty, collated=rules is not None)


# These are functions, since a user's subclass may well have attributes of the same names.
def _samples(source: Source, rows: Sequence[int]) -> list[Any]:
    if not len(rows):
        return []
    try:
        return samples_of(source._lazy_columns(positions(source, rows), SCRATCH.empty, None))
    except Misuse as error:
        raise SourceError(str(error)) from None


def _position(source: Source, row: int) -> int:
    try:
        number = operator.index(row)
    except TypeError:
        raise TypeError(f"Rows of {source!r} are read by number, not by {row!r}.") from None
    length = len(source)
    if not -length <= number < length:
        raise IndexError(f"{source!r} has no row {number}.")
    return number % length


def positions(source: Source, rows: Sequence[int] | Array) -> NDArray[np.int64]:
    """Row numbers, which may count from the end, as checked numbers from the start."""
    numbers = np.asarray(rows)
    plain = numbers.dtype == np.int64 and numbers.ndim == 1 and len(numbers)
    # Without a sign, a negative number is larger than any other. argmax is quicker than max.
    if plain and 0 <= numbers.item(numbers.view(np.uint64).argmax()) < len(source):
        return numbers
    return np.array([_position(source, row) for row in rows], np.int64)


def _depth(cls: type, names: Sequence[str]) -> int:
    """How far up from ``cls`` the first of these methods is defined."""
    return next(
        at for at, base in enumerate(cls.__mro__) if not vars(base).keys().isdisjoint(names)
    )


def _is_built_in(cls: type) -> bool:
    """Whether a class is, or extends, one of batchkit's own sources."""
    return any(
        "read" not in vars(base) and not vars(base).keys().isdisjoint(_PRIVATE_METHODS)
        for base in cls.__mro__
    )


def _changes_rows(source: Source) -> bool:
    """Whether a subclass overrides how rows are read, so that its base's columns are not them."""
    cls = type(source)
    hooks = _depth(cls, _PRIVATE_METHODS) if _is_built_in(cls) else cls.__mro__.index(Source)
    return _depth(cls, _ROW_METHODS) < hooks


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


def gives_columns(source: Any) -> bool:
    """Whether ``read_columns`` may be asked for this source's rows."""
    return isinstance(source, Source) and not _changes_rows(source) and source._gives_columns()


def read_columns(
    source: Source, rows: Array, empty: Empty, rules: Rules | None = None
) -> Columns | None:
    """Some rows as columns, or None if they must be read singly, to name and skip the bad ones.

    ``rules`` are given when the columns go straight to a collation with those rules. The source
    may then leave out the work for dropped fields, and mark lists as ``Kept``.
    """
    try:
        return source._lazy_columns(rows, empty, rules)
    except Misuse as error:
        raise SourceError(str(error)) from None
    except Unavailable:
        raise
    except Exception:
        return None


def runs_user_code(source: Any) -> bool:
    if isinstance(source, Source):
        return _changes_rows(source) or source._runs_user_code()
    return type(source) not in (list, tuple, range)


def own_fingerprint(source: Source) -> str:
    # A released subclass of a built-in source may have a `fingerprint` that means something else.
    if _is_built_in(type(source)):
        return source._fingerprint()
    text = source.fingerprint()
    if not isinstance(text, str):
        raise SourceError(
            f"{type(source).__name__}.fingerprint returned {text!r:.80}, which is not text.\n"
            "Return a short str, such as a version or a hex digest."
        )
    return text


def is_told_by_rows(source: Source) -> bool:
    """Whether user code makes a source's rows, and the user has given it no fingerprint."""
    if _is_built_in(type(source)):
        return _changes_rows(source)
    return type(source).fingerprint is Source.fingerprint


def whence(source: Any, row: int) -> str | None:
    """The file that a row is stored in, if the source knows of one."""
    if not isinstance(source, Source) or not hasattr(source, "_whence") or _changes_rows(source):
        return None
    found: str | None = source._whence(row)
    return found


def announcer(source: object) -> Callable[[Array], None] | None:
    """The function that tells a source which rows come next, if it fetches files for them."""
    return getattr(source, "_expect", None) if isinstance(source, Source) else None


def rotates(source: Any) -> bool:
    """Whether a row's number stands for another row in each epoch."""
    return isinstance(source, Source) and source._rotates()
