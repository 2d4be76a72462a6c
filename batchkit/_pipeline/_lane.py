"""A lane of ``Streams`` in its worker: it reads, transforms, shuffles and collates batches."""

from __future__ import annotations

import contextlib
import os
import struct
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import TYPE_CHECKING, Any, NamedTuple

import msgpack
import numpy as np

from batchkit._collate._columns import samples_of
from batchkit._core._errors import BatchkitError, SampleError, SourceError
from batchkit._core._pulse import beat
from batchkit._memory._arena import SCRATCH, Arena
from batchkit._order._position import LaneMark
from batchkit._order._task import BLOCK_ROWS, Task
from batchkit._plan._lane_plan import CHECK, CYCLE, PLACE
from batchkit._random._global import OwnGlobals, seed_globals, this_thread
from batchkit._random._permutation import Permutation
from batchkit._random._rng import derive_key
from batchkit._random._row_checksum import checksum
from batchkit.sources._rows._row_context import RowContext
from batchkit.sources._streams._lane_rows import (
    EMPTY_CYCLES,
    OPENING_ROWS,
    LaneRows,
    Run,
    read_differently,
)

from ._block import NO_ROWS, Block, Failed
from ._packing import are_arrays, arrays_of, assembled, sliced, stream_packer

if TYPE_CHECKING:
    from ._pipeline import Pipeline

_REPORT_ROWS = 4096  # A lane whose rows leave no sample says so this often.


class Request(NamedTuple):
    """Asks for results from number ``task.end`` on. ``mark`` is at ``task.start``."""

    reading: int
    live: tuple[int, ...]  # The readings that the loader's process has not given up.
    lane: int
    mark: LaneMark
    results: int  # Above 1 only for a lane whose batches are the rows as they were packed.
    batch_size: int
    window: int | None
    drop_last: bool
    cycles: bool
    neighbour: int | None  # Another rank's lane, whose first rows this one's must not be.
    run: Run

    def payload(self) -> list[Any]:
        return [msgpack.packb(self), self.lane]


class Report(NamedTuple):
    """What a lane says of each result, which is a batch or only news."""

    rows: bytes
    before: LaneMark
    after: LaneMark
    ended: bool
    had_samples: bool  # Even if they were bad, or too few for drop_last.
    openings: tuple[tuple[int, int, int], ...]  # Each is a corpus, a lane and how it opened.


def read_note(block: Block) -> tuple[list[Report], int]:
    """A block's reports, and the bytes of one batch if several could have been packed as one."""
    reports, size = msgpack.unpackb(block.note, use_list=False)
    return list(map(Report._make, reports)), size


def run_lane(pipeline: Pipeline, task: Task, arena: Arena, block: Block) -> None:
    """A lane stays open between tasks. After a crash it is opened at the task's mark."""
    request = Request._make(msgpack.unpackb(task.payload[0], use_list=False))
    lanes = _open_lanes(pipeline, request)
    # It is taken out, since two threads may be on one lane while "auto" changes pools.
    lane = lanes.pop(request.lane, None)
    if lane is None or not task.start <= lane.number <= task.end:
        lane = Lane(pipeline.source, request, task.start)
    try:
        while lane.number < task.end:
            lane.take(pipeline, SCRATCH, Block(NO_ROWS))
            beat()
        began = perf_counter()
        if request.results > 1:
            reports = lane.take_several(pipeline, arena, block, request.results)
        else:
            reports = [lane.take(pipeline, arena, block)]
    except BatchkitError:
        lanes[request.lane] = lane
        raise
    lanes[request.lane] = lane
    block.source = perf_counter() - began - block.transform
    columns, size = block.columns, 0
    try:
        if block.real:
            _collate(pipeline, lane, arena, block)
            as_packed = block.batch is columns and block.unshared
            if columns is not None and as_packed and lane.stays_direct(pipeline):
                size = sum([array[: request.batch_size].nbytes for array in arrays_of(columns)])
    finally:
        block.note = msgpack.packb((reports, size))


