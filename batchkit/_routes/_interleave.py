"""The route for an ``Interleave``: each stream is read and transformed in one worker.

The loader takes one row of each stream in turn, and puts them together as the spans of one long
stream. Marks and states are therefore those of ``StreamRoute``. After a resume, rows that lie
before the mark are read, to count them, but not transformed.
"""

from __future__ import annotations

import collections
import functools
import itertools
from collections.abc import Iterator, Sequence
from time import perf_counter
from typing import Any

import numpy as np

from batchkit._collate._columns import samples_of
from batchkit._core._errors import BatchkitError, SampleError, name_rows
from batchkit._memory._arena import Arena
from batchkit._order._agreement import Opening
from batchkit._pipeline._block import NO_ROWS, Block, Failed
from batchkit._pipeline._task import SPAN_ROWS, Task
from batchkit._random._global import this_thread
from batchkit._random._held import Held
from batchkit._random._rng import derive_key
from batchkit._workers._queues import Queues
from batchkit.sources._streams._stream_reader import StreamReader

from ._blocks import Blocks, in_cycle
from ._compiled import Pace, make_entries
from ._drought import Drought
from ._marks import Mark, Spans, cycles_from
from ._route import Reading, Steps
from ._stream import StreamPipeline, StreamRoute

_ENDED_STREAMS = 256
_SWEEP = 32  # Ended streams are looked for each time that so many more have been opened.
_SKIPPED_SPANS = 128  # In one task.
_INT64 = np.dtype(np.int64)
_new = tuple.__new__  # Three times as quick as calling a named tuple's class.
# For each of some rows its entry, or a list of them unless all ops are one to one. It is
# `_UNWANTED` if this rank does not need the row.
_Rows = list[Any]
_UNWANTED = object()


class InterleavePipeline(StreamPipeline):
    """A task's note is its stream and ``Queues.key``. A block's ends with length and digests."""

    reads_streams = True

    def global_key(self, task: Task, at: int = 0) -> int:
        place = task.places[at] if len(task.places) else task.start
        return derive_key(self.seed, task.cycle, place, task.note[0])

    def describe(self, task: Task) -> str:
        rows = task.rows.tolist() or range(task.start, task.end)
        return f"{name_rows(rows)} of stream {task.note[0]}"

    def _run(self, task: Task, arena: Arena, block: Block) -> None:
        start, (stream, reading) = perf_counter(), task.note
        key, suffix = (self.seed, task.cycle, stream), f" of stream {stream}"
        # While "auto" changes pools, a thread and the loader may both be on one stream.
        readers, which = self.open_streams(*reading), (stream, this_thread.in_pool)
        reader = readers.get(which)
        if reader is None or reader.position > task.start:  # After a crash, it skips to the task.
            # One that has ended is kept for a while, to answer the tasks that were sent ahead.
            if len(readers) % _SWEEP == 0:
                ended = [name for name, other in list(readers.items()) if other.ended]
                for name in ended[:-_ENDED_STREAMS]:
                    readers.pop(name, None)
            first = task.cycle <= max(self.former, 0)
            held = Held.for_pass(
                self.source._streams[stream], first=first, rank=self.user_code.rank
            )
            opener = functools.partial(self.source._open, stream)
            reader = readers[which] = StreamReader(opener, key, suffix, held)
        assert isinstance(task.places, range)
        given = reader.read(task.start if task.places else task.end, task.end, task.places)
        block.source = perf_counter() - start
        if self.ops:
            make_entries(self, task, arena, block, given, key, suffix)
        else:
            block.rows, block.columns = task.rows[: len(given)], given
            block.note = [*range(0, len(given), SPAN_ROWS)], len(given), -1
        block.note += reader.position if reader.ended else None, reader.take_digests()
        block.error = block.error or reader.error


