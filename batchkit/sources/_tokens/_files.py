"""Tokens that lie in files."""

from __future__ import annotations

import functools
import itertools
from typing import Any, NamedTuple

import numpy as np

from batchkit._core._dtypes import DType
from batchkit._core._errors import SourceError
from batchkit._core._tensors import Array
from batchkit._files import SPAN, File, Paths, Pieces, Span, Storage, each

from .._identity._fingerprint import PROBED_TOKENS, probes
from .._piece_map import Needs, PieceMap
from ._formats import SUFFIXES, layout_of
from ._gather import Parts
from ._layout import Layout
from ._positions import Bounds, by_bounds
from ._tape import RowShape, Tape, as_read, refuse_unheld


class _TokenFile(NamedTuple):
    file: File
    layout: Layout
    first: int  # Its first token's position among all tokens.

    def span(self, start: int, stop: int) -> Span:
        """The bytes between two positions, as far as they lie in this file."""
        inside = min(stop - self.first, self.layout.length)
        return Span(self.file, self.layout.byte(start - self.first), self.layout.byte(inside))


class _Part(NamedTuple):
    """Tokens of a file: the piece ``number`` of ``holder``, or the bytes that ``holder`` is."""

    begin: int
    of: _TokenFile
    holder: Pieces | Array
    number: int = 0


