"""The contract of a source: one ``Reader`` says all that the loader may ask of it.

``reader_of`` gives the reader of any source by row number, and nothing else looks into a source.
A reader of other sources names them in ``parts``, and the defaults then compose their answers.

Each of batchkit's public sources is a ``BuiltIn``: its arguments, its documented methods, and its
reader in ``__reader__``. All state and all private names are the reader's, so a user's subclass
cannot clash with them. It gets a reader that promises less, since it may hold anything.

A generator that user code holds is seeded by the attribute names that lead to it, and those of a
reader count as its source's. So the attributes that hold parts must keep their names.
"""

from __future__ import annotations

import copy
import inspect
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from batchkit._collate._columns import Columns, Empty, samples_of
from batchkit._collate._rules import PartRules, Rules
from batchkit._core._errors import SourceError, Unavailable
from batchkit._core._tensors import Array
from batchkit._memory._arena import SCRATCH

from ._classes import Classes
from ._identity._survey import surveying
from ._piece_map import Needs, PieceMap
from ._read import Misuse, as_plain_columns, checked_pieces, checked_read, split
from ._source import Source, changes_rows, position, positions, reads_many, singly

if TYPE_CHECKING:
    from batchkit._files import File, Pieces

    from ._tables._stored_lists import StoredLists

_OURS: set[type] = set()  # The classes of BuiltIn that no user has extended.


def _is_ours(thing: object) -> bool:
    return str(getattr(thing, "__module__", "")).startswith("batchkit.")


class Reader:
    """A subclass sets ``length``, and gives ``identity`` and either ``row`` or ``columns``.

    The rows that it is asked for exist, and are counted from the start.
    """

    length: int
    stored: Pieces | None = None  # The pieces of the files that it reads itself.
    scatters = False  # Whether neighbouring rows come from all over its parts.

    @property
    def parts(self) -> Sequence[Any]:
        """The sources that it reads its rows from."""
        return ()

    @property
    def gives_columns(self) -> bool:
        """Whether ``columns`` works."""
        return False

    @property
    def runs_user_code(self) -> bool:
        return any(reader_of(part).runs_user_code for part in self.parts)

    @property
    def columns_run_user_code(self) -> bool:
        """False if only single rows may, so that ``columns`` raises where it would have to."""
        return self.runs_user_code

    @property
    def rotates(self) -> bool:
        """Whether a row's number stands for another row in each epoch."""
        return any(reader_of(part).rotates for part in self.parts)

    @property
    def heeds_epoch(self) -> bool:
        """Whether the source's ``set_epoch`` may reach code that is not batchkit's."""
        return any(reader_of(part).heeds_epoch for part in self.parts)

    @property
    def is_fixed(self) -> bool:
        """Whether it holds none of the user's code, and no data that the program can change."""
        return bool(self.parts) and all(reader_of(part).is_fixed for part in self.parts)

    @property
    def label_names(self) -> Classes:
        """What its labels stand for, as far as that is known."""
        return {}

    def row(self, row: int) -> Any:
        return samples_of(self.columns(np.array([row], np.int64), SCRATCH.empty, None))[0]

    def rows(self, rows: Array) -> list[Any]:
        if len(rows) and self.gives_columns:
            return samples_of(self.columns(rows, SCRATCH.empty, None))
        return list(map(self.row, rows.tolist()))

    def columns(self, rows: Array, empty: Empty, rules: Rules | None) -> Columns:
        """At least one row as columns, which may be lazy.

        ``rules`` are given when the columns go straight to a collation with those rules. The reader
        may then leave out the work for dropped fields, and mark lists as ``Kept``.
        """
        raise NotImplementedError

    def joined(self, readers: list[Reader]) -> Reader | None:
        """One whose ``columns`` are those of ``readers`` end to end. It is the first of them."""
        return None

    def is_outdated(self) -> bool:
        """Of one that ``joined`` gave: whether those that it joins now give other values."""
        return False

    def lists(self, field: Any) -> StoredLists | None:
        """A field, or with None the whole row, if it is Arrow's lists and no user code reads it."""
        return None

    def identity(self) -> str:
        """The source's fingerprint. Saved states hold it, so it must never change."""
        raise NotImplementedError

    def made_of(self) -> tuple[Iterable[File | str], Any] | None:
        """Its files, and all else but its parts that decides its rows, for the key of a ``Cached``.

        None says that only reading the rows can tell.
        """
        return None

    def describe(self) -> str:
        """What the source's ``repr`` has in brackets."""
        return f"rows={self.length}"

    def whence(self, row: int) -> str | None:
        """Where a row is stored, for an error about it."""
        return None

    def piece_map(self) -> PieceMap | None:
        """Which rows are cheap to read together, if that is known."""
        return None

    def needs(self, rows: Array, places: Array) -> Needs:
        """The pieces that these rows are read from, in their order, each with its row's place."""
        return ()