def _open_lanes(pipeline: Pipeline, request: Request) -> dict[int, Lane]:
    """Those of the request's reading. Lanes of readings that were given up are let go."""
    # A forked worker must neither read on in files that its parent has open, nor close them.
    readings, own = pipeline.lanes, os.getpid()
    for pid, reading in list(readings):
        if pid == own and reading < request.live[-1] and reading not in request.live:
            readings.pop((pid, reading), None)
    return readings.setdefault((own, request.reading), {})


def _collate(pipeline: Pipeline, lane: Lane, arena: Arena, block: Block) -> None:
    if not pipeline.collates_with_user_code:
        pipeline.collate(block, arena)
        return
    place = lane.mark[:CHECK] + lane.mark[PLACE : CYCLE + 1]
    key: tuple[int | str, ...] = (pipeline.seed, "lane", *place)
    with _seeded(pipeline, derive_key(*key)), RowContext(key, block.rows[:1].tolist(), [0]):
        pipeline.collate(block, arena)


def _seeded(pipeline: Pipeline, key: int) -> contextlib.AbstractContextManager[None]:
    """Held generators are put back at once, since a stream that is opened next may share one."""
    if not this_thread.in_pool and (held := pipeline.user_code.held):
        return OwnGlobals(key, held=held)
    seed_globals(key)
    return contextlib.nullcontext()


def _give_rows(block: Block, rows: bytes) -> None:
    block.rows = np.frombuffer(rows, np.int64)
    block.real = len(block.rows)
    if not rows:
        block.columns = None


