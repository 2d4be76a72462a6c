"""Rows computed once, and held once for all workers."""

from __future__ import annotations

import array
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from batchkit._core._checks import row_numbers
from batchkit._core._errors import SerdeError
from batchkit._core._global_random import OwnGlobals
from batchkit._core._rng import derive_key
from batchkit._memory._shared import SharedFile
from batchkit.serde._classes import ClassList
from batchkit.serde._wire import WireDecoder, WireEncoder
from batchkit.transforms._chain import Transform, steps_of

from ._fingerprint import digest, fingerprint
from ._making import Making, primed
from ._recognise import by_number
from ._source import Source
from ._stream_reader import StreamReader

_BLOCK = 256
_KEY = ("cached",)


class Cached(Source):
    """The samples of a source or a finite stream, after ``transform``, by row number.

    All are computed now, with fixed random seeds, and kept encoded in one piece of shared memory.
    Workers read them from there, so their private memory does not grow as it does with a list.
    """

    def __init__(self, source: Any, transform: Transform | None = None) -> None:
        numbered = by_number(source)
        steps = primed(steps_of(transform), source, numbered)
        self._classes = ClassList()
        encoder = WireEncoder(self._classes, allow_pickle=True)
        ends, rows = array.array("q", [0]), array.array("q")
        self._file = SharedFile()
        with self._file.writing() as sink, OwnGlobals(derive_key(*_KEY)):
            for making, samples in _blocks(source, numbered):
                with making:
                    made = making.transform(samples, steps, guard=numbered is not None)
                if making.failures:
                    raise making.failures[min(making.failures)]
                for row, results in zip(making.rows, made):
                    for result in results:
                        try:
                            ends.append(ends[-1] + sink.write(encoder.dumps(result)))
                        except SerdeError as error:
                            raise SerdeError(f"row {row} cannot be cached: {error}") from error
                        rows.append(row)
            self._index_start = ends[-1] + sink.write(bytes(-ends[-1] % 8))
            sink.write(ends)
            sink.write(rows)
        self._length = len(rows)
        self._digest = digest([fingerprint(source if numbered is None else numbered), len(steps)])
        self._attach()

    def _attach(self) -> None:
        self._data = self._file.view()
        index = self._data[self._index_start :].cast("q")
        self._ends, self._rows = index[: self._length + 1], index[self._length + 1 :]
        self._decoder = WireDecoder(self._classes)

    def __getstate__(self) -> dict[str, Any]:
        derived = ("_data", "_ends", "_rows", "_decoder")
        return {name: value for name, value in vars(self).items() if name not in derived}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._attach()

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, row: int) -> Any:
        row = self._position(row)
        return self._decoder.read(self._data[self._ends[row] : self._ends[row + 1]])

    def __repr__(self) -> str:
        return f"Cached(rows={self._length}, bytes={len(self._data)})"

    def locate(self, indices: ArrayLike) -> NDArray[np.int64]:
        """For each of a batch's ``indices``, the source's row that the sample was made from."""
        return np.asarray(self._rows, np.int64)[row_numbers("indices", indices, self._length)]

    def _fingerprint(self) -> str:
        return self._digest


def _blocks(source: Any, numbered: Any) -> Iterator[tuple[Making, list[Any]]]:
    if numbered is not None:
        for start in range(0, len(numbered), _BLOCK):
            rows = range(start, min(start + _BLOCK, len(numbered)))
            with Making(_KEY, rows, start, 1, tolerance=0) as making:
                samples = making.read(numbered)
            yield making, samples
        return
    reader = StreamReader(lambda: iter(source), _KEY)
    for start in itertools.count(0, _BLOCK):
        rows = range(start, start + _BLOCK)
        samples = reader.read(start, rows.stop, rows)
        if reader.error is not None:
            raise reader.error
        yield Making(_KEY, rows, start, 1, tolerance=0), samples
        if reader.ended:
            return
