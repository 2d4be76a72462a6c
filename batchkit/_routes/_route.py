"""``Route``: one way from a source to its batches.

A route has three parts, which are kept together. Its half in the loader makes tasks and turns their
blocks into steps. Its half in a worker is a subclass of ``Pipeline``, which runs one task. Its part
of a saved state is a mark, which says where to go on and which no other code looks into.

The defaults here suit a route on which only reading shows where a batch ends, and where each rank
therefore has a state of its own. ``BatchRoute`` can calculate all that, and overrides them.
"""

from __future__ import annotations

import contextlib
from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, Protocol, TypeAlias
from weakref import WeakSet

from batchkit._core._errors import BatchkitError, StateError
from batchkit._core._tensors import Array
from batchkit._order._agreement import Agreement, Opening
from batchkit._order._finding import Found
from batchkit._order._once import Once
from batchkit._order._orders import Order
from batchkit._order._position import Point, count_in, plain
from batchkit._order._sampler import SamplerOrder
from batchkit._order._shard import Shard, Split
from batchkit._order._twin import twin_of
from batchkit._pipeline._block import Block
from batchkit._pipeline._pipeline import Pipeline
from batchkit._pipeline._task import SPAN_ROWS, Task
from batchkit._workers._engine import Engine
from batchkit.sources._downloads import Downloads
from batchkit.sources._reader import cached_pieces
from batchkit.sources._source import ByNumber

Steps: TypeAlias = Generator[Block, None, None]
State: TypeAlias = Mapping[str, Any]

REMEMBERED = 1024  # Recent steps, which a replay finds without reading from the start.
_HOPELESS = 1000  # Bad rows in a row, after which no further step is waited for.


class Times(Protocol):
    def add(self, block: Block) -> None: ...

    def add_own(self, seconds: float, *, source: bool = True) -> None: ...


class Reading(NamedTuple):
    """One run along a route, from some point on."""

    engine: Engine
    shard: Shard
    tally: Times
    again: bool  # The rows before the start were delivered, so a sampler must repeat them.
    skips: bool  # Rows are passed over to find the start, whether they were delivered or not.
    goes_on: bool  # False for a replay, which wants one step only.
    downloads: Downloads | None = None


