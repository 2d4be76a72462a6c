"""A lane of ``Streams`` in its worker: it reads, transforms, shuffles and collates batches.

Each result is a function of the mark before it alone. Rows are read and transformed in spans.
Their entries form runs, each a shuffled window or else the rest of a span, and batches are cut
from the runs. A lane with neither transform nor window copies rows straight into the batch.

The lane does not cut with ``_cutter.py``, whose marks lag at the end of a span and carry no
checksum. Saved states pin both kinds, so one cutter would need a flag at every turn.
"""

from __future__ import annotations

import contextlib
import struct
from collections.abc import Sequence
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from batchkit._collate._columns import samples_of
from batchkit._core._errors import BatchkitError, SampleError, SourceError
from batchkit._core._pulse import beat
from batchkit._memory._arena import SCRATCH, Arena
from batchkit._pipeline._block import NO_ROWS, Block, Failed
from batchkit._pipeline._packing import are_arrays, assembled, sliced, stream_packer
from batchkit._pipeline._pipeline import Pipeline
from batchkit._pipeline._task import SPAN_ROWS, Task
from batchkit._random._global import OwnGlobals, seed_globals, this_thread
from batchkit._random._rng import derive_key
from batchkit._random._row_checksum import checksum
from batchkit.sources._rows._row_context import RowContext
from batchkit.sources._streams._corpora import Deal
from batchkit.sources._streams._lane_reader import OPENING_ROWS
from batchkit.sources._streams._lane_rows import EMPTY_CYCLES, LaneRows, read_differently
from batchkit.sources._streams._stream_reader import Sink
from batchkit.transforms._chain import MANY

from .._marks import window_order

_REPORT_ROWS = 4096  # A lane whose rows leave no sample says so this often.
# Spans that are made together wait untransformed in memory, so they must be few and quick.
_MOST_SPANS, _SPANS_SECONDS = 32, 0.003
_new = tuple.__new__  # Three times as quick as calling a named tuple's class.


class LaneMark(NamedTuple):
    lane: int
    offset: int  # The entries to pass over after the place.
    taken: int  # The entries that have been used of the shuffled window that starts there.
    check: int  # A checksum of some rows that those come from.
    place: tuple[int, ...]  # As `LaneRows` describes it.

    @property
    def rows(self) -> int:
        return self.place[0]

    @property
    def cycle(self) -> int:
        return self.place[1]

    @property
    def is_inside(self) -> bool:
        """Whether it lies inside a span."""
        return any(self[1:4])


class Shape(NamedTuple):
    """How a loader's batches are cut."""

    batch_size: int
    window: int | None
    drop_last: bool
    cycles: bool


class Request(NamedTuple):
    """A task's note. It asks for results from number ``task.end`` on."""

    reading: tuple[int, Sequence[int]]
    mark: LaneMark  # At result number `task.start`.
    results: int  # Above 1 only for a lane whose batches are the rows as they were packed.
    neighbour: int | None  # Another rank's lane, whose first rows this one's must not be.
    shape: Shape
    deal: tuple[Any, ...]


class Report(NamedTuple):
    """What a lane says of each result, which is a batch or only news."""

    rows: bytes
    before: LaneMark
    after: LaneMark
    ended: bool
    openings: Sequence[tuple[int, int, int]]  # Each is a corpus, a lane and how it opened.
    # For `Drought`. Entries count even if they were bad, or too few for drop_last.
    entries: int
    read: int
    emptied: int


