"""Making samples: reading rows and running transforms, with the row and ``rng()`` of each."""

from __future__ import annotations

import contextlib
import itertools
import random
from collections.abc import Sequence
from typing import Any

import numpy as np

from batchkit._collate import _compiled
from batchkit._collate._snapshot import GUARDED_BYTES, snapshot
from batchkit._core import _rng
from batchkit._core._errors import BatchkitError, SampleError, SourceError, user_failure
from batchkit._core._global_random import OwnGlobals
from batchkit.transforms._chain import BlockOp, Op

from ._source import reads_many

_PRIMING = ("priming",)
_PRIMING_ROWS = 1024
_PRIMING_REACH = 4096  # How far into a stream they are looked for.


class _NeedsOneRow(BaseException):
    """``rng()`` was called where several rows are read at once."""


class Making:
    """The making of some rows' samples. Inside ``with``, ``rng()`` belongs to the row at hand.

    Row ``i`` has the place ``place + i * stride`` in the unsharded order that ``key`` names. A row
    that fails is noted in ``failures``, and work stops after more than ``tolerance`` of them.
    """

    def __init__(
        self,
        key: tuple[int | str, ...],
        rows: Sequence[int],
        place: int,
        stride: int,
        tolerance: float = float("inf"),
        suffix: str = "",
    ) -> None:
        self.rows = rows
        self.failures: dict[int, BatchkitError] = {}
        self.emptied = -1  # The last step that left a row with no samples.
        self.at: int | None = -1  # Below 0, the batch as a whole.
        self._key = key
        self._place = place
        self._stride = stride
        self._tolerance = tolerance
        self._suffix = suffix
        self._generators: dict[int, np.random.Generator] = {}

    def __enter__(self) -> Making:
        self._outer, _rng.current.provider = _rng.current.provider, self._generator
        return self

    def __exit__(self, *error: object) -> None:
        _rng.current.provider = self._outer

    def _generator(self) -> np.random.Generator:
        at = self.at
        if at is None:
            raise _NeedsOneRow
        if at not in self._generators:
            # With the row in the key, ranks whose own samplers give other rows draw other numbers.
            first = max(at, 0)
            whose = ("batch" if at < 0 else "row", self._place + first * self._stride)
            self._generators[at] = _rng.generator(*self._key, *whose, self.rows[first])
        return self._generators[at]

    def read(self, source: Any) -> list[Any]:
        """Each row's sample, or None for one that failed."""
        rows = self.rows
        try:
            if type(source) is list:
                return _compiled.kernel.pick(source, rows) or [source[row] for row in rows]
            if reads_many(source):
                self.at = None
                samples = source.__getitems__(list(rows))
                if isinstance(samples, list) and len(samples) == len(rows):
                    return list(samples)
        except (_NeedsOneRow, Exception):
            pass  # One at a time, each row has its own generator and its own error.
        finally:
            self.at = -1
        samples = []
        for self.at, row in enumerate(rows):
            try:
                samples.append(source[row])
            except Exception as error:
                samples.append(None)
                if self._fail(error, "reading"):
                    break
        self.at = -1
        return samples

    def transform(self, samples: list[Any], steps: Sequence[Op], *, guard: bool) -> list[list[Any]]:
        """The samples that each row turns into. With ``guard``, user code gets a copy."""
        made = [[] if at in self.failures else [sample] for at, sample in enumerate(samples)]
        first = 0
        for number, step in enumerate(steps):
            if isinstance(step, BlockOp):
                self._each_row(made, steps[first:number], first, guard)
                made = self._whole_block(made, step, number)
                first, guard = number + 1, False
        self._each_row(made, steps[first:], first, guard)
        self.at = -1
        return made

    def _each_row(
        self, made: list[list[Any]], steps: Sequence[Op], first: int, guard: bool
    ) -> None:
        guard = guard and any(step._user_code for step in steps)
        for self.at, results in enumerate(made if steps else ()):
            if not results:
                continue
            if guard:
                results = [snapshot(results[0], GUARDED_BYTES)]
            for number, step in enumerate(steps, first):
                try:
                    if step._one_to_one:
                        results = [step._apply(sample) for sample in results]
                    else:
                        results = [one for sample in results for one in step._apply(sample)]
                except Exception as error:
                    if self._fail(error, f"the transform {step!r} on"):
                        del made[self.at :]
                        return
                    results = []
                    break
                if not results:
                    self.emptied = max(self.emptied, number)
                    break
            made[self.at] = results

    def _whole_block(self, given: list[list[Any]], step: BlockOp, number: int) -> list[list[Any]]:
        samples = [(at, sample) for at, results in enumerate(given) for sample in results]
        while samples:
            made: list[list[Any]] = [[] for _ in given]
            self.at = samples[0][0]
            try:
                for result in step._apply_block(samples, self):
                    made[self.at].append(result)
            except Exception as error:
                if self._fail(error, f"the transform {step!r} on"):
                    break
                # An iterator ends with its error, and may take other rows that it held with it.
                samples = [pair for pair in samples if pair[0] != self.at]
                continue
            if not all(made[at] for at, _ in samples):
                self.emptied = max(self.emptied, number)
            return made
        return [[] for _ in given]

    def _fail(self, error: Exception, doing: str) -> bool:
        assert self.at is not None
        row = self.rows[self.at]
        self.failures[self.at] = row_failure(error, f"{doing} row {row}{self._suffix}", row)
        return len(self.failures) > self._tolerance


def row_failure(error: Exception, doing: str, row: int) -> SampleError | SourceError:
    """A source's own error names its file and line; any other comes from user code."""
    return error if type(error) is SourceError else user_failure(f"{doing} failed", error, row)


def primed(steps: Sequence[Op], dataset: Any, source: Any) -> tuple[Op, ...]:
    """``steps``, where each that asks for it has seen the same part of ``dataset``.

    ``source`` is the dataset by row number, or None for a stream. Bad rows are passed over here:
    the pass that comes to them reports them.
    """
    ready = list(steps)
    part = None
    for number, step in enumerate(steps):
        if isinstance(step, BlockOp) and step._wants_priming(dataset):
            with OwnGlobals(_rng.derive_key(*_PRIMING)):
                part = _fixed_part(dataset, source) if part is None else part
                with Making(_PRIMING, range(max(len(part), 1)), 0, 1) as making:
                    made = making.transform(part, ready[:number], guard=True)
                    ready[number] = step._primed([one for results in made for one in results])
    return tuple(ready)


def _fixed_part(dataset: Any, source: Any) -> list[Any]:
    # Drawn, because rows at even distances would fall in step with data that has a pattern.
    draw = random.Random(0)
    if source is not None:
        rows = sorted(draw.sample(range(len(source)), min(len(source), _PRIMING_ROWS)))
        with Making(_PRIMING, rows, 0, 1) as making:
            samples = making.read(source)
        return [sample for at, sample in enumerate(samples) if at not in making.failures]
    samples = []
    with Making(_PRIMING, [0], 0, 1), contextlib.suppress(Exception):
        for seen, sample in enumerate(itertools.islice(dataset, _PRIMING_REACH)):
            place = seen if seen < _PRIMING_ROWS else draw.randrange(seen + 1)
            if place < _PRIMING_ROWS:
                samples[place : place + 1] = [snapshot(sample)]
    return samples