@dataclass(eq=False)
class Route:
    pipeline_type: ClassVar[type[Pipeline]]
    name: ClassVar[str]  # As a state has it.
    shares_state: ClassVar[bool] = False  # Whether all ranks save the same state.

    pipeline: Pipeline
    order: Order
    source: ByNumber | None  # None for a stream.
    dataset: Any
    batch_size: int
    drop_last: bool
    per_epoch: int | None
    window: int | None
    agreement: Agreement | None  # None for a loader that never splits its order between ranks.
    _downloads: WeakSet[Downloads] = field(default_factory=WeakSet, init=False)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_downloads": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _downloads=WeakSet())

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
        return False

    def check(self, shard: Shard) -> None:
        """Raise if these ranks cannot share the rows."""

    def check_order(self, shard: Shard) -> None:
        self.order.check(shard, SPAN_ROWS)

    # The steps.

    def steps(self, reading: Reading, at: Point, skip: int) -> Steps:
        """The steps from ``at`` on, which lies ``skip`` steps after ``at.mark``.

        They go to the end of the epoch, or with ``per_epoch`` on through all epochs.
        """
        with contextlib.closing(self._steps(reading, at)) as steps:
            self.pass_over(steps, skip)
            yield from steps

    def _steps(self, reading: Reading, at: Point) -> Steps:
        raise NotImplementedError

    def is_step(self, block: Block) -> bool:
        """False for a block that only reports bad rows, whose place later rows will take."""
        return len(block.rows) > 0

    def pass_over(self, steps: Iterator[Block], count: int) -> None:
        failed = 0
        while count and (block := next(steps, None)) is not None:
            if self.is_step(block):
                count, failed = count - 1, 0
            elif (failed := failed + len(block.failures)) > self.pipeline.max_errors + _HOPELESS:
                raise block.failures[-1][1]

    def recall(self, reading: Reading, epoch: int, step: int) -> Block | None:
        """A recent step, if it can be made again without running a sampler."""
        return None

    def forget(self) -> None:
        """Steps are counted anew, so those that ``recall`` knows no longer hold."""

    def _run(
        self, reading: Reading, tasks: Iterator[Task | None]
    ) -> Generator[tuple[Task, Block] | None, None, None]:
        """Each task with its block, in order."""
        # The loop may be steering a sampler, and what is read of a generator cannot be put back.
        near = self.once is not None and (self.source is not None or self.once.one_shot)
        done = reading.engine.map(tasks, 2 if near else None)
        return done if reading.downloads is None else reading.downloads.followed(done)

    def _with_downloads(self, reading: Reading) -> Reading:
        if self.source is None or not (reading.goes_on and cached_pieces(self.source)):
            return reading
        self._downloads.add(downloads := Downloads(self.source, far_ahead=self.order.seeks))
        return reading._replace(downloads=downloads)

    def _announced(self, reading: Reading, tasks: Iterator[Task]) -> Iterator[Task]:
        """The same tasks. A source that fetches files is told of their rows well in advance."""
        return tasks if reading.downloads is None else reading.downloads.announced(tasks)

    def stop_downloads(self) -> None:
        for downloads in list(self._downloads):
            downloads.stop()

    # What is known without reading.

    @property
    def calculates(self) -> bool:
        """Whether the rows of any step follow from its number."""
        return False

    def point_after(self, at: Point, steps: int, shard: Shard) -> Point:
        """The point some steps on in the same epoch, if the route ``calculates``."""
        raise NotImplementedError

    def find(self, rows: Array, at: Point, skip: int, shard: Shard) -> Found:
        """These rows in the rest of the epoch from a step that is named as for ``steps``."""
        raise NotImplementedError

    def count(self, shard: Shard, mark: Any = None, epoch: int = 0) -> int | None:
        """The steps from ``mark`` to the end of the source."""
        return None

    def after(self, mark: Any, steps: int, shard: Shard, epoch: int | None) -> int | None:
        """The mark that many steps after another."""
        return None

    def rows_read(self, mark: Any, shard: Shard, length: int) -> int | None:
        """How many of the run's first rows may lie before a mark, if that is no count of rows."""
        return None

    def real_rows(self, at: Point, skip: int, shard: Shard) -> list[int] | None:
        """How many rows each rank has in a recent step, which is named as for ``steps``."""
        return [self.batch_size] * shard.world_size if self.per_epoch else None

    def ends_unevenly(self, at: Point, shard: Shard) -> bool:
        """Whether the ranks' batches are known to differ in size in the last step after ``at``."""
        return False

    def others_may_go_on(self, at: Point, shard: Shard) -> bool:
        """Whether another rank may have a step after ``at``, where this one has none."""
        if shard.even or shard.world_size == 1 or at.finished or self.per_epoch:
            return False
        return self._may_have_more(at, shard)

    def _may_have_more(self, at: Point, shard: Shard) -> bool:
        """No rank knows the others' steps. An older state moves on as it did."""
        return at.epoch > self.former

    def epoch_to_enter(self, epoch: int) -> int | None:
        """What the source is told before a pass. None leaves that to each cycle."""
        return None if self.source is None or self.per_epoch else epoch

    def told_at(self, at: Point) -> int:
        """What the source's ``set_epoch`` was told for the last row before a point."""
        return 0 if self.per_epoch else at.epoch

    def cycle_at(self, at: Point) -> int:
        """The pass over the sampler or stream that a resume from ``at`` runs first."""
        return at.epoch

    # What ranks compare, to see that they split the same order.

    def fixed_opening(self, shard: Shard) -> Opening:
        seed = self.pipeline.seed if self.order._shuffle else None
        return {"seed": seed} | self.order.agreed(shard)

    def opening(self, cycle: int) -> Opening:
        """How a cycle began, as far as it has been read."""
        return _of_sampler(self.order, cycle) if isinstance(self.order, SamplerOrder) else {}

    def twins_opening(self, reading: Reading, cycle: int, *, board: bool) -> Opening:
        """That of a copy. The original may count its passes, and so is opened only once."""
        order = self.order
        if not isinstance(order, SamplerOrder) or order.is_settled:
            return {}
        if (twin := twin_of(order, self.dataset)) is None:
            return {}
        twin.openings.clear()
        with contextlib.suppress(BatchkitError):  # The original will raise it too.
            next(twin.runs(self.length, cycle, 0), None)
        return _of_sampler(twin, cycle)

    # The state.

    def fixed(self, shard: Shard) -> dict[str, Any]:
        """The part of a state that the order of the rows depends on, and so may not change."""
        return {
            "seed": self.pipeline.seed,
            "order": self.order.name,
            "sampler_ranks": self.order.splits_among(shard),
            "shuffle_window": self.window,
            "cycles": self.per_epoch is not None,
            "tasks": self.name,
            "shard": None if self.shares_state else [shard.rank, shard.world_size],
        }

    def can_read(self, state: State) -> bool:
        """Whether a state's position is of this route's kind."""
        return bool(state["tasks"] == self.name)

    def step_sizes(self, shard: Shard) -> list[int | None]:
        """The part of a state that may change. A step's number then stands for other rows."""
        return [self.batch_size, shard.world_size, self.per_epoch]

    def evidence(self, at: Point, shard: Shard) -> dict[str, Any]:
        """The part of a state by which a resume checks that the rows before ``at`` are the same."""
        # Samplers that split the rows open differently on each rank, and all must save one state.
        if at.mark is None or self.order.splits_among(shard):
            return {"opening": None}
        return {"opening": self.order.openings.get(self.cycle_at(at))}

    def trust(self, at: Point, state: State) -> None:
        """Take over the ``evidence`` of a state that is being loaded."""
        if state["opening"] is not None:
            self.order.openings[self.cycle_at(at)] = count_in("opening", state["opening"])

    def steps_to(self, at: Point, origin: Point, width: int) -> int | None:
        """How many steps of ``width`` rows, or batches, lead from one mark to the other."""
        return None

    def own_state(self, state: State, shard: Shard) -> State:
        """The state for this rank. One that another rank saved is converted, if it can be."""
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

    def among(self, states: Sequence[State], shard: Shard) -> State:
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

    def read_mark(self, saved: Any) -> Any:
        raise NotImplementedError

    def write_mark(self, mark: Any) -> Any:
        return plain(mark)

    def split_once(self, state: State, shard: Shard, split: Split) -> State:
        """For ``_migrations.py``: an old state whose loader split an order that was split."""
        return state

    def last_cycle(self, at: Point, size: int, ranks: int, per_epoch: int) -> int | None:
        """For ``_migrations.py``: the cycle up to which an old state's rules hold, if certain."""
        return None


def _of_sampler(order: SamplerOrder, cycle: int) -> Opening:
    name = "batch_sampler" if order.of_batches else "sampler"
    return {name: order.openings[cycle]} if cycle in order.openings else {}
