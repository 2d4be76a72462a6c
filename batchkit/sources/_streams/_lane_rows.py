"""The rows of one lane of ``Streams``, from any place on.

A place is a tuple of counts: the lane's rows so far, and then for each corpus the cycle, the number
of the lane's streams that have ended in it, the position in the open one, and a checksum of some
rows before that. Saved states hold places, so the dealing and the mixing must never change.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from batchkit._core._errors import BatchkitError, SampleError, SourceError, StateError
from batchkit._core._pulse import beat
from batchkit._random._held import Held
from batchkit._random._mixing import evenly
from batchkit._random._rng import derive_key

from ._corpora import Corpora, Corpus, Deal
from ._lane_random import StreamHeld, sharing
from ._lane_reader import OPENING_ROWS, LaneReader
from ._stream_reader import Sink

EMPTY_CYCLES = 200  # In a row, after which no further row is waited for.
_MIXED_AHEAD = 4096


class LaneRows:
    """With weights it has no end, and else it is ``exhausted`` at the end of each cycle."""

    def __init__(self, streams: Corpora, lane: int, deal: Deal, place: Sequence[int]) -> None:
        self.count = place[0]
        self.cursors = [
            Cursor(streams, corpus, lane, deal, place[1 + 4 * number : 5 + 4 * number])
            for number, corpus in enumerate(streams._corpora)
        ]
        self._shares = streams._shares
        self._phase = derive_key(deal.seed, lane, "mix")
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

    def feed(self, count: int, add: Sink) -> list[int]:
        """Without weights: give up to ``count`` rows to ``add``, and return their indices."""
        indices = self.cursors[0].feed(count, add)
        self.count += len(indices)
        return indices

    def read(self, count: int) -> tuple[list[int], list[int], list[Any]]:
        """Up to ``count`` rows: their indices, the cycle of each, and copies of them."""
        if self._shares is None:
            samples: list[Any] = []
            indices = self.feed(count, samples)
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
        self, streams: Corpora, corpus: Corpus, lane: int, deal: Deal, place: Sequence[int]
    ) -> None:
        self.cycle, self._turn, self._position, self._check = place
        self.opening: int | None = None  # Stands for the first rows that a torch dataset gave.
        self._streams, self._corpus, self._lane, self._deal = streams, corpus, lane, deal
        self._dealt = self._dealing()
        self.exhausted = self._turn >= len(self._dealt)
        self._reader: LaneReader | None = None
        self._error: BatchkitError | None = None

    def place(self) -> tuple[int, int, int, int]:
        return self.cycle, self._turn, self._position, self._check

    def next_cycle(self) -> None:
        self.cycle, self._turn, self._position, self._check = self.cycle + 1, 0, 0, 0
        self._dealt = self._dealing()
        self.exhausted = not self._dealt

    def feed(self, count: int, add: Sink) -> list[int]:
        """Fewer rows come only at the end of the cycle, or if the next call raises an error."""
        if self._error is not None:
            raise self._error
        indices: list[int] = []
        step = self._streams._count
        while len(indices) < count and not self.exhausted and self._error is None:
            reader = self._reader = self._reader or self._open()
            stream = self._corpus.first + self._dealt[self._turn]
            start, stop = self._position, self._position + count - len(indices)
            reader.read(start, stop, add)
            indices += range(start * step + stream, reader.position * step + stream, step)
            if self._corpus.split_by == "workers" and start < OPENING_ROWS:
                self.opening = reader.opening(self.cycle)
            if reader.ended and reader.error is None:
                self._turn, self._position, self._check, self._reader = self._turn + 1, 0, 0, None
                self.exhausted = self._turn >= len(self._dealt)
                beat()
                continue
            self._position, self._check, self._error = reader.position, reader.check(), reader.error
            if isinstance(self._error, SampleError):
                self._error.index = reader.position * step + stream
        return indices

    def stay(self, stack: contextlib.ExitStack) -> None:
        """Keep the open stream's setting in force between reads, where no other user code runs."""
        setting = None if self._reader is None else self._reader.setting
        if setting is not None and not setting.depth:
            stack.enter_context(setting)

    def cycled(self, count: int) -> Iterator[tuple[int, int, Any]]:
        """Exactly ``count`` rows, each as its index, its cycle and a copy."""
        indices: list[int] = []
        cycles: list[int] = []
        samples: list[Any] = []
        began = self.cycle
        while len(indices) < count:
            if self.cycle > (cycles[-1] if cycles else began) + EMPTY_CYCLES + self._streams._lanes:
                raise SourceError(
                    f"{self._corpus.name} has no rows for lane {self._lane}, so they cannot be "
                    "mixed in.\nCheck what it is made from, or pass fewer lanes."
                )
            if self.exhausted:
                self.next_cycle()
            indices += self.feed(count - len(indices), samples)
            cycles += [self.cycle] * (len(indices) - len(cycles))
        return zip(indices, cycles, samples)

    def _dealing(self) -> Sequence[int]:
        corpus, streams, deal = self._corpus, self._streams, self._deal
        if not streams._shuffle:
            first = self._lane
            if deal.moves_from is not None and self.cycle >= max(deal.moves_from, deal.former + 1):
                first = (first + self.cycle) % min(streams._lanes, corpus.size)
            return range(first, corpus.size, streams._lanes)
        key = derive_key(deal.seed, self.cycle, corpus.first, "deal")
        # numpy promises to keep the raw bits of a generator, though not its permutations.
        order = np.random.PCG64(key).random_raw(corpus.size).argsort(kind="stable")
        dealt: list[int] = order[self._lane :: streams._lanes].tolist()
        return dealt

    def _open(self) -> LaneReader:
        """The reader of the stream whose turn it is, after the rows that have been read before."""
        number, position = self._dealt[self._turn], self._position
        held = functools.partial(self._held, number)
        reader = LaneReader(self._streams, self._corpus, number, self._deal, self.cycle, held)
        if not position:
            return reader
        reader.read(position, position, id)
        if reader.error is not None:
            raise reader.error
        if reader.position < position or reader.check() != self._check:
            how = f"ends after {reader.position}" if reader.position < position else "gives others"
            raise read_differently(
                f"{position} rows of stream {self._corpus.first + number} had been read, and now "
                f"that it is read again it {how}"
            )
        return reader

    def _held(self, number: int, stream: Any, key: int) -> Held | None:
        """The generators of ``stream``, which may be a copy of the one with that number."""
        corpus, cycle, split_by = self._corpus, self.cycle, self._corpus.split_by
        if cycle <= self._deal.former or type(stream) in (list, tuple, range) or not Held(stream):
            return None
        shared = self._sharing[number] if split_by == "list" else split_by == "shards"
        shared = shared and corpus.size > 1
        common = None if shared else derive_key(self._deal.seed, cycle, corpus.first, "held")
        held = StreamHeld(
            stream, first=not (cycle or shared), common=common, all_alike=split_by == "workers"
        )
        held.seed_copies(key, corpus.given[number] if split_by == "list" else corpus.given)
        return held

    @functools.cached_property
    def _sharing(self) -> list[bool]:
        return sharing(self._corpus.given)


def read_differently(what: str) -> StateError:
    return StateError(
        f"{what}, so rows would be lost or repeated.\nA stream must give the same rows each time. "
        "If it shuffles or adds noise, seed its generator from bk.rng(), or use shuffle_window= "
        "and a transform. If the data has changed, start an epoch afresh with a new loader."
    )
