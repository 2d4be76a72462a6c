"""The ``Loader`` that stands in for gluonts' loaders."""

from __future__ import annotations

import contextlib
import inspect
import itertools
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from batchkit._core._batch import with_origin
from batchkit._core._checks import whole_number
from batchkit._core._errors import user_failure
from batchkit._loader._handle import Handle
from batchkit._loader._loader import Loader
from batchkit._loader._pass import Pass
from batchkit._random._global import OwnGlobals
from batchkit._random._rng import derive_key
from batchkit.backends._batcher import Batcher
from batchkit.backends._functions import convert
from batchkit.sources._recognise import by_number
from batchkit.transforms._chain import Chain

from ._datasets import Recipe, Stage, gluonts, is_one_shot
from ._stacking import Stacker, beside_periods, calls_user_code
from ._transform import Transform

_ENDLESS = 1 << 60
# The least rows in a cycle. Workers rest between cycles, and a shuffle window ends with one.
_CYCLE_ROWS = 4096
_ENTRIES = "__batchkit_entries__"
_DECIDED = {
    "batch_sampler": "batch_size",
    "batch_size": "batch_size",
    "batch_transform": "stack_fn",
    "batches_per_epoch": "num_batches_per_epoch",
    "collate_fn": "stack_fn",
    "dataset": "dataset",
    "fields": "stack_fn",
    "shuffle_window": "shuffle_buffer_length",
    "transform": "transformation",
}


def check_options(options: Mapping[str, Any]) -> None:
    known = inspect.signature(Loader).parameters
    for name in options:
        if name in _DECIDED:
            raise TypeError(f"{name} cannot be passed here: gluonts' {_DECIDED[name]} decides it.")
        if name not in known:
            allowed = ", ".join(option for option in known if option not in _DECIDED)
            raise TypeError(f"{name} is not an option of the loader.\nThose are: {allowed}.")


class _Entries:
    """Takes a batch's entries past the loader's collation, which is not gluonts'."""

    def __init__(self, entries: list[Any]) -> None:
        self.entries = entries


def _hold(entries: list[Any]) -> dict[str, _Entries]:
    return {_ENTRIES: _Entries(entries)}


