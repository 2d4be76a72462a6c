"""Cutting full batches out of blocks, with a shuffle window between them if there is one.

A block's entries are its samples, and a ``Failed`` for each bad row. Cutting copies no array: a
step only names its rows in the blocks, and collation then copies each once.
"""

import bisect
import itertools
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from batchkit._collate import _compiled as collate
from batchkit._collate._columns import take_rows
from batchkit._core import _cython as cython
from batchkit._core._errors import BatchkitError
from batchkit._core._tensors import Array
from batchkit._pipeline._block import NO_ROWS, Block, Failed
from batchkit._pipeline._packing import sliced

from ._marks import Mark, cycles_from, window_order
from ._route import Route, Steps

_new = tuple.__new__  # Three times as quick as calling a named tuple's class.
_HUGE = sys.maxsize >> 1  # More entries than any block has. A C integer holds the sum of two.


@cython.final
@cython.cclass
class _Pieces:
    """Runs of the entries of some blocks, which are to be one block."""

    count: cython.Py_ssize_t
    _rows: list[Any]
    _parts: list[Any]
    _are_lists: cython.bint
    _unshared: cython.bint

    def __init__(self) -> None:
        self._clear()

    @cython.cfunc
    def _clear(self) -> None:
        self.count, self._rows, self._parts, self._are_lists = 0, [], [], True

    @cython.cfunc
    def add(self, block: Any, start: cython.Py_ssize_t, stop: cython.Py_ssize_t) -> None:
        rows, columns = block.rows, block.columns
        if stop - start == len(rows):
            self._append(rows, columns, block.unshared)
        elif type(columns) is list:
            self._append(rows[start:stop], columns[start:stop], False)
        else:
            self._append(rows[start:stop], sliced(columns, start, stop), False)

    @cython.cfunc
    def add_good(self, block: Any, start: Any, stop: Any, failures: list[Any]) -> None:
        """As ``add``, less the bad rows, which go to ``failures``."""
        rows, samples = block.rows[start:stop], block.columns[start:stop]
        good = [type(sample) is not Failed for sample in samples]
        for row, sample in zip(rows.tolist(), samples):
            if type(sample) is Failed:
                failures.append((row, sample.error))
        if True in good:
            self._append(rows[good], list(itertools.compress(samples, good)), False)

    @cython.cfunc
    def _append(self, rows: Any, columns: Any, unshared: cython.bint) -> None:
        self._rows.append(rows)
        self._parts.append(columns)
        self.count += len(rows)
        self._are_lists = self._are_lists and type(columns) is list
        self._unshared = unshared

    @cython.cfunc
    def take(self, order: Array | None) -> Block:
        """All entries, permuted by ``order``. It is then empty. No array is copied yet."""
        runs, parts, are_lists = self._rows, self._parts, self._are_lists
        self._clear()
        if len(parts) == 1 and order is None:
            block = Block(runs[0].copy(), parts[0])
            block.unshared = self._unshared
            return block
        rows = np.concatenate(runs)
        if are_lists:
            samples: list[Any] = []
            for part in parts:
                samples.extend(part)
            if order is None:
                return Block(rows, samples)
            ats = order.tolist()
            picked = collate.kernel.pick(samples, ats) or [samples[at] for at in ats]
            return Block(rows[order], picked)
        lengths = np.array([len(run) for run in runs], np.int64)
        which = np.arange(len(runs), dtype=np.int64).repeat(lengths)
        within = np.arange(len(rows), dtype=np.int64) - (lengths.cumsum() - lengths)[which]
        if order is not None:
            rows, which, within = rows[order], which[order], within[order]
        return Block(rows, take_rows(parts, which, within))