class LanePipeline(Pipeline):
    """A block's note has its reports, and whether several such batches could be packed as one."""

    redoes = False
    cuts_batches = reads_streams = True

    def global_key(self, task: Task, at: int = 0) -> int:
        return 0  # The lane seeds them itself, by its own position.

    def describe(self, task: Task) -> str:
        return f"a batch of lane {Request._make(task.note).mark[0]}"

    def _run(self, task: Task, arena: Arena, block: Block) -> None:
        request = _new(Request, task.note)
        lanes, number = self.open_streams(*request.reading), request.mark[0]
        # It is taken out, since two threads may be on one lane while "auto" changes pools.
        lane = lanes.pop(number, None)
        if lane is None or not task.start <= lane.number <= task.end:
            lane = Lane(self, request, task.start)
        try:
            while lane.number < task.end:
                lane.take(self, SCRATCH, Block(NO_ROWS))
                beat()
            began = perf_counter()
            if request.results > 1:
                reports = lane.take_several(self, arena, block, request.results)
            else:
                reports = [lane.take(self, arena, block)]
        except BatchkitError:
            lanes[number] = lane
            raise
        lanes[number] = lane
        block.source, block.note = perf_counter() - began - block.transform, (reports, False)
        columns: Any = block.columns
        skipped = block.failures
        if not block.real:
            return
        if self.collates_with_user_code:
            key: tuple[Any, ...] = (self.seed, "lane", *lane.mark[:3], *lane.mark.place[:2])
            with _seeded(self, derive_key(*key)), RowContext(key, block.rows[:1].tolist(), [0]):
                self.collate(block, arena)
        else:
            self.collate(block, arena)
        if block.failures is not skipped:
            lane.locate(block.failures)
        elif block.batch is columns and block.unshared and not (self.pad_to or lane.opens_early):
            block.note = reports, True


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
    def __init__(self, pipeline: Pipeline, request: Request, number: int) -> None:
        self.number = number  # Of its next result.
        self.mark = mark = LaneMark._make(request.mark)
        self.shape, self._neighbour = Shape._make(request.shape), request.neighbour
        self._streams, self._deal = pipeline.source, Deal(pipeline.seed, *request.deal)
        self._rows = LaneRows(self._streams, mark.lane, self._deal, mark.place)
        self._error: BatchkitError | None = None
        self._read, self._emptied = 0, -1  # Since the last report.
        # The span's place, its indices with their entries, and how many of them are in runs.
        self._place = mark.place
        self._span_rows: list[int] = []
        self._span: list[Any] = []
        self._offset = 0
        # The same for the run, which starts at an offset in a span.
        self._run_start = (0, self._place)
        self._run_rows: list[int] = []
        self._run: list[Any] = []
        self._taken = 0
        self._has_failures = False
        self._together = 1  # The spans that may be made in one go.
        ops = pipeline.ops
        self._may_join = pipeline.by_row == len(ops) and MANY not in [op._call()[0] for op in ops]
        # Checksums of the span's first row, and of the first rows of all the run's spans.
        self._span_check = self._run_check = 0
        # What the mark says of the first span and the first run.
        self._due_offset, self._due_taken, self._due_check = mark.offset, mark.taken, mark.check
        self._compares = any(corpus.split_by == "workers" for corpus in self._streams._corpora)
        # Its first batch would end before there are enough rows to compare, so it reads a span.
        self.opens_early = self._compares and self.shape.batch_size < OPENING_ROWS

    def take(self, pipeline: Pipeline, arena: Arena, block: Block) -> Report:
        """Put the next batch's rows in ``block``. It gets none at the end, or if there is news."""
        if self._error is not None:
            raise self._error  # Tasks that were sent ahead need not read it all again.
        try:
            if self._is_direct(pipeline):
                packer = stream_packer(self.shape.batch_size, arena.empty, pipeline.packing)
                indices = self._fill(packer.sink)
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
        packer = stream_packer(count * self.shape.batch_size, arena.empty, pipeline.packing)
        reports: list[Report] = []
        try:
            with contextlib.ExitStack() as stack:
                while len(reports) < count and not (reports and reports[-1].ended):
                    self._rows.cursors[0].stay(stack)
                    reports.append(self._report(self._fill(packer.sink), 0, 0))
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

    def _report(self, indices: list[int], failures: int, max_errors: int) -> Report:
        """Move on to the next result."""
        shape, rows, before = self.shape, self._rows, self.mark
        openings = self._neighbours_openings() if self.number == 0 else []
        drained = self._taken == len(self._run) and self._offset == len(self._span)
        if drained:
            self._run, self._span, self._taken, self._offset = [], [], 0, 0
            if shape.cycles and rows.exhausted:
                rows.next_cycle()
        for corpus, cursor in enumerate(rows.cursors):
            if cursor.opening is not None:
                openings.append((corpus, before.lane, cursor.opening))
                cursor.opening = None
        dropped = failures > max_errors or (shape.drop_last and len(indices) < shape.batch_size)
        given = b"" if dropped else struct.pack(f"={len(indices)}q", *indices)
        self.mark, self.number = _new(LaneMark, (before.lane, *self._position())), self.number + 1
        counts = len(indices) + failures, self._read, self._emptied
        self._read, self._emptied = 0, -1
        return _new(
            Report, (given, before, self.mark, drained and rows.exhausted, openings, *counts)
        )

    def _position(self) -> tuple[int, int, int, tuple[int, ...]]:
        if self._taken < len(self._run):
            offset, place = self._run_start
            if self.shape.window is None:
                return offset + self._taken, 0, self._run_check, place
            return offset, self._taken, self._run_check, place
        if self._offset < len(self._span):
            return self._offset, 0, self._span_check, self._place
        return 0, 0, 0, self._rows.place()

    def _is_direct(self, pipeline: Pipeline) -> bool:
        """Whether the rows can be copied from the stream straight into the batch."""
        held = self._taken < len(self._run) or self._due_offset or self._due_taken
        opens = self.opens_early and not self._rows.count
        return not (pipeline.ops or self.shape.window or self._streams._shares or held or opens)

    def _fill(self, add: Sink) -> list[int]:
        """Give the rows of one batch to ``add``, and return their indices."""
        size = self.shape.batch_size
        indices: list[int] = []
        while len(indices) < size and self._goes_on(indices):
            indices += self._rows.feed(size - len(indices), add)
        return indices

    def _cut(self, pipeline: Pipeline, block: Block) -> list[int]:
        size = self.shape.batch_size
        indices: list[int] = []
        samples: list[Any] = []
        failures: list[tuple[int, BatchkitError]] = []
        while len(indices) < size and len(failures) <= pipeline.max_errors:
            if self._taken == len(self._run):
                if self._offset == len(self._span) and not self._goes_on(indices):
                    break
                self._next_run(pipeline, block, size - len(indices))
                if not (self._run or indices or self._rows.count % _REPORT_ROWS):
                    break
            start, stop = self._taken, min(self._taken + size - len(indices), len(self._run))
            rows, entries, self._taken = self._run_rows[start:stop], self._run[start:stop], stop
            if self._has_failures:
                failures += [(row, x.error) for row, x in zip(rows, entries) if type(x) is Failed]
                rows = [row for row, x in zip(rows, entries) if type(x) is not Failed]
                entries = [x for x in entries if type(x) is not Failed]
            indices += rows
            samples += entries
        block.columns, block.failures = samples, failures
        return indices

    def _goes_on(self, indices: list[int]) -> bool:
        """A batch that has been begun is filled from the next cycle, if there is one."""
        rows = self._rows
        if not rows.exhausted:
            return True
        if not (indices and self.shape.cycles):
            return False
        patience = (EMPTY_CYCLES + self._streams._lanes) * len(indices)
        if rows.cursors[0].cycle > self.mark.cycle + patience:
            raise SourceError(
                f"lane {self.mark.lane} has given no sample in {EMPTY_CYCLES} passes over its "
                "streams.\nCheck that each stream starts afresh when it is opened again."
            )
        rows.next_cycle()
        return True

    def _next_run(self, pipeline: Pipeline, block: Block, wanted: int) -> None:
        """It is empty if the next span leaves no sample."""
        window, rows = self.shape.window, self._rows
        run_rows: list[int] = []
        run: list[Any] = []
        while True:
            if self._offset == len(self._span):
                if rows.exhausted:
                    break
                self._next_span(pipeline, block, self._span_size(pipeline, wanted))
            if not run:
                self._run_start, self._run_check = (self._offset, self._place), self._span_check
            else:
                self._run_check = checksum(self._span_check, self._run_check)
            stop = len(self._span) if window is None else self._offset + window - len(run)
            run_rows += self._span_rows[self._offset : stop]
            run += self._span[self._offset : stop]
            self._offset = min(stop, len(self._span))
            if window is None or len(run) in (0, window):
                break
        if window is not None and run:
            offset, place = self._run_start
            order = window_order(len(run), pipeline.seed, self.mark.lane, offset, *place[:2])
            ats = order.tolist()
            run_rows, run = [run_rows[at] for at in ats], [run[at] for at in ats]
        self._run_rows, self._run, self._taken, self._due_taken = run_rows, run, self._due_taken, 0
        if self._taken and (self._taken > len(run) or self._run_check != self._due_check):
            raise self._other_samples()

    def _span_size(self, pipeline: Pipeline, wanted: int) -> int:
        """Spans key the global generators and the windows, and a mark may lie in one.

        None can lie in those that the batch is sure to use up, so those are made as one.
        """
        if self.shape.window or self._due_offset or self._due_taken or not self._may_join:
            return SPAN_ROWS
        count = self._rows.count
        if self._streams._shares:
            return wanted if count and not pipeline.ops else SPAN_ROWS
        most = min(wanted, _REPORT_ROWS - count % _REPORT_ROWS) // SPAN_ROWS
        return SPAN_ROWS * max(min(most, self._together), 1)

    def _next_span(self, pipeline: Pipeline, block: Block, size: int) -> None:
        began, self._place = perf_counter(), self._rows.place()
        indices, cycles, samples = self._rows.read(size)
        self._read += len(indices)
        self._span_check = checksum(samples[0]) if samples else 0
        if pipeline.ops and indices:
            indices, samples = self._transformed(pipeline, block, indices, cycles, samples)
        self._span_rows, self._span = indices, samples
        fitting = int(size / SPAN_ROWS * _SPANS_SECONDS / (perf_counter() - began + 1e-9))
        self._together = min(fitting, 4 * self._together + 1, _MOST_SPANS)
        beat()
        self._offset, self._due_offset = self._due_offset, 0
        differs = self._offset and not self._due_taken and self._span_check != self._due_check
        if differs or self._offset > len(self._span):
            self._rows.read(1)  # If the stream has failed, this raises the true cause.
            raise self._other_samples()

    def _transformed(
        self, pipeline: Pipeline, block: Block, rows: list[int], cycles: list[int], given: list[Any]
    ) -> tuple[list[int], list[Any]]:
        began, key, user_code = perf_counter(), (pipeline.seed, "lane"), pipeline.user_code

        def reseed(at: int) -> int:
            seed_globals(derive_key(*key, cycles[at], rows[at]), user_code.held)
            return at + SPAN_ROWS

        context = RowContext(key, rows, cycles, user_code.stream_guard)
        with _seeded(pipeline, derive_key(*key, cycles[0], rows[0])), context:
            context.reseeds, context.reseed = SPAN_ROWS, reseed
            each = range(len(rows))
            made = context.transform(given, each, pipeline.ops, guard=False, stop=pipeline.by_row)
            entries, ats = pipeline.entries(context, *made, None)
        self._emptied = max(self._emptied, context.emptied)
        if context.failures:
            self._has_failures = True
            self.locate([(rows[at], error) for at, error in context.failures.items()])
        if seconds := context.seconds:
            block.op_seconds = list(map(sum, zip(seconds, block.op_seconds))) or seconds
        block.transform += perf_counter() - began
        return rows if ats is each else [rows[at] for at in ats], entries

    def locate(self, failures: Sequence[tuple[int, BatchkitError]]) -> None:
        for index, error in failures:
            if isinstance(error, SampleError):
                position, stream = divmod(index, self._streams._count)
                error.args = (f"{error}\nThat row is at position {position} of stream {stream}.",)

    def _other_samples(self) -> BatchkitError:
        return read_differently(f"lane {self.mark.lane} gives other samples than it did before")

    def _neighbours_openings(self) -> list[tuple[int, int, int]]:
        """A rank that has only this lane must look at another, to have one to compare it with."""
        lane, streams = self._neighbour, self._streams
        if lane is None or not self._compares or self.mark.rows:
            return []
        found = []
        rows = LaneRows(streams, lane, self._deal, self.mark.place)
        for number, (corpus, cursor) in enumerate(zip(streams._corpora, rows.cursors)):
            if corpus.split_by == "workers":
                cursor.feed(OPENING_ROWS, id)
                found += [(number, lane, cursor.opening)] if cursor.opening is not None else []
        return found
