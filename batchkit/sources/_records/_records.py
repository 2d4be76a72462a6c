"""The base of a user's own format of files."""

from __future__ import annotations

import functools
import itertools
import os
import types
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, BinaryIO, ClassVar

from batchkit._core._errors import SourceError, Unavailable, log
from batchkit._core._tensors import Array
from batchkit._files import File, Paths, Storage
from batchkit._random._held import Held

from .._cached._code import NoKey, is_own, members
from .._cached._key import key_of
from .._file_rows import InFiles
from .._source import position, positions
from ._index import index_of
from ._record_reader import RecordReader
from ._scanned import Scan, ScannedFile


class Records(InFiles):
    """Files whose rows are runs of bytes. A subclass gives ``suffixes``, ``scan`` and ``parse``.

    ``path`` is a file, a folder, a glob, a URL or a list of those, and the files may be compressed.
    A subclass that has its own ``__init__`` calls this one last, since it scans the files.

    The ``suffixes`` may be followed by ``-00007-of-00128``, ``.gz`` and the like. The fingerprint
    covers all of the content. A cached index is made again when its file changes, or the class's
    code, its attributes, or anything that the code refers to. A change to ``parse`` alone keeps it.
    ``parse`` gets nothing but the record, so give it what it needs from a file's header as a
    setting.

    >>> import pathlib, tempfile
    >>> import batchkit as bk
    >>> class Lines(bk.sources.Records):
    ...     suffixes = (".txt",)
    ...     def scan(self, file):
    ...         start = 0
    ...         for line in file:
    ...             yield start
    ...             start += len(line)
    ...     def parse(self, record):
    ...         return record.decode().rstrip()
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     _ = pathlib.Path(folder, "a.txt").write_text("one\\ntwo\\n")
    ...     list(Lines(folder))
    ['one', 'two']
    """

    suffixes: ClassVar[Sequence[str]] = ()
    """The endings of the names that a folder or a glob gives, such as ``(".rec",)``."""

    def __init__(
        self,
        path: Paths,
        *,
        storage_options: Mapping[str, Any] | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        cache_limit: int | str | None = None,
    ) -> None:
        kind = type(self)
        for method in Records.scan, Records.parse:
            if getattr(kind, method.__name__) is method:
                raise TypeError(f"{kind.__name__} must define {method.__name__}.\n{_USE}")
        storage = Storage(storage_options, cache_dir, cache_limit)
        self.__reader__ = _Bytes(self, storage, storage.find(path, kind.__name__, _suffixes(self)))

    def scan(self, file: BinaryIO) -> Iterable[int]:
        """Yield the offset at which each row of one file starts, in rising order.

        ``file`` gives the unpacked bytes, once: it can read, tell, and seek forwards. A row ends
        where the next starts, and the last at the end of the file. ``scan`` runs for several files
        at a time, and not at all for one whose index is cached, so it must not change ``self``.

        ``file`` has ``read``, ``readline``, ``peek``, ``tell``, ``name`` and iteration over lines.
        ``peek(n)`` gives ``n`` bytes or more, if the file has them. ``seek`` raises if the file
        ends first, and ``seek(0, 2)`` gives the size. The bytes before the first offset belong to
        no row, and a footer belongs to the last.
        """
        raise NotImplementedError

    def parse(self, record: bytes) -> Any:
        """The sample that one row's bytes hold. An exception makes it a bad row."""
        raise NotImplementedError

    def __getitem__(self, row: int) -> Any:
        row = position(self, row)
        return _parsed(self, [self.__reader__.row(row)], [row])[0]

    def __getitems__(self, rows: Sequence[int]) -> list[Any]:
        numbers = positions(self, rows)
        return _parsed(self, self.__reader__.rows(numbers), numbers)

    @functools.cached_property
    def __reader__(self) -> _Bytes:  # type: ignore[override]
        """Until ``__init__`` has set it."""
        raise TypeError(
            f"{type(self).__name__} has no rows before Records.__init__ has scanned its files.\n"
            "End your own __init__ with super().__init__(path)."
        )


_USE = "A format needs suffixes = ('.rec',), scan(self, file) and parse(self, record)."


