"""Tasks and results as bytes, for workers in other processes."""

from __future__ import annotations

import struct
import traceback
from time import perf_counter
from typing import Any

import numpy as np

from batchkit._core._errors import BatchkitError, SampleError, SerdeError, WorkerError
from batchkit._core._global_random import seed_globals
from batchkit._core._tensors import Array
from batchkit._memory._arena import SCRATCH
from batchkit._memory._shared import Slot
from batchkit.serde._classes import Classes
from batchkit.serde._wire import WireDecoder, WireEncoder

from ._job import Job
from ._task import SHARD_BATCH, Block, Result, Task

_TASK = struct.Struct("=6q")
_RESULT = struct.Struct("=4d?")
_ERRORS = {error.__name__: error for error in BatchkitError.__subclasses__()}


class RemoteTraceback(Exception):
    """Shows a worker's traceback as the cause of the error that the loader raises."""


class Messages:
    """One process's end of the exchange."""

    def __init__(self, classes: Classes, *, allow_pickle: bool) -> None:
        self._encoder = WireEncoder(classes, allow_pickle=allow_pickle)
        self._decoder = WireDecoder(classes)

    def write_task(self, task: Task) -> bytes:
        kind, epoch, cycle, place, stride, rows, payload = task
        head = _TASK.pack(kind, epoch, cycle, place, stride, len(rows)) + rows.tobytes()
        if payload is None:
            return head
        try:
            return head + self._encoder.dumps(list(payload))
        except SerdeError as error:
            raise self._with_row(error, task, [[sample] for sample in payload]) from None

    def read_task(self, data: bytes) -> Task:
        *head, count = _TASK.unpack_from(data)
        rows = np.frombuffer(data, np.int64, count, _TASK.size)
        rest = _TASK.size + rows.nbytes
        payload = self._decoder.read(memoryview(data)[rest:]) if rest < len(data) else None
        return Task(*head, rows, payload)  # type: ignore[call-arg]

    def answer(self, job: Job, data: bytes, slot: Slot | None) -> bytes:
        """Run the task in ``data``. The result's arrays are left in ``slot``, if there is one."""
        self._encoder.slot = slot
        try:
            task = self.read_task(data)
            if job.runs_user_code:
                seed_globals(job.global_key(task))
            result = job.run(task, slot or SCRATCH)
            try:
                return self._write_result(task, result)
            except SerdeError as error:
                block = task.kind > SHARD_BATCH
                raise self._with_row(error, task, result.value.samples if block else []) from None
        except BatchkitError as error:
            failure = error
        except Exception as error:
            failure = WorkerError(f"a worker failed with {error!r}.\n{traceback.format_exc()}")
        body = self._encoder.dumps([None, None, _error_parts(failure), None])
        return _RESULT.pack(0, 0, 0, 0, False) + body

    def _write_result(self, task: Task, result: Result) -> bytes:
        start = perf_counter()
        value = result.value
        usual = task.kind <= SHARD_BATCH and not result.failures and result.error is None
        if usual:
            body = self._encoder.dumps_batch(value)
        else:
            failures = [[at, *_error_parts(error)] for at, error in (result.failures or {}).items()]
            error = result.error and _error_parts(result.error)
            parts = list(value) if type(value) is Block else value
            body = self._encoder.dumps([parts, failures, error, result.rows])
        times = result.source, result.transform, result.collate, perf_counter() - start
        return _RESULT.pack(*times, usual) + body

    def read_result(
        self, task: Task, data: bytes, base: Array | None = None, *, copy: bool = False
    ) -> Result:
        source, transform, collate, transport, usual = _RESULT.unpack_from(data)
        if usual and base is not None:
            value = self._decoder.read_batch(data[_RESULT.size :], base, copy=copy)
        else:
            value = self._decoder.read(memoryview(data)[_RESULT.size :], base, copy=copy)
        if usual:
            return Result(value, None, None, None, source, transform, collate, transport)
        value, failures, error, rows = value
        return Result(
            Block(*value) if task.kind > SHARD_BATCH and value is not None else value,
            {at: _error(*parts) for at, *parts in failures or ()},
            error and _error(*error),
            rows,
            source,
            transform,
            collate,
            transport,
        )

    def _with_row(self, error: SerdeError, task: Task, samples: list[list[Any]]) -> SerdeError:
        """The error of the first sample that cannot be encoded by itself, which names its field."""
        for row, made in zip(task.rows.tolist(), samples):
            try:
                for sample in made:
                    self._encoder.dumps(sample)
            except SerdeError as found:
                return SerdeError(f"in row {row}, {found}")
        return SerdeError(f"among {task.describe()}, {error}")


def _error_parts(error: BatchkitError) -> list[Any]:
    text = error.traceback if isinstance(error, SampleError) else ""
    return [type(error).__name__, str(error), getattr(error, "index", None), text]


def _error(name: str, message: str, index: int | None, text: str) -> BatchkitError:
    if name != SampleError.__name__:
        return _ERRORS.get(name, BatchkitError)(message)
    error = SampleError(message, index, text)
    error.__cause__ = RemoteTraceback(f"in a worker:\n{text}")
    return error
