"""A text or an array of token ids, as one array of small integers."""

from __future__ import annotations

import io
import os
from dataclasses import dataclass
from typing import Any

import numpy as np

from batchkit._core._errors import SourceError, name_type
from batchkit._core._tensors import Array, as_numpy

_BLOCK = 1 << 22  # Characters converted at a time, since each takes several bytes on the way.
_LONGEST_PATH = 4096


def code_points(text: str) -> Array:
    return np.frombuffer(text.encode("utf-32-le", "surrogatepass"), "<u4")


def to_text(points: Array) -> str:
    return points.astype("<u4", copy=False).tobytes().decode("utf-32-le", "surrogatepass")


def windows(items: Array, width: int) -> Array:
    """A view whose row ``i`` is ``items[i : i + width]``. The items are contiguous."""
    # sliding_window_view takes longer than gathering a batch from the view does.
    shape = (max(len(items) - width + 1, 0), width)
    return np.ndarray(shape, items.dtype, items, 0, (items.itemsize, items.itemsize))


def token_ids(name: str, given: Any) -> Array:
    """``given`` as a row of integers that int64 holds, none negative. It may not be a copy."""
    ids = as_numpy(given, name)
    if ids is None:
        if isinstance(given, os.PathLike):
            raise TypeError(f"{name} must be the text itself, not a path. Pass path.read_text().")
        if isinstance(given, (bytes, bytearray)):
            raise TypeError(
                f"{name} is bytes. Decode them, or pass np.frombuffer(data, np.uint8) as ids."
            )
        if isinstance(given, io.IOBase):
            raise TypeError(f"{name} must be the text itself, not a file. Pass file.read().")
        if isinstance(given, (list, tuple)) and given and _is_a_part(given[0]):
            raise TypeError(
                f"{name} must be one text or one row of token ids, not a list of "
                f"{name_type(type(given[0]))}. Join the parts, with a separator between them."
            )
        ids = np.asarray(given)
    if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
        raise TypeError(
            f"{name} must be a text or one row of integer token ids, not a "
            f"{name_type(type(given))} of shape {ids.shape} and dtype {ids.dtype}."
        )
    if ids.size and (ids.min() < 0 or int(ids.max()) >= 2**63):
        at = int(ids.argmin() if ids.min() < 0 else ids.argmax())
        raise ValueError(f"{name} has {ids[at]} at {at}, but a token id is from 0 to 2**63 - 1.")
    return ids


def _is_a_part(value: Any) -> bool:
    return isinstance(value, (str, bytes, list, tuple)) or bool(getattr(value, "ndim", 0))


def narrowed(ids: Array) -> Array:
    """A copy in the smallest type that holds these ids."""
    return ids.astype(np.min_scalar_type(int(ids.max(initial=0))))


@dataclass(frozen=True)
class Corpus:
    """Token ids, or with an ``alphabet``, the place in it of each character of a text."""

    items: Array
    alphabet: str | None

    @classmethod
    def of(cls, given: Any, known: str = "") -> Corpus:
        """``known`` characters keep their places, and the others follow in sorted order."""
        if not isinstance(given, str):
            return cls(narrowed(token_ids("corpus", given)), None)
        if len(given) < _LONGEST_PATH and os.path.isfile(given):
            raise SourceError(
                f"the corpus is the name of a file, {given!r}.\nPass its text, not its path."
            )
        alphabet = known + "".join(sorted(set(given) - set(known)))
        points = code_points(alphabet)
        places = np.zeros(int(points.max(initial=0)) + 1, np.min_scalar_type(len(alphabet)))
        places[points] = np.arange(len(alphabet))
        items = np.empty(len(given), places.dtype)
        for at in range(0, len(given), _BLOCK):
            items[at : at + _BLOCK] = places[code_points(given[at : at + _BLOCK])]
        return cls(items, alphabet)

    def __len__(self) -> int:
        return len(self.items)

    @property
    def unit(self) -> str:
        return "token ids" if self.alphabet is None else "characters"

    def require(self, length: int, needer: str, remedy: str) -> None:
        if len(self) >= length:
            return
        state = f"has {len(self):,} {self.unit}" if len(self) else "is empty"
        raise SourceError(f"the corpus {state}, but {needer} needs {length:,}.\n{remedy}.")

    def whole(self) -> Any:
        """The text, or a read-only array of the ids."""
        if self.alphabet is not None:
            return to_text(code_points(self.alphabet)[self.items])
        view = self.items.view()
        view.flags.writeable = False
        return view

    def chunks(self, offsets: Array, length: int) -> list[Any]:
        """Strings, or int64 arrays."""
        items = windows(self.items, length)[offsets]
        if self.alphabet is None:
            return list(items.astype(np.int64))
        text = to_text(code_points(self.alphabet)[items])
        return [text[at : at + length] for at in range(0, len(text), length)]

    def offset_in(self, other: Corpus, least: int) -> int | None:
        """Where this starts, counted from ``other``'s start, if they overlap by ``least`` items.

        They do if one is a part of the other, or begins with the other's end.
        """
        dtype = np.promote_types(self.items.dtype, other.items.dtype)
        own, theirs = (corpus.items.astype(dtype, copy=False).tobytes() for corpus in (self, other))
        found = []
        for sign, first, second in ((1, theirs, own), (-1, own, theirs)):
            if (at := _start_in(first, second, least, dtype.itemsize)) is not None:
                found.append((min(len(first) - at, len(second)), sign * at // dtype.itemsize))
        return max(found)[1] if found else None


def _start_in(first: bytes, second: bytes, least: int, itemsize: int) -> int | None:
    """The byte of ``first`` from which on the two agree, until either ends."""
    size = min(least * itemsize, len(second))
    while True:
        at = first.find(second[:size])
        while at > 0 and at % itemsize:
            at = first.find(second[:size], at + 1)
        if at < 0:
            return None
        if second.startswith(memoryview(first)[at : at + len(second)]):
            return at
        # To try each place in turn would take quadratic time on a text that repeats itself.
        size = min(2 * size, len(second))
