"""The token files of all a ``Mix``'s sources as one tape, so that one gather fills a batch."""

from __future__ import annotations

import copy
import functools
import os
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from batchkit._core._kernels import has_kernel
from batchkit._core._tensors import Array
from batchkit._files import File

from .._reader import Reader, reader_of
from .._tokens._files import FileTape
from .._tokens._gather import NO_EOS, Parts
from .._tokens._tape import ArrayTape, Tape
from .._tokens._tokens import _Cuts

_MOST_KEPT = 4096  # A process may have about 65,000 mappings.


class _Joined(Tape):
    """Each tape starts at a whole row, so that a row never reaches into the next one."""

    def __init__(self, tapes: Sequence[Tape], length: int) -> None:
        rows = np.cumsum([0, *(-(-tape.begins.item(-1) // length) for tape in tapes)])
        self.first_rows = rows.astype(np.int64)
        begins = [tape.begins[:-1] + row * length for tape, row in zip(tapes, rows.tolist())]
        self.begins = np.concatenate([*begins, self.first_rows[-1:] * length])
        self.has_uint64 = any(tape.has_uint64 for tape in tapes)
        parts = [(tape, number) for tape in tapes for number in range(len(tape.begins) - 1)]
        opened = functools.lru_cache(_MOST_KEPT)(lambda number: _open(*parts[number]))
        self._tokens_of = functools.partial(checked, opened)

    def parts(self, rows: Array) -> Parts:
        return self._tokens_of

    def locate(self, rows: Array) -> Any:
        raise NotImplementedError("the Mix asks its sources")

    def fingerprint(self) -> Any:
        raise NotImplementedError("the Mix asks its sources")


# A part's tokens, the file that must be unchanged when they are read, and its path, size and time.
_Opened: TypeAlias = tuple[Array, File | None, tuple[bytes, int, int] | None]


def _open(tape: Tape, number: int) -> _Opened:
    tokens = tape.parts(np.empty(0, np.int64))(number)
    if not isinstance(tape, FileTape):
        return tokens, None, None
    file = tape._parts[number].of.file
    return tokens, file, (os.fsencode(file.path), file.size, int(file.version or -1))


def checked_by_python(opened: Callable[[int], _Opened], number: int) -> Array:
    tokens, file, _ = opened(number)
    if file is not None:
        file.check()
    return tokens


checked = checked_by_python
if has_kernel("sources._mix._kernel"):
    from ._kernel import checked


def joined_tokens(parts: Sequence[Any]) -> tuple[Reader, Array] | None:
    """One reader and each source's first row in it, if all are local tokens that are cut alike."""
    readers = [reader for reader in map(reader_of, parts) if type(reader) is _Cuts]
    forms = {(own._shape, own._names, own._eos, own._held_eos) for own in readers}
    if len(readers) < len(parts) or len(forms) > 1:
        return None
    whole, tapes = copy.copy(readers[0]), [own._tape for own in readers]
    is_local = all(
        isinstance(tape, FileTape | ArrayTape) and not (tape.stored and tape.stored.is_remote)
        for tape in tapes
    )
    if not is_local or (whole._names.positions is not None and whole._held_eos == NO_EOS):
        return None
    whole._tape = tape = _Joined(tapes, whole._shape.length)
    whole.length = tape.first_rows.item(-1)
    return whole, tape.first_rows
