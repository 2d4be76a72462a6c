"""Steps under way, and their last stretch: from columns to a batch, and on to a device."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Iterable
from time import perf_counter
from typing import Any

from batchkit._core._batch import Origin, Unaligned, with_origin
from batchkit._core._errors import CollateError, name_type
from batchkit._memory._arena import HEAP, Arena
from batchkit._order._position import Point
from batchkit._pipeline._block import Block
from batchkit._pipeline._pipeline import Pipeline, filled
from batchkit._pipeline._whole_batch import origin_of
from batchkit._random._global import OwnGlobals
from batchkit._random._rng import derive_key
from batchkit._routes._route import Reading, Route, Steps
from batchkit.backends._batcher import Batcher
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
        self.reading, self._pipeline = reading, route.pipeline
        self.generation = generation
        self.holder: object = None  # Stands for the pass that last drew from it.
        self._index_field = index_field
        pipeline = route.pipeline
        self._adds_more = (
            index_field is not None or pipeline.pad_to or pipeline.collates_with_user_code
        )
        self._steps: Steps = route.steps(reading, at, skip)
        if route.agreement is not None and reading.shard.world_size > 1:
            self._steps = agreed(self._steps, route, reading, route.agreement, at)
        self._early: collections.deque[Block | Exception] = collections.deque()

    def __iter__(self) -> Delivery:
        return self

    def __next__(self) -> Block:
        if not self._early:
            return next(self._steps)
        early = self._early.popleft()
        if isinstance(early, Exception):
            raise early
        return early

    def take(self, batcher: Batcher) -> Block | None:
        """The next step, with its batch or its error.

        A batcher that copies in the background is also given the batch after this one. The pass
        does not hear of that batch yet, so no state counts it.
        """
        block = next(self if self._early else self._steps, None)
        if block is None:
            return None
        if not block.ready and (self._adds_more or block.columns is not None):
            finish(block, self._pipeline, self.reading, self._index_field)
        if batcher._sends_ahead:
            _send(block, batcher)
            try:
                if not self._early and (ahead := next(self._steps, None)) is not None:
                    self._early.append(ahead)
                    finish(ahead, self._pipeline, self.reading, self._index_field)
                    _send(ahead, batcher)
            except Exception as error:
                self._early.append(error)
        return block

    def put_back(self, blocks: Iterable[Block]) -> None:
        self._early.extendleft(reversed(list(blocks)))

    def close(self) -> None:
        self._early.clear()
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


def _send(block: Block, batcher: Batcher) -> None:
    if block.sent is None and block.error is None and len(block.rows):
        # If this fails, the copy is tried again at its own step, and fails there.
        with contextlib.suppress(Exception):
            block.sent = (type(batcher), batcher.device), batcher._send(block.batch)


def delivered(block: Block, batcher: Batcher, epoch: int, step: int) -> Any:
    """A finished step as the batch that the user gets."""
    sent, block.sent = block.sent, None
    # An endless reading outlives its pass, and the next pass may have another backend.
    if sent is not None and sent[0] == (type(batcher), batcher.device):
        tensors = sent[1]()
    else:
        tensors = batcher._wrap(block.batch)
    kind = Origin if block.aligned else Unaligned
    return with_origin(tensors, tuple.__new__(kind, (block.rows, block.real, epoch, step)))
