"""Cutting full batches out of blocks, with a shuffle window between them if there is one."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from batchkit._collate._columns import take_rows
from batchkit._core._errors import BatchkitError
from batchkit._core._tensors import Array
from batchkit._order._position import Mark
from batchkit._pipeline._block import NO_ROWS, Block, Failed
from batchkit._pipeline._packing import sliced
from batchkit._plan._block_plan import BlockPlan
from batchkit._random._permutation import Permutation

from ._route import Steps


def regroup(
    blocks: Iterator[Block | None], plan: BlockPlan, mark: Mark, rank: int, max_errors: int
) -> Steps:
    """Steps of ``batch_size`` entries. ``blocks`` start at ``mark``; None ends a cycle."""
    size, taken = plan.batch_size, mark.taken
    latest: tuple[Block, int] | None = None  # The last block, and its cycle.
    pieces: list[Block] = []
    count = 0
    failures: list[tuple[int, BatchkitError]] = []
    for first in plan.cycles(mark):
        of_cycle: Iterator[Block] = iter(blocks.__next__, None)
        if plan.window is not None:
            of_cycle = _windows(of_cycle, first, plan, rank)
        for block in of_cycle:
            length, latest = len(block.rows), (block, first.cycle)
            if length == size and not (taken or count or failures or block.failures):
                # A whole batch, as a stream gives it.
                after = _mark_after(block, size, first.cycle)
                step, latest = [_step([block], after, failures)], None
                block.columns, failures = None, []
                yield step.pop()
                continue
            if taken and plan.window is None and len(block.firsts) > 1:
                taken = min(taken, block.firsts[1])  # A mark counts the entries of 32 rows only.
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
    if (count and not plan.drop_last) or failures:
        assert latest is not None
        mark = _mark_after(latest[0], None, latest[1])
        last = _step([] if plan.drop_last else pieces, mark, failures)
        last.last = True
        yield last


def _mark_after(block: Block, taken: int | None, cycle: int) -> Mark:
    """The mark after ``taken`` entries, or with None after all of the block."""
    if isinstance(block.after, Mark):  # The block is a shuffled window, which starts there.
        return block.after._replace(taken=len(block.rows) if taken is None else taken)
    if taken is None:
        last = len(block.firsts) - 1
        return Mark(cycle, block.starts[last], 0, 0, len(block.rows) - block.firsts[last])
    start, entry = block.place_of(taken - 1)
    return Mark(cycle, start, 0, 0, entry + 1)


def _cut(block: Block, start: int, stop: int) -> Block:
    if not start and stop == len(block.rows):
        return block
    columns = sliced(block.columns, start, stop)
    return Block(block.rows[start:stop], columns, failures=block.failures)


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
    pieces = [piece for piece in pieces if len(piece.rows)]
    if len(pieces) == 1:
        (piece,) = pieces
        step = Block(piece.rows.copy(), piece.columns, unshared=piece.unshared)
    else:
        step = _joined(pieces, None) if pieces else Block(NO_ROWS)
    step.real, step.after, step.failures = len(step.rows), after, failures
    return step


def _joined(pieces: list[Block], order: Array | None) -> Block:
    """The entries of several blocks as one, permuted by ``order``. No array is copied yet."""
    rows = np.concatenate([piece.rows for piece in pieces])
    parts: list[Any] = [piece.columns for piece in pieces]
    if all(type(part) is list for part in parts):
        samples = list(itertools.chain.from_iterable(parts))
        if order is None:
            return Block(rows, samples)
        return Block(rows[order], list(map(samples.__getitem__, order.tolist())))
    lengths = np.array([len(piece.rows) for piece in pieces], np.int64)
    which = np.arange(len(pieces), dtype=np.int64).repeat(lengths)
    within = np.arange(len(rows), dtype=np.int64) - (lengths.cumsum() - lengths)[which]
    if order is not None:
        rows, which, within = rows[order], which[order], within[order]
    return Block(rows, take_rows(parts, which, within))


def _windows(blocks: Iterator[Block], mark: Mark, plan: BlockPlan, rank: int) -> Iterator[Block]:
    """Each run of ``plan.window`` entries, permuted, with the mark of its start as ``after``."""
    size = plan.window
    assert size is not None
    cycle, _, offset, number, _ = mark
    pieces: list[Block] = []
    count = 0

    def shuffled() -> Block:
        permutation = Permutation(count, plan.seed, cycle, rank, number, "window")
        window = _joined(pieces, permutation(np.arange(count)))
        window.after = mark
        window.failures = next((piece.failures for piece in pieces if piece.failures), ())
        return window

    for block in blocks:
        length = len(block.rows)
        while offset < length:
            if not pieces:
                mark = Mark(cycle, *block.place_of(offset), number)
            start, offset = offset, min(offset + size - count, length)
            pieces.append(_cut(block, start, offset))
            count += offset - start
            if count == size:
                yield shuffled()
                pieces, count, number = [], 0, number + 1
        offset = 0
    if pieces:
        yield shuffled()