def cut_batches(blocks: Iterator[Block | None], route: Route, mark: Mark, rank: Any) -> Steps:
    """Steps of ``batch_size`` entries. ``blocks`` start at ``mark``; None ends a cycle."""
    size: cython.Py_ssize_t = min(route.batch_size, _HUGE)
    taken: cython.Py_ssize_t = min(mark.taken, _HUGE)
    start: cython.Py_ssize_t
    length: cython.Py_ssize_t
    max_errors, in_windows = route.pipeline.max_errors, route.window is not None
    latest: Any = None  # The last block.
    pieces: _Pieces = _Pieces()
    failures: list[tuple[int, BatchkitError]] = []
    for first in cycles_from(mark, route):
        of_cycle: Iterator[Block] = iter(blocks.__next__, None)
        if in_windows:
            of_cycle = _windows(of_cycle, first, route, rank)
        for block in of_cycle:
            length, latest, cycle = len(block.rows), block, first.cycle
            if taken and not in_windows and len(block.note.firsts) > 1:
                taken = min(taken, block.note.firsts[1])  # A mark counts the entries of one span.
            while taken < length:
                start, taken = taken, min(taken + size - pieces.count, length)
                if block.failures:
                    pieces.add_good(block, start, taken, failures)
                else:
                    pieces.add(block, start, taken)
                # Too many failures are reported at once, since the batch may never fill.
                if pieces.count == size or (failures and len(failures) > max_errors):
                    after = _mark_after(block, taken, cycle)
                    step = [_step(pieces, pieces.count == size, after, failures)]
                    failures = []
                    if taken == length:  # The batch's memory is free once the user lets go of it.
                        block.columns = None
                    yield step.pop()
            taken = 0
    if (pieces.count and not route.drop_last) or failures:
        after = _mark_after(latest, -1, cycle)
        last = _step(pieces, not route.drop_last, after, failures)
        last.last = True
        yield last


@cython.cfunc
def _step(pieces: _Pieces, gives: cython.bint, after: Mark, failures: list[Any]) -> Block:
    step = pieces.take(None) if gives and pieces.count else Block(NO_ROWS)
    step.real, step.after, step.failures = len(step.rows), after, failures
    return step


@cython.cfunc
def _mark_after(block: Block, taken: cython.Py_ssize_t, cycle: Any) -> Mark:
    """The mark after ``taken`` entries, or with -1 after all of the block."""
    spans = block.note
    if spans is None:  # The block is a shuffled window, which starts at its `after`.
        first: Mark = block.after
        return _new(Mark, (*first[:4], len(block.rows) if taken < 0 else taken))
    starts, firsts = spans
    span: cython.Py_ssize_t = len(firsts) - 1
    if taken < 0:
        taken = len(block.rows)
    elif span:
        span = bisect.bisect_left(firsts, taken) - 1
    return _new(Mark, (cycle, starts[span], 0, 0, taken - firsts[span]))


def _windows(blocks: Iterator[Block], mark: Mark, route: Any, rank: Any) -> Iterator[Block]:
    """Each run of ``route.window`` entries, permuted, with the mark of its start as ``after``."""
    size: cython.Py_ssize_t = min(route.window, _HUGE)
    offset: cython.Py_ssize_t = min(mark.offset, _HUGE)
    start: cython.Py_ssize_t
    length: cython.Py_ssize_t
    cycle, number = mark.cycle, mark.window
    pieces: _Pieces = _Pieces()
    failures: Any = ()

    def shuffled() -> Block:
        window = pieces.take(window_order(pieces.count, route.pipeline.seed, cycle, rank, number))
        window.after, window.failures = mark, failures
        return window

    for block in blocks:
        length = len(block.rows)
        while offset < length:
            if not pieces.count:
                starts, firsts = block.note
                span = bisect.bisect_right(firsts, offset) - 1
                mark, failures = Mark(cycle, starts[span], offset - firsts[span], number), ()
            start, offset = offset, min(offset + size - pieces.count, length)
            pieces.add(block, start, offset)
            failures = failures or block.failures
            if pieces.count == size:
                yield shuffled()
                number += 1
        offset = 0
    if pieces.count:
        yield shuffled()
