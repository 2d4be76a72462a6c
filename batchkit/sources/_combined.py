"""Sources by row number that are made of others."""

from __future__ import annotations

import bisect
import copy
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from batchkit._collate._columns import Columns, Empty, distinct, take_rows
from batchkit._collate._rules import Rules, for_parts
from batchkit._core._checks import row_numbers
from batchkit._core._errors import SourceError
from batchkit._core._tensors import Array
from batchkit._memory._arena import SCRATCH

from ._classes import Classes, joined_classes
from ._epochs import pass_epoch
from ._identity._fingerprint import of_parts
from ._identity._survey import digest, surveying
from ._parts import PLAIN, locate, pick
from ._piece_map import Needs, PieceMap, joined
from ._reader import BuiltIn, Reader, reader_of
from ._recognise import by_number
from ._renumbered import renumbered
from ._source import reads_many
from ._tables._stored_lists import StoredLists

Rows = NDArray[np.int64]


def numbered_parts(name: str, sources: Iterable[Any]) -> list[Any]:
    """The sources of a ``Concat``, a ``Subset`` or a ``Mix``. Only the last may have names."""
    if name == "Mix" and isinstance(sources, Mapping):
        named = list(sources.items())
    elif isinstance(sources, (list, tuple)) or not hasattr(sources, "__getitem__"):
        named = list(enumerate(sources))
    else:
        raise TypeError(f"{name} takes a list of sources, not one {type(sources).__name__}.")
    if not named:
        raise ValueError(f"{name} needs at least one source.")
    parts = [by_number(source) for _, source in named]
    for (own, _), part in zip(named, parts):
        if part is None:
            raise SourceError(
                f"{name} reads rows by number, and its source {own!r} is a stream.\n"
                "Wrap it in bk.sources.Cached, or join streams with bk.sources.Interleave "
                "(at_once=1 gives one after another)."
            )
    if len(parts) > 1:
        classes_of([own for own, _ in named], parts)
    return parts


def classes_of(names: Iterable[Any], parts: Iterable[Any]) -> Classes:
    """Raises if the parts number their classes in different ways."""
    found = (reader_of(part).label_names for part in parts)
    return joined_classes({f"source {name!r}": own for name, own in zip(names, found) if own})


def in_epoch(source: Any, epoch: int) -> Any:
    """``source`` with the rows that its mixtures have in an epoch. It is not changed itself."""
    if not (isinstance(source, Combined) and source.__reader__.rotates):
        return source
    return _with_reader(source, source.__reader__.in_epoch(epoch))


def held_still(source: Any, *, in_turn: bool = False) -> Any:
    """``source`` for one who names rows by their numbers: a Mix's default shuffle stays as it is.

    ``in_turn`` leaves that shuffle out. What was asked to change with the epoch still does.
    """
    if not (isinstance(source, Combined) and source.__reader__.rotates):
        return source
    return _with_reader(source, source.__reader__.held_still(in_turn=in_turn))


def with_leaves(source: Any, change: Callable[[Any], Any]) -> Any:
    """``source`` with each source that it is made of changed. It is not changed itself."""
    reader = reader_of(source)
    with_parts = getattr(reader, "with_parts", None)
    if with_parts is None:
        return change(source)
    parts = [with_leaves(part, change) for part in reader.parts]
    if all(new is old for new, old in zip(parts, reader.parts)):
        return source
    return _with_reader(source, with_parts(parts))


def _with_reader(source: Combined, reader: Combination) -> Combined:
    if reader is not source.__reader__:
        source = copy.copy(source)
        source.__reader__ = reader
    return source


class Combined(BuiltIn):
    __reader__: Combination

    def set_epoch(self, epoch: int) -> None:
        """Pass the epoch on to the sources that take one, whose rows a ``Concat`` counts again."""
        self.__reader__.set_epoch(epoch)


