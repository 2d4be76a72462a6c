"""Tasks and blocks as bytes, for workers in other processes.

The usual result, a whole batch of the task's own rows, has a short form. Notes go through msgpack
unread, and come out as plain tuples. An error travels as its class's name and its text.
"""

from __future__ import annotations

import struct
import traceback
from time import perf_counter
from typing import Any

import msgpack
import numpy as np

from batchkit._collate._columns import samples_of
from batchkit._core._errors import BatchkitError, SampleError, SerdeError, Unavailable, WorkerError
from batchkit._core._tensors import Array
from batchkit._memory._arena import SCRATCH
from batchkit._memory._shared import Slot
from batchkit._order._shares import Places
from batchkit._pipeline._block import NO_ROWS, Block, Failed
from batchkit._pipeline._packing import assembled, taken_apart
from batchkit._pipeline._pipeline import Pipeline
from batchkit._pipeline._task import Task
from batchkit._random._global import seed_globals
from batchkit.serde._classes import Classes
from batchkit.serde._wire import WireDecoder, WireEncoder

# epoch, cycle, start, end, filler, even, the lengths of the rows and of the note, and the places'
# first and step, or 0 if they follow. It is padded, since kernels decline rows that are unaligned.
_TASK = struct.Struct("=4q2?6x4q")
# Four times, the body's form, how many more times follow, the length of the note after those, and
# where in the slot the body starts and ends, unless it follows the note.
_BLOCK = struct.Struct("=4dBHI2q")
_WHOLE_BLOCK, _BATCH, _LAYOUT = range(3)
_LONG = 1 << 13  # A longer body goes into the slot, since a socket would copy it several times.
_ERRORS: dict[str, type[BatchkitError]] = {
    error.__name__: error for error in (*BatchkitError.__subclasses__(), Unavailable)
}


class RemoteTraceback(Exception):
    """Shows a worker's traceback as the cause of the error that the loader raises."""


