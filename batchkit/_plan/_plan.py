"""``Plan``: which rows form which task, and what a saved state must say about that."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from batchkit._core._errors import StateError
from batchkit._order._agreement import Agreement
from batchkit._order._once import Once
from batchkit._order._orders import Order
from batchkit._order._position import AnyMark, Point, count_in, malformed, plain, rows_before
from batchkit._order._shard import Shard
from batchkit._order._shares import Share, count_steps, cut
from batchkit._order._task import BATCH, SHARD_BATCH, Task
from batchkit.sources._source import ByNumber

from ._told import is_told_cycles, with_cycles

REMEMBERED = 1024  # Recent steps, which a replay finds without reading from the start.


@dataclass(eq=False)
class Plan:
    """Rows by number with one-to-one transforms: each step is one task."""

    makes_batches: ClassVar[bool] = True

    order: Order
    source: ByNumber | None  # None for a stream.
    seed: int
    batch_size: int
    drop_last: bool
    per_epoch: int | None
    agreement: Agreement | None  # None for a loader that never splits its order between ranks.
    _sampled: dict[tuple[int, int, Shard], Task] = field(default_factory=dict, init=False)

    @property
    def length(self) -> int:
        """The rows that the source has at present."""
        assert self.source is not None
        return len(self.source)

    @property
    def former(self) -> int:
        """The last cycle that follows the rules of states of versions 1 and 2, or -1."""
        return self.order.former

    @property
    def once(self) -> Once | None:
        """The guard of the user's iterable that rows come from, if there is one."""
        return self.order.once

    @property
    def seeks(self) -> bool:
        """Whether a later step is best reached by opening the order anew, not by reading on."""
        return self.once is None or not self.once.one_shot

    def count(self, shard: Shard, mark: AnyMark | None = None, epoch: int = 0) -> int | None:
        """The steps from ``mark`` to the end of the source, if that can be known."""
        count = self.order.left(self.length, epoch, rows_before(mark))
        if count is None:
            return None
        return count_steps(count, self.batch_size, shard, self.drop_last)

    def after(
        self, mark: AnyMark | None, steps: int, shard: Shard, epoch: int | None
    ) -> int | None:
        """The mark that many steps after another; None if only reading would find it."""
        return self.order.after(
            rows_before(mark), steps * self.batch_size * shard.world_size, epoch
        )

    def tasks(self, at: Point, skip: int, shard: Shard, *, again: bool) -> Iterator[Task]:
        """The tasks from step ``at`` on, which lies ``skip`` steps after ``at.mark``.

        They go to the end of the epoch, or with ``per_epoch`` on through all epochs. ``again``
        says that what comes before has been delivered, and a sampler must give it once more.
        """
        order, per_epoch, length = self.order, self.per_epoch, self.length
        kind = SHARD_BATCH if shard.even and shard.world_size > 1 else BATCH
        # A step that ends after this position leaves too few rows for another.
        latest = float("inf")
        if order.seeks and per_epoch is None:
            latest = order.rows(length) - (
                self.batch_size * shard.world_size if self.drop_last else 1
            )
        epoch = cycle = at.epoch
        by_cycle = is_told_cycles(self)
        for step, share in enumerate(self._shares(at, skip, shard, again), at.step):
            if per_epoch is not None:
                # Places keep rising from cycle to cycle, so the draws need no cycle in their key.
                epoch, step, cycle = at.epoch + step // per_epoch, step % per_epoch, 0
            task = tuple.__new__(Task, (kind, epoch, cycle, *share, share[3] > latest, None))
            if by_cycle:
                task = with_cycles(self, task, length)
            if not order.seeks:
                self._sampled[epoch, step, shard] = task
                if len(self._sampled) > REMEMBERED:
                    del self._sampled[next(iter(self._sampled))]
            yield task

    def _shares(self, at: Point, skip: int, shard: Shard, again: bool) -> Iterator[Share]:
        order, length, start = self.order, self.length, rows_before(at.mark)
        epoch = None if self.per_epoch else at.epoch
        # The step before may have lent rows, so only dealing it shows where this one starts.
        dealt = min(skip, 1) if order.borrows(epoch, shard) else 0
        later = self.after(start, skip - dealt, shard, epoch)
        if later is not None:
            start, skip = later, dealt
        shares = order.deal(
            length, epoch, start, self.batch_size, shard, drop_last=self.drop_last, again=again
        )
        return itertools.islice(shares, skip, None) if skip else shares

    def real_rows(self, at: Point, skip: int, shard: Shard) -> list[int] | None:
        """How many rows each rank is dealt in a recent step, which is named as for ``tasks``.

        None if the step is not known, or if this rank cannot know the others'.
        """
        order, size, world = self.order, self.batch_size, shard.world_size
        epoch = None if self.per_epoch else at.epoch
        if epoch is None and not order.of_batches:
            return [size] * world
        if not self.makes_batches:
            return None
        if order.seeks and not order.of_batches:
            left = order.rows(self.length) - rows_before(at.mark)
            whole, short = cut(left, size, world, borrows=order.borrows(epoch, shard))
            if skip >= whole + len(short):
                return None
            count = size * world if skip < whole else short[skip - whole]
        else:
            task = self.recall(at.epoch, at.step, shard)
            if order.seeks:
                task = next(self.tasks(at, skip, shard, again=True), None)
            if task is None:
                return None
            if order.of_batches and world > 1:
                return order.dealt.get((epoch, task.start, world))
            count = task.end - task.start
        return [len(range(rank, count, world)) for rank in range(world)]

    def ends_unevenly(self, at: Point, shard: Shard) -> bool:
        """Whether the ranks' batches are known to differ in size in the last step after ``at``."""
        order, world = self.order, shard.world_size
        if not self.makes_batches or order.of_batches or self.per_epoch or self.drop_last:
            return False
        left = order.left(self.length, at.epoch, rows_before(at.mark)) or 0
        short = cut(left, self.batch_size, world, borrows=order.borrows(at.epoch, shard))[1]
        return any(rows > world and rows % world for rows in short)

    def recall(self, epoch: int, step: int, shard: Shard) -> Task | None:
        """A recent step's task, so that a sampler need not be run to find it."""
        return self._sampled.get((epoch, step, shard))

    def forget(self) -> None:
        """Steps are counted anew, so those that ``recall`` knows no longer hold."""
        self._sampled.clear()

    def fixed(self, shard: Shard) -> dict[str, Any]:
        """The part of a state that the order of the rows depends on, and so may not change."""
        return {
            "seed": self.seed,
            "order": self.order.name,
            "sampler_ranks": self.order.splits_among(shard),
            "shuffle_window": None,
            "cycles": self.per_epoch is not None,
            "tasks": "batches",
            "shard": None,
        }

    def step_sizes(self, shard: Shard) -> list[int | None]:
        """The part of a state that may change. A step's number then stands for other rows."""
        return [self.batch_size, shard.world_size, self.per_epoch]

    def evidence(self, at: Point, shard: Shard) -> dict[str, Any]:
        """The part of a state by which a resume checks that the rows before ``at`` are the same."""
        # Samplers that split the rows open differently on each rank, and all must save one state.
        if at.mark is None or self.order.splits_among(shard):
            return {"opening": None}
        return {"opening": self.order.openings.get(self._cycle_at(at))}

    def trust(self, at: Point, state: Mapping[str, Any]) -> None:
        """Take over the ``evidence`` of a state that is being loaded."""
        if state["opening"] is not None:
            self.order.openings[self._cycle_at(at)] = count_in("opening", state["opening"])

    def _cycle_at(self, at: Point) -> int:
        """The pass over the sampler or stream that a resume from ``at`` runs first."""
        return at.epoch if self.per_epoch is None else 0

    def own_state(self, state: Mapping[str, Any], shard: Shard) -> Mapping[str, Any]:
        """The state for this rank. One that another rank saved is converted, if it can be."""
        return state

    def among(self, states: Sequence[Mapping[str, Any]], shard: Shard) -> Mapping[str, Any]:
        """The state to load, of those that all ranks saved."""
        for state in states:
            if plain(state["shard"]) == [shard.rank, shard.world_size]:
                return state
        first = states[0]
        if first["shard"] is None and any(state != first for state in states):
            raise StateError(
                "the states differ, though ranks that share rows by number all save the same one "
                "at the same step.\nPass the states of one checkpoint, or this rank's own alone."
            )
        return first

    def read_mark(self, saved: Any) -> AnyMark:
        mark = count_in("position", saved)
        bounded = self.order.seeks and not self.order.of_batches and self.per_epoch is None
        if bounded and mark > self.order.rows(self.length):
            raise malformed("its position is beyond the last row")
        return mark
