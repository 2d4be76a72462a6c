"""A loader as a ``tf.data.Dataset``."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from batchkit._core._errors import StateError, require
from batchkit._loader._consumer import Consumer
from batchkit._loader._loader import Loader
from batchkit._loader._pass import Pass

from ._layout import columns_of, full_rows, places, taken
from ._loaders import handle_of, length_of
from ._passes import example, is_loaded, open_pass, steps_in
from ._tensorflow_data import dataset_of, tensor_specs
from ._tensorflow_reader import Readers

__all__ = ["as_dataset"]


def as_dataset(loader: Loader, *, indices: bool = False) -> Any:
    """A ``tf.data.Dataset`` of the loader's batches. Each iteration is one pass over the loader.

    With ``indices=True`` an element is ``(indices, batch)``, as in ``loader.indexed()``. The first
    batch is read now, for the element spec, and is kept for the first iteration.

    So a generator loses no row, but it can feed only this one dataset. Mappings and dataclasses
    become dicts, and so does a namedtuple from which a field is dropped.

    - The spec leaves padded and ragged axes unknown, and all that ``Keep`` or a function gives. The
      axis of rows is known only with ``pad_last``, or with ``drop_last`` and no ``max_errors``. A
      later batch that does not fit the spec is an error.
    - Strings become ``tf.string``. An empty list tells neither its dtype nor its inner axes, so if
      the first batch may hold only those, give arrays such as ``np.zeros((0, 4), "float32")``.
    - Keras' ``fit`` and ``evaluate`` would count the filler of ``pad_last``. So they are refused
      it, unless the loader has an ``index_field``, by which you can give it a sample weight of 0.
    - The cardinality is ``len(loader)``. It is unknown if the loader has no length, has
      ``max_errors``, or has just loaded a state. A pass of another length is an error, so make a
      dataset for each epoch if their lengths differ.
    - ``loader.state_dict()`` is exact behind ``filter`` and ``skip`` too, if nothing reads ahead.
    - TensorFlow's own sharding is also switched off for a sampler that splits the rows itself,
      beside ``shard=False``.
    """
    tf = require("tensorflow", "tensorflow.as_dataset")
    handle = handle_of(loader, "as_dataset")
    first = example(handle, Consumer())
    columns = columns_of(places(handle, first, full_rows(handle)), first)
    spec = tensor_specs(columns)
    if indices:
        spec = tf.TensorSpec([full_rows(handle)], tf.int64), spec
    # A step whose rows are all skipped gives no batch, and a resumed pass is short.
    uncertain = handle.settings.max_errors or is_loaded(handle)
    count = None if uncertain else length_of(loader)
    # By an index_field, the dataset can give filler a sample weight of 0.
    readers = Readers(handle.settings.pad_last and handle.settings.index_field is None)

    def check(batches: Pass) -> None:
        if count is not None and (steps := steps_in(handle, batches)) != count:
            batches.rewind()
            raise StateError(
                f"the dataset has promised {count} batches a pass, but the loader's next pass has "
                f"{steps}.\nCall as_dataset after load_state_dict, and again for each "
                "epoch that has another length."
            )

    def elements() -> Iterator[Any]:
        batches = open_pass(handle, 1, readers.consumer(), indexed=indices)
        with contextlib.suppress(StopIteration):
            batches.peek()
        check(batches)
        for given in batches:
            # TensorFlow takes over an aligned numpy array without a copy.
            yield (given[0], taken(columns, given[1])) if indices else taken(columns, given)

    dataset = dataset_of(handle, elements, spec)
    if count is not None:
        dataset = dataset.apply(tf.data.experimental.assert_cardinality(count))
    return readers.follow(dataset)
