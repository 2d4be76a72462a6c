"""``Packed``."""

from __future__ import annotations

import array
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from batchkit._collate._arrays import pad as padded
from batchkit._collate._arrays import ragged
from batchkit._collate._field import Field
from batchkit._collate._rules import Pad, Ragged
from batchkit._core._checks import whole_number
from batchkit._core._errors import CollateError, SourceError, name_field, name_type
from batchkit._core._tensors import Array, as_numpy
from batchkit._memory._arena import HEAP
from batchkit._order._by_length import as_lengths, checksum, name_long_rows
from batchkit.sources._epochs import pass_epoch
from batchkit.sources._identity._fingerprint import digest, fingerprint
from batchkit.sources._reader import BuiltIn, Reader
from batchkit.sources._rows._wrapped import each_row, numbered, read_rows

from ._no_cache import no_cache
from ._packing import counting_up, pack
from ._rows import Path, batch_rows, is_path, value_at
from ._tokens import Token

_KEY = "packed"
_IGNORED = -100  # The label that torch and transformers leave out of the loss.


class Packed(BuiltIn):
    """A source whose rows have ``length`` steps each, and hold several whole sequences.

    ``field`` names the sequence in each of ``source``'s rows, as for ``Encode``, or is a list of
    fields that have one length, such as ids and their labels. A packed row is a dict of those
    fields, with ``pad`` (a number, or one for each field in a dict) at the end, and two more:
    ``segment_ids`` counts the sequences from 1 and is 0 at padding, and ``positions`` counts from
    0 in each. The arguments of those names rename these two fields, and None leaves one out. With
    ``field=None``, the sequences are called ``"ids"``.

    A field ``input_ids`` is int64, and ``labels`` beside it are padded with -100. With
    ``positions="auto"``, such rows are a causal transformers model's arguments: their positions are
    called ``position_ids``, each segment's first label is -100, and they have ``use_cache=False``
    and no ``attention_mask``.

    The plan is made now, from all ``lengths``; without them, every row is read once, and with them
    only those of length 0. A sequence longer than ``length`` is an error. With ``too_long="split"``
    it is cut into segments of ``length`` steps and a rest, and with ``"truncate"`` only its first
    ``length`` steps are kept. An empty sequence has no segment.

    >>> from batchkit.text import Packed
    >>> packed = Packed([[7, 8], [1, 2, 3]], 6, field=None, positions="at", segment_ids=None)
    >>> {name: values.tolist() for name, values in packed[0].items()}
    {'ids': [1, 2, 3, 7, 8, 0], 'at': [0, 1, 2, 0, 1, 0]}
    """

    __reader__: _Packs

    def __init__(
        self,
        source: Any,
        length: int,
        *,
        field: Path | Sequence[str | int],
        lengths: Iterable[int] | None = None,
        too_long: Literal["error", "split", "truncate"] = "error",
        pad: Any = 0,
        positions: str | None = "auto",
        segment_ids: str | None = "segment_ids",
    ) -> None:
        self.__reader__ = _Packs(
            source, length, field, lengths, too_long, pad, positions, segment_ids
        )

    @property
    def fill(self) -> float:
        """The share of all cells that are not padding."""
        return self.__reader__.fill()

    def locate(self, indices: Any) -> list[NDArray[np.int64]]:
        """For each of a batch's ``indices``, the source rows: segment ``s`` is from ``[s - 1]``."""
        packs = self.__reader__
        return [packs.segments(row)[0].copy() for row in batch_rows(indices, len(self))]

    def spans(self, indices: Any) -> list[NDArray[np.int64]]:
        """Like ``locate``, each segment's start and end in its sequence, as (segments, 2)."""
        packs = self.__reader__
        return [np.stack(packs.segments(row)[1:], 1) for row in batch_rows(indices, len(self))]

    def set_epoch(self, epoch: int) -> None:
        """Pass the epoch on to the source. The plan stays, so no length may change."""
        pass_epoch(self.__reader__.parts[0], epoch)


