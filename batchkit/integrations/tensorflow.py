"""A loader as a ``tf.data.Dataset``."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from batchkit._core._errors import StateError, require
from batchkit._loader._loader import Loader

from ._layout import columns_of, full_rows, places, taken
from ._passes import Passes
from ._tensorflow_data import dataset_of, tensor_specs

__all__ = ["as_dataset"]


def as_dataset(loader: Loader, *, indices: bool = False) -> Any:
    """A ``tf.data.Dataset`` of the loader's batches. Each iteration is one pass over the loader.

    With ``indices=True`` an element is ``(indices, batch)``, as in ``loader.indexed()``. The first
    batch is read now, for the element spec, and is kept for the first iteration.
    """
    tf = require("tensorflow", "tensorflow.as_dataset")
    passes = Passes(loader)
    first = passes.peek()
    columns = columns_of(places(loader, first), first)
    spec = tensor_specs(columns)
    if indices:
        spec = tf.TensorSpec([full_rows(loader)], tf.int64), spec
    # A step whose rows are all skipped gives no batch, and a resumed pass is short.
    uncertain = loader._runner.settings.max_errors or passes.resumes()
    count = None if uncertain else passes.count()

    def elements() -> Iterator[Any]:
        if count is not None and passes.resumes():
            raise StateError(
                f"the dataset has promised {count} batches a pass, but the loader now stands "
                "inside an epoch.\nCall as_dataset after load_state_dict."
            )
        # TensorFlow takes over an aligned numpy array without a copy.
        for rows, batch in passes.open():
            element = taken(columns, batch)
            yield (rows, element) if indices else element

    dataset = dataset_of(elements, spec)
    if count is None:
        return dataset
    return dataset.apply(tf.data.experimental.assert_cardinality(count))