class Messages:
    """One process's end of the exchange."""

    def __init__(self, classes: Classes, *, allow_pickle: bool) -> None:
        self._encoder = WireEncoder(classes, allow_pickle=allow_pickle)
        self._decoder = WireDecoder(classes)

    def write_task(self, pipeline: Pipeline, task: Task) -> bytes:
        epoch, cycle, rows, places, start, end, filler, even, _, note, samples = task
        if isinstance(places, range):
            first, step, data = places.start, places.step, rows.tobytes()
        else:
            first, step, data = 0, 0, rows.tobytes() + places.tobytes()
        note = b"" if note is None else msgpack.packb(note)
        head = _TASK.pack(epoch, cycle, start, end, filler, even, len(rows), len(note), first, step)
        if samples is None:
            return head + data + note
        try:
            return head + data + note + self._encoder.dumps(samples)
        except SerdeError as error:
            each = samples_of(assembled(*samples))
            raise self._unsendable(error, pipeline.describe(task), rows, each)[1] from None

    def read_task(self, data: bytes) -> Task:
        epoch, cycle, start, end, filler, even, count, size, first, step = _TASK.unpack_from(data)
        rows = np.frombuffer(data, np.int64, count, _TASK.size)
        rest = _TASK.size + rows.nbytes
        places: Places
        if step:
            places = range(first, first + count * step, step)
        else:
            places, rest = np.frombuffer(data, np.int64, count, rest), rest + rows.nbytes
        note, rest = _note(data[rest : rest + size]) if size else None, rest + size
        samples = self._decoder.read(memoryview(data)[rest:]) if rest < len(data) else None
        return Task(epoch, cycle, rows, places, start, end, filler, even, False, note, samples)

    def answer(self, pipeline: Pipeline, data: bytes, slot: Slot | None) -> bytes:
        """Run the task in ``data``. The block's arrays are left in ``slot``, if there is one."""
        self._encoder.slot = slot
        try:
            task, key = self.read_task(data), 0
            if pipeline.needs_seeds:
                seed_globals(key := pipeline.global_key(task))
            block = pipeline.run(task, slot or SCRATCH, key)
            start = perf_counter()
            try:
                return self._write_block(pipeline.to_send(block, slot or SCRATCH), start)
            except SerdeError as error:
                samples = [] if block.columns is None else samples_of(block.columns)
                entry, found = self._unsendable(error, pipeline.describe(task), block.rows, samples)
                if (part := pipeline.part_before(block, samples, entry)) is None:
                    raise found from None
                part.error = found
                return self._write_block(part, start)
        except BatchkitError as error:
            failure = error
        except Exception as error:
            failure = WorkerError(f"a worker failed with {error!r}.\n{traceback.format_exc()}")
        return self._write_block(Block(NO_ROWS, error=failure), perf_counter())

    def _write_block(self, block: Block, start: float) -> bytes:
        usual = block.real > 0 and not (block.failures or block.error) and block.order is None
        encoder, form = self._encoder, _WHOLE_BLOCK
        pieces: list[bytes | memoryview]
        if usual and (layout := encoder.layout(block.batch)):
            form, pieces = _LAYOUT, [layout]
        elif usual:
            form, pieces = _BATCH, encoder.pieces(block.batch)
        else:
            columns, failed, failures = block.columns, [], block.failures
            if failures and isinstance(columns, list):
                failed = [at for at, sample in enumerate(columns) if type(sample) is Failed]
                failures = [(block.rows.item(at), columns[at].error) for at in failed]
                columns = [None if type(sample) is Failed else sample for sample in columns]
            parts = [
                block.rows.tobytes(),
                None if columns is None else list(taken_apart(columns)),
                failed,
                [[row, *_error_parts(error)] for row, error in failures],
                block.error and _error_parts(block.error),
            ]
            pieces = encoder.pieces([*parts, block.batch, block.real, block.order])
        place = 0, 0
        if form != _LAYOUT and encoder.slot is not None and sum(map(len, pieces)) > _LONG:
            place, pieces = encoder.slot.write(pieces), []
        times, each = (block.source, block.transform, block.collate), block.op_seconds
        ops = struct.pack(f"={len(each)}d", *each) if each else b""
        note = b"" if block.note is None else msgpack.packb(block.note)
        head = _BLOCK.pack(*times, perf_counter() - start, form, len(each), len(note), *place)
        return b"".join([head, ops, note, *pieces])

    def read_result(
        self, task: Task, data: bytes, base: Array | None = None, *, copy: bool = False
    ) -> Block:
        source, transform, collate, transport, form, ops, note, start, end = _BLOCK.unpack_from(
            data
        )
        body, decoder = _BLOCK.size + 8 * ops + note, self._decoder
        memory: Any = base
        if form == _LAYOUT:
            value = decoder.read_layout(data[body:], memory, copy=copy)
        else:
            read = decoder.read_batch if form == _BATCH else decoder.read
            value = read(memory[start:end] if end else memoryview(data)[body:], base, copy=copy)
        if form == _WHOLE_BLOCK:
            block = _block(*value)
        else:
            block = Block(task.rows.copy(), None, value, len(task.rows))
        block.source, block.transform = source, transform
        block.collate, block.transport = collate, transport
        if note:
            block.note = _note(data[body - note : body])
        if ops:
            block.op_seconds = struct.unpack_from(f"={ops}d", data, _BLOCK.size)
        return block

    def _unsendable(
        self, error: SerdeError, task: str, rows: Array, samples: list[Any]
    ) -> tuple[int, SerdeError]:
        """The first sample that cannot be encoded by itself, and its error, which names a field."""
        for at, sample in enumerate(samples):
            try:
                if type(sample) is not Failed:
                    self._encoder.dumps(sample)
            except SerdeError as found:
                return at, SerdeError(f"in row {rows[at]}, {found}")
        return -1, SerdeError(f"among {task}, {error}")


def _note(data: bytes) -> Any:
    return msgpack.unpackb(data, use_list=False, strict_map_key=False)


def _block(rows: bytes, columns: Any, failed: list[int], bad: Any, error: Any, *more: Any) -> Block:
    block = Block(np.frombuffer(rows, np.int64).copy(), columns and assembled(*columns))
    block.failures = [(row, _error(*parts)) for row, *parts in bad]
    block.error, (block.batch, block.real, block.order) = error and _error(*error), more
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
