"""The rows of one lane of ``Streams``, from any place on.

A place is a tuple of counts: the lane's rows so far, and then for each corpus the cycle, the number
of the lane's streams that have ended in it, the position in the open one, and a checksum of some
rows before that. Saved states hold places, so the dealing and the mixing must never change.
"""

from __future__ import annotations

import collections
import contextlib
import itertools
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias

import numpy as np

from batchkit._collate._snapshot import snapshot
from batchkit._core._errors import BatchkitError, SampleError, SourceError, StateError
from batchkit._core._global_random import OwnGlobals
from batchkit._core._pulse import beat
from batchkit._core._rng import derive_key
from batchkit._core._torch_worker import as_torch_worker

from ._columns import as_columns
from ._dataset_shards import one_shard
from ._mixing import evenly
from ._row_checksum import checksum
from ._stream_copies import own_copy
from ._stream_reader import StreamReader

if TYPE_CHECKING:
    from ._streams import Streams

OPENING_ROWS = 17  # By so many rows, lanes that repeat each other are found out.
EMPTY_CYCLES = 200  # In a row, after which no further row is waited for.
_MIXED_AHEAD = 4096
_Worker: TypeAlias = tuple[int, int, int, Any]  # What torch's get_worker_info() is to give.


class Corpus(NamedTuple):
    given: Any
    name: str
    first: int  # The number of its first stream among those of all corpora.
    size: int  # Its streams.
    split_by: Literal["list", "shards", "workers"]


class LaneRows:
    """With weights it has no end, and else it is ``exhausted`` at the end of each cycle."""

    def __init__(self, streams: Streams, lane: int, seed: int, place: Sequence[int]) -> None:
        self.count = place[0]
        self.cursors = [
            Cursor(streams, corpus, lane, seed, place[1 + 4 * number : 5 + 4 * number])
            for number, corpus in enumerate(streams._corpora)
        ]
        self._shares = streams._shares
        self._phase = derive_key(seed, lane, "mix")
        self._pattern: list[int] = []  # The corpus of each of the next rows.

    def __iter__(self) -> Iterator[Any]:
        while not self.exhausted:
            yield from self.read(1)[2]

    @property
    def exhausted(self) -> bool:
        return self._shares is None and self.cursors[0].exhausted

    def place(self) -> tuple[int, ...]:
        place: tuple[int, ...] = (self.count,)
        for cursor in self.cursors:
            place += cursor.place()
        return place

    def next_cycle(self) -> None:
        self.count = 0
        self.cursors[0].next_cycle()

    def feed(self, count: int, add: Callable[[Any], object]) -> list[int]:
        """Without weights: give up to ``count`` rows to ``add``, and return their indices."""
        indices = self.cursors[0].feed(count, add)
        self.count += len(indices)
        return indices

    def read(self, count: int) -> tuple[list[int], list[int], list[Any]]:
        """Up to ``count`` rows: their indices, the cycle of each, and copies of them."""
        if self._shares is None:
            samples: list[Any] = []
            indices = self.feed(count, lambda sample: samples.append(snapshot(sample)))
            return indices, [self.cursors[0].cycle] * len(indices), samples
        if len(self._pattern) < count:
            total = sum(self._shares)
            places = np.arange(max(count, _MIXED_AHEAD)) + (self._phase + self.count) % total
            self._pattern = evenly(places % total, self._shares)[0].tolist()
        pattern = self._pattern[:count]
        del self._pattern[:count]
        parts = {at: self.cursors[at].cycled(pattern.count(at)) for at in sorted(set(pattern))}
        self.count += count
        indices, cycles, samples = map(list, zip(*[next(parts[at]) for at in pattern]))
        return indices, cycles, samples


