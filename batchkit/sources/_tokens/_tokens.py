"""``Tokens``."""

from __future__ import annotations

import functools
import numbers
import os
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from batchkit._collate._columns import Columns, Empty
from batchkit._collate._rules import Rules
from batchkit._core._checks import row_numbers, true_or_false, whole_number
from batchkit._core._dtypes import DType
from batchkit._core._errors import SourceError
from batchkit._core._tensors import Array, as_numpy
from batchkit._files import Storage
from batchkit._memory._arena import Arena

from .._cut import CutReader
from .._epochs import pass_epoch
from .._identity._survey import digest
from .._piece_map import Needs, PieceMap
from .._reader import BuiltIn, reader_of
from .._rows._wrapped import numbered
from ._documents import DocumentTape
from ._files import FileTape
from ._gather import NO_EOS, Chunks, Listed, Parts, gather
from ._ids import token_ids
from ._positions import by_eos
from ._sequences import runs_user_code
from ._tape import ArrayTape, RowShape, Tape, refuse_unheld

_INT64 = np.dtype(np.int64)
_TARGETS = "targets"
_DAMAGED_FOLDER = "The folder of its cached rows is damaged: remove it, and build it again."
_DAMAGED_LISTS = "The offsets of its Arrow column are damaged: copy or write the data again."
_FOR_FILES = ("dtype", "storage_options", "cache_dir", "cache_limit")


class Tokens(BuiltIn):
    """All tokens end to end, cut into rows: row ``i`` is ``length`` tokens from ``i * length`` on.

    Rows run on across files and documents, and the incomplete last one is left out.

    For ``positions``, a local index is searched where it lies. A remote one is downloaded whole
    when a row first needs it, which ``eos`` avoids. fairseq's documents are its lines. With
    ``shift``, the positions are those of the inputs. A saved state fits the same tokens with or
    without them.

    Args:
        tokens: Files, as a path, folder, glob, URL or list: bare ``.bin`` files, ``.npy``, or those
            of llm.c, Megatron, fairseq, litgpt or datatrove. Or one array, tensor or list of
            tokens. Or any source by row number, whose rows are documents; it is read once for
            their lengths, unless it is an Arrow table, a ``Dataset`` or a ``Cached`` with a path.
        length: The tokens in a row, which are int64.
        dtype: That of bare files. The other formats state their own.
        field: The name of the rows' field, and of the field that is read from a source.
        eos: The token that ends a document. It is put after each row of a source. Files and arrays
            hold it already, and take it only for ``positions``.
        shift: Add the field ``targets``, which starts one token later. Leave it out for a
            transformers model, which shifts its ``labels`` itself.
        positions: The name of a field to add, which counts from 0 in each row and again in each
            document. The documents are a source's rows, or end with ``eos``, or else are those in
            the index of Megatron, fairseq or datatrove.
        storage_options: Passed on to fsspec, for URLs.
        cache_dir: The folder for what is downloaded.
        cache_limit: Its size in bytes, or as text such as ``"50GB"``.

    >>> from batchkit.sources import Tokens
    >>> tokens = Tokens([[1, 2, 3], [4], [5, 6]], 4, eos=0, shift=True)
    >>> [(row["input_ids"].tolist(), row["targets"].tolist()) for row in tokens]
    [([1, 2, 3, 0], [2, 3, 0, 4]), ([4, 0, 5, 6], [0, 5, 6, 0])]
    >>> Tokens([1, 2, 0, 4, 5, 0], 5, eos=0, positions="position_ids")[0]["position_ids"].tolist()
    [0, 1, 2, 0, 1]
    """

    __reader__: _Cuts

    def __init__(
        self,
        tokens: Any,
        length: int,
        *,
        dtype: DTypeLike | None = None,
        field: str = "input_ids",
        eos: int | None = None,
        shift: bool = False,
        positions: str | None = None,
        storage_options: Mapping[str, Any] | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        cache_limit: int | str | None = None,
    ) -> None:
        length = whole_number("length", length, 1)
        shift = true_or_false("shift", shift)
        fields = _fields(field, shift, positions)
        end = NO_EOS if eos is None else whole_number("eos", eos)
        shape = RowShape(length, length + shift)
        is_files, flat = _is_paths(tokens), _flat(tokens)
        is_joined = is_files or flat is not None
        if eos is not None and is_joined and positions is None:
            raise ValueError(
                "eos goes after each row of a source, but files and arrays of tokens are read as "
                "they are.\nLeave eos out, or pass positions too, to restart them after each eos."
            )
        settings = zip(_FOR_FILES, (dtype, storage_options, cache_dir, cache_limit))
        unused = [name for name, value in settings if value is not None]
        if unused and not is_files:
            raise ValueError(
                f"{unused[0]} is for files of tokens, but these tokens are not read from a path.\n"
                "Leave it out. A source of documents takes the settings of its own files."
            )
        tape: Tape
        if is_files:
            place = Storage(storage_options, cache_dir, cache_limit)
            tape = FileTape(tokens, _token_dtype(dtype), shape, place)
            if eos is not None:
                tape.check_eos(end)
            elif positions is not None:
                tape.open_indexes(place)
        elif flat is not None:
            if eos is None and positions is not None:
                raise ValueError(
                    "positions restart at each document, but one run of tokens does not say where "
                    "those end.\nPass the token that ends each of them as eos."
                )
            refuse_unheld(end, flat.dtype, "the array")
            tape = ArrayTape(flat, shape)
        else:
            tape = DocumentTape(numbered(tokens, "Tokens"), field, eos is not None, shape)
            if hasattr(tape.source, "set_epoch"):
                # Set only where needed: this method keeps a loader from reading an epoch ahead.
                self.set_epoch = functools.partial(pass_epoch, tape.source)
        self.__reader__ = _Cuts(tape, shape, fields, _Eos(NO_EOS, end) if is_joined else _Eos(end))

    def locate(self, indices: ArrayLike) -> Any:
        """Where the rows of a batch's ``indices`` come from.

        For files, it gives each row's path, and the position of its first token in that file. For
        an array, it gives those positions. For a source, it gives for each row an array of the
        source's rows that it has tokens of.
        """
        return self.__reader__.locate(row_numbers("indices", indices, len(self)))