class FileTape(Tape):
    """A local file is one part, mapped whole. A remote file is a head, and then its pieces.

    A piece holds whole rows, as far as they lie in its file. The head is the rest of the row that
    an earlier file began. It is kept in memory, so that no row needs a second piece to be fetched.
    """

    def __init__(
        self, paths: Paths, dtype: DType | None, shape: RowShape, storage: Storage
    ) -> None:
        files = storage.find(paths, "token", SUFFIXES)
        self._shape, self._read = shape, functools.partial(_read_once, storage)
        layouts = storage.each(lambda file: layout_of(file, dtype, self._read), files, "Indexing")
        self._firsts = np.cumsum([0, *(layout.length for layout in layouts)], dtype=np.int64)
        self._files = list(map(_TokenFile, files, layouts, self._firsts.tolist()))
        starts = [self._piece_starts(one) for one in self._files]
        self._piece_edges = np.unique(np.concatenate(starts))
        spans = [
            one.span(row * shape.length, (stop - 1) * shape.length + shape.width)
            for one, rows in zip(self._files, starts)
            for row, stop in itertools.pairwise(rows)
        ]
        self.has_uint64 = any(layout.dtype == np.uint64 for layout in layouts)
        self._pieces = self.stored = Pieces(storage, spans)
        self._parts = self._lay_out(starts, storage)
        self.begins = np.array([*(part.begin for part in self._parts), self._firsts[-1]], np.int64)

    def _piece_starts(self, one: _TokenFile) -> list[int]:
        """The first row that starts in each span of the file, and then the next file's first."""
        layout = one.layout
        edges = np.arange(0, one.file.size, SPAN, dtype=np.int64)
        tokens = np.maximum(-((layout.start - edges) // layout.dtype.itemsize), 0)
        positions = one.first + np.append(tokens, layout.length)
        return sorted(set(self._shape.rows_before(positions, self._firsts.item(-1)).tolist()))

    def _lay_out(self, starts: list[list[int]], storage: Storage) -> list[_Part]:
        length, width = self._shape
        remote = [one for one in self._files if one.file.is_remote and one.layout.length]
        ends = [one.first + -one.first % length + width - length for one in remote]
        spans = [one.span(one.first, end) for one, end in zip(remote, ends)]
        heads = iter(each(lambda span: self._read(*span), spans, "Indexing"))
        wholes = [one.span(one.first, one.first + one.layout.length) for one in self._files]
        local = Pieces(storage, [span for span in wholes if span.size and not span.file.is_remote])
        parts, pieces, mapped = [], 0, 0
        for one, rows in zip(self._files, starts):
            if one.layout.length and one.file.is_remote:
                parts.append(_Part(one.first, one, np.frombuffer(next(heads), np.uint8)))
                for number, row in enumerate(rows[:-1], pieces):
                    parts.append(_Part(row * length, one, self._pieces, number))
            elif one.layout.length:
                parts.append(_Part(one.first, one, local, mapped))
                mapped += 1
            pieces += len(rows) - 1
        return parts

    def open_indexes(self, where: Storage) -> None:
        """Prepare for ``count_positions``. An index is mapped or fetched when a row needs it."""
        self._indexed = []
        for one in self._files:
            if one.layout.length and one.layout.documents is None:
                raise SourceError(
                    f"positions restart at each document, but {one.file.path} has no index of its "
                    "documents.\nPass the token that ends each of them as eos."
                )
            if one.layout.length and one.layout.documents:
                self._indexed.append(one.layout.documents)
        self._indexed_firsts = np.unique(self._firsts)
        self._indexes = Pieces(where, [index.span for index in self._indexed])

    def count_positions(self, rows: Array, out: Array) -> None:
        if self._indexes.is_remote:
            files = self._indexed_firsts.searchsorted(rows * self._shape.length, "right") - 1
            self._indexes.need(files.tolist())
        try:
            by_bounds(self._indexed_firsts, self._bounds_of, rows, out)
        except IndexError as cause:
            paths = ", ".join(dict.fromkeys(self.locate(rows)[0]))
            raise SourceError(
                f"an index of the documents of {paths:.400} is damaged: {cause}.\n"
                "Copy or write it again, or pass the token that ends each document as eos."
            ) from cause

    def _bounds_of(self, number: int) -> Bounds:
        return self._indexed[number].bounds(self._indexes.view(number))

    def check_eos(self, eos: int) -> None:
        """Raise where the files show that ``eos`` does not end their documents."""

        def check(one: _TokenFile) -> None:
            file, layout, _ = one
            refuse_unheld(eos, layout.dtype, file.path)
            if layout.documents and layout.length:
                last = self._read(file, layout.byte(layout.length - 1), file.size)
                if (token := np.frombuffer(last, layout.dtype).item()) != eos:
                    raise SourceError(
                        f"the last document of {file.path} ends with {token}, not with eos={eos}, "
                        "and files are read as they are.\nLeave eos out: its index has the "
                        "documents' bounds."
                    )

        each(check, self._files, "Indexing")

    def __repr__(self) -> str:
        more = f" and {len(self._files) - 1} more" if len(self._files) > 1 else ""
        return f"{self._files[0].file.path!r}{more}"

    def parts(self, rows: Array) -> Parts:
        if self._pieces.is_remote:
            self._pieces.need(self._pieces_of(rows).tolist())
        return self._tokens_of

    def _tokens_of(self, number: int) -> Array:
        _, (_, layout, _), holder, piece = self._parts[number]
        data = holder.view(piece) if isinstance(holder, Pieces) else holder
        return data.view(as_read(layout.dtype))

    def _pieces_of(self, rows: Array) -> Array:
        return self._piece_edges.searchsorted(rows, "right") - 1

    def locate(self, rows: Array) -> tuple[list[str], Array]:
        positions = rows * self._shape.length
        numbers = self._firsts.searchsorted(positions, "right") - 1
        paths = [self._files[number].file.path for number in numbers.tolist()]
        return paths, positions - self._firsts[numbers]

    def fingerprint(self) -> Any:
        found = []
        for position in probes(self._firsts.item(-1)):
            one = self._files[int(self._firsts.searchsorted(position, "right")) - 1]
            data = self._read(*one.span(position, position + PROBED_TOKENS))
            found.append(np.frombuffer(data, one.layout.dtype).tolist())
        return [self._firsts.tolist(), found]

    def piece_map(self) -> PieceMap:
        return PieceMap(np.diff(self._piece_edges), [(0, self._pieces)])

    def needs(self, rows: Array, places: Array) -> Needs:
        if self._pieces.is_remote:
            yield self._pieces, self._pieces_of(rows), places


def _read_once(storage: Storage, file: File, start: int, stop: int) -> bytes:
    """A few bytes of a file. The cache keeps those of a remote one for other ranks and runs."""
    stop = min(stop, file.size)
    if start >= stop:
        return b""
    if not file.is_remote:
        return file.read([(start, stop)])[0]
    return storage.index(file, f"excerpt {start} {stop}", lambda: file.read([(start, stop)])[0])
