"""Cutting full batches out of blocks, with a shuffle window between them if there is one.

A block's entries are its samples, and a ``Failed`` for each bad row. Cutting copies no array: a
step only names its rows in the blocks, and collation then copies each once. A position is counted
in the entries of a span, so it does not depend on how many spans came in one block.
"""

from __future__ import annotations

import bisect
import functools
import itertools
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from batchkit._collate._columns import take_rows
from batchkit._core._errors import BatchkitError
from batchkit._core._tensors import Array
from batchkit._pipeline._block import NO_ROWS, Block, Failed
from batchkit._pipeline._packing import sliced
from batchkit._random._permutation import Permutation

from ._route import Route, Steps

_ROWS, _COLUMNS = operator.attrgetter("rows"), operator.attrgetter("columns")
_LIST = frozenset({list})


class Mark(NamedTuple):
    """A position in one cycle.

    ``start`` is where a span starts in the order. Shuffle window number ``window`` begins
    ``offset`` entries into that span, and ``taken`` of its entries have been used. Without shuffle
    windows, ``taken`` counts the entries of the span.
    """

    cycle: int
    start: int = 0
    offset: int = 0
    window: int = 0
    taken: int = 0


class Spans(NamedTuple):
    """The note of a block that is to be cut. It may hold several spans, or a part of one."""

    starts: Sequence[int]  # Where each starts in the order.
    firsts: Sequence[int]  # The number of its first entry; below 0 if it began earlier.

    def place_of(self, entry: int) -> tuple[int, int]:
        """Where an entry's span starts, and the entry's number there."""
        span = bisect.bisect_right(self.firsts, entry) - 1
        return self.starts[span], entry - self.firsts[span]


def cycles_from(mark: Mark, route: Route) -> Iterator[Mark]:
    """Where each pass over the source starts."""
    yield mark
    if route.per_epoch is not None:
        yield from map(Mark, itertools.count(mark.cycle + 1))


def window_order(count: int, *key: int) -> Array:
    """How every route shuffles a window. Saved states depend on each route's key."""
    return Permutation(count, *key, "window")(np.arange(count))


def cut_batches(blocks: Iterator[Block | None], route: Route, mark: Mark, rank: int) -> Steps:
    """Steps of ``batch_size`` entries. ``blocks`` start at ``mark``; None ends a cycle."""
    size, taken, max_errors = route.batch_size, mark.taken, route.pipeline.max_errors
    latest: tuple[Block, int] | None = None  # The last block, and its cycle.
    pieces: list[Block] = []
    count = 0
    failures: list[tuple[int, BatchkitError]] = []
    for first in cycles_from(mark, route):
        of_cycle: Iterator[Block] = iter(blocks.__next__, None)
        if route.window is not None:
            of_cycle = _windows(of_cycle, first, route, rank)
        for block in of_cycle:
            length, latest = len(block.rows), (block, first.cycle)
            if length == size and not (taken or count or failures or block.failures):
                # A whole batch, as a stream gives it.
                after = _mark_after(block, size, first.cycle)
                step, latest = [_step([block], after, failures)], None
                block.columns, failures = None, []
                yield step.pop()
                continue
            if taken and route.window is None and len(block.note.firsts) > 1:
                taken = min(taken, block.note.firsts[1])  # A mark counts the entries of one span.
            while taken < length:
                start, taken = taken, min(taken + size - count, length)
                pieces.append(_piece(block, start, taken, failures))
                count += len(pieces[-1].rows)
                # Too many failures are reported at once, since the batch may never fill.
                if count == size or len(failures) > max_errors:
                    after = _mark_after(block, taken, first.cycle)
                    if count == size:
                        step, pieces, count = [_step(pieces, after, failures)], [], 0
                    else:
                        step = [_step([], after, failures)]
                    failures = []
                    yield step.pop()
            taken = 0
    if (count and not route.drop_last) or failures:
        assert latest is not None
        mark = _mark_after(latest[0], None, latest[1])
        last = _step([] if route.drop_last else pieces, mark, failures)
        last.last = True
        yield last


