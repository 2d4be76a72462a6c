"""Training a gluonts estimator on batchkit."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeVar

from batchkit._core._errors import name_type
from batchkit._loader._loader import Loader

from ._datasets import Stage, gluonts, take_apart
from ._loader import GluonLoader, check_options
from ._stacking import by_function

_E = TypeVar("_E")
# The second is DeepNPTS's, which does not validate.
_TRAINING = ("create_training_data_loader", "training_data_loader")
_VALIDATION = "create_validation_data_loader"
# Validation reads every row once, in turn, whatever training does.
_TRAINING_ONLY = ("shuffle", "sampler", "drop_last", "pad_last", "shard")

_opened: ContextVar[list[_WatchedLoader] | None] = ContextVar(
    "batchkit_gluonts_loaders", default=None
)


def use_batchkit(estimator: _E, **loader_options: Any) -> _E:
    """Make ``estimator`` train and validate on batchkit's loader, and return it.

    It keeps its own transformations, samplers and stacking, and its predictors are plain gluonts.
    ``loader_options`` are ``bk.Loader``'s, such as ``num_workers`` and ``seed``. The workers end
    when training does.

    ``shuffle``, ``sampler``, ``drop_last``, ``pad_last`` and ``shard`` apply to training alone, and
    the options of a second call replace those of the first. The estimator's own loaders must come
    from ``as_stacked_batches``, ``TrainDataLoader`` or ``ValidationDataLoader``. Each member of an
    ensemble gets the next seed, so that they train on different windows.
    """
    gluonts("transform")
    check_options(loader_options)
    if members := getattr(estimator, "estimators", None):
        # With one seed, an ensemble's members would all train on the same windows.
        for seed, member in enumerate(members, loader_options.get("seed", 0)):
            use_batchkit(member, **{**loader_options, "seed": seed})
        return estimator
    training = [name for name in _TRAINING if hasattr(estimator, name)]
    if isinstance(estimator, type) or not training or not hasattr(estimator, "train_model"):
        raise TypeError(
            f"use_batchkit takes an estimator that has {_TRAINING[0]}, as the neural ones of "
            f"gluonts.torch and gluonts.mx do. A {name_type(type(estimator))} makes no training "
            "loader that could be replaced.\nPass an instance of such an estimator, or use this "
            "one without use_batchkit."
        )

    def own(name: str) -> Any:
        method = getattr(estimator, name)
        return method.own if isinstance(method, (_Creating, _Closing)) else method

    shared = {name: value for name, value in loader_options.items() if name not in _TRAINING_ONLY}
    for name, options in {training[0]: loader_options, _VALIDATION: shared}.items():
        if hasattr(estimator, name):
            vars(estimator)[name] = _Creating(own(name), options)
    vars(estimator)["train_model"] = _Closing(own("train_model"))
    return estimator


@dataclass
class _Creating:
    """Lets the estimator build its loader, which is lazy, and builds ours from the parts."""

    own: Any
    options: dict[str, Any]

    def __call__(self, *args: Any, **kwargs: Any) -> Loader:
        theirs = self.own(*args, **kwargs)
        if isinstance(theirs, Loader):
            raise TypeError(
                "the estimator already makes a batchkit loader.\n"
                "Pass the options there, and leave use_batchkit out."
            )
        sliced = type(theirs) is gluonts("itertools").IterableSlice
        recipe = take_apart(theirs.iterable if sliced else theirs)
        stages, grouping = recipe.stages, gluonts("dataset.loader").Batch
        cut = next((at for at, stage in enumerate(stages) if type(stage[0]) is grouping), None)
        if cut is None:
            raise TypeError(
                f"the estimator's loader is a {name_type(type(theirs))}, which none of gluonts' "
                "loader functions made.\nBuild it with batchkit.integrations.gluonts."
                "as_stacked_batches or bk.Loader, and leave use_batchkit out."
            )
        recipe.stages = stages[:cut]
        stacker = functools.partial(by_function, functools.partial(_through, stages[cut + 1 :]))
        size, limit = stages[cut].transformation.batch_size, theirs.length if sliced else None
        loader = _WatchedLoader(recipe, stacker, size, limit, self.options)
        if (opened := _opened.get()) is not None:
            opened.append(loader)
        return loader


def _through(stages: list[Stage], entries: list[Any]) -> Any:
    batches: Any = iter([entries])
    for transformation, is_train in stages:
        batches = transformation(batches, is_train)
    [batch] = batches
    return batch


class _WatchedLoader(GluonLoader):
    failure: Exception | None = None

    def __iter__(self) -> Iterator[Any]:
        try:
            yield from super().__iter__()
        except Exception as error:
            self.failure = error
            raise


@dataclass
class _Closing:
    """Ends the workers with the training: a predictor may hold its trainer, and so the loaders."""

    own: Any

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        opened: list[_WatchedLoader] = []
        token = _opened.set(opened)
        try:
            result = self.own(*args, **kwargs)
            # Once it has a checkpoint, gluonts.torch catches any error and returns that model.
            for loader in opened:
                if loader.failure is not None:
                    raise loader.failure
            return result
        finally:
            _opened.reset(token)
            for loader in opened:
                loader.close()
