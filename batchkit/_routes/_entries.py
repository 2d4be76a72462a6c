"""Making the entries of a task's spans, each span seeded as if it had come alone."""

import bisect
import functools
import sys
from time import perf_counter
from typing import Any

from batchkit._collate._snapshot import snapshot
from batchkit._core import _cython as cython
from batchkit._core._errors import BatchkitError
from batchkit._memory._arena import Arena
from batchkit._pipeline._block import Block
from batchkit._pipeline._task import SPAN_ROWS, Task
from batchkit._random._global import seed_globals
from batchkit.sources._rows._row_context import RowContext


def make_entries(
    pipeline: Any,
    task: Task,
    arena: Arena,
    block: Block,
    given: list[Any] | None,
    key: tuple[int, ...],
    suffix: str = "",
) -> None:
    """Fill a ``BlockPipeline``'s block from a stream's ``given`` samples, or else read its rows."""
    start: float = perf_counter()
    reading: float = 0.0
    rows, ops = task.rows.tolist(), pipeline.ops
    count: cython.Py_ssize_t = len(rows) if given is None else len(given)
    span: cython.Py_ssize_t = SPAN_ROWS
    done: cython.Py_ssize_t = 0
    stop: cython.Py_ssize_t
    at_once: cython.bint = count <= span or pipeline.in_one_go
    samples: list[Any] = []
    ats: Any = []
    guard = pipeline.user_code.guard if given is None else pipeline.user_code.stream_guard
    context = RowContext(key, rows, task.places, guard, sys.maxsize, suffix)
    with context:
        if count > span and at_once and pipeline.needs_seeds:
            context.reseeds, context.reseed = span, functools.partial(_reseed, pipeline, task)
        try:
            while done < count:
                if done:
                    _reseed(pipeline, task, done)
                stop = count if at_once else min(done + span, count)
                if given is None:
                    began: float = perf_counter()
                    made, theirs = context.read(pipeline.source, done, stop)
                    if pipeline.may_share_reads:
                        made = snapshot(made, sys.maxsize)
                    reading += perf_counter() - began
                else:
                    made, theirs = given if at_once else given[done:stop], range(done, stop)
                if ops:
                    made, theirs = context.transform(
                        made, theirs, ops, guard=given is None, stop=pipeline.by_row
                    )
                if at_once:
                    samples, ats = made, theirs
                else:
                    samples += made
                    ats += theirs
                done = stop
        except BatchkitError as error:  # The spans that are done are still delivered.
            block.error = error
            context.failures = {at: x for at, x in context.failures.items() if at < done}
        context.reseed = None
        block.columns, ats = pipeline.entries(context, samples, ats, arena.empty)
    firsts = [0] if done else []
    for stop in range(span, done, span):
        firsts.append(stop if type(ats) is range else bisect.bisect_left(ats, stop))
    block.rows = task.rows[: len(ats)].copy() if type(ats) is range else task.rows.take(ats)
    block.note = firsts, done, context.emptied
    if context.failures:
        block.failures = [(rows[at], failure) for at, failure in context.failures.items()]
    block.source += reading
    block.transform, block.op_seconds = perf_counter() - start - reading, context.seconds


def _reseed(pipeline: Any, task: Task, at: cython.Py_ssize_t) -> int:
    """Seed the span of a row, and say where the next one starts."""
    first = at - at % SPAN_ROWS
    if not pipeline.redoes:
        pipeline.user_code.look_again()
    seed_globals(pipeline.global_key(task, first), pipeline.user_code.held)
    return first + SPAN_ROWS
