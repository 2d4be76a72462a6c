"""Moving a loader on by some steps, without reading them."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator

from batchkit._core._errors import SourceError, StateError
from batchkit._order._position import LARGEST, Point
from batchkit._routes._route import Route
from batchkit.sources._reader import reader_of

from ._runner import Runner


def calculating(runner: Runner, method: str, instead: str) -> Route:
    """The route, if any step's rows can be calculated on it."""
    route, settings = runner.route, runner.settings
    if route.calculates:
        return route
    if settings.is_stream:
        why, mend = "a stream has no row numbers", "keep its rows in bk.sources.Cached"
    elif not settings.one_to_one:
        why = "after Filter or FlatMap only reading shows where a batch ends"
        mend = "apply those beforehand with bk.sources.Cached"
    elif settings.in_blocks:
        why = "with shuffle_window only reading shows where a batch ends"
        mend = "pass shuffle=True or shuffle=bk.ByFile() in its place"
    else:
        why = "only running the sampler shows its order"
        mend = "choose the rows with shuffle=, bk.ByLength, bk.sources.Subset or bk.sources.Mix"
    raise TypeError(
        f"this loader cannot {method} without reading all steps on the way, since {why}.\n"
        f"{instead} For {method} to work, {mend}."
    )


@contextlib.contextmanager
def in_epoch(runner: Runner, epoch: int) -> Iterator[None]:
    """Inside ``with``, the source has the length that it has in that epoch."""
    if not _may_vary(runner):
        yield
        return
    with runner.engine.paused(), runner.keeping_epoch():
        runner.pipeline.enter_epoch(epoch)
        yield


def _may_vary(runner: Runner) -> bool:
    reader = reader_of(runner.route.source)
    return reader.heeds_epoch and not reader.is_fixed and runner.route.per_epoch is None


def skip(runner: Runner, steps: int) -> None:
    route = calculating(runner, "skip", "Take the batches with next(), and do not use them.")
    tracker = runner.tracker
    if not steps:
        return
    if tracker.consumer is not None and tracker.consumer.reached() is not None:
        raise StateError(
            "the training loop has read ahead, and skip cannot take back the batch that it holds."
            "\nLeave the loop, call loader.load_state_dict(loader.state_dict()), and skip then."
        )
    if tracker.at.finished or tracker.at is tracker.upcoming:
        runner.heed_users_epoch()
    at = tracker.next_step()
    to = (_in_cycles if route.per_epoch else _in_epochs)(runner, route, at, steps)
    if max(to.epoch, to.mark) >= LARGEST:
        raise ValueError(f"{steps} steps lead beyond 2**62 rows, which a state cannot count.")
    tracker.skip(to._replace(skipped=at.skipped) if to.epoch == at.epoch else to)
    runner.drop_spare()
    if _may_vary(runner):
        runner.enter_epoch(to.epoch)  # A state has the source's length in its epoch.


def _in_cycles(runner: Runner, route: Route, at: Point, steps: int) -> Point:
    assert route.per_epoch is not None
    mark, more = runner.tracker.locate(at.epoch, at.step) if at.mark is None else (at.mark, 0)
    epochs, last = divmod(at.step + steps - 1, route.per_epoch)
    mark = route.after(mark, more + steps, runner.shard(), None)
    return Point(at.epoch + epochs, last + 1, mark, last + 1 == route.per_epoch)


def _in_epochs(runner: Runner, route: Route, at: Point, steps: int) -> Point:
    # Rank 0 has a batch in every step, so all ranks count as it does.
    shard = dataclasses.replace(runner.shard(), rank=0, machine=None)
    while True:
        with in_epoch(runner, at.epoch):
            left = route.count(shard, at.mark, at.epoch) or 0
            if steps <= left:
                return route.point_after(at, steps, shard)
        if not (left or at.step):
            raise SourceError(
                f"epoch {at.epoch} has no step to skip.\nCheck that the source has rows, and with "
                "drop_last enough for one batch."
            )
        epochs = 1 if at.step or _may_vary(runner) else (steps - 1) // left
        at, steps = Point(at.epoch + epochs), steps - epochs * left