class _Packs(Reader):
    scatters = True

    def __init__(
        self,
        source: Any,
        length: int,
        field: Any,
        lengths: Iterable[int] | None,
        too_long: str,
        pad: Any,
        positions: str | None,
        segment_ids: str | None,
    ) -> None:
        self._source = numbered(source, "Packed")
        self._steps = whole_number("length", length, 1)
        if too_long not in ("error", "split", "truncate"):
            raise ValueError(f"too_long must be 'error', 'split' or 'truncate', not {too_long!r}.")
        self._rules = _rules(field, pad, self._steps)
        has_ids = "input_ids" in self._rules
        self._for_model = has_ids and positions == "auto"
        if positions == "auto":
            positions = "position_ids" if has_ids else "positions"
        self._masks_starts = has_ids and "labels" in self._rules and positions == "position_ids"
        _check_added(list(map(_key, self._rules)), segment_ids=segment_ids, positions=positions)
        self._positions, self._segment_ids = positions, segment_ids
        if lengths is None:
            first = next(iter(self._rules))
            everything = each_row(self._source, range(len(self._source)), _KEY)
            lengths = [len(_sequence(sample, first, row)) for row, sample in everything]
        self._lengths = as_lengths(lengths)
        if len(self._lengths) != len(self._source):
            raise SourceError(
                f"Packed has {len(self._lengths)} lengths, but the source has {len(self._source)} "
                "rows.\nGive it one length for each row, in the source's order."
            )
        if too_long == "error" and len(over := np.flatnonzero(self._lengths > self._steps)):
            raise SourceError(
                f"{name_long_rows(self._lengths, over, f'length={length}')}.\nRaise the length to "
                f"{self._lengths.max()}, or to cut such rows, pass too_long='split' or 'truncate'."
            )
        # No packed row will read these, so a wrong 0 would lose a sequence without a word.
        for row, sample in each_row(
            self._source, np.flatnonzero(self._lengths == 0).tolist(), _KEY
        ):
            for path in self._rules:
                _as_planned(sample, path, row, 0)
        self._truncates = too_long == "truncate" and bool((self._lengths > self._steps).any())
        kept = np.minimum(self._lengths, self._steps) if self._truncates else self._lengths
        self._plan = pack(kept, self._steps)
        self.length = len(self._plan.edges) - 1

    @property
    def parts(self) -> Sequence[Any]:
        return [self._source]

    def fill(self) -> float:
        cells = int((self._plan.stops - self._plan.starts).sum())
        return cells / (self.length * self._steps) if self.length else 1.0

    def describe(self) -> str:
        return f"rows={self.length}, length={self._steps}, fill={self.fill():.2%}"

    def row(self, row: int) -> dict[Any, Any]:
        rows, starts, stops = self.segments(row)
        numbers, planned = rows.tolist(), self._lengths[rows].tolist()
        samples = read_rows(self._source, numbers)
        packed = {}
        for path, rule in self._rules.items():
            parts = []
            for sample, number, whole, start, stop in zip(
                samples, numbers, planned, starts.tolist(), stops.tolist()
            ):
                sequence = _as_planned(sample, path, number, whole)
                parts.append(sequence if stop - start == whole else sequence[start:stop])
            ids = path in ("input_ids", "labels") and "input_ids" in self._rules
            packed[_key(path)] = _laid(parts, Field(str(_key(path)), numbers), rule, ids)
        sizes = stops - starts
        segment_ids, positions = np.zeros((2, self._steps), np.int64)
        used = int(sizes.sum())
        segment_ids[:used] = np.repeat(np.arange(1, len(sizes) + 1), sizes)
        positions[:used] = counting_up(sizes)
        added = ((self._segment_ids, segment_ids), (self._positions, positions))
        packed.update({name: values for name, values in added if name is not None})
        if self._masks_starts:
            # The model shifts the labels, so this one would be asked of the document before.
            packed["labels"][:used][positions[:used] == 0] = _IGNORED
        if self._for_model:
            if "attention_mask" in self._rules:
                _check_mask(packed.pop("attention_mask")[:used], rows.repeat(sizes))
            packed["use_cache"] = no_cache()
        return packed

    def segments(self, row: int) -> tuple[Array, Array, Array]:
        """The source's row of each segment, and its start and stop there."""
        plan, own = self._plan, slice(*self._plan.edges[row : row + 2].tolist())
        return plan.rows[own], plan.starts[own], plan.stops[own]

    def identity(self) -> str:
        plan = [self._steps, checksum(self._lengths), list(self._rules)]
        if self._truncates:
            plan.append("truncate")
        return digest([fingerprint(self._source), *plan])