class Combination(Reader):
    """Each row is a row of one of the parts. A subclass says which, in ``find_many``."""

    _parts: list[Any]

    def __getstate__(self) -> dict[str, Any]:
        return {n: value for n, value in vars(self).items() if n not in ("_as_one", "_lists")}

    @property
    def parts(self) -> Sequence[Any]:
        return self._parts

    @property
    def gives_columns(self) -> bool:
        return all(reader_of(part).gives_columns for part in self._parts)

    @property
    def columns_run_user_code(self) -> bool:
        return any(reader_of(part).columns_run_user_code for part in self._parts)

    @property
    def label_names(self) -> Classes:
        return classes_of(itertools.count(), self._parts)

    def set_epoch(self, epoch: int) -> None:
        for part in self._parts:
            pass_epoch(part, epoch)

    def with_parts(self, parts: list[Any]) -> Combination:
        """A copy to read in its place, whose parts give the same rows in another form."""
        twin = copy.copy(self)
        twin._parts = parts
        return twin

    def in_epoch(self, epoch: int) -> Combination:
        twin = copy.copy(self)
        twin._parts = [in_epoch(part, epoch) for part in self._parts]
        return twin

    def held_still(self, *, in_turn: bool) -> Combination:
        twin = copy.copy(self)
        twin._parts = [held_still(part, in_turn=in_turn) for part in self._parts]
        return twin

    def holder(self, row: int) -> tuple[Any, int]:
        """The part that holds a row, and its number there."""
        parts, places = self.find_many(np.array([row], np.int64))
        return self._parts[parts.item()], places.item()

    def find_many(self, rows: Rows) -> tuple[Rows, Rows]:
        raise NotImplementedError

    def _by_part(self, rows: Rows) -> Iterator[tuple[Any, Rows, Rows]]:
        """Each part that holds some of ``rows``, their places among them, and its own numbers."""
        parts, places = self.find_many(rows)
        found = [((parts == n).nonzero()[0], n) for n in distinct(parts, len(self._parts))]
        # In the order of their first rows, which decides the draws of sources that use `random`.
        for at, part in sorted(found, key=lambda pair: pair[0].item(0)):
            yield self._parts[part], at, places[at]

    def row(self, row: int) -> Any:
        part, place = self.holder(row)
        return part[place]

    def rows(self, rows: Array) -> list[Any]:
        if type(self._parts[0]) in PLAIN:
            if (picked := pick(self._parts, *self.find_many(rows))) is not None:
                return picked
        elif len(rows) and self._as_one is not None and not self._as_one[0].is_outdated():
            return self._as_one[0].rows(self._in_one(rows, self._as_one[1]))
        samples: list[Any] = [None] * len(rows)
        for source, at, places in self._by_part(rows):
            for number, sample in zip(at.tolist(), _rows_of(source, places), strict=True):
                samples[number] = sample
        return samples

    @functools.cached_property
    def _as_one(self) -> tuple[Reader, Rows] | None:
        """One reader for the columns of all parts, and the first row of each part in it."""
        sources, chosen = zip(*_runs(self._parts))
        readers = list(map(reader_of, sources))
        if (whole := readers[0].joined(readers)) is None:
            return None
        whole = renumbered(whole, list(map(len, sources)), chosen)
        return whole, np.cumsum([0, *map(len, self._parts)])

    def _in_one(self, rows: Rows, first_rows: Rows) -> Rows:
        parts, places = self.find_many(rows)
        numbers: Rows = first_rows[parts] + places
        return numbers

    def columns(self, rows: Array, empty: Empty, rules: Rules | None) -> Columns:
        if self._as_one is not None and not self._as_one[0].is_outdated():
            return self._as_one[0].columns(self._in_one(rows, self._as_one[1]), empty, rules)
        held = list(self._by_part(rows))
        if len(held) == 1:
            return reader_of(held[0][0]).columns(held[0][2], empty, rules)
        inner = for_parts(rules)
        which, places = np.empty(len(rows), np.int64), np.empty(len(rows), np.int64)
        blocks, counting = [], np.arange(len(rows))
        for number, (source, at, own) in enumerate(held):
            blocks.append(reader_of(source).columns(own, SCRATCH.empty, inner))
            which[at], places[at] = number, counting[: len(at)]
        return take_rows(blocks, which, places)

    def identity(self) -> str:
        return of_parts(self._parts)

    def made_of(self) -> tuple[list[str], Any]:
        return [], {**self.__getstate__(), "_parts": None}

    def whence(self, row: int) -> str | None:
        part, place = self.holder(row)
        return reader_of(part).whence(place)

    def needs(self, rows: Array, places: Array) -> Needs:
        for part, at, own in self._by_part(rows):
            yield from reader_of(part).needs(own, places[at])


def _runs(parts: Sequence[Any]) -> Iterator[tuple[Any, range | Rows]]:
    """The rows of the parts, end to end, as rows of the sources inside any Concat or Subset."""
    for part in parts:
        reader = reader_of(part)
        if isinstance(reader, _EndToEnd):
            yield from _runs(reader.parts)
        elif isinstance(reader, _Chosen):
            yield reader.parts[0], reader._rows
        else:
            yield part, range(len(part))


