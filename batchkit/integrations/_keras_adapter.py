"""The data adapter through which Keras reads a loader.

A ``PyDataset`` would be the public way, but Keras reads that by shuffled batch number, cannot be
told that a stream has ended, and guesses padded widths from two batches.
"""

from __future__ import annotations

import functools
import importlib
import inspect
import weakref
from collections.abc import Iterator
from typing import Any

from batchkit._core._errors import BackendError, StateError, name_field, require
from batchkit._core._tensors import Array, in_field
from batchkit._core._versions import check_version
from batchkit._loader._handle import Handle
from batchkit._loader._pass import Pass
from batchkit.backends._batcher import narrowed

from ._keras_feed import Feed, called_by, callers, check_ranks, ranks_must_agree
from ._layout import Column, each
from ._loaders import length_of
from ._passes import is_loaded, look_ahead, open_pass
from ._tensorflow_data import dataset_of, tensor_specs

_ADAPTER_HOOKS = ("_get_iterator", "_standardize_batch", "get_tf_dataset", "on_epoch_end")
_RUN_ARGUMENTS = {"y", "sample_weight", "class_weight", "steps_per_execution"}
_RUN_STATE = {"on_epoch_begin", "_num_batches", "_current_iterator", "_steps_seen"}


def _internals(keras: Any) -> tuple[Any, Any]:
    """Keras' adapter for a ``PyDataset``, and the class that runs the epochs of one call."""
    if keras.__version__.startswith("2."):
        raise BackendError(
            f"keras.as_dataset needs Keras 3, and this is {keras.__version__}.\n"
            "With Keras 2, use bk.integrations.tensorflow.as_dataset."
        )
    check_version("keras")
    try:
        adapters = importlib.import_module("keras.src.trainers.data_adapters")
        base = adapters.py_dataset_adapter.PyDatasetAdapter
        run = importlib.import_module("keras.src.trainers.epoch_iterator").EpochIterator
        any_adapter = object.__new__(base)
        fits = (
            adapters.get_data_adapter(any_adapter) is any_adapter
            and all(hasattr(base, hook) for hook in _ADAPTER_HOOKS)
            and "on_epoch_end" in run.reset.__code__.co_names
            and "num_batches" in run.__init__.__code__.co_names
            and set(run._enumerate_iterator.__code__.co_names) >= _RUN_STATE
            and inspect.signature(run).parameters.keys() >= _RUN_ARGUMENTS
        )
    except (ImportError, AttributeError, ValueError):
        fits = False
    if not fits:
        raise BackendError(
            f"Keras {keras.__version__} lacks the hooks that keras.as_dataset relies on.\n"
            "Install Keras 3.16, or use bk.integrations.tensorflow.as_dataset."
        )
    return base, run


def _check_call(handle: Handle, columns: tuple[Any, ...], arguments: dict[str, Any]) -> None:
    for name in ("y", "sample_weight"):
        if arguments[name] is not None:
            raise ValueError(f"{name} must come from the loader.\nName its field in as_dataset.")
    one_target = len(columns) == 2 and isinstance(columns[1], Column)
    if arguments["class_weight"] is not None and not one_target:
        raise ValueError("class_weight needs one field as y, and no sample_weight, in as_dataset.")
    if called_by("predict"):
        _check_row_order(handle)


def _check_row_order(handle: Handle) -> None:
    if handle.shuffles:
        fault, mend = "shuffles", "Pass a loader, and a sampler, that do not shuffle."
    elif is_loaded(handle) or (handle.settings.batches_per_epoch and handle.upcoming.epoch):
        fault, mend = "goes on from an earlier pass", "Pass a new loader."
    else:
        return
    raise ValueError(
        f"predict gives no row numbers, so predictions from a loader that {fault} could not be "
        f"matched to their rows.\n{mend}"
    )


def _for_backend(column: Column, backend: str) -> Any:
    """The function that takes this column from a batch, in a form that the backend holds."""
    if backend != "tensorflow" and column.dtype.kind == "O":
        raise BackendError(
            f"{name_field(column.place.path)} holds strings, which Keras cannot take on {backend}."
            "\nName the model's inputs with x=, or leave the field out with bk.Drop()."
        )
    wide = column.dtype.kind in "iu" and column.dtype.itemsize == 8
    if backend != "jax" or not wide or require("jax", "Keras").config.jax_enable_x64:
        return column.take

    def take(batch: Any) -> Array:
        # JAX would wrap the values around without a word.
        mend = "To keep 64 bits: jax.config.update('jax_enable_x64', True)."
        try:
            return narrowed(column.take(batch), f"{column.dtype.kind}4", "jax", mend)
        except BackendError as error:
            raise in_field(error, column.place.path) from None

    return take