class BuiltIn(Source):
    """One of batchkit's own sources. A subclass has no private names, and sets ``__reader__``."""

    __reader__: Reader

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if _is_ours(cls):
            _OURS.add(cls)
        read = vars(cls).get("read")
        names = list(inspect.signature(read).parameters) if inspect.isfunction(read) else []
        if names[1:] == ["rows", "empty"]:
            raise TypeError(
                f"{cls.__name__} defines read, but the source that it extends reads its rows in "
                "its own way.\nSubclass bk.sources.Source, and call that source's read from yours."
            )
        if cls.__getitems__ is not None and not reads_many(cls):
            # torch's DataLoader would ask the base for several rows, and miss the override.
            cls.__getitems__ = singly  # type: ignore[method-assign, assignment]

    def __len__(self) -> int:
        return self.__reader__.length

    def __getitem__(self, row: int) -> Any:
        return self.__reader__.row(position(self, row))

    def __getitems__(self, rows: Sequence[int]) -> list[Any]:
        return self.__reader__.rows(positions(self, rows))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.__reader__.describe()})"

    def __copy__(self) -> BuiltIn:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        if "__reader__" in vars(self):  # It has the epoch, which a copy must not share.
            twin.__reader__ = copy.copy(self.__reader__)
        return twin

    def read(self, rows: NDArray[np.int64], empty: Any) -> Any:
        """These rows as columns, for a source of your own that wraps this one."""
        numbers, reader = positions(self, rows), reader_of(self)
        if len(numbers) and reader.gives_columns:
            columns = as_plain_columns(reader.columns(numbers, empty, None), empty)
            return split(columns) if type(columns) is list else columns
        return split([self[row] for row in numbers.tolist()])

    def fingerprint(self) -> str:
        """A short text that is the same for the same rows, on any machine."""
        with surveying():
            return self.__reader__.identity()

    def pieces(self) -> NDArray[np.int64] | None:
        """The row count of each piece, or None unless the rows lie in one piece after another."""
        found = self.__reader__.piece_map()
        return found.counts.copy() if found and found.in_turn else None


class Internal(BuiltIn, Reader):
    """A source that users never make or extend, and which can therefore be its own reader."""

    @property
    def __reader__(self) -> Reader:  # type: ignore[override]
        return self


class _Foreign(Reader):
    """Of a list, a dataset or a stream, which declare nothing."""

    def __init__(self, source: Any) -> None:
        self.source = source

    @property
    def runs_user_code(self) -> bool:
        return type(self.source) not in (list, tuple, range)

    @property
    def heeds_epoch(self) -> bool:
        return hasattr(self.source, "set_epoch")

    @property
    def is_fixed(self) -> bool:
        return self.source is None or type(self.source) is range