def _rows_of(source: Any, rows: Rows) -> list[Any]:
    if type(source) in PLAIN:
        return pick([source], None, rows) or []
    if not reads_many(type(source)):
        return [source[row] for row in rows.tolist()]
    found = source.__getitems__(rows.tolist())
    if type(found) is list and len(found) == len(rows):
        return found
    return [sample for _, sample in zip(rows, found, strict=True)]


class Concat(Combined):
    """The rows of several sources, one source after another.

    >>> import batchkit as bk
    >>> list(bk.sources.Concat([["a", "b"], ["c"]]))
    ['a', 'b', 'c']
    """

    def __init__(self, sources: Iterable[Any]) -> None:
        self.__reader__ = _EndToEnd(type(self).__name__, sources)

    def locate(self, indices: ArrayLike) -> tuple[Rows, Rows]:
        """For each of a batch's ``indices``: the number of its source, and its row there."""
        return self.__reader__.find_many(row_numbers("indices", indices, len(self)))


class _EndToEnd(Combination):
    def __init__(self, name: str, sources: Iterable[Any]) -> None:
        self._parts = numbered_parts(name, sources)
        self._count()

    def set_epoch(self, epoch: int) -> None:
        super().set_epoch(epoch)
        self._count()

    def _count(self) -> None:
        self._starts = [0, *itertools.accumulate(map(len, self._parts))]
        self._first_rows, self.length = np.array(self._starts, np.int64), self._starts[-1]

    def holder(self, row: int) -> tuple[Any, int]:
        part = bisect.bisect_right(self._starts, row) - 1
        return self._parts[part], row - self._starts[part]

    def find_many(self, rows: Rows) -> tuple[Rows, Rows]:
        return locate(self._first_rows, rows)

    def _in_one(self, rows: Rows, first_rows: Rows) -> Rows:
        return rows

    def piece_map(self) -> PieceMap | None:
        maps = [reader_of(part).piece_map() for part in self._parts]
        return joined(maps, list(map(len, self._parts)))


class Subset(Combined):
    """The given rows of a source, in the given order: row numbers, a range, or a bool mask.

    >>> import batchkit as bk
    >>> list(bk.sources.Subset(["a", "b", "c"], [2, 0]))
    ['c', 'a']
    """

    def __init__(self, source: Any, indices: ArrayLike | range) -> None:
        self.__reader__ = _Chosen(type(self).__name__, source, indices)

    def locate(self, indices: ArrayLike) -> Rows:
        """For each of a batch's ``indices``, its row in the whole source."""
        return self.__reader__.find_many(row_numbers("indices", indices, len(self)))[1]


class _Chosen(Combination):
    def __init__(self, name: str, source: Any, indices: ArrayLike | range) -> None:
        self._parts = numbered_parts(name, [held_still(source)])
        length = len(self._parts[0])
        self._rows: Any
        if isinstance(indices, range):
            row_numbers("indices", [*indices[:1], *indices[-1:]], length)
            self._rows = indices
        elif (mask := np.asarray(indices)).dtype == bool:
            if mask.shape != (length,):
                raise SourceError(f"the mask has shape {mask.shape}; the source has {length} rows.")
            self._rows = np.flatnonzero(mask)
        else:
            self._rows = row_numbers("indices", mask, length)
        self.length = len(self._rows)

    def _outer(self, rows: Array) -> Rows:
        chosen = self._rows
        outer: Rows = chosen.start + rows * chosen.step if type(chosen) is range else chosen[rows]
        return outer

    def holder(self, row: int) -> tuple[Any, int]:
        return self._parts[0], int(self._rows[row])

    def find_many(self, rows: Rows) -> tuple[Rows, Rows]:
        return np.zeros_like(rows), self._outer(rows)

    def rows(self, rows: Array) -> list[Any]:
        return _rows_of(self._parts[0], self._outer(rows)) if len(rows) else []

    def columns(self, rows: Array, empty: Empty, rules: Rules | None) -> Columns:
        return reader_of(self._parts[0]).columns(self._outer(rows), empty, rules)

    @functools.cached_property
    def _lists(self) -> dict[StoredLists, StoredLists]:
        return {}

    def lists(self, field: Any) -> StoredLists | None:
        if (whole := reader_of(self._parts[0]).lists(field)) is None:
            return None
        if whole not in self._lists:
            self._lists[whole] = whole.only(self._outer(np.arange(self.length, dtype=np.int64)))
        return self._lists[whole]

    def identity(self) -> str:
        rows = self._rows
        with surveying() as survey:
            chosen = str(rows) if type(rows) is range else survey.indices(rows)
            return digest([super().identity(), chosen])

    def piece_map(self) -> PieceMap | None:
        whole = reader_of(self._parts[0]).piece_map()
        return whole and whole.only(self._rows)
