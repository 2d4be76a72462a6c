"""Arrays that are stored in chunks, as rows by number.

Each chunk of each array is a stored piece. ``ByFile`` goes by the pieces of one array, the lead,
whose chunks are the largest. Those of the other arrays count as pieces without rows.
"""

from __future__ import annotations

import bisect
import contextlib
import os
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from batchkit._collate._columns import Columns, Empty, distinct
from batchkit._collate._rules import Rules
from batchkit._core._errors import SourceError, Unavailable, name_type
from batchkit._core._tensors import Array
from batchkit._core._tree import class_names
from batchkit._files import Pieces, Rechecks, Span, Storage

from .._identity._survey import LIMIT, Survey, digest
from .._piece_map import Needs, PieceMap
from .._reader import BuiltIn, Reader
from . import is_zarr
from ._array import ChunkedArray

_FEWEST_HASHED, _MOST_HASHED = 3, 256  # Chunks of an array. States depend on these.


class Chunked(BuiltIn):
    """A zarr or h5py array, or a dict of them, whose first axis is the rows.

    Each chunk is decoded once for all workers. With a ``cache_dir``, ranks and later runs share it
    too. A row is what the array gives, or a dict of that.

    The fingerprint covers the shapes, the chunks' lengths, and the values in evenly spread chunks:
    about 64 MiB, and from 3 to 256 chunks of each array.

    The arrays may have chunks of different lengths. A piece for ``ByFile`` is then a chunk of the
    array whose chunks are the largest. All the chunks that hold the same rows are decoded together,
    and must fit in memory. An HDF5 dataset of numbers that has no chunks is read in place, and
    h5py's strings are ``bytes``. A damaged chunk is a ``SourceError`` that names its rows. There is
    no ``locate``.

    An array must not change while its source is in use. Ranks and runs share the chunks of an HDF5
    file by its path, and of zarr in a folder or at an ``http``, ``https``, ``s3``, ``gs`` or
    ``abfs`` URL whose server gives versions. Over HTTP, making the source takes a request for each
    stored file. An HDF5 file must be opened for reading only, and so must any other zarr store but
    memory. HDF5 through a file object, such as fsspec's, needs ``pool=bk.Threads()`` or no workers.
    """

    def __init__(
        self,
        arrays: Any,
        *,
        cache_dir: str | os.PathLike[str] | None = None,
        cache_limit: int | str | None = None,
    ) -> None:
        self.__reader__ = _Chunks(arrays, Storage(None, cache_dir, cache_limit))


