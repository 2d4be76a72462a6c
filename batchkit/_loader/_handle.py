"""``Handle``: all that an integration may know of a loader, or do to it, beyond its public side."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from batchkit._collate._rules import Rules
from batchkit._core._loop_hooks import loop_hooks
from batchkit._order._position import Point
from batchkit._order._shard import Shard
from batchkit.backends._batcher import Batcher
from batchkit.backends._choice import get_backend, in_context, resolve
from batchkit.sources._source import ByNumber

from ._consumer import Consumer
from ._pass import Pass
from ._runner import Runner
from ._settings import Settings


class Handle:
    """Opens passes, which have ``peek``, ``commit`` and ``rewind``, and answers questions."""

    def __init__(self, loader: Any) -> None:
        self.loader = loader
        self._runner: Runner = loader._runner

    def open(
        self,
        batcher: Batcher | None = None,
        *,
        indexed: bool = False,
        keep: int = 0,
        moves_on: bool = False,
        consumer: Consumer | None = None,
    ) -> Pass:
        """A new pass; see ``Pass`` for the options. By default it has the loader's backend."""
        if (hooks := loop_hooks()) is not None:
            consumer = hooks.before_pass(self) or consumer
        batcher = batcher or self.batcher()
        return Pass(
            self._runner,
            self.loader._identity,
            batcher,
            indexed=indexed,
            keep=keep,
            moves_on=moves_on,
            consumer=consumer,
        )

    def batcher(self, kind: type[Batcher] | None = None) -> Batcher:
        """The loader's backend. One of another ``kind`` is replaced, and its device kept."""
        loader = self.loader
        chosen = loader._backend or in_context.get() or loader._made_in
        if kind is not None and not isinstance(chosen or get_backend(), kind):
            return resolve(kind.name, loader._device)
        return loader._backend or resolve(chosen, loader._device)

    @contextlib.contextmanager
    def fitted(self, fitting: Any) -> Iterator[None]:
        """Inside ``with``, the pipeline has this ``fitting``."""
        runner, pipeline = self._runner, self._runner.pipeline
        if pipeline.fitting is not None:
            yield
            return
        runner.close()  # Workers hold the pipeline as it was.
        pipeline.fitting = fitting
        try:
            yield
        finally:
            runner.close()
            pipeline.fitting = None

    def set_epoch(self, epoch: int) -> None:
        """As ``Loader.set_epoch``, even if a subclass has overridden that."""
        self._runner.tracker.set_epoch(epoch)

    @property
    def settings(self) -> Settings:
        return self._runner.settings

    @property
    def rules(self) -> Rules:
        return self._runner.pipeline.rules

    @property
    def rules_decide(self) -> bool:
        """False if ``collate_fn`` or ``batch_transform`` decides what a batch looks like."""
        pipeline = self._runner.pipeline
        return pipeline.collate_fn is None and pipeline.batch_transform is None

    @property
    def source(self) -> ByNumber | None:
        """The rows by number, or None for a stream."""
        return self._runner.route.source

    @property
    def shard(self) -> Shard:
        return self._runner.shard()

    def real_rows(self, epoch: int, step: int) -> list[int] | None:
        """How many real rows each rank has in the step of a batch that was just delivered.

        Every rank gets the same answer, without a collective. It is None where no rank can know:
        with blocks that do not cycle, and with ``max_errors``, which shortens batches unforeseen.
        """
        runner = self._runner
        mark, skip = runner.tracker.locate(epoch, step)
        return runner.route.real_rows(Point(epoch, step, mark), skip, runner.shard())

    @property
    def shuffles(self) -> bool:
        return bool(self.settings.shuffle_window or self._runner.route.order._shuffle)

    @property
    def at(self) -> Point:
        """After the last batch that was delivered."""
        return self._runner.tracker.at

    @property
    def upcoming(self) -> Point:
        """Where the next pass starts."""
        return self._runner.tracker.upcoming

    @property
    def resuming(self) -> bool:
        """Whether a state was loaded, and its epoch has not been run to its end since."""
        return self._runner.tracker.resuming
