"""A gluonts transformation as a step of a loader."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from batchkit._collate._snapshot import snapshot
from batchkit._core._errors import name_type
from batchkit.transforms._chain import BlockOp, Op, RowsAtHand

from ._datasets import can_be_previewed, gluonts, links
from ._priming import with_fixed_part

_ROW = "__batchkit_row__"
# In gluonts a running mean settles over many cycles. Weighted so, no one span can move it.
_SETTLED = 1 << 20


class _Row(int):
    """Tells a row's mark from whatever a transformation has computed from it."""


class Transform(BlockOp):
    """Run the gluonts transformation ``t`` in a loader, or in ``bk.sources.Cached``.

    Each span of rows goes through a fresh copy of ``t`` as one iterator, with ``np.random`` seeded
    for it, so the results do not depend on the worker processes. Samplers that keep a running mean
    are primed when the loader is made.

    A span has 32 rows in a loader, 256 in ``Cached``, and one in a ``Cached`` with a path. A
    transformation with a ``__call__`` of its own sees one extra key in each entry, which tells the
    row of what it yields. Join gluonts' transformations inside, as in ``Transform(a + b)``.

    Samplers are primed with 1,024 rows. Those come from all over rows by number, and from the first
    4,096 rows of an iterable that has a length. In any other stream, each span primes its own.
    """

    _has_seen_dataset = False

    def __init__(self, t: Any, is_train: bool = True) -> None:
        transform = gluonts("transform")
        if not isinstance(t, transform.Transformation):
            raise TypeError(
                f"Transform takes a gluonts Transformation, not {t!r:.200}.\n"
                "A function of one sample needs no wrapper: join it on with +."
            )
        parts: dict[int, Any] = {}
        try:
            self._template = copy.deepcopy(t, parts)
        except Exception as error:
            raise TypeError(
                f"the {name_type(type(t))} cannot be copied ({error}), and each span of rows "
                "needs its own copy.\nOpen files and locks on first use, or define __deepcopy__."
            ) from error
        self._is_train = is_train
        self._unprimed = []
        self._by_chance = any(
            isinstance(part, transform.InstanceSampler)
            and type(part) is not gluonts("transform.sampler").PredictionSplitSampler
            for part in parts.values()
        )
        for part in parts.values():
            if isinstance(part, transform.FlatMapTransformation):
                # Drawing nothing for a while is no fault. The loader watches for a real drought.
                part.max_idle_transforms = 0
            elif _may_learn(part):
                self._unprimed.append(part)

    def __repr__(self) -> str:
        names = [type(link).__name__ for link in links(self._template)]
        return f"Transform({' + '.join(names if len(names) < 4 else [names[0], '...', names[-1]])})"

    def _bind(self, dataset: Any, earlier: Sequence[Op], later: Sequence[Op]) -> tuple[Op, Any]:
        if not (self._unprimed and can_be_previewed(dataset)):
            return self, dataset
        seen = any(isinstance(op, Transform) and op._has_seen_dataset for op in earlier)
        primed = with_fixed_part(self._primed, dataset, earlier, seen=seen)
        primed._has_seen_dataset = True
        return primed, dataset

    def _primed(self, samples: list[Any]) -> Transform:
        primed = Transform(self._template, self._is_train)
        samplers, primed._unprimed = primed._unprimed, []
        # The trial shares the samplers and nothing else, so only they remember it.
        trial = copy.deepcopy(primed._template, {id(sampler): sampler for sampler in samplers})
        for sample in samples:
            with contextlib.suppress(Exception):
                for _ in trial(iter([snapshot(sample)]), self._is_train):
                    pass
        for sampler in samplers:
            if isinstance(sampler, gluonts("transform").ExpectedNumInstanceSampler):
                sampler.n *= _SETTLED
                sampler.total_length *= _SETTLED
        return primed

    def _apply_block(self, samples: list[tuple[int, Any]], rows: RowsAtHand) -> Iterator[Any]:
        # Where the data could not be seen beforehand, the span has to stand for it.
        ready = self._primed([sample for _, sample in samples]) if self._unprimed else self

        def entries() -> Iterator[Any]:
            for rows.at, sample in samples:
                yield snapshot(sample)

        stream: Iterable[Any] = entries()
        for link in copy.deepcopy(links(ready._template)):
            if _goes_row_by_row(link):
                stream = link(stream, self._is_train)
            else:
                stream = _unmarked(link(_marked(stream, rows), self._is_train), rows)
        # The windows of a series are views that overlap, and a later step may write to one.
        return map(snapshot, stream)


def _may_learn(part: Any) -> bool:
    sampler = gluonts("transform.sampler")
    return isinstance(part, sampler.InstanceSampler) and type(part) not in (
        sampler.BucketInstanceSampler,
        sampler.NumInstanceSampler,
        sampler.PredictionSplitSampler,
        sampler.UniformSplitSampler,
    )


def _goes_row_by_row(link: Any) -> bool:
    """Whether each result comes from the entry read last. Any other link may read ahead."""
    transform = gluonts("transform")
    return type(link).__call__ in (
        transform.MapTransformation.__call__,
        transform.FlatMapTransformation.__call__,
        transform.Identity.__call__,
    )


def _marked(stream: Iterable[Any], rows: RowsAtHand) -> Iterator[Any]:
    for entry in stream:
        at = rows.at
        yield {**entry, _ROW: _Row(at)} if isinstance(entry, dict) else entry
        rows.at = at  # The links before this one may have more to give for that row.


def _unmarked(stream: Iterable[Any], rows: RowsAtHand) -> Iterator[Any]:
    for entry in stream:
        if isinstance(entry, dict) and _ROW in entry:
            entry = entry.copy()
            mark = entry.pop(_ROW)
            if type(mark) is _Row:
                rows.at = int(mark)
        yield entry
