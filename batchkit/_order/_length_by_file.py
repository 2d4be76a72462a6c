"""An epoch of ``ByLength`` under ``ByFile``: rows are grouped within the pieces that are open.

The permuted pieces lie end to end on a line, which is cut into lanes, and each of those into as
many windows. A window's rows are sorted and cut into batches, and the lanes take turns to give one.
All lanes go through their batches in the same order, so those of a step have like lengths.

With a budget, windows are cut to hold equal work, and each gives as many batches as the worst one
could need. So every epoch has the same number of batches, and every lane too.

Saved loader states count positions in this order, so it must never change.
"""

from __future__ import annotations

import math

import numpy as np

from batchkit._core._offsets import edges_of
from batchkit._core._tensors import Array
from batchkit._random import _mixing
from batchkit._random._permutation import Permutation
from batchkit.sources._piece_map import PieceMap

from ._length_plans import (
    Epoch,
    Limits,
    Planner,
    equal_sizes,
    in_runs,
    salt,
    sorted_rows,
    split,
)

_BATCH = 1 << 24  # A row's work is the share of a batch that it fills, in these units.
_FEW_BATCHES = 8  # A window with fewer would have too little to sort.


class FilePlanner(Planner):
    """Batch ``i`` lies in lane ``i % lanes``. About ``at_once`` pieces are open."""

    def __init__(
        self, limits: Limits, pieces: PieceMap, at_once: int, lanes: int, *, drop_last: bool
    ) -> None:
        self._pieces, self.at_once, self.lanes = pieces, at_once, lanes
        self._used = np.flatnonzero(pieces.counts)
        super().__init__(limits, drop_last=drop_last)

    def _prepare(self) -> int:
        limits, together = self.limits, self.limits.together
        size, self._work = limits.most_rows, None
        if limits.budget is not None:
            lengths, ats = np.unique(limits.lengths, return_inverse=True)
            safe = limits.safe_sizes(lengths)
            size = safe.item(0) if safe[0] == safe[-1] else 0
        batches = self.rows // size if size else int((-(-_BATCH // safe))[ats].sum()) // _BATCH
        lanes = self.lanes = max(min(self.lanes, batches // _FEW_BATCHES), 1)
        # So many turns of the lanes make whole runs.
        self._block = block = together // math.gcd(together, lanes)
        most = batches // (lanes * max(_FEW_BATCHES, block))
        self._windows = windows = max(min(-(-len(self._used) // max(self.at_once, lanes)), most), 1)
        self.at_once = max(self.at_once, -(-len(self._used) // windows))
        if size:
            sizes = equal_sizes(self.rows, size)
            self._fixed = sizes if self.only_full else in_runs(sizes, lanes * block)
            return len(self._fixed)
        self._work, each = _work(safe[ats], lanes * windows)
        self._each = -(-each // block) * block
        return min(self._each * lanes * windows, self.rows)

    def plan(self, seed: int, epoch: int) -> Epoch:
        line, keys = self._line(seed, epoch), self.limits.keys(seed, epoch)
        count = self.count if self._work is None else self._each * self.lanes * self._windows
        windows, turns = self._layout(count, seed, epoch)
        ends = np.arange(self.lanes * self._windows + 1)
        if self._work is None:
            edges = edges_of(self._fixed[turns])
            bounds = edges[windows[turns].searchsorted(ends)]
        else:
            work = np.cumsum(self._work[line], dtype=np.int64)
            whole = work.item(-1)
            marks = [whole * end // (len(ends) - 1) for end in ends.tolist()]
            bounds = work.searchsorted(marks, "right")
        spans = list(map(slice, bounds[:-1].tolist(), bounds[1:].tolist()))
        for span in spans:
            line[span] = sorted_rows(keys[line[span]])
        if self._work is not None:
            longest = self.limits.lengths[line]
            for span in spans:
                np.maximum.accumulate(longest[span][::-1], out=longest[span][::-1])
            edges = _even_cuts(self.limits.sizes(longest), bounds, self._each)
        firsts, sizes = np.empty((2, count), np.int64)
        firsts[turns], sizes[turns] = edges[:-1], np.diff(edges)
        if not sizes.all():  # A window has fewer rows than batches, so others make up for it.
            firsts, sizes = firsts[sizes > 0], sizes[sizes > 0]
            whole_places, places = edges_of(sizes), edges_of(split(sizes, self.count))
            of = whole_places.searchsorted(places[:-1], "right") - 1
            return Epoch(line, firsts[of] + places[:-1] - whole_places[of], places)
        return Epoch(line, firsts, edges_of(sizes))

    def _line(self, seed: int, epoch: int) -> Array:
        pieces, used = self._pieces, self._used
        laid = used[Permutation(len(used), seed, epoch, "pieces")(np.arange(len(used)))]
        counts = pieces.counts[laid]
        ats = np.repeat(pieces.starts[laid] - edges_of(counts)[:-1], counts)
        ats += np.arange(len(ats))
        dropped = self._dropped(seed, epoch)
        return pieces.rows(np.delete(ats, dropped) if len(dropped) else ats)

    def _layout(self, count: int, seed: int, epoch: int) -> tuple[Array, Array]:
        """Each batch's window, and the batches as they lie on the line: longest rows first."""
        turns, lanes = np.divmod(np.arange(count, dtype=np.int64), self.lanes)
        blocks = turns // self._block
        windows = lanes * self._windows + blocks * self._windows // (blocks.item(-1) + 1)
        draws = _mixing.hashed(blocks.view(np.uint64) + salt(seed, epoch))
        within = _mixing.hashed(draws + turns.view(np.uint64))
        return windows, np.lexsort((within, draws, windows))


def _work(sizes: Array, windows: int) -> tuple[Array, int]:
    """Each row's work, and a number of batches that is enough for any window of equal work.

    If each batch is filled from the longest rows on, its rows all fit in one of the next batch's
    size. So it falls short of a whole batch's work by at most the step from one size to the next.
    Counting very short rows as longer ones gives more work and fewer steps; the best cap is taken.
    """
    distinct, counts = np.unique(sizes, return_counts=True)
    units = -(-_BATCH // distinct)
    totals = edges_of(units * counts)[:-1] + units * (len(sizes) - edges_of(counts)[:-1])
    steps = edges_of(-(-_BATCH * np.diff(distinct) // distinct[1:]))
    needs = -(-totals // windows) + units[0] + steps
    best = needs.argmin()
    work = -(-_BATCH // np.minimum(sizes, distinct[best]))
    return work.astype(np.int32), -(-needs.item(best) // _BATCH)


def _even_cuts(sizes: Array, bounds: Array, count: int) -> Array:
    """Edges that cut each window into ``count`` batches of nearly equal work.

    ``sizes`` has the most rows of a batch that starts at each place, and rises within a window.
    """
    starts, stops = bounds[:-1], bounds[1:]
    work = edges_of(-(-_BATCH // sizes))
    reach = np.minimum(np.arange(len(sizes)) + sizes, np.repeat(stops, stops - starts))
    reach = np.append(reach, len(sizes))
    nth = np.arange(count + 1)[:, None]
    each, more = np.divmod(work[stops] - work[starts], count)
    cuts = np.maximum(
        work.searchsorted(work[starts] + each * nth + more * nth // count), starts + nth
    )
    # No cut may lie beyond where full batches come to, nor before where the next is within reach.
    farthest = starts
    for line in cuts:
        np.minimum(line, farthest, out=line)
        farthest = np.minimum(reach[farthest], stops)
    for at in range(count - 1, 0, -1):
        after = cuts[at + 1]
        earliest = np.maximum(reach.searchsorted(after), starts)
        cuts[at] = np.maximum(np.minimum(cuts[at], after - 1), earliest)
    return np.append(cuts[:-1].T, len(sizes))