class Lane:
    """Each result is a function of the mark before it alone.

    Rows are read and transformed a block at a time. Their samples form runs, each a shuffled window
    or else the rest of a block, and batches are cut from the runs.
    """

    def __init__(self, streams: Any, request: Request, number: int) -> None:
        self.number = number  # Of its next result.
        self.mark = mark = tuple(request.mark)
        self._common = Run._make(request.run)
        self._streams, self._seed, self._request = streams, self._common.seed, request
        self._rows = LaneRows(streams, request.lane, self._common, mark[PLACE:])
        self._error: BatchkitError | None = None
        # The block's place, its indices with their samples, and how many of them are in runs.
        self._place = mark[PLACE:]
        self._block: list[tuple[int, Any]] = []
        self._offset = 0
        # The same for the run, which starts at an offset in a block.
        self._run_start = (0, self._place)
        self._run: list[tuple[int, Any]] = []
        self._taken = 0
        # Checksums of the block's first row, and of the first rows of all the run's blocks.
        self._block_check = self._run_check = 0
        # What the mark says of the first block and the first run.
        self._due_offset, self._due_taken, self._due_check = mark[1:PLACE]
        self._compares = any(corpus.split_by == "workers" for corpus in streams._corpora)
        # Its first batch would end before there are enough rows to compare, so it reads a block.
        self._opens_early = self._compares and request.batch_size < OPENING_ROWS

    def take(self, pipeline: Pipeline, arena: Arena, block: Block) -> Report:
        """Put the next batch's rows in ``block``. It gets none at the end, or if there is news."""
        if self._error is not None:
            raise self._error  # Tasks that were sent ahead need not read it all again.
        try:
            if self._is_direct(pipeline):
                packer = stream_packer(self._request.batch_size, arena.empty, pipeline.packing)
                indices = self._fill(packer.add)
                block.columns, block.unshared = assembled(*packer.finish()), True
            else:
                indices = self._cut(pipeline, block)
            report = self._report(indices, len(block.failures), pipeline.max_errors)
        except BatchkitError as error:
            self._error = error
            raise
        _give_rows(block, report.rows)
        return report

    def take_several(
        self, pipeline: Pipeline, arena: Arena, block: Block, count: int
    ) -> list[Report]:
        """Pack small batches end to end, so that they share the cost of a message.

        There are fewer only at the lane's end, or if the next task raises an error.
        """
        if self._error is not None:
            raise self._error
        packer = stream_packer(count * self._request.batch_size, arena.empty, pipeline.packing)
        reports: list[Report] = []
        try:
            with contextlib.ExitStack() as stack:
                while len(reports) < count and not (reports and reports[-1].ended):
                    self._rows.cursors[0].stay(stack)
                    reports.append(self._report(self._fill(packer.add), 0, 0))
                    beat()
        except BatchkitError as error:
            self._error = error
            if not reports:
                raise
        columns = block.columns = assembled(*packer.finish())
        _give_rows(block, b"".join([report.rows for report in reports]))
        if block.real and are_arrays(columns):
            block.columns, block.unshared = sliced(columns, 0, block.real), True
        elif block.real:
            # The rows differ in layout, so the loader must collate each batch by itself.
            block.columns, block.real = samples_of(columns)[: block.real], 0
        return reports

    def stays_direct(self, pipeline: Pipeline) -> bool:
        """Whether this lane's further batches can be packed several at a time."""
        return not (pipeline.pad_to or self._opens_early)

    def _report(self, indices: list[int], failures: int, max_errors: int) -> Report:
        """Move on to the next result."""
        request, rows = self._request, self._rows
        openings = self._neighbours_openings() if self.number == 0 else []
        drained = self._taken == len(self._run) and self._offset == len(self._block)
        if drained:
            self._run, self._block, self._taken, self._offset = [], [], 0, 0
            if request.cycles and rows.exhausted:
                rows.next_cycle()
        for corpus, cursor in enumerate(rows.cursors):
            if cursor.opening is not None:
                openings.append((corpus, request.lane, cursor.opening))
                cursor.opening = None
        dropped = failures > max_errors or (request.drop_last and len(indices) < request.batch_size)
        given = b"" if dropped else struct.pack(f"={len(indices)}q", *indices)
        before, self.mark, self.number = self.mark, self._mark(), self.number + 1
        ended, had_samples = drained and rows.exhausted, bool(indices or failures)
        return Report(given, before, self.mark, ended, had_samples, tuple(openings))

    def _mark(self) -> LaneMark:
        lane = self._request.lane
        if self._taken < len(self._run):
            offset, place = self._run_start
            if self._request.window is None:
                return (lane, offset + self._taken, 0, self._run_check, *place)
            return (lane, offset, self._taken, self._run_check, *place)
        if self._offset < len(self._block):
            return (lane, self._offset, 0, self._block_check, *self._place)
        return (lane, 0, 0, 0, *self._rows.place())

    def _is_direct(self, pipeline: Pipeline) -> bool:
        """Whether the rows can be copied from the stream straight into the batch."""
        request = self._request
        held = self._taken < len(self._run) or self._due_offset or self._due_taken
        opens = self._opens_early and not self._rows.count
        return not (pipeline.ops or request.window or self._streams._shares or held or opens)

    def _fill(self, add: Callable[[Any], object]) -> list[int]:
        """Give the rows of one batch to ``add``, and return their indices."""
        size = self._request.batch_size
        indices: list[int] = []
        while len(indices) < size and self._goes_on(indices):
            indices += self._rows.feed(size - len(indices), add)
        return indices

    def _cut(self, pipeline: Pipeline, block: Block) -> list[int]:
        size = self._request.batch_size
        indices: list[int] = []
        samples: list[Any] = []
        failures: list[tuple[int, BatchkitError]] = []
        while len(indices) < size and len(failures) <= pipeline.max_errors:
            if self._taken == len(self._run):
                if self._offset == len(self._block) and not self._goes_on(indices):
                    break
                self._next_run(pipeline, block, size - len(indices))
                if not (self._run or indices or self._rows.count % _REPORT_ROWS):
                    break
            entries = self._run[self._taken : self._taken + size - len(indices)]
            self._taken += len(entries)
            for index, sample in entries:
                if type(sample) is Failed:
                    failures.append((index, sample.error))
                else:
                    indices.append(index)
                    samples.append(sample)
        block.columns, block.failures = samples, failures
        return indices

    def _goes_on(self, indices: list[int]) -> bool:
        """A batch that has been begun is filled from the next cycle, if there is one."""
        rows = self._rows
        if not rows.exhausted:
            return True
        if not (indices and self._request.cycles):
            return False
        if rows.cursors[0].cycle > self.mark[CYCLE] + (EMPTY_CYCLES + self._streams._lanes) * len(
            indices
        ):
            raise SourceError(
                f"lane {self._request.lane} has given no sample in {EMPTY_CYCLES} passes over its "
                "streams.\nCheck that each stream starts afresh when it is opened again."
            )
        rows.next_cycle()
        return True

    def _next_run(self, pipeline: Pipeline, block: Block, wanted: int) -> None:
        """It is empty if the next block leaves no sample."""
        window, rows = self._request.window, self._rows
        run: list[tuple[int, Any]] = []
        while True:
            if self._offset == len(self._block):
                if rows.exhausted:
                    break
                # Blocks key the global generators and the windows, so then they have one size.
                exact = self._streams._shares and rows.count and not (pipeline.ops or window)
                size = wanted if exact and not self._due_offset else BLOCK_ROWS
                self._next_block(pipeline, block, size)
            if not run:
                self._run_start, self._run_check = (self._offset, self._place), self._block_check
            else:
                self._run_check = checksum(self._block_check, self._run_check)
            stop = len(self._block) if window is None else self._offset + window - len(run)
            run += (entries := self._block[self._offset : stop])
            self._offset += len(entries)
            if window is None or len(run) in (0, window):
                break
        if window is not None and run:
            offset, place = self._run_start
            key: tuple[int | str, ...] = (self._seed, self._request.lane, offset, *place[:2])
            order = Permutation(len(run), *key, "window")(np.arange(len(run)))
            run = [run[at] for at in order.tolist()]
        self._run, self._taken, self._due_taken = run, self._due_taken, 0
        if self._taken and (self._taken > len(run) or self._run_check != self._due_check):
            raise self._other_samples()

    def _next_block(self, pipeline: Pipeline, block: Block, size: int) -> None:
        self._place = self._rows.place()
        indices, cycles, samples = self._rows.read(size)
        block.read += len(indices)
        self._block_check = checksum(samples[0]) if samples else 0
        if pipeline.ops and indices:
            self._block = self._transformed(pipeline, block, indices, cycles, samples)
        else:
            self._block = list(zip(indices, samples))
        beat()
        self._offset, self._due_offset = self._due_offset, 0
        differs = self._offset and not self._due_taken and self._block_check != self._due_check
        if differs or self._offset > len(self._block):
            self._rows.read(1)  # If the stream has failed, this raises the true cause.
            raise self._other_samples()

    def _transformed(
        self,
        pipeline: Pipeline,
        block: Block,
        indices: list[int],
        cycles: list[int],
        samples: list[Any],
    ) -> list[tuple[int, Any]]:
        began = perf_counter()
        key = derive_key(self._seed, "lane", cycles[0], indices[0])
        context = RowContext(
            (self._seed, "lane"), indices, cycles, guard=pipeline.user_code.stream_guard
        )
        with _seeded(pipeline, key), context:
            ats: Sequence[int] = range(len(samples))
            samples, ats = context.transform(samples, ats, pipeline.ops, guard=False)
        block.emptied = max(block.emptied, context.emptied)
        block.op_seconds = [
            sum(pair) for pair in zip(context.seconds, block.op_seconds)
        ] or context.seconds
        if context.failures:
            good = [entry for entry in zip(ats, samples) if entry[0] not in context.failures]
            bad = [(at, self._failed(error, indices[at])) for at, error in context.failures.items()]
            entries = [(indices[at], x) for at, x in sorted(good + bad, key=lambda entry: entry[0])]
        else:
            entries = list(zip(map(indices.__getitem__, ats), samples))
        block.transform += perf_counter() - began
        return entries

    def _failed(self, error: BatchkitError, index: int) -> Failed:
        if isinstance(error, SampleError):
            position, stream = divmod(index, self._streams._count)
            error.args = (f"{error}\nThat row is at position {position} of stream {stream}.",)
        return Failed(error)

    def _other_samples(self) -> BatchkitError:
        return read_differently(f"lane {self._request.lane} gives other samples than it did before")

    def _neighbours_openings(self) -> list[tuple[int, int, int]]:
        """A rank that has only this lane must look at another, to have one to compare it with."""
        lane, streams = self._request.neighbour, self._streams
        if lane is None or not self._compares or self.mark[PLACE]:
            return []
        found = []
        rows = LaneRows(streams, lane, self._common, self.mark[PLACE:])
        for number, (corpus, cursor) in enumerate(zip(streams._corpora, rows.cursors)):
            if corpus.split_by == "workers":
                cursor.feed(OPENING_ROWS, id)
                found += [(number, lane, cursor.opening)] if cursor.opening is not None else []
        return found
