"""Turning rows of a source into records. This is what a build's workers run."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from batchkit._core._errors import BatchkitError, SerdeError
from batchkit._core._tensors import Array
from batchkit._random._global import OwnGlobals, seed_globals
from batchkit._random._held import Held
from batchkit._random._rng import derive_key
from batchkit.transforms._chain import Op

from .._reader import reader_of
from .._rows._row_context import RowContext
from ._record import RecordEncoder

KEY = ("cached",)  # With a row's number, this seeds the row's random draws.
_ABSENT = (0, -1, 0)


class EncodedRows(NamedTuple):
    """What the source's rows before ``stop`` became. With an ``error``, row ``stop`` failed."""

    data: Array
    edges: Array  # Where in ``data`` each record starts, and then where the last one ends.
    source_rows: Array
    places: dict[str, Array]  # For each field, a Place a record; the length is -1 if it has none.
    stop: int
    error: BatchkitError | None


class Maker:
    """A row's records depend on the row alone, so neither workers nor interruptions change them."""

    def __init__(self, source: Any, ops: Sequence[Op]) -> None:
        self._source = source  # None for a stream, whose samples are handed over.
        self._ops = ops
        self._reads_singly = source is not None and reader_of(source).runs_user_code
        self._seeds_globals = self._reads_singly or any(op._user_code for op in ops)

    @functools.cached_property
    def held(self) -> Held:
        return Held((self._source, self._ops) if self._seeds_globals else None)

    def __getstate__(self) -> dict[str, Any]:
        # A fresh worker has generators of its own in the modules that it imports.
        return {name: value for name, value in vars(self).items() if name != "held"}

    def of_rows(self, rows: Sequence[int]) -> EncodedRows:
        """For consecutive rows of a source by number."""
        samples = None
        if not self._reads_singly:
            with RowContext(KEY, rows, rows, tolerance=0) as context:
                samples, _ = context.read(self._source)
            if context.failures:
                samples = None  # Read them again one by one, to keep those before the bad row.
        return self._records(rows, samples)

    def of_samples(self, part: tuple[int, list[Any]]) -> EncodedRows:
        """For a stream's samples, and the position of the first."""
        start, samples = part
        return self._records(range(start, start + len(samples)), samples)

    def _records(self, rows: Sequence[int], samples: list[Any] | None) -> EncodedRows:
        encoder = RecordEncoder()
        records, places, source_rows = [], [], []
        stop, error = rows[0], None
        try:
            with OwnGlobals(held=self.held) if self._seeds_globals else contextlib.nullcontext():
                for at, row in enumerate(rows):
                    given = None if samples is None else samples[at : at + 1]
                    for record, found in list(self._encoded(encoder, row, given)):
                        records.append(record)
                        places.append(found)
                        source_rows.append(row)
                    stop = row + 1
        except BatchkitError as failure:
            error = failure
        names = {name for found in places for name in found}
        return EncodedRows(
            np.frombuffer(b"".join(records), np.uint8),
            np.cumsum([0, *map(len, records)]),
            np.array(source_rows, np.int64),
            {name: np.array([found.get(name, _ABSENT) for found in places]) for name in names},
            stop,
            error,
        )

    def _encoded(self, encoder: RecordEncoder, row: int, given: list[Any] | None) -> Iterator[Any]:
        if self._seeds_globals:
            seed_globals(derive_key(*KEY, "globals", row), self.held or None)
        with RowContext(KEY, [row], [row], tolerance=0, source=self._source) as context:
            samples, ats = context.read(self._source) if given is None else (given, [0])
            made, _ = context.transform(samples, ats, self._ops, guard=self._source is not None)
        if context.failures:
            raise context.failures[0]
        for sample in made:
            try:
                yield encoder.record(sample)
            except SerdeError as error:
                raise SerdeError(f"row {row} cannot be cached: {error}") from error
