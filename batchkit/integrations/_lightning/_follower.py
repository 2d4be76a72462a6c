"""A callback that joins the trainer, and keeps filler and unequal batches out of its results."""

from __future__ import annotations

import collections
import contextlib
import copy
import functools
import sys
from collections.abc import Callable
from typing import Any

from batchkit._core._errors import BackendError
from batchkit._loader._consumer import Consumer, Step
from batchkit._loader._handle import Handle
from batchkit._order._position import Point
from batchkit.integrations._gathering import gather_rows

from ._callers import private
from ._epochs import count_as_running


class Feed(Consumer):
    """One loader's batches that Lightning has taken, but whose steps have not begun."""

    takes_filler = False

    def __init__(self, keeps_rows: bool) -> None:
        self.keeps_rows = keeps_rows  # A collate_fn or batch_transform may drop rows, or add some.
        self.waiting: collections.deque[Step] = collections.deque()
        self.has_ended = False

    def took(self, step: Step) -> None:
        if self.has_ended:  # The pass of an endless gluonts loader goes on in other loops.
            self.waiting.clear()
            return
        if len(self.waiting) > 1:
            raise BackendError(
                "Lightning took three batches, and no step was seen to begin.\nDo not replace "
                "trainer.callbacks while it runs: a loader follows it through a callback."
            )
        self.waiting.append(step)

    def reached(self) -> Point | None:
        return self.waiting[0].before if self.waiting else None


class _Follower:
    """It comes last, because Lightning and its users find other callbacks by their place."""

    def __init__(self, lightning: Any) -> None:
        self._lightning = lightning
        # By whether they are for training, and then by the loader's id.
        self._feeds: dict[bool, dict[int, Feed]] = {False: {}, True: {}}
        self._combined: dict[bool, Any] = {}
        self._step_is_filler = False
        self._after_step = contextlib.ExitStack()
        self._after_run = contextlib.ExitStack()

    def __reduce__(self) -> tuple[Any, ...]:
        return self._lightning.Callback, ()

    def feed(self, handle: Handle, loop: Any, fetcher: Any) -> Feed | None:
        trainer, combined = loop.trainer, private(fetcher, "combined_loader")
        trains = loop in (trainer.fit_loop, private(trainer.fit_loop, "epoch_loop"))
        self._combined[trains] = combined
        if _in_turn(combined) and id(handle.loader) not in map(_key, combined.flattened):
            return None  # Inside a wrapper, it cannot be told whose turn it is.
        strategy = trainer.strategy
        if trainer.world_size > 1 and _may_differ(handle) and "all_gather" not in vars(strategy):
            strategy.all_gather = functools.partial(_all_gather, strategy.all_gather)
            self._after_run.callback(delattr, strategy, "all_gather")
        return self._feeds[trains].setdefault(id(handle.loader), Feed(handle.rules_decide))

    def _begin(self, trains: bool, turn: int) -> int | None:
        """The real rows of the step that begins, if they are known: from one loader, or none."""
        feeds = {key: feed for key, feed in self._feeds[trains].items() if feed.waiting}
        if not feeds:
            return None
        combined = self._combined[trains]
        if _in_turn(combined):  # Lightning may have read ahead into the next loader.
            feeds = {key: feeds[key] for key in feeds if key == _key(combined.flattened[turn])}
        elif len(combined.flattened) > 1:
            reals = [feed.waiting.popleft().real for feed in feeds.values()]
            knows_all = all(_key(one) in self._feeds[trains] for one in combined.flattened)
            return 0 if knows_all and not any(reals) else None
        for feed in feeds.values():
            real = feed.waiting.popleft().real
            return real if feed.keeps_rows or not real else None
        return None

    def _begin_logging(self, trainer: Any, module: Any, rows: int | None) -> None:
        self._step_is_filler = rows == 0
        if rows is None:
            return
        results = private(trainer, "_results")
        private(results, "batch_size")
        results.batch_size = rows  # Lightning would guess it from the first tensor.
        if self._step_is_filler:
            # The step must run, since the other ranks wait for this one in its collectives.
            self._after_step.callback(_undoing(lambda: [*module.modules(), *results.values()]))

    def on_train_batch_start(self, trainer: Any, module: Any, *_: Any) -> None:
        # After a resume from an epoch's last step, Lightning does not count the next as begun.
        counts = private(trainer.fit_loop, "epoch_progress.current")
        if counts.started <= counts.processed:
            count_as_running(trainer.fit_loop, trainer.current_epoch)
        self._begin_logging(trainer, module, self._begin(True, 0))

    def on_before_backward(self, trainer: Any, module: Any, loss: Any) -> None:
        if self._step_is_filler and loss.requires_grad:
            loss.register_hook(sys.modules["torch"].zeros_like)

    def on_validation_batch_start(
        self, trainer: Any, module: Any, batch: Any, step: int, turn: int = 0
    ) -> None:
        self._begin_logging(trainer, module, self._begin(False, turn))

    on_test_batch_start = on_validation_batch_start

    def on_predict_batch_start(
        self, trainer: Any, module: Any, batch: Any, step: int, turn: int = 0
    ) -> None:
        self._after_step.close()
        if self._begin(False, turn) != 0:
            return
        for kept in private(trainer.predict_loop, "_predictions"):
            self._after_step.callback(kept.__delitem__, slice(len(kept), None))
        # Writers miss this step, and come back behind this callback, which acts first.
        callbacks, kind = trainer.callbacks, self._lightning.callbacks.BasePredictionWriter
        self._after_step.callback(
            callbacks.extend, [it for it in callbacks if isinstance(it, kind)]
        )
        callbacks[:] = [it for it in callbacks if not isinstance(it, kind)]

    def on_predict_epoch_end(self, *_: Any) -> None:
        self._after_step.close()

    def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
        self._after_step.close()
        for metric in private(trainer, "_results").values() if trainer.world_size > 1 else ():
            if metric.is_tensor and metric.meta.is_mean_reduction:
                # Lightning averages the ranks' counts of rows, and would round an integer down.
                metric.cumulated_batch_size = private(metric, "cumulated_batch_size").float()

    on_validation_batch_end = on_test_batch_end = on_train_batch_end

    def on_validation_end(self, *_: Any) -> None:
        for feed in self._feeds[False].values():
            feed.waiting.clear()

    def teardown(self, trainer: Any, *_: Any, **__: Any) -> None:
        self._after_step.close()
        self._after_run.close()
        for feed in (*self._feeds[False].values(), *self._feeds[True].values()):
            feed.has_ended = True
        trainer.callbacks = [it for it in trainer.callbacks if it is not self]

    on_exception = teardown