class _Fields(NamedTuple):
    inputs: str
    targets: str | None
    positions: str | None


class _Eos(NamedTuple):
    added: int  # After each part.
    held: int = NO_EOS  # Among the tokens, where it shows the ends of the documents.


class _Cuts(CutReader):
    def __init__(self, tape: Tape, shape: RowShape, fields: _Fields, eos: _Eos) -> None:
        self._tape, self._shape, self._names = tape, shape, fields
        self._eos, self._held_eos = eos
        self._fields = [name for name in fields if name is not None]
        self.length, self.stored = shape.rows_in(tape.begins.item(-1)), tape.stored

    @property
    def parts(self) -> Sequence[Any]:
        return [self._tape.source] if isinstance(self._tape, DocumentTape) else ()

    @property
    def gives_columns(self) -> bool:  # type: ignore[override]
        """Only as samples are rows read with a seeded ``bk.rng()``."""
        return not any(map(runs_user_code, self.parts))

    @property
    def columns_run_user_code(self) -> bool:
        return any(reader_of(part).columns_run_user_code for part in self.parts)

    @property
    def heeds_epoch(self) -> bool:
        return any(hasattr(part, "set_epoch") for part in self.parts)

    @property
    def is_fixed(self) -> bool:
        return isinstance(self._tape, FileTape) or super().is_fixed

    def describe(self) -> str:
        return f"{self._tape!r}, length={self._shape.length}, rows={self.length}"

    def locate(self, rows: Array) -> Any:
        return self._tape.locate(rows)

    def columns(self, rows: Array, empty: Empty, rules: Rules | None) -> Columns:
        tape = self._tape
        parts = tape.in_place() if type(tape) is DocumentTape else tape.parts(rows)
        if parts is None and not self.gives_columns:
            raise LookupError("the source has got a transform, so its rows are read as samples")
        if rules or parts is None:
            return super().columns(rows, empty, rules)
        return self._gathered(parts, rows, empty)  # type: ignore[return-value]

    def _cut(self, rows: Array, arena: Arena, without: Collection[str] = ()) -> dict[str, Array]:
        batch = self._gathered(self._tape.parts(rows), rows, arena.empty)
        return {name: batch[name] for name in batch if name not in without} if without else batch

    def _gathered(self, parts: Parts, rows: Array, empty: Empty) -> dict[str, Array]:
        tape, shape = self._tape, (len(rows), self._shape.length)
        rows = np.ascontiguousarray(rows, _INT64)
        field, shifted, positions = self._names
        inputs, targets = empty(shape, _INT64), None
        batch = {field: inputs}
        if shifted:
            targets = batch[shifted] = empty(shape, _INT64)
        if positions is not None:
            batch[positions] = empty(shape, _INT64)
        try:
            gather(tape.begins, parts, self._eos, rows, inputs, targets)
        except IndexError as cause:
            row_numbers("the rows", rows, self.length)
            if type(parts) is Listed:  # The list has become shorter.
                raise
            raise SourceError(
                f"Tokens({self.describe()}) cannot be read: {cause}.\n"
                + (_DAMAGED_LISTS if type(parts) is Chunks else _DAMAGED_FOLDER)
            ) from cause
        if positions is not None and self._held_eos != NO_EOS:
            by_eos(inputs, self._held_eos, batch[positions])
        elif positions is not None:
            tape.count_positions(rows, batch[positions])
        if tape.has_uint64 and any(values.min(initial=0) < 0 for values in batch.values()):
            raise SourceError(
                f"Tokens({self.describe()}) has a uint64 token that int64 cannot hold.\n"
                "Check that the tokens were written with that dtype."
            )
        return batch

    def identity(self) -> str:
        return digest([self._tape.fingerprint(), self._shape.length, self._shape.width, self._eos])

    def piece_map(self) -> PieceMap | None:
        return self._tape.piece_map()

    def needs(self, rows: Array, places: Array) -> Needs:
        return self._tape.needs(rows, places)