class InterleaveRoute(StreamRoute):
    pipeline_type = InterleavePipeline

    def __post_init__(self) -> None:
        super().__post_init__()
        self.at_once = self.dataset._at_once

    def _blocks(self, reading: Reading, mark: Mark, drought: Drought) -> Blocks:
        pace = Pace(self, reading.engine, mark)
        for first in cycles_from(mark, self):
            reading.engine.enter_epoch(first.cycle)
            self.digests.begin(first.cycle, skips=reading.skips)
            with Queues(reading.engine) as queues:
                yield from _Turns(self, reading, queues, pace, first).blocks(drought)
            pace.end_cycle()
            drought.end_cycle()
            yield None

    def twins_opening(self, reading: Reading, cycle: int, *, board: bool) -> Opening:
        return {}


class _Turns:
    """One pass over all the streams, from a mark on."""

    def __init__(
        self, route: StreamRoute, reading: Reading, queues: Queues, pace: Pace, mark: Mark
    ) -> None:
        self._route, self._reading, self._queues, self._mark = route, reading, queues, mark
        self._pace, self._shard = pace, in_cycle(reading.shard, mark.cycle)
        self._position = 0  # In the whole, of the next row.
        self._emptied, self._has_failures = -1, False
        self._one_to_one = all(op._one_to_one for op in route.pipeline.ops)

    def blocks(self, drought: Drought) -> Steps:
        first, alone = self._mark.start, self._shard.world_size == 1
        places: list[int] = []
        rows: _Rows = []

        def block(count: int) -> Block:
            nonlocal first
            own = range(first, first + count) if alone else places[:count]
            made, first = self._block(first, own, rows[:count]), own[-1] + 1
            del places[:count], rows[:count]
            drought.saw(len(made.rows), count, self._emptied)
            self._pace.count(len(made.rows) - (0 if self._route.window else len(made.failures)))
            return made

        try:
            for taken in self._in_turn():
                start, self._position = self._position, self._position + len(taken)
                if alone:
                    rows += taken[max(self._mark.start - start, 0) :]
                elif self._position > self._mark.start:
                    ats = range(max(self._mark.start - start, 0), len(taken))
                    wanted = [at for at in ats if taken[at] is not _UNWANTED]
                    places += [start + at for at in wanted]
                    rows += [taken[at] for at in wanted]
                del taken
                if len(rows) >= SPAN_ROWS:
                    yield block(len(rows) - len(rows) % SPAN_ROWS)
        except GeneratorExit:  # At exit, the module may have lost the name in the next clause.
            raise
        except BatchkitError as error:
            if rows:
                yield block(len(rows))
            _blame(error, self._position)
            raise
        if rows:
            yield block(len(rows))
        self._route.check_end(self._mark, self._position)

    def _block(self, first: int, places: Sequence[int], rows: _Rows) -> Block:
        """Rows of the whole, in spans of which the first starts at ``first``."""
        count = len(rows)
        starts = [first, *[place + 1 for place in places[SPAN_ROWS - 1 : -1 : SPAN_ROWS]]]
        if places[-1] - places[0] < count:
            numbers = np.arange(places[0], places[-1] + 1, dtype=_INT64)
        else:
            numbers = np.array(places, _INT64)
        firsts: Any = range(0, count, SPAN_ROWS)
        if not self._one_to_one:
            counts, rows = list(map(len, rows)), list(itertools.chain.from_iterable(rows))
            numbers = numbers.repeat(counts)
            firsts = list(itertools.accumulate(counts, initial=0))[:count:SPAN_ROWS]
        made = Block(numbers, rows)
        made.note = _new(Spans, (starts, firsts))
        if self._has_failures:
            pairs = zip(numbers.tolist(), rows)
            made.failures = [(row, x.error) for row, x in pairs if type(x) is Failed]
            for row, error in made.failures:
                _blame(error, row)
        return made

    def _in_turn(self) -> Iterator[_Rows]:
        """The order of ``take_turns``, in whole rounds as long as every stream has rows at hand."""
        streams = map(self._open, range(len(self._route.dataset._streams)))
        unread = ((stream, _Rows()) for stream in streams)
        turns = collections.deque(itertools.islice(unread, self._route.at_once))
        while turns:
            if rounds := min([len(held) for _, held in turns]):
                yield list(itertools.chain.from_iterable(zip(*[held for _, held in turns])))
                for _, held in turns:
                    del held[:rounds]
            for _ in range(len(turns)):
                stream, held = turns[0]
                if not held:
                    held += next(stream, ())
                if held:
                    turns.rotate(-1)
                    yield [held.pop(0)]
                else:
                    turns.popleft()
                    turns.extendleft(itertools.islice(unread, 1))

    def _open(self, stream: int) -> Iterator[_Rows]:
        self._queues.open(stream)
        if not self._mark.start:  # Else it depends on the other streams, which are not open yet.
            self._top_up(stream, 0, 0)
        return self._rows(stream)

    def _rows(self, stream: int) -> Iterator[_Rows]:
        """The rows of each of a stream's tasks that has any."""
        queues, digests, start = self._queues, self._route.digests, 0
        while True:
            if not queues[stream]:
                self._top_up(stream, start, start, needed=True)
            task, block = queues.take(stream)
            self._reading.tally.add(block)
            if block.columns is None:
                raise block.error or AssertionError("a block has columns or an error")
            firsts, _, emptied, length, found = block.note
            if found:
                digests.note(task.cycle, stream, found, f"stream {stream} of the Interleave")
            self._emptied = max(self._emptied, emptied)
            self._has_failures |= bool(block.failures)
            if firsts:
                self._pace.saw(block, len(firsts))
            own = self._by_row(task, block, task.end if length is None else length, len(firsts))
            start, error = task.end, block.error
            del block
            if length is None and error is None:
                self._top_up(stream, task.start, start)
            else:
                queues.cancel(stream)
            if own:
                yield own
            if error is not None:
                raise error
            if length is not None:
                del queues[stream]
                digests.ended(task.cycle, stream)
                return
            del own

    def _by_row(self, task: Task, block: Block, stop: int, spans: int) -> _Rows:
        """The task's rows up to ``stop``, or to the end of the ``spans`` that were made."""
        assert block.columns is not None and isinstance(task.places, range)
        start, places, entries = task.start, task.places, samples_of(block.columns)
        if not places:
            return [_UNWANTED] * (stop - start)
        places = range(places.start, stop, places.step)
        if len(places) > spans * SPAN_ROWS:
            places, stop = places[: spans * SPAN_ROWS], start + spans * SPAN_ROWS * places.step
        if not self._one_to_one:
            by_row: dict[int, list[Any]] = {row: [] for row in places}
            for row, entry in zip(block.rows.tolist(), entries):
                by_row[row].append(entry)
            entries = list(by_row.values())
        if places.step == 1:
            return entries
        own = [_UNWANTED] * (stop - start)
        own[places.start - start :: places.step] = entries
        return own

    def _top_up(self, stream: int, row: int, start: int, *, needed: bool = False) -> None:
        """Send a stream's tasks from ``start`` on. ``row`` is the one that it gives next."""
        engine, queues, waiting = self._reading.engine, self._queues, self._queues[stream]
        if not (engine.depth or needed):
            return  # Without workers, its length is best chosen when it is to run.
        cycle, (rank, world) = self._mark.cycle, (self._shard.rank, self._shard.world_size)
        width, left = SPAN_ROWS * world, self._mark.start - self._position
        while not waiting or len(waiting) * self._route.at_once < engine.depth:
            start = waiting[-1].task.end if waiting else start
            # No more streams than now will be open, so this many more rows lie before the mark.
            if (ahead := left // len(queues) - (start - row)) >= width:
                stop = start + width * min(ahead // width, _SKIPPED_SPANS)
                rows, places = NO_ROWS, range(0)  # They are read, to be counted, and no more.
            elif left > 0 and (waiting or not needed):
                break  # It may yet turn out to lie before the mark.
            else:
                stop = start + width * (1 if left > 0 else self._pace.spans(len(queues)))
                # Each stream starts with another rank, so that short streams are spread evenly.
                places = range(start + (rank + stream) % world, stop, world)
                rows = np.arange(places.start, stop, world, dtype=_INT64)
            note = stream, queues.key
            task = cycle, cycle, rows, places, start, stop, False, False, False, note, None
            queues.put(stream, _new(Task, task))
        engine.flush()


def _blame(error: BatchkitError, position: int) -> None:
    """Only the loader knows a row's position in the whole."""
    if isinstance(error, SampleError):
        error.index = position