def follower_of(trainer: Any) -> _Follower:
    for callback in trainer.callbacks:
        if isinstance(callback, _Follower):
            return callback
    package = type(trainer.fit_loop).__module__.partition(".loops.")[0]
    follower: _Follower = _follower_class(package)(sys.modules[package])
    trainer.callbacks = [*trainer.callbacks, follower]
    return follower


@functools.cache
def _follower_class(package: str) -> type:
    return type("FollowsLoaders", (_Follower, sys.modules[package].Callback), {})


def _in_turn(combined: Any) -> bool:
    return len(combined.flattened) > 1 and private(combined, "_mode") == "sequential"


def _key(dataloader: Any) -> int:
    """The id of a loader, or of the one behind ``as_dataloader``."""
    return id(getattr(dataloader, "_loader", dataloader))


def _undoing(candidates: Callable[[], list[Any]]) -> Callable[[], None]:
    """A function that puts the torchmetrics among the candidates back as they are now."""
    kind = sys.modules["torchmetrics"].Metric

    def metrics() -> list[Any]:
        return [it for it in candidates() if isinstance(it, kind)]

    def saved(value: Any) -> Any:
        return copy.copy(value) if isinstance(value, list) else value.clone()

    before = {
        id(it): {name: saved(value) for name, value in it.metric_state.items()} for it in metrics()
    }

    def undo() -> None:
        for metric in metrics():
            if id(metric) not in before:
                kind.reset(metric)  # Lightning's own reset would take it out of the collectives.
            for name, value in before.get(id(metric), {}).items():
                setattr(metric, name, value)

    return undo


def _may_differ(handle: Handle) -> bool:
    """Whether the ranks' batches may differ in size."""
    settings = handle.settings
    full = settings.drop_last or settings.batches_per_epoch
    return not full or bool(settings.max_errors) or settings.batch_sampler is not None


def _all_gather(gather: Callable[..., Any], tensor: Any, *args: Any, **kwargs: Any) -> Any:
    """Rows that cannot be stacked by rank come as those of a single rank."""
    rows = gather_rows(tensor, lambda part: gather(part, *args, **kwargs))
    return gather(tensor, *args, **kwargs) if rows is None else rows[None]