class _Bytes(RecordReader):
    """Gives each row's bytes. It does not hold the source, so that a copy parses in its own way."""

    def __init__(self, source: Records, storage: Storage, files: list[File]) -> None:
        name = f"{type(source).__name__}.scan"
        self._without_rows = f": {name} yields no offset"
        cache = next(filter(None, map(storage.cache_for, files)), None)
        key = _key(source, str(cache.folder)) if cache else None
        content = functools.partial(ScannedFile, scan=_unchanging(source), name=name)
        index = functools.partial(index_of, storage, content=content, name=key)
        super().__init__(storage, files, ScannedFile, index)

    def _parse(self, records: list[bytes], rows: Sequence[int] | Array) -> list[Any]:
        return records


# These are functions, since every private name belongs to the user's subclass.
def _parsed(source: Records, records: list[bytes], rows: Sequence[int] | Array) -> list[Any]:
    samples, parse = [], source.parse
    try:
        for record in records:
            samples.append(parse(record))
    except (Unavailable, MemoryError):
        raise
    except Exception as cause:
        row = int(rows[len(samples)])
        raise SourceError(
            f"{source.__reader__.place(row)}: {type(source).__name__}.parse raised "
            f"{type(cause).__name__}: {cause}\n"
            "Mend the record or parse, or let the loader skip the row with max_errors."
        ) from cause
    return samples


def _suffixes(source: Records) -> tuple[str, ...]:
    given = [source.suffixes] if isinstance(source.suffixes, str) else source.suffixes
    if not given or not all(isinstance(suffix, str) for suffix in given):
        raise TypeError(f"{type(source).__name__}.suffixes is {given!r}.\n{_USE}")
    return tuple(suffix.lower() for suffix in given)


def _key(source: Records, folder: str) -> str | None:
    """The name of the indexes. It covers all that ``scan`` could reach, or else there is none."""
    kinds = [kind for kind in type(source).__mro__ if kind not in Records.__mro__]
    parts: list[Any] = [*kinds]
    if all(is_own(kind.__module__) for kind in kinds):
        # Editing `parse` should not cost a download. A key has a module's attribute only if the
        # user's code names it, and what `__init__` has done is in the source's attributes.
        apart = types.ModuleType(type(source).__module__)
        names = "parse", "__init__"
        vars(apart).update(parse=[vars(kind).get("parse") for kind in kinds])
        parts = [apart, *([pair for pair in members(k) if pair[0] not in names] for k in kinds)]
    parts.append(_attributes(source))
    try:
        return f"{ScannedFile.what} {key_of((), parts, Held(source), folder)}"
    except NoKey as reason:
        log.warning("%s scans its files in every run (%s).", type(source).__name__, reason)
        return None


def _attributes(source: Records) -> dict[str, Any]:
    """What the subclass has set, in slots too. A cached property only repeats its own code."""
    kinds = type(source).__mro__
    members = {name: part for kind in reversed(kinds) for name, part in vars(kind).items()}
    slots = [name for name, part in members.items() if type(part) is types.MemberDescriptorType]
    found = {name: getattr(source, name, None) for name in slots} | vars(source)
    return {
        name: value
        for name, value in found.items()
        if not isinstance(members.get(name), functools.cached_property)
    }


def _unchanging(source: Records) -> Scan:
    """``source.scan``, which raises at its end if it has left something behind for ``parse``."""
    before = {name: (value, _size(value)) for name, value in _attributes(source).items()}

    def scan(file: BinaryIO) -> Iterator[int]:
        return itertools.chain(source.scan(file), check())

    def check() -> Iterator[int]:
        for name, value in _attributes(source).items():
            if (
                name not in before
                or value is not before[name][0]
                or _size(value) != before[name][1]
            ):
                raise SourceError(
                    f"{type(source).__name__}.scan changed self.{name}, but it runs for several "
                    "files at a time, and not at all where the index is cached.\nUse a local "
                    "variable. Set what parse needs, such as a header's fields, in __init__."
                )
        yield from ()

    return scan


def _size(value: object) -> int:
    return len(value) if isinstance(value, (list, dict, set)) else 0
