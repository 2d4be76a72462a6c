"""The route for ``Streams``, and its part of a state.

Only a lane knows where its next batch ends. So a task asks a lane for its next batch, the lane
stays open in one worker (``_worker.py``), and it sends its new mark with each batch. The loader
takes batches from its lanes in turn (``_turns.py``). A state has every lane's mark, so the lanes
can be dealt to another number of ranks.

Lanes that cannot wait for each other, because they are on other ranks or mix corpora, would read
short streams more often than long ones. There the deal moves on by one lane in each cycle, so that
every lane comes to every stream. A state says from which cycle on, since a run may have begun on
one rank.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from batchkit._core._errors import StateError, log
from batchkit._order._agreement import Opening
from batchkit._order._position import Point, count_in, malformed, plain, shown
from batchkit._order._shard import Shard
from batchkit.sources._streams._corpora import Deal
from batchkit.sources._streams._streams import Streams

from .._route import Reading, Route, State, Steps
from ._turns import LanesMark, Turns
from ._worker import LaneMark, LanePipeline

_OWN = ("shard", "position", "origin", "skipped", "finished", "step")  # May differ between ranks.


@dataclass(eq=False)
class LaneRoute(Route):
    pipeline_type = LanePipeline
    name = "lanes"

    def __post_init__(self) -> None:
        self.streams: Streams = self.dataset
        self._loaded = self._warned = self._warned_of_workers = False
        self._moves_from: int | None = None  # As a loaded state has it.
        self.order.name = self.streams._order_name()
        self.order._shuffle = self.streams._shuffle
        if self.streams._shares is not None and self.per_epoch is None:
            raise ValueError(
                "Streams with weights has no end.\nPass batches_per_epoch= to the loader."
            )

    def check(self, shard: Shard) -> None:
        self._lanes_of(shard)

    def _steps(self, reading: Reading, at: Point) -> Steps:
        shard = reading.shard
        self._warn_of_idle_workers(reading.engine.setup.workers, shard)
        turns = Turns(self, reading, self._deal(shard), self._marks_at(at, shard))
        return turns.steps(begun=at.mark is not None)

    def _lanes_of(self, shard: Shard) -> range:
        """A rank's lanes, without those that never get a stream."""
        streams, world = self.streams, shard.world_size
        used = min(streams._lanes, streams._count)
        if world > streams._lanes:
            raise ValueError(
                f"Streams has {streams._lanes} lanes, which cannot be split between {world} ranks."
                f"\nPass lanes={world} or a multiple of it."
            )
        if world > used and self.per_epoch:
            raise ValueError(
                f"Streams has {used} streams, which cannot be split between {world} ranks.\n"
                f"Split the data into at least {world} streams."
            )
        if world > used and not self._warned:
            self._warned = True
            log.warning(
                "Streams has %d stream(s) for %d ranks, so some ranks will stay idle.\n"
                "Split the data into at least as many streams as there are ranks.",
                used,
                world,
            )
        if world > 1:
            streams._check_ranks_agree()
        return range(shard.rank, used, world)

    def _deal(self, shard: Shard) -> Deal:
        fresh = 1 if self._must_move(shard) else None
        moves_from = self._moves_from if self._loaded else fresh
        return Deal(self.pipeline.seed, self.former, moves_from, shard.rank, shard.world_size)

    def fixed_opening(self, shard: Shard) -> Opening:
        return super().fixed_opening(shard) | self._first_rows

    @functools.cached_property
    def _first_rows(self) -> dict[str, Any]:
        """For the ranks to compare, since they deal the streams as if all had the same ones."""
        checks = enumerate(self.streams._first_rows())
        rows = {f"source {corpus}": check for corpus, check in checks if check is not None}
        return {"source": self.order.name, **rows}

    def _must_move(self, shard: Shard) -> bool:
        apart = shard.world_size > 1 or self.streams._shares is not None
        return apart and self.per_epoch is not None and not self.streams._shuffle

    def _warn_of_idle_workers(self, workers: int, shard: Shard) -> None:
        lanes = len(self._lanes_of(shard))
        if workers > lanes > 0 and not self._warned_of_workers:
            self._warned_of_workers = True
            log.warning(
                "%d of the loader's %d workers will stay idle, since a lane is read by one worker "
                "and this rank has %d lane(s) with a stream.\nTo use them all, give Streams at "
                "least %d streams and pass lanes=%d.",
                *(workers - lanes, workers, lanes, *[workers * shard.world_size] * 2),
            )

    def _marks_at(self, at: Point, shard: Shard) -> LanesMark:
        lanes, start = self._lanes_of(shard), self.streams._start(0 if self.per_epoch else at.epoch)
        return at.mark or LanesMark(0, tuple(LaneMark(lane, 0, 0, 0, start) for lane in lanes))

    def evidence(self, at: Point, shard: Shard) -> dict[str, Any]:
        moves_from = self._deal(shard).moves_from
        moves = {} if moves_from is None else {"moves_from": moves_from}
        return {"opening": None, **moves}  # The checksums are in the marks.

    def trust(self, at: Point, state: State) -> None:
        marks = () if at.mark is None else at.mark.lanes
        if not self.per_epoch and any(mark.cycle != at.epoch for mark in marks):
            raise malformed("its position is in another epoch")
        saved = state.get("moves_from")
        self._moves_from = None if saved is None else count_in("moves_from", saved)
        self._loaded = True

    def read_mark(self, saved: Any) -> LanesMark:
        size = 4 + len(self.streams._start(0))
        if not (_has(saved, 2) and _has(saved[1]) and all(_has(mark, size) for mark in saved[1])):
            raise malformed("its position is malformed")
        counts = [[count_in("position", part) for part in mark] for mark in saved[1]]
        marks = tuple(LaneMark._make([*flat[:4], tuple(flat[4:])]) for flat in counts)
        return LanesMark(count_in("position", saved[0]), marks)

    def write_mark(self, mark: Any) -> Any:
        return mark and [mark.turn, [[*lane[:4], *lane.place] for lane in mark.lanes]]

    def own_state(self, state: State, shard: Shard) -> State:
        if (state["tasks"], state["order"]) != (self.name, self.order.name):
            return state  # The check of the fixed part names the difference.
        own = [shard.rank, shard.world_size]
        if plain(state["shard"]) == [0, 1] != own:
            return self.among([state], shard)
        state = super().own_state(state, shard)
        if plain(state["shard"]) != own:
            raise StateError(
                f"the state was saved with shard={shown(state['shard'])}, but this loader has "
                f"shard={own}, and a state knows only its own rank's lanes.\nPass the states of "
                "all ranks, as in load_state_dict([state_0, state_1])."
            )
        self._marks_in(state["position"], shard)
        if _has(state["origin"], 3):
            self._marks_in(state["origin"][2], shard)
        return state

    def among(self, states: Sequence[State], shard: Shard) -> State:
        first, world = states[0], len(states)
        if (first["tasks"], first["order"]) != (self.name, self.order.name):
            return first
        ranks = [plain(state["shard"]) for state in states]
        if any([rank, world] not in ranks for rank in range(world)):
            raise StateError(
                f"the states are those of the shards {shown(ranks)}, so rows would be lost or "
                "repeated.\nPass one state of each rank of the run that saved them."
            )
        # Without batches_per_epoch, the ranks need not be in step.
        for key in (*(key for key in first if key not in _OWN), *["step"] * bool(self.per_epoch)):
            if any(plain(state.get(key)) != plain(first[key]) for state in states):
                raise StateError(
                    f"the states differ in {shown(key)}, so they are not of one checkpoint.\n"
                    "Pass the states that all ranks saved at the same step."
                )
        if world == shard.world_size:
            return states[ranks.index([shard.rank, world])]
        start = Point(count_in("epoch", first["epoch"]))
        step = max(count_in("step", state["step"]) for state in states)
        marks: dict[int, LaneMark] = {}
        for state, (rank, _) in zip(states, ranks):
            then = Shard(count_in("shard", rank), world)
            saved = self._marks_in(state["position"], then)
            if saved is None and (state["step"] or (self.per_epoch and start.epoch)):
                raise StateError(
                    f"rank {rank}'s state was saved before that rank had read as far as its step, "
                    "so only the same world size leads there.\nResume with that, or from states "
                    "that were saved after a batch."
                )
            marks.update((mark.lane, mark) for mark in saved or self._marks_at(start, then).lanes)
        moves_from = first.get("moves_from")
        if moves_from is None and self._must_move(shard):
            moves_from = 1 + max(mark.cycle for mark in marks.values())
        own = LanesMark(0, tuple(marks[lane] for lane in self._lanes_of(shard)))
        return {
            **first,
            "moves_from": moves_from,
            "shard": [shard.rank, shard.world_size],
            "position": self.write_mark(own),
            "origin": None,
            "skipped": max(count_in("skipped", state["skipped"]) for state in states),
            "finished": all(state["finished"] is True for state in states),
            "step": step,
        }

    def _marks_in(self, position: Any, shard: Shard) -> tuple[LaneMark, ...] | None:
        if position is None:
            return None
        marks = self.read_mark(position).lanes
        used = min(self.streams._lanes, self.streams._count)
        if [mark.lane for mark in marks] != list(range(shard.rank, used, shard.world_size)):
            raise malformed("its position is not that of its rank's lanes")
        return marks


def _has(value: Any, length: int | None = None) -> bool:
    return isinstance(value, (list, tuple)) and length in (None, len(value))