def _key(path: Path) -> str | int:
    return "ids" if path is None else path


def _name(path: Path) -> str:
    return name_field("" if path is None else str(path))


def _rules(field: Any, pad: Any, length: int) -> dict[Path, Pad]:
    paths = list(field) if isinstance(field, (list, tuple)) else [field]
    if not paths or not all(map(is_path, paths)):
        raise TypeError(f"field must name a field, or be a list of names, not {field!r:.100}.")
    keys = list(map(_key, paths))
    values = pad if isinstance(pad, Mapping) else dict.fromkeys(keys, pad)
    for key in values:
        if key not in keys:
            raise ValueError(f"pad has a value for {key!r}, but the fields are {keys}.")
    if "input_ids" in keys:
        if not isinstance(pad, Mapping):
            # One number for all fields is a token's id, or if negative an ignored label too.
            unfit = ["attention_mask"] if np.any(np.less(pad, 0)) else ["attention_mask", "labels"]
            values = {key: pad for key in keys if key not in unfit}
        values = {"labels": _IGNORED, **values}
    return {path: Pad(values.get(_key(path), 0), length=length) for path in paths}


def _check_added(taken: list[str | int], **names: str | None) -> None:
    for argument, name in names.items():
        if name is None:
            continue
        if not isinstance(name, str):
            raise TypeError(f"{argument} must be the name of a field, or None, not {name!r}.")
        if name in taken:
            raise ValueError(
                f"Packed adds a field {name!r} itself, and another field has that name.\n"
                f"Choose another name with {argument}=, or pass None to leave the field out."
            )
        taken.append(name)


def _check_mask(mask: Array, rows: Array) -> None:
    if not mask.all():
        raise SourceError(
            f"row {rows[np.nonzero(mask == 0)[0][0]]} of the source has a 0 in its attention_mask, "
            "and a packed row has no such mask.\nTokenise with padding=False."
        )


def _as_planned(sample: Any, path: Path, row: int, length: int) -> Any:
    sequence = _sequence(sample, path, row)
    if len(sequence) != length:
        raise SourceError(
            f"{_name(path)} has length {len(sequence)} in row {row} of the source, but Packed "
            f"planned for {length}.\nA row's fields must have the one length that lengths gives, "
            "in every epoch."
        )
    return sequence


def _sequence(sample: Any, path: Path, row: int) -> Any:
    try:
        value = value_at(sample, path)
    except (TypeError, LookupError) as error:
        raise SourceError(f"row {row} of the source cannot be packed: {error}") from None
    name = str(_key(path))
    steps = np.asarray(value) if isinstance(value, array.array) else as_numpy(value, name)
    if steps is not None and steps.ndim and steps.dtype.kind not in "SU":
        return steps
    if isinstance(value, (list, tuple, range)) and not (
        value and isinstance(value[0], (str, Token))
    ):
        return value
    raise SourceError(
        f"{_name(path)} is the {name_type(type(value))} {value!r:.60} in row {row} of the source, "
        "where a sequence of numbers is needed.\nTo pack text, encode it first: "
        "bk.sources.Cached(source, bk.text.Encode(vocab))."
    )


def _laid(parts: list[Any], field: Field, rule: Pad, ids: bool) -> Array:
    """The parts end to end, and then padding. ``ids`` makes integers int64."""
    try:
        joined, _ = ragged(parts, field, HEAP, Ragged())
        if ids and joined.dtype.kind in "biu":
            joined = joined.astype(np.int64, copy=False)
        row: Array = padded([joined], field, HEAP, rule)[0][0]
    except CollateError as error:
        # Its advice is about a loader's field rules, which never see these rows.
        what = str(error).partition("\n")[0]
        raise SourceError(
            f"Packed cannot join rows of its source: {what}\nGive all sequences one dtype and one "
            "shape of step, and pass a pad= that the dtype holds."
        ) from None
    return row
