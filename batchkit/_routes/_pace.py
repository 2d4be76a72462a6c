"""How many spans go into one task. No batch depends on that."""

from batchkit._core import _cython as cython
from batchkit._pipeline._block import Block
from batchkit._pipeline._task import SPAN_ROWS
from batchkit._workers._engine import Engine

from ._marks import Mark
from ._route import Route

_TASK_SECONDS = 0.003
_STREAM_BYTES = 1 << 20  # The engine's budget can only limit the number of tasks, not their size.
_MOST_SPANS = 32
_MOST_ENTRIES = 1 << 40


@cython.final
@cython.cclass
class Pace:
    """For workers, cheap spans go several to a task, until that takes ``_TASK_SECONDS``.

    Without workers nothing is made ahead, so a task has the spans that complete the shuffle window,
    or without one the batch.
    """

    _engine: Engine
    _in_windows: cython.bint
    _of_stream: cython.bint
    _span: cython.longlong
    _whole: cython.longlong  # The entries of a window, or else of a batch.
    _entries: cython.longlong  # So far. It starts below 0, by those that a resume passes over.
    _most_entries: cython.longlong
    _each: cython.longlong  # The most entries that a span has given, where a row may give many.
    _for_workers: cython.longlong
    _most_for_workers: cython.longlong
    _reading: float  # The seconds in which the loader reads a span of a stream.

    def __init__(self, route: Route, engine: Engine, mark: Mark) -> None:
        window, pipeline, once = route.window, route.pipeline, route.once
        size = min(route.batch_size, _MOST_ENTRIES)
        self._engine, self._in_windows, self._span = engine, bool(window), SPAN_ROWS
        self._whole = min(window or size, _MOST_ENTRIES)
        self._entries = -min(mark.offset if window else min(mark.taken, SPAN_ROWS), _MOST_ENTRIES)
        # Ops on columns see all the rows of a task at once, and those may be large until then.
        self._most_entries = size if pipeline.by_row < len(pipeline.ops) else _MOST_ENTRIES
        self._each, self._for_workers, self._most_for_workers = 0, 1, _MOST_SPANS
        self._reading, self._of_stream = 0.0, route.source is None
        if route.per_epoch and (window or once) and engine.setup.may_change:
            # Blocks that the loader holds beyond its pass must be no more than without workers.
            self._most_for_workers = 1
        elif once is not None:
            # The loop may be steering or feeding a sampler or a stream, so a task takes one batch.
            self._most_for_workers = min(-(-size // SPAN_ROWS), _MOST_SPANS)

    @cython.ccall
    def lacking(self) -> cython.longlong:
        """How many more entries complete the window, or the batch."""
        return self._whole - (self._entries % self._whole if self._entries > 0 else self._entries)

    def spans(self, streams: cython.longlong = 1) -> int:
        """Those of the next task, which is for one of so many streams that take turns."""
        if self._engine.workers:
            # The loader holds a block of each stream.
            return max(min(self._for_workers, 8 * _MOST_SPANS // streams), 1)
        if not self._each:
            return 1
        wanted = min(self.lacking(), self._most_entries)
        return min((wanted - 1) // (self._each * streams) + 1, _MOST_SPANS)

    @cython.ccall
    def count(self, entries: cython.longlong) -> None:
        """So many more entries have gone to be cut."""
        self._entries += entries

    def read(self, seconds: float, spans: cython.longlong) -> None:
        """The loader has itself read so many spans, for a task."""
        self._reading = seconds / spans

    def saw(self, block: Block, spans: cython.longlong) -> None:
        """A task has made a block of so many spans."""
        self._each = max(self._each, self._span, len(block.rows) // spans)
        if self._engine.workers:
            seconds = self._reading + (block.source + block.transform + block.transport) / spans
            fitting = int(_TASK_SECONDS / max(seconds, 1e-9))
            if self._of_stream:
                fitting = min(fitting, spans * _STREAM_BYTES // (self._engine._size or 1))
            self._for_workers = min(max(fitting, 1), 4 * self._for_workers, self._most_for_workers)

    def end_cycle(self) -> None:
        if self._in_windows:  # Unlike a batch, a window ends with the cycle.
            self._entries = 0
