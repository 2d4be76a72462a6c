"""Noticing that transforms leave no sample, which would otherwise be waited on for ever."""

from __future__ import annotations

from collections.abc import Sequence

from batchkit._core._errors import SourceError, log
from batchkit._order._orders import empty_cycle
from batchkit.transforms._chain import Op

# A random filter on a tiny source may pass nothing in a cycle by chance, but not for this long.
_IDLE_ROWS = 1000
_IDLE_DRAWS = 4096  # For a transform that is known to be random.
_LONG_DROUGHT = 100_000


class Drought:
    """After ``enough`` cycles a rank has had every row. One that was ``begun`` does not count."""

    def __init__(self, ops: Sequence[Op], enough: int, *, cycling: bool, begun: bool) -> None:
        self._ops, self._enough, self._cycling, self._excused = ops, enough, cycling, begun
        self._rows = self._cycles = self._in_a_row = 0
        self._emptied = -1

    def saw(self, samples: int, read: int = 0, emptied: int = -1) -> None:
        """``emptied`` is the last transform that left one of the ``read`` rows with no sample."""
        if samples:
            self._in_a_row, self._excused = 0, True
            return
        # An endless stream has no cycle that could end.
        if self._in_a_row < _LONG_DROUGHT <= self._in_a_row + read:
            message = "the transform %r has left no sample of the last %d rows"
            log.warning(message, self._ops[emptied], self._in_a_row + read)
        self._in_a_row, self._rows = self._in_a_row + read, self._rows + read
        self._emptied = max(self._emptied, emptied)

    def end_cycle(self) -> None:
        self._cycles, self._in_a_row = self._cycles + 1, 0
        if self._excused:
            self._rows, self._cycles, self._emptied, self._excused = 0, 0, -1, False
            return
        seen_all, many = self._cycles >= self._enough, self._rows >= _IDLE_ROWS
        hopeless = (seen_all and many) if self._cycling else (seen_all or many)
        if not self._rows:
            if self._cycling and seen_all:
                raise empty_cycle("the source")
        elif self._rows >= _IDLE_DRAWS if any(op._by_chance for op in self._ops) else hopeless:
            raise SourceError(
                f"the transform {self._ops[self._emptied]!r} left no sample of any row in a whole "
                "pass over the source.\nCheck its condition against the data."
            )
