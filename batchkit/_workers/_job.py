"""The one function that every pool runs for a task."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any, TypeVar

import numpy as np

from batchkit._collate._collation import Collation
from batchkit._collate._rules import Rule
from batchkit._core._errors import BatchkitError, user_failure
from batchkit._core._global_random import OwnGlobals, this_thread
from batchkit._core._rng import derive_key
from batchkit._core._tensors import Array
from batchkit._memory._arena import Arena
from batchkit.sources._epochs import pass_epoch
from batchkit.sources._making import Making
from batchkit.sources._source import gives_columns, read_columns, runs_user_code
from batchkit.sources._stream_reader import StreamReader
from batchkit.transforms._chain import Op

from ._task import BLOCK, LANE, SHARD_BATCH, Block, Lane, Result, Task

_T = TypeVar("_T")
_OPEN_READINGS = 4
_STAND_INS = 1000


def filled(items: list[_T], size: int) -> list[_T]:
    """``items``, with the last repeated as filler up to ``size``."""
    return items + items[-1:] * (size - len(items))


@dataclass
class _Rows:
    """What ``Op._on_columns`` is told of the rows."""

    empty: Callable[..., Array]
    _making: Making

    def rng(self, at: int) -> np.random.Generator:
        self._making.at = at
        return self._making._generator()


@dataclass
class Job:
    """Everything about a loader's tasks that does not change."""

    source: Any  # None for a stream that the loader reads itself.
    steps: Sequence[Op]
    rules: Mapping[str, Rule]
    collate_fn: Callable[[list[Any]], Any] | None
    seed: int
    pad_to: int
    max_errors: int
    epoch: int | None = field(default=None, init=False)
    _readings: dict[int, dict[Any, StreamReader]] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        self.collates_with_user_code = self.collate_fn is not None or any(
            map(callable, self.rules.values())
        )
        self.runs_user_code = (
            self.collates_with_user_code
            or any(step._user_code for step in self.steps)
            or (self.source is not None and runs_user_code(self.source))
        )
        self.takes_epoch = hasattr(self.source, "set_epoch")
        self._gathers = (
            gives_columns(self.source)
            and not self.collates_with_user_code
            and all(hasattr(step, "_on_columns") for step in self.steps)
        )

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "epoch": None, "_readings": {}}

    def global_key(self, task: Task) -> int:
        """What the global generators are to be seeded with."""
        which = task.payload[1] if task.kind == LANE else task.rows.item(0)
        return derive_key(self.seed, task.cycle, task.place, which)

    def enter_epoch(self, epoch: int) -> None:
        if not self.takes_epoch or epoch == self.epoch:
            return
        try:
            # Every process must come to the same order, if the source draws one.
            with OwnGlobals(derive_key(self.seed, epoch, "set_epoch")):
                pass_epoch(self.source, epoch)
        except Exception as error:
            raise user_failure("the source's set_epoch failed", error) from error
        self.epoch = epoch

    def run(self, task: Task, arena: Arena) -> Result:
        result = Result()
        try:
            self.enter_epoch(task.epoch)
            if task.kind <= SHARD_BATCH:
                self._batch(task, arena, result)
            else:
                self._block(task, result)
        except BatchkitError as error:
            result.error = error
        return result

    def collate(self, samples: list[Any], rows: Sequence[int] | Array, arena: Arena) -> Any:
        if self.pad_to > len(samples):
            samples, rows = filled(samples, self.pad_to), filled(list(rows), self.pad_to)
        collation = Collation(self.rules, arena, rows)
        if self.collate_fn is None:
            return collation.of_samples(samples)
        return collation.by_function(self.collate_fn, samples, "collate_fn")

    def _batch(self, task: Task, arena: Arena, result: Result) -> None:
        if self._gathers and self._batch_of_columns(task, arena, result):
            return
        numbers = task.rows.tolist()
        key = (self.seed, task.cycle)
        with Making(key, numbers, task.place, task.stride, self.max_errors) as making:
            samples = self._samples(making, result)
            if making.failures:
                result.failures = making.failures
                if len(making.failures) > self.max_errors:
                    return
                kept = [at for at in range(len(numbers)) if at not in making.failures]
                samples, numbers = [samples[at] for at in kept], [numbers[at] for at in kept]
                if not kept and task.kind == SHARD_BATCH:
                    samples, numbers = self._stand_in(task, next(iter(making.failures.values())))
                result.rows = numbers
            if samples:
                start = perf_counter()
                result.value = self.collate(samples, numbers, arena)
                result.collate = perf_counter() - start

    def _batch_of_columns(self, task: Task, arena: Arena, result: Result) -> bool:
        """False if it failed. Row by row, the bad ones can be named and skipped."""
        start, rows = perf_counter(), task.rows
        if self.pad_to > len(rows):
            if self.steps:  # Filler repeats the last sample, with its draws.
                return False
            rows = np.array(filled(rows.tolist(), self.pad_to), np.int64)
        collation = Collation(self.rules, arena, rows)
        columns = read_columns(
            self.source, rows, collation.empty, None if self.steps else self.rules
        )
        read = transformed = perf_counter()
        if self.steps and columns is not None:
            with Making((self.seed, task.cycle), rows.tolist(), task.place, task.stride) as making:
                for step in self.steps:
                    try:
                        columns = step._on_columns(columns, _Rows(collation.empty, making))  # type: ignore[attr-defined]
                    except Exception:
                        return False
                    if columns is None:
                        return False
            transformed = perf_counter()
        if columns is None:
            return False
        result.value = collation.of_columns(columns)
        result.source, result.transform = read - start, transformed - read
        result.collate = perf_counter() - transformed
        return True

    def _samples(self, making: Making, result: Result) -> list[Any]:
        start = perf_counter()
        samples = making.read(self.source)
        read = perf_counter()
        result.source = read - start
        if self.steps:
            made = making.transform(samples, self.steps, guard=True)
            samples = [results[0] if results else None for results in made]
            result.transform = perf_counter() - read
        return samples

    def _stand_in(self, task: Task, failure: BatchkitError) -> tuple[list[Any], list[int]]:
        """Any good row, for a rank whose rows were all skipped: the other ranks take this step."""
        for row in range(min(len(self.source), self.max_errors + _STAND_INS)):
            with Making((self.seed, task.cycle), [row], task.place, 1) as making:
                samples = self._samples(making, Result())
            if not making.failures:
                return samples, [row]
        raise failure

    def _block(self, task: Task, result: Result) -> None:
        start = perf_counter()
        key: tuple[int, ...] = (self.seed, task.cycle)
        samples, end, suffix = task.payload, None, ""
        if task.kind == LANE:
            lane = Lane(*task.payload)
            key, suffix = (*key, lane.stream), f" of stream {lane.stream}"
            reader = self._reader(lane, key, suffix)
            samples = reader.read(lane.start, lane.stop, range(task.place, lane.stop, task.stride))
            if reader.ended:
                end, result.error = reader.position, reader.error
        with Making(key, task.rows.tolist(), task.place, task.stride, suffix=suffix) as making:
            if task.kind == BLOCK:
                samples = making.read(self.source)
            read = perf_counter()
            made = making.transform(samples, self.steps, guard=task.kind == BLOCK)
        result.value, result.failures = Block(made, making.emptied, end), making.failures
        result.source, result.transform = read - start, perf_counter() - read

    def _reader(self, lane: Lane, key: tuple[int, ...], suffix: str) -> StreamReader:
        """The open reader of a lane. After a crash it is a new one, which skips to the block."""
        readers = self._readings.setdefault(lane.reading, {})
        for old in list(self._readings)[:-_OPEN_READINGS]:
            self._readings.pop(old, None)
        # While "auto" changes pools, a thread and the loader may both be on one stream.
        which = lane.stream, this_thread.in_pool
        if which not in readers or readers[which].position > lane.start:
            opener = functools.partial(self.source._open, lane.stream)
            readers[which] = StreamReader(opener, key, suffix)
        return readers[which]
