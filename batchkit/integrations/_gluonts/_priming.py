"""Showing a transformation the same part of a dataset in every run, so that its samplers settle."""

from __future__ import annotations

import contextlib
import itertools
import random
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from batchkit._collate._snapshot import snapshot
from batchkit._random._global import OwnGlobals, seed_globals
from batchkit._random._rng import derive_key
from batchkit.sources._recognise import by_number
from batchkit.sources._rows._row_context import RowContext
from batchkit.transforms._chain import Op

_T = TypeVar("_T")
_KEY = ("priming",)
_ROWS = 1024
_REACH = 4096  # How far into a stream they are looked for.


def with_fixed_part(
    prime: Callable[[list[Any]], _T], dataset: Any, earlier: Sequence[Op], *, seen: bool
) -> _T:
    """``prime`` of some samples, after the ``earlier`` ops, which may have ``seen`` them too.

    Bad rows are passed over here: the pass that comes to them reports them.
    """
    with OwnGlobals(derive_key(*_KEY)):
        part = _fixed_part(dataset)
        if seen:  # Only the first op's draws follow those of the reading.
            seed_globals(derive_key(*_KEY))
        rows = range(max(len(part), 1))
        with RowContext(_KEY, rows, rows) as context:
            return prime(context.transform(part, list(range(len(part))), earlier, guard=True)[0])


def _fixed_part(dataset: Any) -> list[Any]:
    # Drawn, because rows at even distances would fall in step with data that has a pattern.
    draw, source = random.Random(0), by_number(dataset)
    if source is not None:
        rows = sorted(draw.sample(range(len(source)), min(len(source), _ROWS)))
        with RowContext(_KEY, rows, range(len(rows))) as context:
            return context.read(source)[0]
    samples: list[Any] = []
    with RowContext(_KEY, [0], [0]), contextlib.suppress(Exception):
        for count, sample in enumerate(itertools.islice(dataset, _REACH)):
            place = count if count < _ROWS else draw.randrange(count + 1)
            if place < _ROWS:
                samples[place : place + 1] = [snapshot(sample)]
    return samples