class _Run:
    """One call of ``fit``, ``evaluate`` or ``predict``."""

    def __init__(self, class_weight: Any, steps_per_execution: int, epochs: Any = None) -> None:
        self.epochs = (lambda: None) if epochs is None else weakref.ref(epochs)
        self.class_weight = class_weight
        # The most that Keras reads to build a model; a tf.distribute strategy prefetches the rest.
        self.look_ahead = 2 * steps_per_execution + 6
        self.batches: Pass | None = None
        self.feed = Feed()
        self.has_begun = False


@functools.cache
def adapter_class() -> Any:
    keras = require("keras", "keras.as_dataset")
    base, epochs = _internals(keras)

    def calling(method: str | None = None) -> dict[str, Any] | None:
        """The locals of the epoch iterator that calls: Keras tells an adapter nothing itself."""
        for frame in callers():
            if isinstance(frame.f_locals.get("self"), epochs):
                return dict(frame.f_locals) if method in (None, frame.f_code.co_name) else None
            # On JAX, Keras builds the model with a batch that it takes past the epoch iterator.
            if method is None and isinstance(frame.f_locals.get("iterator"), epochs):
                return {"self": frame.f_locals["iterator"]}
        return None

    class LoaderDataset(base):  # type: ignore[misc, valid-type]
        def __init__(self, handle: Handle, columns: tuple[Any, ...]) -> None:
            super().__init__(keras.utils.PyDataset())
            self._handle = handle
            self._columns = columns
            self._takers = each(lambda it: _for_backend(it, keras.backend.backend()), columns)
            self._runs: weakref.WeakKeyDictionary[Any, _Run] = weakref.WeakKeyDictionary()

        def __iter__(self) -> Iterator[Any]:
            return self._elements(_Run(None, 0))

        def __len__(self) -> int:
            return len(self._handle.loader)

        def __bool__(self) -> bool:
            return True  # Keras asks this of validation data, whose length may be unknown.

        @property
        def num_batches(self) -> int | None:
            arguments = calling("__init__")
            if arguments is not None:
                _check_call(self._handle, self._columns, arguments)
                caller, steps = arguments["self"], arguments["steps_per_execution"]
                self._runs[caller] = _Run(arguments["class_weight"], steps, caller)
            return length_of(self._handle.loader)

        def on_epoch_begin(self) -> None:
            caller = calling("_enumerate_iterator")
            if caller is None:
                return
            epoch = caller["self"]
            if epoch.steps_per_epoch and epoch._current_iterator is not None and epoch._steps_seen:
                return  # The last epoch's pass goes on.
            # Keras would cut every pass to the length of the first.
            _, epoch._num_batches = look_ahead(self._handle, Feed())
            if epoch._num_batches == 0:
                raise StateError(
                    "the loader has no batch left for this epoch, and Keras cannot run an empty "
                    "one.\nAfter load_state_dict, leave out set_epoch: a finished epoch is then "
                    "followed by the next."
                )

        def on_epoch_end(self) -> None:
            run = self._run()
            batches, run.batches = run.batches, None
            # Keras reads a batch to build the model, and then resets before the first epoch.
            if batches is not None and not run.has_begun and calling("reset") is not None:
                batches.rewind()
            run.has_begun = True
            run.feed.end_of_epoch()

        def get_tf_dataset(self) -> Any:
            tf, run = require("tensorflow", "Keras"), self._run()
            spec = tensor_specs(self._columns)
            if run.class_weight is not None:
                spec = (*spec, tf.TensorSpec([None], keras.config.floatx()))
            return dataset_of(self._handle, functools.partial(self._elements, run), spec)

        def _get_iterator(self) -> Iterator[Any]:
            return self._elements(self._run())

        def _run(self) -> _Run:
            caller = calling()
            run = None if caller is None else self._runs.get(caller["self"])
            return run or _Run(None, 0)

        def _elements(self, run: _Run) -> Iterator[Any]:
            handle, feed = self._handle, Feed(run.epochs(), run.look_ahead)
            batches = open_pass(handle, 0 if run.has_begun else run.look_ahead, feed)
            run.batches, run.feed = batches, feed
            shard = handle.shard
            agree_on = ranks_must_agree(keras) if shard.world_size > 1 and shard.even else None
            weigher = base(keras.utils.PyDataset(), class_weight=run.class_weight)
            for batch in batches:
                if agree_on is not None:
                    check_ranks(handle, feed.steps[-1], agree_on)
                if feed.steps[-1].real:
                    yield weigher._standardize_batch(_element(self._takers, batch))

    return LoaderDataset


def _element(takers: Any, batch: Any) -> Any:
    return each(lambda take: take(batch), takers)