class Cursor:
    """A lane's way through its streams of one corpus. It opens a stream when it needs a row."""

    def __init__(
        self, streams: Streams, corpus: Corpus, lane: int, seed: int, place: Sequence[int]
    ) -> None:
        self.cycle, self._turn, self._position, self._check = place
        self.opening: int | None = None  # Stands for the first rows that a torch dataset gave.
        self._streams, self._corpus, self._lane, self._seed = streams, corpus, lane, seed
        self._dealt = self._deal()
        self._reader: _Reader | None = None
        self._error: BatchkitError | None = None

    @property
    def exhausted(self) -> bool:
        return self._turn >= len(self._dealt)

    def place(self) -> tuple[int, int, int, int]:
        return self.cycle, self._turn, self._position, self._check

    def next_cycle(self) -> None:
        self.cycle, self._turn, self._position, self._check = self.cycle + 1, 0, 0, 0
        self._dealt = self._deal()

    def feed(self, count: int, add: Callable[[Any], object]) -> list[int]:
        """Fewer rows come only at the end of the cycle, or if the next call raises an error."""
        if self._error is not None:
            raise self._error
        indices: list[int] = []
        step = self._streams._count
        while len(indices) < count and not self.exhausted and self._error is None:
            reader = self._reader = self._reader or self._open()
            stream = self._corpus.first + self._dealt[self._turn]
            start, stop = self._position, self._position + count - len(indices)
            reader.feed(start, stop, range(start, stop), add)
            indices += range(start * step + stream, reader.position * step + stream, step)
            if self._corpus.split_by == "workers" and start < OPENING_ROWS:
                self.opening = reader.opening(self.cycle)
            if reader.ended and reader.error is None:
                self._turn, self._position, self._check, self._reader = self._turn + 1, 0, 0, None
                beat()
                continue
            self._position, self._check, self._error = reader.position, reader.check(), reader.error
            if isinstance(self._error, SampleError):
                self._error.index = reader.position * step + stream
        return indices

    def stay(self, stack: contextlib.ExitStack) -> None:
        """Keep the open stream's setting in force between reads, where no other user code runs."""
        if self._reader is not None and not self._reader.setting.depth:
            stack.enter_context(self._reader.setting)

    def cycled(self, count: int) -> Iterator[tuple[int, int, Any]]:
        """Exactly ``count`` rows, each as its index, its cycle and a copy."""
        indices: list[int] = []
        cycles: list[int] = []
        samples: list[Any] = []
        began = self.cycle
        while len(indices) < count:
            if self.cycle > (cycles[-1] if cycles else began) + EMPTY_CYCLES:
                raise SourceError(
                    f"{self._corpus.name} has no rows for lane {self._lane}, so they cannot be "
                    "mixed in.\nCheck what it is made from, or pass fewer lanes."
                )
            if self.exhausted:
                self.next_cycle()
            indices += self.feed(count - len(indices), lambda row: samples.append(snapshot(row)))
            cycles += [self.cycle] * (len(indices) - len(cycles))
        return zip(indices, cycles, samples)

    def _deal(self) -> Sequence[int]:
        corpus, streams = self._corpus, self._streams
        if not streams._shuffle:
            return range(self._lane, corpus.size, streams._lanes)
        key = derive_key(self._seed, self.cycle, corpus.first, "deal")
        # numpy promises to keep the raw bits of a generator, though not its permutations.
        order = np.random.PCG64(key).random_raw(corpus.size).argsort(kind="stable")
        dealt: list[int] = order[self._lane :: streams._lanes].tolist()
        return dealt

    def _open(self) -> _Reader:
        """The reader of the stream whose turn it is, after the rows that have been read before."""
        number, position = self._dealt[self._turn], self._position
        reader = _Reader(self._streams, self._corpus, number, self._seed, self.cycle)
        if not position:
            return reader
        reader.feed(position, position, range(0), id)
        if reader.error is not None:
            raise reader.error
        if reader.position < position or reader.check() != self._check:
            how = f"ends after {reader.position}" if reader.position < position else "gives others"
            raise read_differently(
                f"{position} rows of stream {self._corpus.first + number} had been read, and now "
                f"that it is read again it {how}"
            )
        return reader