class _Users(_Foreign):
    """Of a user's ``Source``, which declares what it can do by the public methods."""

    @property
    def gives_columns(self) -> bool:
        return not changes_rows(self.source, Source)

    def columns(self, rows: Array, empty: Empty, rules: Rules | None) -> Columns:
        source, is_collated = self.source, rules is not None and type(rules) is not PartRules
        return checked_read(source, positions(source, rows), empty, is_collated)

    def identity(self) -> str:
        if type(self.source).fingerprint is Source.fingerprint:
            with surveying() as survey:
                return survey.other(self.source)
        text = self.source.fingerprint()
        if not isinstance(text, str):
            raise SourceError(
                f"{type(self.source).__name__}.fingerprint returned {text!r:.80}, which is not "
                "text.\nReturn a short str, such as a version or a hex digest."
            )
        return text

    def piece_map(self) -> PieceMap | None:
        counts = checked_pieces(self.source)
        return None if counts is None else PieceMap(counts)


class _Extended(_Users):
    """Of a user's subclass of a ``BuiltIn``. It reads the base's files, for rows of its own."""

    def __init__(self, source: BuiltIn) -> None:
        self.source, self._base = source, source.__reader__
        self._changes_rows = changes_rows(source, BuiltIn)
        self.stored, self.scatters = self._base.stored, self._base.scatters

    @property
    def parts(self) -> Sequence[Any]:
        return self._base.parts

    @property
    def gives_columns(self) -> bool:
        return not self._changes_rows and self._base.gives_columns

    @property
    def runs_user_code(self) -> bool:
        return self._changes_rows or self._base.runs_user_code

    @property
    def rotates(self) -> bool:
        return self._base.rotates

    @property
    def heeds_epoch(self) -> bool:
        inherits = _is_ours(getattr(type(self.source), "set_epoch", None))
        return self._base.heeds_epoch if inherits else super().heeds_epoch

    @property
    def label_names(self) -> Classes:
        return {} if self._changes_rows else self._base.label_names

    def columns(self, rows: Array, empty: Empty, rules: Rules | None) -> Columns:
        return self._base.columns(rows, empty, rules)

    def identity(self) -> str:
        # Not the subclass's `fingerprint`, which may well mean something else.
        if self._changes_rows:
            with surveying() as survey:
                survey.other(self.source)
        return self._base.identity()

    def whence(self, row: int) -> str | None:
        is_same_row = not self._changes_rows or _is_ours(type(self.source).__getitem__)
        return self._base.whence(row) if is_same_row else None

    def piece_map(self) -> PieceMap | None:
        own = type(self.source).pieces
        if callable(own) and own is not BuiltIn.pieces:
            return super().piece_map()
        return self._base.piece_map() if len(self.source) == self._base.length else None

    def needs(self, rows: Array, places: Array) -> Needs:
        own = rows < self._base.length
        return self._base.needs(rows[own], places[own])


def is_built_in(source: Any) -> bool:
    """Whether it is one of batchkit's own sources, and of no user's subclass."""
    return type(source) in _OURS


def reader_of(source: Any) -> Reader:
    if type(source) in _OURS:
        reader: Reader = source.__reader__
        return reader
    if isinstance(source, BuiltIn):
        return _Extended(source)
    return _Users(source) if isinstance(source, Source) else _Foreign(source)


def read_columns(
    source: Source, rows: Array, empty: Empty, rules: Rules | None = None
) -> Columns | None:
    """Some rows as columns, or None if they must be read singly, to name and skip the bad ones."""
    try:
        return reader_of(source).columns(rows, empty, rules)
    except Misuse as error:
        raise SourceError(str(error)) from None
    except Unavailable:
        raise
    except Exception:
        return None


def parts_of(source: Any) -> Sequence[Any]:
    """The parts of a source, as far as the order of its rows tells the order of theirs."""
    reader = reader_of(source)
    return () if reader.scatters else reader.parts


def family(source: Any) -> Iterator[Any]:
    """A source, its ``parts_of``, and theirs."""
    yield source
    for part in parts_of(source):
        yield from family(part)


def cached_pieces(source: Any) -> list[Pieces]:
    """The pieces that the source's family reads from a cache, which can be filled ahead."""
    found = (reader_of(member).stored for member in family(source))
    return [held for held in found if held and held.limit is not None]
