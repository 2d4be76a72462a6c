"""Tasks and blocks as bytes, for workers in other processes."""

from __future__ import annotations

import dataclasses
import struct
import traceback
from time import perf_counter
from typing import Any

import numpy as np

from batchkit._collate._columns import samples_of
from batchkit._core._errors import (
    BatchkitError,
    SampleError,
    SerdeError,
    Unavailable,
    WorkerError,
)
from batchkit._core._tensors import Array
from batchkit._memory._arena import SCRATCH
from batchkit._memory._shared import Slot
from batchkit._order._task import LANE_BATCH, SAMPLES, SHARD_BATCH, Places, Task
from batchkit._pipeline._block import NO_ROWS, Block, Failed
from batchkit._pipeline._packing import assembled, taken_apart
from batchkit._pipeline._pipeline import Pipeline
from batchkit._random._global import seed_globals
from batchkit.serde._classes import Classes
from batchkit.serde._wire import WireDecoder, WireEncoder

# kind, epoch, cycle, start, end, filler, rows, and the places' first and step, or 0 if they follow.
_TASK = struct.Struct("=9q")
# Four times, whether the block is a batch and no more, how many more times follow, and the length
# of the note after those.
_BLOCK = struct.Struct("=4d?HI")
_ERRORS: dict[str, type[BatchkitError]] = {
    error.__name__: error for error in (*BatchkitError.__subclasses__(), Unavailable)
}
_AS_THEY_ARE = ("batch", "real", "order", "firsts", "read", "emptied", "length")


class RemoteTraceback(Exception):
    """Shows a worker's traceback as the cause of the error that the loader raises."""


