"""``Packed``."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from batchkit._collate._arrays import pad as padded
from batchkit._collate._columns import Columns, Empty, Taken, samples_of
from batchkit._collate._field import Field
from batchkit._collate._rules import Pad, Rules
from batchkit._core._checks import whole_number
from batchkit._core._errors import CollateError, SourceError
from batchkit._core._tensors import Array
from batchkit._memory._arena import SCRATCH, Arena
from batchkit._order._by_length import as_lengths, checksum, name_long_rows
from batchkit.sources._combined import with_leaves
from batchkit.sources._cut import Lent
from batchkit.sources._epochs import pass_epoch
from batchkit.sources._identity._fingerprint import fingerprint
from batchkit.sources._identity._survey import digest
from batchkit.sources._reader import BuiltIn, Reader, reader_of
from batchkit.sources._rows._wrapped import each_row, numbered
from batchkit.sources._tokens._segments import number_segments
from batchkit.sources._tokens._sequences import runs_user_code, stored_lengths
from batchkit.sources._undecoded import recordings, with_files

from ._carry import carried, carried_paths, gathered, refuse_unknown, refuse_unless_whole
from ._no_cache import no_cache
from ._packing import pack
from ._rows import Path, batch_rows, is_path
from ._segments import (
    Segments,
    Steps,
    are_alike,
    as_planned,
    as_sequence,
    field_of,
    joined,
    packed_key,
)

_INT64 = np.dtype(np.int64)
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

    ``carry`` names other fields, such as pictures, which a packed row has as one list each, in the
    order of its segments. A list adds all its entries, unless it is of numbers. None, or a row that
    lacks the field, adds nothing. A row that carries something is never cut: that is an error.

    The plan is first fit decreasing. A torch batch for a transformers model also has the documents'
    bounds for flash attention, as ``cu_seq_lens_q``, ``cu_seq_lens_k``, ``max_length_q`` and
    ``max_length_k``. A collator that pads such rows is an error.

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
        carry: str | int | Sequence[str | int] = (),
    ) -> None:
        self.__reader__ = _Packs(
            source, length, field, lengths, too_long, pad, positions, segment_ids, carry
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
        carry: Any,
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
        self._wide = {path: has_ids and path in ("input_ids", "labels") for path in self._rules}
        self._carry, keys = carried_paths(carry), list(map(packed_key, self._rules))
        if both := [path for path in self._carry if path in keys]:
            raise ValueError(f"{both[0]!r} is both packed and carried.\nLeave it out of carry.")
        _check_added([*keys, *self._carry], segment_ids=segment_ids, positions=positions)
        self._positions, self._segment_ids = positions, segment_ids
        # The plan needs no sound or video, and datasets would decode each that it passes.
        undecoded = with_leaves(self._source, lambda leaf: with_files(leaf, recordings(leaf)))
        if self._carry:
            refuse_unknown(undecoded, self._carry, _KEY)
        first = next(iter(self._rules))
        if lengths is None and (lengths := stored_lengths(undecoded, first)) is None:
            lengths = [
                len(as_sequence(field_of(sample, first, row), first, row))
                for row, sample in each_row(undecoded, range(len(undecoded)), _KEY)
            ]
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
        # No packed row will read the empty ones, so a wrong 0 would lose a sequence without a word.
        unwhole = (self._lengths == 0) | ((self._lengths > self._steps) & bool(self._carry))
        for row, sample in each_row(undecoded, np.flatnonzero(unwhole).tolist(), _KEY):
            whole = self._lengths.item(row)
            for path in self._rules:
                as_planned(field_of(sample, path, row), path, row, whole)
            for path in self._carry:
                refuse_unless_whole(carried(sample, path), path, row, whole, self._steps)
        self._truncates = too_long == "truncate" and bool((self._lengths > self._steps).any())
        kept = np.minimum(self._lengths, self._steps) if self._truncates else self._lengths
        self._plan = pack(kept, self._steps)
        self.length = len(self._plan.edges) - 1

    @property
    def parts(self) -> Sequence[Any]:
        return [self._source]

    def with_parts(self, parts: Sequence[Any]) -> _Packs:
        """The same plan over the same rows, in which a decoder has asked for undecoded files."""
        twin = copy.copy(self)
        (twin._source,) = parts
        return twin

    def fill(self) -> float:
        cells = int((self._plan.stops - self._plan.starts).sum())
        return cells / (self.length * self._steps) if self.length else 1.0

    def describe(self) -> str:
        return f"rows={self.length}, length={self._steps}, fill={self.fill():.2%}"

    @property
    def gives_columns(self) -> bool:
        return not runs_user_code(self._source)

    @property
    def columns_run_user_code(self) -> bool:
        return reader_of(self._source).columns_run_user_code

    def row(self, row: int) -> Any:
        return self.rows(np.array([row], np.int64))[0]

    def rows(self, rows: Array) -> list[Any]:
        return samples_of(self._packed(rows, SCRATCH)) if len(rows) else []

    def columns(self, rows: Array, empty: Empty, rules: Rules | None) -> Columns:
        if runs_user_code(self._source):
            raise LookupError("the source has got a transform, so its rows are read as samples")
        if rules is None or not rules.keys() <= set(self._carry):
            return self._packed(rows, SCRATCH)
        return self._packed(rows, Lent(empty), collated=True)

    def _packed(self, rows: Array, arena: Arena, *, collated: bool = False) -> dict[Any, Any]:
        plan = self._plan.of(rows)
        segments = Segments(plan, plan.stops - plan.starts, self._lengths[plan.rows])
        read, values = segments.read(self._source, self._wide, self._carry)
        columns: dict[Any, Any] = {}
        for path, steps in zip(self._rules, read):
            if path == "attention_mask" and self._for_model:
                self._laid(path, steps, segments, SCRATCH)
            else:
                columns[packed_key(path)] = self._laid(path, steps, segments, arena)
        for path, own in zip(self._carry, values):
            for at in (segments.sizes != segments.wholes).nonzero()[0].tolist():
                row, whole = plan.rows.item(at), segments.wholes.item(at)
                refuse_unless_whole(own[at], path, row, whole, self._steps)
            columns[path] = gathered(own, plan.edges)
        shape, names = (len(rows), self._steps), (self._segment_ids, self._positions)
        columns.update({name: arena.empty(shape, _INT64) for name in names if name is not None})
        added = (None if name is None else columns[name] for name in names)
        number_segments(plan.edges, segments.sizes, *added)
        if self._for_model:
            flags = np.zeros(len(rows), bool) if collated else [no_cache() for _ in rows]
            columns["use_cache"] = flags
        return columns

    def _laid(self, path: Path, steps: Steps, segments: Segments, arena: Arena) -> Steps:
        """A field of the packed rows. Each row has the dtype and shape that it has alone."""
        plan, sizes, wholes = segments
        field, is_one = Field(str(packed_key(path)), plan.rows), len(plan.edges) == 2
        try:
            if not isinstance(steps, list):
                return self._padded(path, steps, segments, field, arena)
            if is_one or are_alike(steps):
                flat = joined(steps, field)
                if is_one or type(steps[0][0]) is not int or flat.dtype == _INT64:
                    return self._padded(path, flat, segments, field, arena)
        except CollateError as error:
            if is_one or not isinstance(steps, list):
                # Its advice is about a loader's field rules, which never see these rows.
                what = str(error).partition("\n")[0]
                raise SourceError(
                    f"Packed cannot join rows of its source: {what}\nGive all sequences one dtype "
                    "and one shape of step, and pass a pad= that the dtype holds."
                ) from None
        laid = []
        for row, span in enumerate(itertools.starmap(slice, itertools.pairwise(plan.edges))):
            alone = Segments(plan.of(np.array([row])), sizes[span], wholes[span])
            laid.append(self._laid(path, steps[span], alone, SCRATCH)[0])
        return laid

    def _padded(
        self, path: Path, flat: Array, segments: Segments, field: Field, arena: Arena
    ) -> Array:
        plan, sizes, _ = segments
        if self._wide[path] and flat.dtype.kind in "biu":
            flat = flat.astype(np.int64, copy=False)
        offsets = np.zeros(len(sizes) + 1, np.int64)
        sizes.cumsum(out=offsets[1:])
        if path == "labels" and self._masks_starts:
            # The model shifts the labels, so this one would be asked of the document before.
            flat[offsets[:-1]] = _IGNORED
        if path == "attention_mask" and self._for_model and not flat.all():
            raise SourceError(
                f"row {plan.rows.repeat(sizes)[np.nonzero(flat == 0)[0][0]]} of the source has a 0 "
                "in its attention_mask, and a packed row has no such mask.\n"
                "Tokenise with padding=False."
            )
        return padded(Taken([(flat, offsets[plan.edges])]), field, arena, self._rules[path])[0]

    def segments(self, row: int) -> tuple[Array, Array, Array]:
        """The source's row of each segment, and its start and stop there."""
        plan, own = self._plan, slice(*self._plan.edges[row : row + 2].tolist())
        return plan.rows[own], plan.starts[own], plan.stops[own]

    def identity(self) -> str:
        plan = [self._steps, checksum(self._lengths), list(self._rules)]
        if self._truncates:
            plan.append("truncate")
        if self._carry:
            plan.append(self._carry)
        return digest([fingerprint(self._source), *plan])


def _rules(field: Any, pad: Any, length: int) -> dict[Path, Pad]:
    paths = list(field) if isinstance(field, (list, tuple)) else [field]
    if not paths or not all(map(is_path, paths)):
        raise TypeError(f"field must name a field, or be a list of names, not {field!r:.100}.")
    keys = list(map(packed_key, paths))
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
    return {path: Pad(values.get(packed_key(path), 0), length=length) for path in paths}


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