class _Chunks(Reader):
    gives_columns = True

    def __init__(self, arrays: Any, storage: Storage) -> None:
        self._arrays: list[ChunkedArray] = []
        self._tree = _each(self._add, arrays)
        lead = max(self._arrays, key=lambda array: array.step * array.row_size)
        self.length = lead.shape[0]
        for array in self._arrays:
            if array.shape[0] != self.length:
                raise SourceError(
                    f"{lead.path} has {self.length} rows but {array.path} has {array.shape[0]}.\n"
                    "Give only arrays that have one entry for each row."
                )
        self._firsts = np.cumsum([0, *(len(array.counts) for array in self._arrays)]).tolist()
        pieces = [piece for array in self._arrays for piece in array.pieces()]
        self._held = self.stored = Pieces(storage, pieces)
        sizes, first = self._held.stored, self._firsts[self._arrays.index(lead)]
        self._cached = [(at, one.step) for at, one in zip(self._firsts, self._arrays) if sizes[at]]
        own = slice(first, first + len(lead.counts))
        self._counts = np.zeros(len(pieces), np.int64)
        self._counts[own] = lead.counts
        # Whoever reads a piece of the lead needs room in the cache for the rest of its rows too.
        rest = (sizes.sum() - sizes[own].sum()) / self.length
        sizes[own] += np.ceil(lead.counts * rest).astype(np.int64)
        # A mapped file shows whatever is written to it, so it is looked at for each batch.
        mapped = (piece.file for piece in pieces if type(piece) is Span)
        self._mapped = list({(file.path, file.version): file for file in mapped}.values())
        self._start_over()

    def _add(self, given: Any) -> int:
        names = class_names(given)
        if "h5py.Dataset" in names:
            from ._hdf5 import Hdf5Array

            self._arrays.append(Hdf5Array(given))
        elif is_zarr(given):
            from ._zarr import zarr_array

            self._arrays.append(zarr_array(given))
        else:
            raise TypeError(
                "Chunked takes an array of h5py or of zarr 3.1 or later, or a dict of them, not "
                f"this {name_type(type(given))}.\nOpen it first, as in zarr.open_array(path, "
                "mode='r') or h5py.File(path)['x']. Of a zarr group, pass {'x': group['x']}."
            )
        return len(self._arrays) - 1

    def _start_over(self) -> None:
        # For each array, the view of each chunk, or None until it is needed.
        self._parts: dict[int, list[Any]] = {}
        # The arrays whose chunks have one length are opened and checked together.
        self._by_step: dict[int, tuple[list[int], Rechecks]] = {}
        for number, array in enumerate(self._arrays):
            self._parts[number] = [None] * len(array.counts)
            self._by_step.setdefault(array.step, ([], Rechecks()))[0].append(number)
        self._digest = ""

    def __getstate__(self) -> dict[str, Any]:
        return {
            name: part for name, part in vars(self).items() if name not in ("_parts", "_by_step")
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start_over()

    @property
    def is_fixed(self) -> bool:
        return all(array.is_watched for array in self._arrays)

    def describe(self) -> str:
        return f"{', '.join(array.path for array in self._arrays)}, rows={self.length}"

    def columns(self, rows: Array, empty: Empty, rules: Rules | None) -> Columns:
        for file in self._mapped:
            file.check()
        arrays, taken = self._arrays, {}
        for step, (numbers, rechecks) in self._by_step.items():
            which = rows // step
            places = rows - which * step
            count, parts = len(self._parts[numbers[0]]), self._parts
            if self._held.may_change:  # A view of a cache may be given up before it is collated.
                used = sorted(distinct(which, count))
                parts = {number: self._opened(number, used) for number in numbers}
                which = np.searchsorted(used, which).astype(np.int64, copy=False)
            else:
                recent = rechecks.recent() if len(rows) > 1 else set()
                if len(recent) < count and (due := sorted(set(distinct(which, count)) - recent)):
                    for number in numbers:
                        self._opened(number, due)
                    recent.update(due)
            for number in numbers:
                taken[number] = arrays[number].taken(parts[number], which, places)
        columns: Columns = _each(taken.__getitem__, self._tree)
        return columns

    def _opened(self, number: int, chunks: list[int]) -> list[Any]:
        """The views of some chunks of an array, which are checked."""
        array, first, held = self._arrays[number], self._firsts[number], self._held
        array.check_chunks(chunks)
        if held.may_change:
            held.use(np.add(chunks, first), self._forget)
        parts = self._parts[number]
        views = list(map(parts.__getitem__, chunks))
        if missing := [(at, chunks[at]) for at, view in enumerate(views) if view is None]:
            held.need(first + chunk for _, chunk in missing)
            for at, chunk in missing:
                views[at] = parts[chunk] = array.part(chunk, held.view(first + chunk))
        return views

    def _forget(self, pieces: list[int]) -> None:
        for piece in pieces:
            number = bisect.bisect_right(self._firsts, piece) - 1
            self._parts[number][piece - self._firsts[number]] = None

    def identity(self) -> str:
        self._digest = self._digest or digest(_each(self._hashed, self._tree))
        return self._digest

    def _hashed(self, number: int) -> list[Any]:
        """The shape of an array, and the values in evenly spread chunks."""
        array, hashes = self._arrays[number], []
        fit = LIMIT // len(self._arrays) // max(array.step * array.row_size, 1)
        count, last = min(max(fit, _FEWEST_HASHED), _MOST_HASHED), len(array.counts) - 1
        chunks = sorted({at * last // (count - 1) for at in range(count)})
        with contextlib.suppress(SourceError):
            self._held.need(self._firsts[number] + chunk for chunk in chunks)
        for chunk in chunks:
            try:
                places = np.arange(array.counts[chunk])
                taken = array.taken(self._opened(number, [chunk]), np.zeros_like(places), places)
                hashes.append(Survey().value(taken.parts[0]))
            except Unavailable:
                raise
            except SourceError:  # A damaged chunk is the pass's to report, or to skip.
                hashes.append("")
        return [list(array.shape), array.step, hashes]

    def made_of(self) -> tuple[list[str], Any]:
        return [], _each(lambda number: self._arrays[number].entry(""), self._tree)

    def piece_map(self) -> PieceMap:
        return PieceMap(self._counts, [(0, self._held)])

    def needs(self, rows: Array, places: Array) -> Needs:
        if self._cached:
            pieces = [first + rows // step for first, step in self._cached]
            yield self._held, np.stack(pieces, 1).ravel(), places.repeat(len(pieces))


def _each(function: Callable[[Any], Any], tree: Any) -> Any:
    if type(tree) is not int and isinstance(tree, Mapping) and tree:
        return {key: _each(function, part) for key, part in tree.items()}
    return function(tree)
