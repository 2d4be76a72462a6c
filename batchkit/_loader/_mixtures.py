"""What a loader and the mixtures in its source must know of each other's positions."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from batchkit._order._by_file import ByFile
from batchkit._order._file_shuffle import file_orders
from batchkit._order._position import Point, count_in
from batchkit._workers._threads import Threads
from batchkit.sources._mix._mixes import Mixes
from batchkit.sources._mix._mixture import Span, mixture_of
from batchkit.sources._mix._run import LONGEST_RUN
from batchkit.sources._reader import reader_of

from ._migrations import began_earlier

if TYPE_CHECKING:
    from batchkit._routes._route import Route

    from ._settings import Settings
    from ._tracker import Tracker


def mixes_of(settings: Settings, route: Route) -> Mixes:
    choice, by_file = settings.shuffle, None
    if isinstance(choice, ByFile) and not settings.has_sampler:
        by_file = functools.partial(file_orders, choice.at_once, choice.lanes)
    on_threads = isinstance(settings.pool, Threads)
    mixes = Mixes(route.source, settings.seed, by_file, on_threads=on_threads)
    if problem := untimely_change(settings, mixes):
        raise ValueError(problem)
    return mixes


def untimely_change(settings: Settings, mixes: Mixes) -> str | None:
    if not (found := mixes.change_within_epoch(permuted=_permutes(settings))):
        return None
    row, length = found
    return (
        f"the Mix changes at row {row}, within an epoch whose rows the loader permutes, so it "
        f"would change at no one step.\nChange it between epochs, as with "
        f"then({row + -row % length}, ...). A new run can change at any row if the Mix shuffles, "
        "and the loader has shuffle=False or ByFile."
    )


def _permutes(settings: Settings) -> bool:
    return settings.shuffle is True or settings.has_sampler


def _permutes_at(settings: Settings, route: Route, row: int) -> bool:
    """``ByFile`` permutes an epoch too, if the Mix has its sources' rows in turn there."""
    mix = mixture_of(route.source) if isinstance(settings.shuffle, ByFile) else None
    return _permutes(settings) or bool(mix and mix.run.is_in_turn(row // route.length))


def span(
    settings: Settings, route: Route, tracker: Tracker, epoch: int | None, step: int | None
) -> Span | None:
    """With batches_per_epoch, the places of an epoch, of one step of it, or of the latest."""
    assert route.per_epoch is not None
    if epoch is None:
        latest = tracker.latest or tracker.at
        epoch, step = latest.epoch, max(latest.step - 1, 0)
    first, count = (0, route.per_epoch) if step is None else (step, 1)
    if settings.has_sampler or tracker.is_out_of_reach(epoch, first):
        return None
    (mark, skip), shard = tracker.locate(epoch, first), settings.resolved_shard()
    start, stop = (route.after(mark, steps, shard, None) for steps in (skip, skip + count))
    if start is None or stop is None:
        return None
    return Span(start, stop, route.length, not _permutes_at(settings, route, start))


def rows_reached(settings: Settings, route: Route, at: Point) -> int:
    """How many of the run's first rows may have had a say in the steps before a point."""
    row = _rows_read(settings, route, at, route.length)
    is_permuted = row < LONGEST_RUN and _permutes_at(settings, route, row)
    return row + -row % max(route.length, 1) if is_permuted else row


def _rows_read(settings: Settings, route: Route, at: Point, length: int) -> int:
    mark, cycles = at.mark, route.per_epoch is not None
    if (read := route.rows_read(mark, settings.resolved_shard(), length)) is not None:
        return read
    if not cycles:
        return at.epoch * length + min(mark or 0, length)
    if (at.epoch or at.step) and (mark is None or settings.has_sampler):
        return LONGEST_RUN
    if reader_of(route.source).heeds_epoch:
        # An older state's cycles are told the loader's epoch, by which no change can be timed.
        return max(mark or 0, min(route.former + 1, LONGEST_RUN // length) * length)
    return mark or 0


def advice_on(settings: Settings, route: Route, state: Mapping[str, Any], key: str) -> str:
    """An edited Mix may differ from a state in its number of rows already, or in its pieces."""
    mix, mark = mixture_of(route.source), state["position"]
    if mix is None or not route.can_read(state):
        return ""
    by_file = isinstance(settings.shuffle, ByFile) and str(state["order"]).startswith("ByFile")
    if not {"rows": not mix.recipe.goes_on, "order": by_file}.get(key):
        return ""
    if mark is not None:  # It may lie beyond the rows that this route has.
        mark = route.read_mark(mark) if settings.in_blocks else count_in("position", mark)
    at = Point(count_in("epoch", state["epoch"]), count_in("step", state["step"]), mark)
    return advice(
        settings, route, at, count_in("rows", state["rows"] or 0), former=began_earlier(state)
    )


def advice(settings: Settings, route: Route, at: Point, length: int, *, former: bool) -> str:
    """For a state that does not fit the loader's Mix, which may just have been edited.

    ``length`` and ``former`` are those of the Mix that the state was saved with.
    """
    mix = mixture_of(route.source)
    if mix is None or not length or (row := _rows_read(settings, route, at, length)) >= LONGEST_RUN:
        return ""
    in_turn = not mix.recipe.shuffle if former else mix.recipe.shuffle is False
    in_turn &= all(phase.start >= row for phase in mix.recipe.phases[1:])
    if _permutes(settings) or (in_turn and isinstance(settings.shuffle, ByFile)):
        row += -row % length
    weights = [int(w) if w.is_integer() else w for w in mix.recipe.phases[-1].weights]
    is_list = mix.names == list(range(len(weights)))
    text = repr(weights if is_list else dict(zip(mix.names, weights)))
    return (
        f"The run has reached row {row} of its Mix. To change the weights, the sources or their "
        "rows, make the Mix as it was up to there, and then add the change:\n"
        f"    mix = mix.then({row}, {text if len(text) < 2000 else 'weights'})\n"
        "then also takes add= and exclude=. "
    )
