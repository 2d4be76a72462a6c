"""Refusing windows that would be evaluated on what was trained on, or under other codes.

Windows leave a `Use`, which lives as long as they do. Their `Series` keeps the latest of each kind
too, since training is often over, and its windows gone, when evaluation begins. Uses are compared
by ids, times and values, so it does not matter whether the data was made into one `Series` or two.
"""

from __future__ import annotations

import dataclasses
import gc
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from batchkit._core._errors import SourceError
from batchkit._core._tensors import Array
from batchkit._memory._arena import SCRATCH

from ._fields import Field
from ._ids import name_series
from ._layout import Layout
from ._packed import Packed
from ._splits import Splits

_SERIES_AT_ONCE, _GLANCE, _STEPS_AT_ONCE = 4096, 16, 1 << 20


@dataclasses.dataclass(eq=False)
class History:
    """What has been made from a ``Series`` and from its selections."""

    categories: Mapping[Any, list[Any]]
    chose_codes: bool = False  # Whether the user gave those.
    has_trained: bool = False
    latest: dict[bool, Use] = dataclasses.field(default_factory=dict)

    def __reduce__(self) -> tuple[Any, ...]:
        return History, (dict(self.categories), self.chose_codes, self.has_trained)


@dataclasses.dataclass(eq=False)
class Use:
    """Windows train on, or evaluate, the steps of each series from ``firsts`` up to ``stops``."""

    packed: Packed
    trains: bool
    firsts: Array
    stops: Array
    need: int  # The steps that a series needs for one window.
    history: weakref.ref[History]


_uses: weakref.WeakValueDictionary[int, Use] = weakref.WeakValueDictionary()
_trained: weakref.WeakValueDictionary[int, History] = weakref.WeakValueDictionary()


def claim(history: History, packed: Packed, layout: Layout, splits: Splits) -> Use | None:
    """Note what new windows cover, or raise. They must keep the result and ``history``."""
    _check_codes(history, packed, layout.mode)
    use = _use_of(history, packed, layout, splits)
    if layout.mode == "train":
        history.has_trained, _trained[id(history)] = True, history
    return use


def _check_codes(history: History, packed: Packed, mode: str) -> None:
    """Raise if a model would get other codes for its labels than it was trained on."""
    if mode == "train" or history.has_trained or history.chose_codes:
        return
    if mode == "predict" and packed.numbered:
        raise SourceError(
            f"the codes of column {packed.numbered[0]!r} depend on the labels in this frame, "
            "so they may not be those of training.\nPass the categories of the training series "
            "to Series.from_dataframe, as in categories=train.categories. If the model was "
            "trained on this very frame, pass the categories of these series."
        )
    _refuse(lambda: _other_codes(packed))


def _other_codes(packed: Packed) -> str | None:
    for name, labels in packed.categories.items():
        ours = {label: code for code, label in enumerate(labels)}
        trained = [
            history.categories.get(name, ()) for ref in _trained.valuerefs() if (history := ref())
        ]
        clashes = [
            next(
                (pair for pair in enumerate(theirs) if ours.get(pair[1], pair[0]) != pair[0]), None
            )
            for theirs in trained
            if not ours.keys().isdisjoint(theirs)
        ]
        # Training that agrees may be the one that these windows belong to.
        if all(clashes) and (clash := next(iter(clashes), None)):
            code, label = clash
            return (
                f"{label!r:.80} in column {name!r} has the code {ours[label]}, but training "
                f"windows have {code} for it.\nPass the categories of the training series to "
                "Series.from_dataframe, as in categories=train.categories. For another model, pass "
                "the categories of these series."
            )
    return None


def _refuse(find: Callable[[], str | None]) -> None:
    """Only text leaves ``find``, because a traceback would keep the other windows alive."""
    if find():
        gc.collect()  # They may be garbage, which must not decide the matter.
        if problem := find():
            raise SourceError(problem)


def _use_of(history: History, packed: Packed, layout: Layout, splits: Splits) -> Use | None:
    trains = layout.mode == "train"
    firsts, lasts = splits.bounds()
    firsts = np.maximum(firsts + (-layout.past if trains else layout.lead_time), 0)
    stops = np.minimum(lasts + layout.reach, packed.lengths) * (splits.counts > 0)
    use = Use(packed, trains, firsts, stops, layout.min_past + layout.reach, weakref.ref(history))
    if trains and layout.names_holdout:
        _replace_earlier_training(use)
        return None
    if not (firsts < stops).any():
        return None
    _refuse(lambda: _leak(use))
    _uses[id(use)] = history.latest[trains] = use
    return use


