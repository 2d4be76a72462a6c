"""Steps under way, and their last stretch: from columns to a batch, and on to a device."""

from __future__ import annotations

import collections
from collections.abc import Iterable
from time import perf_counter
from typing import Any

from batchkit._core._batch import Origin, Unaligned, with_origin
from batchkit._core._errors import CollateError, name_type
from batchkit._memory._arena import HEAP, Arena
from batchkit._memory._pins import pinned
from batchkit._order._position import Point
from batchkit._pipeline._block import Block
from batchkit._pipeline._pipeline import Pipeline, filled
from batchkit._pipeline._whole_batch import origin_of
from batchkit._random._global import OwnGlobals
from batchkit._random._rng import derive_key
from batchkit._routes._route import Reading, Route, Steps
from batchkit.backends._batcher import Batcher
from batchkit.backends._stage import Stage, unpinned
from batchkit.sources._rows._row_context import RowContext

from ._openings import agreed


class Delivery:
    """The steps of one reading. It may outlive the pass that opened it."""

    def __init__(
        self,
        route: Route,
        reading: Reading,
        at: Point,
        skip: int,
        index_field: str | None,
        generation: object,
    ) -> None:
        self.reading = reading
        self.generation = generation
        self.holder: object = None  # Stands for the pass that last drew from it.
        self._index_field, self._per_epoch = index_field, route.per_epoch
        pipeline = self._pipeline = route.pipeline
        self._adds_more = (
            index_field is not None or pipeline.pad_to or pipeline.collates_with_user_code
        )
        self._steps: Steps = route.steps(reading, at, skip)
        if route.agreement is not None and reading.shard.world_size > 1:
            self._steps = agreed(self._steps, route, reading, route.agreement, at)
        self._early: collections.deque[Block | Exception] = collections.deque()
        self._batcher: Batcher | None = None
        self._stage: Stage | None = None

    def __iter__(self) -> Delivery:
        return self

    def __next__(self) -> Block:
        if not self._early:
            return next(self._steps)
        early = self._early.popleft()
        if isinstance(early, Exception):
            raise early
        return early

    def take(self, batcher: Batcher, step: int) -> Block | None:
        """The next step, which has this number in its epoch, with its batch or its error."""
        if batcher is not self._batcher:
            self._turn_to(batcher)
        block = next(self if self._early else self._steps, None)
        if block is None:
            return None
        if not block.ready and (self._adds_more or block.columns is not None):
            finish(block, self._pipeline, self.reading, self._index_field)
        if (stage := self._stage) is not None:
            _send(block, stage)
            # Without workers nothing is read early, so a loop may count on changing the next batch.
            if stage.depth and self.reading.engine.workers and not block.last:
                # The program may also change before the next epoch.
                left = self._per_epoch - step - 1 if self._per_epoch else stage.depth
                self._send_ahead(stage, min(stage.depth, left))
        return block

    def _send_ahead(self, stage: Stage, depth: int) -> None:
        """The pass does not hear of these steps yet, so no state counts them."""
        early = self._early
        while len(early) < depth:
            try:
                if (block := next(self._steps, None)) is None:
                    return
            except Exception as error:  # It ends the steps.
                early.append(error)
                return
            early.append(block)
            finish(block, self._pipeline, self.reading, self._index_field)
            _send(block, stage)

    def _turn_to(self, batcher: Batcher) -> None:
        """An endless reading outlives its pass, and the next pass may have another backend."""
        before, self._batcher = self._batcher, batcher
        if before is None or (type(before), before.device) != (type(batcher), batcher.device):
            for block in self._early:
                if isinstance(block, Block):
                    block.sent = None
            stage = self._stage = batcher._stage()
            # `batch_transform` may pass its arrays on to a copy that holds no lease.
            is_ours = self._pipeline.batch_transform is None
            self.reading.engine.setup.arena.pinnable = is_ours and stage is not None and stage.pins

    def put_back(self, blocks: Iterable[Block]) -> None:
        self._early.extendleft(reversed(list(blocks)))

    def close(self) -> None:
        self._early.clear()
        self._batcher = self._stage = None
        self._steps.close()


def finish(block: Block, pipeline: Pipeline, reading: Reading, index_field: str | None) -> None:
    """Give a step its numpy batch, with filler and index field, or else its error."""
    block.ready = True
    if block.error is not None or not len(block.rows):
        return
    try:
        if block.columns is not None:
            _collate(block, pipeline, reading)
        if pipeline.pad_to:
            block.rows = filled(block.rows, pipeline.pad_to)
        if pipeline.collates_with_user_code:
            origin = origin_of(block.batch, block.rows, block)
            block.rows, block.aligned = origin.indices, type(origin) is Origin
        if index_field is not None:
            check_aligned(block)
            block.batch = _with_index(block, index_field)
    except Exception as error:
        block.error = error


def check_aligned(block: Block) -> None:
    if not block.aligned:
        raise Unaligned(block.rows, block.real).error()


def _collate(block: Block, pipeline: Pipeline, reading: Reading) -> None:
    arena, began = reading.engine.setup.arena, perf_counter()
    if pipeline.collates_with_user_code:
        key = (pipeline.seed, reading.shard.rank, *block.after)
        columns, user_code, seed = block.columns, pipeline.user_code, derive_key(*key)

        def collate(seed: int, arena: Arena) -> Block:
            block.columns = columns
            with RowContext(key, block.rows[:1].tolist(), [0]):
                pipeline.collate(block, arena, None, user_code.guard)
            return block

        with OwnGlobals(seed):
            user_code.run(collate, seed, arena, seed)
    else:
        pipeline.collate(block, arena)
    reading.tally.add(block)
    reading.tally.add_own(perf_counter() - began, source=False)


def _with_index(block: Block, name: str) -> Any:
    batch, index = block.batch, HEAP.copy(block.rows)
    index[block.real :] = -1
    if not isinstance(batch, dict):
        if isinstance(batch, tuple) and not hasattr(batch, "_fields"):
            return (*batch, index)
        raise CollateError(
            f"index_field needs samples that are mappings or plain tuples, and the batch is a "
            f"{name_type(type(batch))}.\nUse loader.indexed(), which works for any sample."
        )
    if name in batch:
        raise CollateError(
            f"index_field is {name!r}, but the samples have that field.\nChoose another name."
        )
    return {**batch, name: index}


def _send(block: Block, stage: Stage) -> None:
    if block.sent is None and block.error is None and len(block.rows):
        try:  # noqa: SIM105, since `suppress` takes a microsecond.
            block.sent = stage.send(block.batch)
        except Exception:  # It is tried again when the batch is wanted, and fails at that step.
            pass


def delivered(block: Block, batcher: Batcher, epoch: int, step: int) -> Any:
    """A finished step as the batch that the user gets."""
    receive, block.sent = block.sent, None
    if receive is not None:
        tensors = receive()
    else:
        tensors = batcher._wrap(unpinned(block.batch) if pinned else block.batch)
    kind = Origin if block.aligned else Unaligned
    return with_origin(tensors, tuple.__new__(kind, (block.rows, block.real, epoch, step)))
