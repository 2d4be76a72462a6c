"""Rows computed once, and held once for all workers."""

from __future__ import annotations

import array
import contextlib
import itertools
import os
import struct
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from batchkit._collate._columns import Taken
from batchkit._core._checks import row_numbers, whole_number
from batchkit._core._errors import SerdeError
from batchkit._core._tensors import Array
from batchkit._memory._shared import SharedFile
from batchkit._random._global import OwnGlobals
from batchkit._random._held import Held
from batchkit._random._rng import derive_key
from batchkit.serde._classes import ClassList
from batchkit.serde._wire import WireDecoder, WireEncoder
from batchkit.transforms._chain import Op, Transform, bound

from .._combined import held_still
from .._identity._former import Remembered
from .._identity._survey import digest
from .._reader import BuiltIn, Internal
from .._recognise import by_number
from .._rows._row_context import RowContext
from .._streams._stream_reader import StreamReader
from .._undecoded import without_needless_decoding
from ._build import open_or_build
from ._maker import KEY
from ._samples import StoredSamples

_BLOCK = 256
_SMALL = 2048  # The bytes of a mean sample, up to which copying it costs less than a call.
_LIST = struct.Struct(">BI")  # How msgpack opens a list: a mark, and the length.


class Cached(BuiltIn):
    """The samples of a source or a finite stream, after ``transform``, by row number.

    All are computed now, with fixed random seeds, and kept encoded in one piece of shared memory.
    Workers read them from there, so their private memory does not grow as it does with a list.

    With ``path``, they are kept in that folder instead, and computed by ``num_workers`` processes.
    A build that was interrupted goes on where it stopped, and later runs and other ranks only open
    the folder. It keeps hashes of the source and of the transform's code and captured values. If
    these are new to it, or cannot be had, all rows are made again, and a difference is a
    ``SourceError``. ``version`` is your word in place of the hashes: change it whenever the rows
    change. With None as the source, the folder is opened unchecked.

    Of a folder that the transform names, the hash covers the size and the times of all files. New
    hashes whose rows are equal are added to the folder, unless it is read-only. An interrupted
    build goes on only after the same check.

    >>> from batchkit.sources import Cached
    >>> cached = Cached(["to be", "or not"], str.split)
    >>> cached[1]
    ['or', 'not']
    """

    __reader__: _InMemory | StoredSamples

    def __init__(
        self,
        source: Any,
        transform: Transform | None = None,
        *,
        path: str | os.PathLike[str] | None = None,
        num_workers: int = 0,
        version: str | None = None,
    ) -> None:
        workers = whole_number("num_workers", num_workers)
        if path is None and workers:
            raise ValueError(
                "Cached uses num_workers only to build a folder.\nPass path=, or leave it out."
            )
        unchecked = source is None and path is not None
        if version is not None and not isinstance(version, str):
            raise TypeError(f"version must be a str, such as '1', not {version!r}.")
        if version is not None and (path is None or unchecked):
            raise ValueError(
                "version stands for the source and the transform of a folder.\n"
                "Pass both a source and path=, or leave it out."
            )
        if unchecked and transform is not None:
            raise ValueError(
                "Cached(None, path=...) opens a folder as it is, and applies no transform.\n"
                "Give the source too, or give the transform to the loader."
            )
        ops, source = bound(transform, held_still(source, in_turn=True))
        source = without_needless_decoding(source, ops, {}, stored=True)
        numbered = None if unchecked else by_number(source)
        if path is None:
            self.__reader__ = _InMemory(source, numbered, ops)
        else:
            self.__reader__ = open_or_build(path, source, numbered, ops, workers, version)

    def locate(self, indices: ArrayLike) -> NDArray[np.int64]:
        """For each of a batch's ``indices``, the source's row that the sample was made from."""
        rows = row_numbers("indices", indices, len(self))
        return np.asarray(self.__reader__.source_rows, np.int64)[rows]


class _InMemory(Internal):
    is_fixed = True

    def __init__(self, source: Any, numbered: Any, ops: Sequence[Op]) -> None:
        self.classes = ClassList()
        encoder = WireEncoder(self.classes, allow_pickle=True)
        ends, rows = array.array("q", [0]), array.array("q")
        self._file = SharedFile()
        held = Held.for_pass((numbered, ops), first=True)
        with self._file.writing() as sink, OwnGlobals(derive_key(*KEY), held=held):
            for context, samples, ats in _blocks(source, numbered):
                with context:
                    made, ats = context.transform(samples, ats, ops, guard=numbered is not None)
                if context.failures:
                    raise context.failures[min(context.failures)]
                rows.extend(map(context.rows.__getitem__, ats))
                try:
                    sizes = map(sink.write, encoder.dumps_each(made))
                    ends.extend(itertools.accumulate(sizes, initial=ends.pop()))
                except SerdeError as error:
                    row = rows[len(ends) - 1]
                    raise SerdeError(f"row {row} cannot be cached: {error}") from error
            self._index_start = ends[-1] + sink.write(bytes(-ends[-1] % 8))
            sink.write(ends)
            sink.write(rows)
        self.length = len(rows)
        self._source, self._ops = Remembered(source if numbered is None else numbered), len(ops)
        self._attach()

    def _attach(self) -> None:
        self.data = self._file.view()
        index = self.data[self._index_start :].cast("q")
        self._ends, self.source_rows = index[: self.length + 1], index[self.length + 1 :]
        self._records = [(np.frombuffer(self.data, np.uint8), np.frombuffer(self._ends, np.int64))]
        self._decoder = WireDecoder(self.classes)

    def __getstate__(self) -> dict[str, Any]:
        derived = ("data", "_ends", "source_rows", "_records", "_decoder")
        return {name: value for name, value in vars(self).items() if name not in derived}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._attach()

    def describe(self) -> str:
        return f"rows={self.length}, bytes={len(self.data)}"

    def row(self, row: int) -> Any:
        return self._decoder.read(self.data[self._ends[row] : self._ends[row + 1]])

    def rows(self, rows: Array) -> list[Any]:
        """Small samples are decoded in one call, as the items of a list."""
        if len(self.data) < _SMALL * self.length:
            records = Taken(self._records, None, rows, "bytes").values()
            # The list is one level more, which the most deeply nested samples cannot afford.
            with contextlib.suppress(SerdeError):
                samples: list[Any] = self._decoder.read(
                    _LIST.pack(0xDD, len(rows)) + b"".join(records)
                )
                return samples
        return super().rows(rows)

    def identity(self) -> str:
        return digest([self._source.fingerprint(self), self._ops])

    def made_of(self) -> tuple[list[str], Any]:
        return [], (np.frombuffer(self.data, np.uint8), self.classes)


def _blocks(source: Any, numbered: Any) -> Iterator[tuple[RowContext, list[Any], Sequence[int]]]:
    if numbered is not None:
        for start in range(0, len(numbered), _BLOCK):
            rows = range(start, min(start + _BLOCK, len(numbered)))
            with RowContext(KEY, rows, rows, tolerance=0) as context:
                samples, ats = context.read(numbered)
            yield context, samples, ats
        return
    reader = StreamReader(lambda: iter(source), KEY, held=Held.for_pass(source, first=True))
    for start in itertools.count(0, _BLOCK):
        rows = range(start, start + _BLOCK)
        samples = reader.read(start, rows.stop, rows)
        if reader.error is not None:
            raise reader.error
        yield RowContext(KEY, rows, rows, tolerance=0), samples, list(range(len(samples)))
        if reader.ended:
            return
