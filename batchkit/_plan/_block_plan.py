"""The plan for streams, one-to-many transforms and shuffle windows."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

from batchkit._core._errors import StateError
from batchkit._order._once import Once
from batchkit._order._position import AnyMark, Mark, Point, count_in, malformed, plain
from batchkit._order._shard import Shard
from batchkit._order._task import BLOCK, BLOCK_ROWS, Task

from ._digests import Digests
from ._plan import Plan


@dataclass(eq=False)
class BlockPlan(Plan):
    """No worker can know where a batch starts, so tasks are blocks, which the loader regroups."""

    makes_batches: ClassVar[bool] = False

    window: int | None = None
    counts_rows: bool = False  # Whether each row gives exactly one sample.
    stream: Once | None = None
    at_once: int = 1  # The streams that take turns in an Interleave that workers read.
    digests: Digests = field(default_factory=Digests)

    @property
    def once(self) -> Once | None:
        return self.stream or self.order.once

    @property
    def seeks(self) -> bool:
        return False

    def count(self, shard: Shard, mark: AnyMark | None = None, epoch: int = 0) -> int | None:
        if self.source is None or not self.counts_rows or shard.world_size > 1 or mark:
            return None
        return super().count(shard)

    def after(self, mark: AnyMark | None, steps: int, shard: Shard, epoch: int | None) -> None:
        return None

    def mark_at(self, at: Point) -> Mark:
        if at.mark is None:
            return Mark(at.epoch if self.per_epoch is None else 0)
        assert isinstance(at.mark, Mark)
        return at.mark

    def cycles(self, mark: Mark) -> Iterator[Mark]:
        """Where each pass over the source starts, from ``mark`` on."""
        yield mark
        if self.per_epoch is not None:
            yield from map(Mark, itertools.count(mark.cycle + 1))

    def blocks(self, mark: Mark, shard: Shard, *, again: bool) -> Iterator[Task]:
        """A task for each block of rows by number, from ``mark`` to the end of its cycle."""
        length, cycle, shard = self.length, mark.cycle, in_cycle(shard, mark.cycle)
        for share in self.order.deal(
            length, cycle, mark.start, BLOCK_ROWS, shard, drop_last=False, again=again
        ):
            yield Task(BLOCK, cycle, cycle, *share)

    def begin_reading(self, mark: Mark, *, skips: bool) -> None:
        """A stream is opened. Unless rows are skipped in it, it may differ from the last time."""
        if not skips:
            self.digests.start_afresh(mark.cycle)

    def check_length(self, mark: Mark, length: int) -> None:
        """A stream that was read from ``mark`` on has ended after that many rows."""
        if mark != Mark(mark.cycle) and length <= mark.start:
            raise StateError(
                f"the stream ended after {length} rows, but the loader had read at least "
                f"{mark.start + 1} of them before.\nGive it the same stream, from its start, or "
                "start the epoch afresh with a new loader and set_epoch."
            )

    def fixed(self, shard: Shard) -> dict[str, Any]:
        return {
            **super().fixed(shard),
            "shuffle_window": self.window,
            "tasks": "blocks",
            "shard": [shard.rank, shard.world_size],
        }

    def evidence(self, at: Point, shard: Shard) -> dict[str, Any]:
        evidence = super().evidence(at, shard)
        if self.stream is not None and at.mark is not None:
            evidence["digest"] = self.digests.before(self.mark_at(at), self.at_once)
        return evidence

    def trust(self, at: Point, state: Mapping[str, Any]) -> None:
        super().trust(at, state)
        saved = None if state["source"] is None else state.get("digest")
        self.digests.load(self._cycle_at(at), saved)

    def _cycle_at(self, at: Point) -> int:
        return self.mark_at(at).cycle

    def own_state(self, state: Mapping[str, Any], shard: Shard) -> Mapping[str, Any]:
        saved = plain(state["shard"])
        in_step = (
            self.per_epoch is not None
            and isinstance(saved, list)
            and saved[1:] == [shard.world_size]
            and saved[0] in range(shard.world_size)
            and saved[0] != shard.rank
            and state["origin"] is None
            and plain(state["steps"]) == self.step_sizes(shard)
        )
        if not in_step:
            return state
        # Lightning and accelerate keep only one rank's state. All ranks have taken the same number
        # of steps, so this rank finds its position by making that many again. A stream's digests
        # hold for it too, since every rank reads all the rows of a stream.
        position = plain(state["position"])
        digest = state.get("digest") if isinstance(position, list) and position[:1] == [0] else None
        own = {"position": None, "opening": None, "digest": digest, "skipped": 0}
        return {**state, **own, "shard": [shard.rank, shard.world_size]}

    def read_mark(self, saved: Any) -> AnyMark:
        if not isinstance(saved, (list, tuple)) or len(saved) != len(Mark._fields):
            raise malformed("its position is malformed")
        return Mark(*(count_in("position", part) for part in saved))


def in_cycle(shard: Shard, cycle: int) -> Shard:
    """Ranks trade places at each cycle, so that none is left with the rows that a filter drops."""
    return Shard((shard.rank + cycle) % shard.world_size, shard.world_size, even=False)