def _others(trains: bool) -> list[Use]:
    return [use for ref in _uses.valuerefs() if (use := ref()) and use.trains == trains]


def _replace_earlier_training(use: Use) -> None:
    """So that a notebook can follow the error's advice without a restart."""
    for other in _others(trains=True):
        history = other.history()
        if history and history.latest.get(True) is other and _overlap(use, other):
            del history.latest[True]


def _leak(use: Use) -> str | None:
    for other in _others(not use.trains):
        training, evaluation = (use, other) if use.trains else (other, use)
        if found := _overlap(training, evaluation):
            item, step, holdout = found
            packed = training.packed
            time = packed.freq.period(packed.starts[item] + step * packed.freq.multiple)
            advice = f"Give the training windows holdout={holdout}"
            if (packed.lengths - holdout < training.need).all():
                advice = "Evaluate fewer steps, as with windows=1, and give training their holdout"
            return (
                f"{name_series(packed.ids[item])} is evaluated from {time} on, but training "
                f"windows that name no holdout cover those steps too.\n{advice}, or "
                "holdout=0 to train on everything all the same."
            )
    return None


def _overlap(one: Use, other: Use) -> tuple[int, int, int] | None:
    """A series of ``one``, its step at which ``other`` begins, and the holdout that parts them."""
    a, b = one.packed, other.packed
    if (a.freq, a.target_shape) != (b.freq, b.target_shape):
        return None
    ours, theirs = _namesakes(a, b)
    shifts, off = np.divmod(b.starts[theirs] - a.starts[ours], a.freq.multiple)
    firsts = np.maximum(one.firsts[ours], other.firsts[theirs] + shifts)
    meet = (off == 0) & (firsts < np.minimum(one.stops[ours], other.stops[theirs] + shifts))
    if not meet.any():
        return None
    ours, theirs, shifts, firsts = ours[meet], theirs[meet], shifts[meet], firsts[meet]
    at = 0 if a is b else _first_equal(a, b, ours, theirs, shifts)
    if at is None:
        return None
    return int(ours[at]), int(firsts[at]), int((a.lengths[ours] - firsts).max())


def _namesakes(a: Packed, b: Packed) -> tuple[Array, Array]:
    if a is b:
        return np.arange(len(a.ids)), np.arange(len(a.ids))
    places = {str(item_id): item for item, item_id in enumerate(a.ids)}
    ours = np.fromiter((places.get(str(item_id), -1) for item_id in b.ids), np.int64, len(b.ids))
    return ours[ours >= 0], np.flatnonzero(ours >= 0)


def _first_equal(a: Packed, b: Packed, ours: Array, theirs: Array, shifts: Array) -> int | None:
    """The first pair with the same targets at all the times that both have."""
    firsts, stops = np.maximum(shifts, 0), np.minimum(a.lengths[ours], b.lengths[theirs] + shifts)
    tracks = a.track("target"), b.track("target")

    def agree(pairs: Array, points: Array, steps: int) -> Array:
        a.check(ours[pairs])
        b.check(theirs[pairs])
        left = Field([tracks[0]], a.dtype, 0, steps).gather(ours[pairs], points, SCRATCH)
        right = Field([tracks[1]], b.dtype, 0, steps)
        with np.errstate(over="ignore"):
            values = right.gather(theirs[pairs], points - shifts[pairs], SCRATCH)
            same = (left.astype(np.float32) == values.astype(np.float32)).all(axis=2)
        beyond = points[:, None] + np.arange(steps) >= stops[pairs, None]
        return np.asarray((same | beyond).all(axis=1))

    for pairs in np.split(np.arange(len(ours)), range(_SERIES_AT_ONCE, len(ours), _SERIES_AT_ONCE)):
        last_steps = np.maximum(stops[pairs] - _GLANCE, firsts[pairs])
        for pair in pairs[agree(pairs, last_steps, _GLANCE)]:
            steps = int(min(stops[pair] - firsts[pair], _STEPS_AT_ONCE))
            points = np.arange(firsts[pair], stops[pair], steps)
            if all(agree(np.array([pair]), point, steps)[0] for point in points[:, None]):
                return int(pair)
    return None