def _fields(field: str, shift: bool, positions: str | None) -> _Fields:
    if not isinstance(field, str):
        raise TypeError(f"field must be the name of a field, not {field!r}.")
    if not isinstance(positions, str | None):
        raise TypeError(
            f"positions must be the name of a field, such as 'position_ids', not {positions!r}."
        )
    if shift and _TARGETS in (field, positions):
        raise ValueError(f"shift adds a field {_TARGETS!r} itself.\nChoose another name.")
    if positions == field:
        raise ValueError(f"positions and field are both {field!r}.\nChoose another name.")
    return _Fields(field, _TARGETS if shift else None, positions)


def _is_paths(tokens: Any) -> bool:
    """A list of texts is taken for paths too, since it cannot be token ids."""
    first = tokens[0] if isinstance(tokens, (list, tuple)) and tokens else tokens
    return isinstance(first, (str, bytes, os.PathLike))


def _flat(tokens: Any) -> Array | None:
    """``tokens`` as an array, if they are one run of ids and not files or documents."""
    if isinstance(tokens, (list, tuple, range)):
        is_flat = len(tokens) > 0 and isinstance(tokens[0], numbers.Integral)
        return token_ids(tokens, "tokens") if is_flat else None
    array = tokens if isinstance(tokens, np.ndarray) else as_numpy(tokens, "")
    return array if array is not None and array.ndim == 1 and array.dtype.kind in "iu" else None


def _token_dtype(given: DTypeLike | None) -> DType | None:
    dtype = None if given is None else np.dtype(given)
    if dtype is not None and (dtype.kind not in "iu" or not dtype.isnative):
        raise ValueError(
            f"dtype must be an integer type in this machine's byte order, such as 'uint16', not "
            f"{given!r}."
        )
    return dtype