class Messages:
    """One process's end of the exchange."""

    def __init__(self, classes: Classes, *, allow_pickle: bool) -> None:
        self._encoder = WireEncoder(classes, allow_pickle=allow_pickle)
        self._decoder = WireDecoder(classes)

    def write_task(self, task: Task) -> bytes:
        kind, epoch, cycle, rows, places, start, end, filler, _, payload = task
        if isinstance(places, range):
            first, step, data = places.start, places.step, rows.tobytes()
        else:
            first, step, data = 0, 0, rows.tobytes() + places.tobytes()
        data = _TASK.pack(kind, epoch, cycle, start, end, filler, len(rows), first, step) + data
        if payload is None:
            return data
        try:
            parts = taken_apart(payload) if kind == SAMPLES else payload
            return data + self._encoder.dumps(parts)
        except SerdeError as error:
            raise self._unsendable(error, task, rows, samples_of(payload))[1] from None

    def read_task(self, data: bytes) -> Task:
        kind, epoch, cycle, start, end, filler, count, first, step = _TASK.unpack_from(data)
        rows = np.frombuffer(data, np.int64, count, _TASK.size)
        rest = _TASK.size + rows.nbytes
        places: Places
        if step:
            places = range(first, first + count * step, step)
        else:
            places, rest = np.frombuffer(data, np.int64, count, rest), rest + rows.nbytes
        payload = self._decoder.read(memoryview(data)[rest:]) if rest < len(data) else None
        if kind == SAMPLES:
            payload = assembled(*payload)  # type: ignore[misc]
        return Task(kind, epoch, cycle, rows, places, start, end, bool(filler), False, payload)

    def answer(self, pipeline: Pipeline, data: bytes, slot: Slot | None) -> bytes:
        """Run the task in ``data``. The block's arrays are left in ``slot``, if there is one."""
        self._encoder.slot = slot
        try:
            task = self.read_task(data)
            if pipeline.runs_user_code:
                seed_globals(pipeline.global_key(task))
            block = pipeline.run(task, slot or SCRATCH)
            start = perf_counter()
            try:
                is_batch = task.kind <= SHARD_BATCH or task.kind == LANE_BATCH
                sent = block if is_batch else pipeline.pack(block, slot or SCRATCH)
                return self._write_block(sent, is_batch and len(sent.rows) > 0, start)
            except SerdeError as error:
                return self._write_block(self._sendable_part(block, task, error), False, start)
        except BatchkitError as error:
            failure = error
        except Exception as error:
            failure = WorkerError(f"a worker failed with {error!r}.\n{traceback.format_exc()}")
        return self._write_block(Block(NO_ROWS, error=failure), False, perf_counter())

    def _write_block(self, block: Block, is_batch: bool, start: float) -> bytes:
        usual = is_batch and not block.failures and block.error is None and block.real > 0
        usual = usual and block.order is None
        if usual:
            body = self._encoder.dumps_batch(block.batch)
        else:
            columns, failed = block.columns, []
            if block.failures and isinstance(columns, list):
                failed = [at for at, sample in enumerate(columns) if type(sample) is Failed]
                failures = [(block.rows.item(at), columns[at].error) for at in failed]
                columns = [None if type(sample) is Failed else sample for sample in columns]
            else:
                failures = list(block.failures)
            parts = [
                block.rows.tobytes(),
                None if columns is None else list(taken_apart(columns)),
                failed,
                [[row, *_error_parts(error)] for row, error in failures],
                block.error and _error_parts(block.error),
                block.digests and [list(pair) for pair in block.digests.items()],
                *(getattr(block, name) for name in _AS_THEY_ARE),
            ]
            body = self._encoder.dumps(parts)
        times = block.source, block.transform, block.collate, perf_counter() - start
        ops = (
            struct.pack(f"={len(block.op_seconds)}d", *block.op_seconds)
            if block.op_seconds
            else b""
        )
        return (
            _BLOCK.pack(*times, usual, len(block.op_seconds), len(block.note))
            + ops
            + block.note
            + body
        )

    def read_result(
        self, task: Task, data: bytes, base: Array | None = None, *, copy: bool = False
    ) -> Block:
        source, transform, collate, transport, usual, ops, note = _BLOCK.unpack_from(data)
        body = _BLOCK.size + 8 * ops + note
        if usual and base is not None:
            value = self._decoder.read_batch(data[body:], base, copy=copy)
        else:
            value = self._decoder.read(memoryview(data)[body:], base, copy=copy)
        block = Block(task.rows.copy(), None, value, len(task.rows)) if usual else _block(*value)
        block.source, block.transform = source, transform
        block.collate, block.transport = collate, transport
        if note:
            block.note = data[body - note : body]
        if ops:
            block.op_seconds = struct.unpack_from(f"={ops}d", data, _BLOCK.size)
        return block

    def _sendable_part(self, block: Block, task: Task, error: SerdeError) -> Block:
        """The blocks of 32 rows before the first that cannot be sent, and then its error."""
        samples = block.columns if isinstance(block.columns, list) else []
        entry, found = self._unsendable(error, task, block.rows, samples)
        firsts = [first for first in block.firsts if first <= entry]
        count = firsts.pop() if firsts else 0
        if not firsts:
            raise found
        return dataclasses.replace(
            block, rows=block.rows[:count], columns=samples[:count], firsts=firsts, error=found
        )

    def _unsendable(
        self, error: SerdeError, task: Task, rows: Array, samples: list[Any]
    ) -> tuple[int, SerdeError]:
        """The first sample that cannot be encoded by itself, and its error, which names a field."""
        for at, sample in enumerate(samples):
            try:
                if type(sample) is not Failed:
                    self._encoder.dumps(sample)
            except SerdeError as found:
                return at, SerdeError(f"in row {rows[at]}, {found}")
        return -1, SerdeError(f"among {task.describe()}, {error}")


def _block(
    rows: bytes,
    columns: Any,
    failed: list[int],
    failures: list[Any],
    error: Any,
    digests: Any,
    *more: Any,
) -> Block:
    block = Block(
        np.frombuffer(rows, np.int64).copy(),
        columns and assembled(*columns),
        failures=[(row, _error(*parts)) for row, *parts in failures],
        error=error and _error(*error),
        digests=dict(digests) if digests else None,
        **dict(zip(_AS_THEY_ARE, more)),
    )
    for at, (_, failure) in zip(failed, block.failures):
        assert isinstance(block.columns, list)
        block.columns[at] = Failed(failure)
    return block


def _error_parts(error: BaseException) -> list[Any]:
    text = error.traceback if isinstance(error, SampleError) else ""
    return [type(error).__name__, str(error), getattr(error, "index", None), text]


def _error(name: str, message: str, index: int | None, text: str) -> BatchkitError:
    if name != SampleError.__name__:
        return _ERRORS.get(name, BatchkitError)(message)
    error = SampleError(message, index, text)
    error.__cause__ = RemoteTraceback(f"in a worker:\n{text}")
    return error