def _mark_after(block: Block, taken: int | None, cycle: int) -> Mark:
    """The mark after ``taken`` entries, or with None after all of the block."""
    spans = block.note
    if spans is None:  # The block is a shuffled window, which starts at its `after`.
        first: Mark = block.after
        return first._replace(taken=len(block.rows) if taken is None else taken)
    if taken is None:
        return Mark(cycle, spans.starts[-1], 0, 0, len(block.rows) - spans.firsts[-1])
    start, entry = spans.place_of(taken - 1)
    return tuple.__new__(Mark, (cycle, start, 0, 0, entry + 1))


def _cut(block: Block, start: int, stop: int) -> Block:
    if not start and stop == len(block.rows):
        return block
    return Block(
        block.rows[start:stop], sliced(block.columns, start, stop), None, 0, block.failures
    )


def _piece(block: Block, start: int, stop: int, failures: list[tuple[int, BatchkitError]]) -> Block:
    """Some entries, less the bad rows among them, which are added to ``failures``."""
    piece = _cut(block, start, stop)
    if not piece.failures:
        return piece
    samples: Any = piece.columns
    good = [type(sample) is not Failed for sample in samples]
    for row, sample in zip(piece.rows.tolist(), samples):
        if type(sample) is Failed:
            failures.append((row, sample.error))
    return Block(piece.rows[good], list(itertools.compress(samples, good)))


def _step(pieces: list[Block], after: Mark, failures: list[tuple[int, BatchkitError]]) -> Block:
    if failures:
        pieces = [piece for piece in pieces if len(piece.rows)]
    if len(pieces) == 1:
        (piece,) = pieces
        step = Block(piece.rows.copy(), piece.columns)
        step.unshared = piece.unshared
    else:
        step = _joined(pieces, None) if pieces else Block(NO_ROWS)
    step.real, step.after, step.failures = len(step.rows), after, failures
    return step


def _joined(pieces: list[Block], order: Array | None) -> Block:
    """The entries of several blocks as one, permuted by ``order``. No array is copied yet."""
    rows = np.concatenate(list(map(_ROWS, pieces)))
    parts: list[Any] = list(map(_COLUMNS, pieces))
    if _LIST.issuperset(map(type, parts)):
        samples: list[Any] = functools.reduce(operator.iadd, parts, [])
        if order is None:
            return Block(rows, samples)
        return Block(rows[order], list(map(samples.__getitem__, order.tolist())))
    lengths = np.array([len(piece.rows) for piece in pieces], np.int64)
    which = np.arange(len(pieces), dtype=np.int64).repeat(lengths)
    within = np.arange(len(rows), dtype=np.int64) - (lengths.cumsum() - lengths)[which]
    if order is not None:
        rows, which, within = rows[order], which[order], within[order]
    return Block(rows, take_rows(parts, which, within))


def _windows(blocks: Iterator[Block], mark: Mark, route: Route, rank: int) -> Iterator[Block]:
    """Each run of ``route.window`` entries, permuted, with the mark of its start as ``after``."""
    size = route.window
    assert size is not None
    cycle, _, offset, number, _ = mark
    pieces: list[Block] = []
    count = 0

    def shuffled() -> Block:
        window = _joined(pieces, window_order(count, route.pipeline.seed, cycle, rank, number))
        window.after = mark
        window.failures = next((piece.failures for piece in pieces if piece.failures), ())
        return window

    for block in blocks:
        length = len(block.rows)
        while offset < length:
            if not pieces:
                start, entry = block.note.place_of(offset)
                mark = Mark(cycle, start, entry, number)
            start, offset = offset, min(offset + size - count, length)
            pieces.append(_cut(block, start, offset))
            count += offset - start
            if count == size:
                yield shuffled()
                pieces, count, number = [], 0, number + 1
        offset = 0
    if pieces:
        yield shuffled()
