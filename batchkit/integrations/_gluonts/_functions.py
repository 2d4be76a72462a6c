"""gluonts' loader functions, under their own names and with their own arguments."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any, Literal

from batchkit._core._checks import whole_number
from batchkit._loader._loader import Loader
from batchkit.backends._batcher import Batcher

from ._datasets import Recipe, Stage, gluonts, links, take_apart
from ._loader import GluonLoader
from ._stacking import Stacker, as_arrays, by_function, by_stack_fn

StackFn = Callable[[list[Any]], Any]


def TrainDataLoader(
    dataset: Iterable[Any],
    *,
    transform: Any = None,
    batch_size: int,
    stack_fn: StackFn | None = None,
    num_batches_per_epoch: int | None = None,
    shuffle_buffer_length: int | None = None,
    backend: str | Batcher | None = None,
    num_workers: int | Literal["auto"] = 0,
    seed: int = 0,
    **loader_options: Any,
) -> Loader:
    """Batches from ``dataset``, cycled, after ``transform`` in training mode.

    Each pass goes on where the last ended. Without ``num_batches_per_epoch`` it is endless.

    The arguments before ``backend`` are gluonts', and ``stack_fn`` is by default this module's
    ``batchify``. The rest are ``bk.Loader``'s.
    """
    recipe = _recipe(dataset, transform, True, shuffle_buffer_length)
    recipe.cyclic = True
    options = dict(loader_options, backend=backend, num_workers=num_workers, seed=seed)
    return GluonLoader(recipe, _stacker(stack_fn), batch_size, num_batches_per_epoch, options)


def ValidationDataLoader(
    dataset: Iterable[Any],
    *,
    transform: Any = None,
    batch_size: int,
    stack_fn: StackFn | None = None,
    backend: str | Batcher | None = None,
    num_workers: int | Literal["auto"] = 0,
    seed: int = 0,
    **loader_options: Any,
) -> Loader:
    """Batches from one pass over ``dataset``, after ``transform`` in training mode.

    The arguments are as for ``TrainDataLoader``.
    """
    options = dict(loader_options, backend=backend, num_workers=num_workers, seed=seed)
    recipe = _recipe(dataset, transform, True)
    return GluonLoader(recipe, _stacker(stack_fn), batch_size, None, options)


def InferenceDataLoader(
    dataset: Iterable[Any],
    *,
    transform: Any = None,
    batch_size: int,
    stack_fn: StackFn | None = None,
    backend: str | Batcher | None = None,
    num_workers: int | Literal["auto"] = 0,
    seed: int = 0,
    **loader_options: Any,
) -> Loader:
    """Batches from one pass over ``dataset``, after ``transform`` in inference mode.

    The arguments are as for ``TrainDataLoader``.
    """
    options = dict(loader_options, backend=backend, num_workers=num_workers, seed=seed)
    recipe = _recipe(dataset, transform, False)
    return GluonLoader(recipe, _stacker(stack_fn), batch_size, None, options)


def as_stacked_batches(
    dataset: Iterable[Any],
    *,
    batch_size: int,
    output_type: Callable[[Any], Any] | None = None,
    num_batches_per_epoch: int | None = None,
    shuffle_buffer_length: int | None = None,
    field_names: list[str] | None = None,
    backend: str | Batcher | None = None,
    num_workers: int | Literal["auto"] = 0,
    seed: int = 0,
    **loader_options: Any,
) -> Loader:
    """Batches in which every field is one array, passed through ``output_type`` if there is one.

    The transformations that were applied to ``dataset`` run in the workers. The arguments before
    ``backend`` are gluonts', and the rest are ``bk.Loader``'s.
    """
    if not (output_type is None or callable(output_type)):
        raise TypeError(f"output_type must be a function of an array, not {output_type!r}.")
    select = None if field_names is None else gluonts("transform").SelectFields(field_names)
    recipe = _recipe(dataset, select, True, shuffle_buffer_length)
    options = dict(loader_options, backend=backend, num_workers=num_workers, seed=seed)
    stacker = functools.partial(as_arrays, output_type)
    return GluonLoader(recipe, stacker, batch_size, num_batches_per_epoch, options)


def _recipe(dataset: Any, transform: Any, is_train: bool, shuffle: int | None = None) -> Recipe:
    recipe = take_apart(dataset)
    if transform is not None:
        if not isinstance(transform, gluonts("transform").Transformation):
            raise TypeError(
                f"transform must be a gluonts Transformation, not {transform!r:.200}.\n"
                "Wrap a function in gluonts' AdhocTransform, or use bk.Loader."
            )
        recipe.stages += [Stage(link, is_train) for link in links(transform)]
    recipe.shuffle = max(recipe.shuffle, whole_number("shuffle_buffer_length", shuffle or 0))
    return recipe


def _stacker(stack_fn: StackFn | None) -> Stacker:
    return by_stack_fn(stack_fn) or functools.partial(by_function, stack_fn)