class GluonLoader(Loader):
    """A loader over a gluonts pipeline, whose passes begin and end where gluonts' do."""

    batch_sampler = None  # Lightning reads it from any validation loader that has a sampler.

    def __init__(
        self,
        recipe: Recipe,
        stacker: Stacker,
        batch_size: int,
        limit: int | None,
        options: Mapping[str, Any],
    ) -> None:
        check_options(options)
        if limit is not None:
            limit = whole_number("num_batches_per_epoch", limit, 1)
        seed = whole_number("seed", options.get("seed", 0))
        one_shot = is_one_shot(recipe.rows)
        cyclic = recipe.cyclic and not one_shot
        rows = _rows(recipe.rows, cyclic, seed)
        # Ranks that cycle can split the rows and still agree on their number of steps.
        defaults: dict[str, Any] = {"shard": "auto" if cyclic else False}
        if cyclic and not (options.get("shuffle") or options.get("sampler") is not None):
            defaults["sampler"] = _repeated(rows)
        super().__init__(
            rows,
            batch_size,
            transform=_steps(recipe.stages),
            collate_fn=_hold,
            shuffle_window=recipe.shuffle or None,
            batches_per_epoch=(limit or _ENDLESS) if cyclic else None,
            **{**defaults, **{name: value for name, value in options.items() if value is not None}},
        )
        self._stacker = stacker
        self._stack_seed = seed
        self._converts = options.get("backend") is not None
        self._cyclic = cyclic
        self._limit = None if cyclic else limit
        # Such a loader has one pass, and each iter() takes it further.
        self._goes_on = one_shot or (cyclic and limit is None)
        self._only_pass: Pass | None = None

    def __iter__(self) -> Iterator[Any]:
        return map(operator.itemgetter(1), self.indexed())

    def indexed(self) -> Iterator[tuple[NDArray[np.int64], Any]]:
        batches = self._only_pass or Handle(self).open()
        self._only_pass = batches if self._goes_on else None
        return _Stacked(self, batches)

    def peek(self) -> Any:
        held = super().peek() if self._only_pass is None else self._only_pass.peek_at_copy()
        return self._finish(held, Handle(self).batcher())

    def __len__(self) -> int:
        if self._goes_on or not self._cyclic:
            raise TypeError("this loader has no fixed number of batches.\nCount them in a pass.")
        return super().__len__()

    def set_epoch(self, epoch: int) -> None:
        if not self._goes_on:
            super().set_epoch(epoch)

    def load_state_dict(self, state: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> None:
        super().load_state_dict(state)
        self._only_pass = None

    def replay(self, epoch: int, step: int) -> Any:
        if self._goes_on and epoch:
            raise ValueError(f"this loader has one endless epoch, 0, and no epoch {epoch}.")
        return self._finish(super().replay(epoch, step), Handle(self).batcher())

    def _finish(self, held: Any, batcher: Batcher) -> Any:
        seeded: Any = contextlib.nullcontext()
        if calls_user_code(self._stacker):
            seeded = OwnGlobals(derive_key(self._stack_seed, held.epoch, held.step, "stack"))
        with seeded:
            batch = self._stacker(held[_ENTRIES].entries, held.indices, batcher)
        if self._converts:
            batch = beside_periods(lambda part: convert(part, batcher), batch)
        index_field = {name: held[name] for name in held if name != _ENTRIES}
        return with_origin({**batch, **index_field} if index_field else batch, held._origin)


class _Stacked:
    """Like the loader's own pass, and unlike ``islice``, it tries a step again after an error."""

    def __init__(self, loader: GluonLoader, batches: Pass) -> None:
        self._loader, self._batches, self._batcher = loader, batches, Handle(loader).batcher()
        self._count = 0

    def __iter__(self) -> _Stacked:
        return self

    def __next__(self) -> tuple[NDArray[np.int64], Any]:
        loader = self._loader
        if loader._limit is not None and self._count >= loader._limit:
            raise StopIteration
        held = self._batches.peek()
        batch = loader._finish(held, self._batcher)
        # A resumed epoch has used up some of its limit.
        self._count = self._count + 1 if loader._goes_on else held.step + 1
        self._batches.commit(last=self._count == loader._limit and not loader._goes_on)
        return held.indices, batch


def _rows(dataset: Any, cyclic: bool, seed: int) -> Any:
    """The dataset as a list if it is held in memory anyway, so that workers read it by number."""
    in_memory = type(dataset) is gluonts("itertools").Cached or (
        cyclic
        and type(dataset) is gluonts("dataset.pandas").PandasDataset
        and len(dataset) <= _CYCLE_ROWS
    )
    if not in_memory:
        return dataset
    rows: list[Any] = []
    with OwnGlobals(derive_key(seed, "cached")):
        try:
            for entry in dataset:  # list() would ask for len(), which may run a pipeline.
                rows.append(entry)
        except Exception as error:
            raise user_failure(f"reading row {len(rows)} failed", error, len(rows)) from error
    return rows


def _repeated(dataset: Any) -> list[int] | None:
    source = by_number(dataset)
    if source is None or hasattr(source, "set_epoch") or not 0 < len(source) < _CYCLE_ROWS:
        return None
    return list(range(len(source))) * -(-_CYCLE_ROWS // len(source))


def _steps(stages: list[Stage]) -> Chain:
    # With a Transform, if only an empty one, entries are copies and are stacked in this process.
    chain = gluonts("transform").Chain
    groups = itertools.groupby(stages, operator.attrgetter("is_train"))
    steps = [Transform(chain([link for link, _ in group]), is_train) for is_train, group in groups]
    return Chain(tuple(steps or [Transform(chain([]))]))