def read_differently(what: str) -> StateError:
    return StateError(
        f"{what}, so rows would be lost or repeated.\nA stream must give the same rows each time. "
        "If it shuffles or adds noise, seed its generator from bk.rng(), or use shuffle_window= "
        "and a transform. If the data has changed, start an epoch afresh with a new loader."
    )


class _Setting(OwnGlobals):
    """A stream's global generators and torch's worker info. Only the outermost ``with`` acts."""

    def __init__(self, key: int, worker: _Worker | None) -> None:
        super().__init__(key, resumes=True)
        self.depth, self._worker = 0, worker

    def __enter__(self) -> None:
        if not self.depth:
            worker = self._worker
            self._info = as_torch_worker(*worker) if worker else contextlib.nullcontext()
            self._info.__enter__()
            super().__enter__()
        self.depth += 1

    def __exit__(self, *error: object) -> None:
        self.depth -= 1
        if not self.depth:
            super().__exit__()
            self._info.__exit__(None, None, None)


class _Reader(StreamReader):
    """One stream in one cycle, with checksums of its rows at 0, at the powers of 2, and last."""

    def __init__(
        self, streams: Streams, corpus: Corpus, number: int, seed: int, cycle: int
    ) -> None:
        by_workers = corpus.split_by == "workers"
        own = own_copy(corpus.given) if by_workers else None
        self._last = last = collections.deque[Any](maxlen=1)
        self._noted = 0
        first_rows: list[int] = []
        self._first_rows = first_rows
        worker: _Worker | None = None
        # As in torch, the seeds of all lanes differ from one base by their numbers.
        base = derive_key(seed, cycle, corpus.first, "worker") >> 66
        if by_workers:
            worker = number, corpus.size, base + number, own
        elif any(other.split_by == "workers" for other in streams._corpora):
            worker = 0, 1, base, None  # Else it might see what another thread has set.

        def rows() -> Iterator[Any]:
            if corpus.split_by == "shards":
                stream = one_shard(corpus.given, corpus.size, number)
            else:
                stream = own if by_workers else own_copy(corpus.given[number])
            seen = itertools.filterfalse(last.append, _opened(stream, seed, cycle))
            if not by_workers:
                return seen
            rest = itertools.islice(seen, None)  # Once it has ended, it asks the stream no more.
            return itertools.chain(_noting(rest, first_rows), rest)

        stream = corpus.first + number
        super().__init__(rows, (seed, cycle, stream), f" of stream {stream}")
        self._globals = self.setting = _Setting(derive_key(*self._key), worker)

    def check(self) -> int:
        return checksum(self._last[0], self._noted) if self._last else 0

    def opening(self, cycle: int) -> int | None:
        """None until enough rows have been read, and if lanes could well share them by chance."""
        rows = self._first_rows
        known = self.ended or len(rows) == OPENING_ROWS
        varied = len(set(rows)) > max(len(rows) // 2, 1)
        return zlib.crc32(repr((cycle, rows)).encode()) if known and varied else None

    def _note(self, position: int, sample: Any) -> None:
        self._noted = checksum(sample, self._noted)


def _noting(rows: Iterator[Any], checksums: list[int]) -> Iterator[Any]:
    for row in itertools.islice(rows, OPENING_ROWS):
        checksums.append(checksum(row, pictures=True))
        yield row


def _opened(stream: Any, seed: int, cycle: int) -> Iterable[Any]:
    if callable(stream) and not isinstance(stream, Iterable):
        stream = stream()
        if isinstance(stream, (str, bytes)):
            raise TypeError(f"the function must return an iterable of rows, not {stream!r:.200}")
    if callable(set_epoch := getattr(stream, "set_epoch", None)):
        # Every lane must come to the same order, if the stream draws one.
        with OwnGlobals(derive_key(seed, cycle, "set_epoch")):
            set_epoch(cycle)
    # Iterating over columns would give their names.
    columns = as_columns(stream)
    rows: Iterable[Any] = stream if columns is None else columns
    return rows
