"""A loader as a ``tf.data.Dataset``."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from batchkit._core._errors import StateError, require
from batchkit._loader._loader import Loader

from ._layout import columns_of, full_rows, places, taken
from ._loaders import length_of
from ._passes import Passes, Reading
from ._tensorflow_data import dataset_of, tensor_specs

__all__ = ["as_dataset"]


def as_dataset(loader: Loader, *, indices: bool = False) -> Any:
    """A ``tf.data.Dataset`` of the loader's batches. Each iteration is one pass over the loader.

    With ``indices=True`` an element is ``(indices, batch)``, as in ``loader.indexed()``. The first
    batch is read now, for the element spec, and is kept for the first iteration.
    """
    tf = require("tensorflow", "tensorflow.as_dataset")
    passes = Passes(loader)
    first = passes.example()
    columns = columns_of(places(loader, first), first)
    spec = tensor_specs(columns)
    if indices:
        spec = tf.TensorSpec([full_rows(loader)], tf.int64), spec
    # A step whose rows are all skipped gives no batch, and a resumed pass is short.
    uncertain = loader._runner.settings.max_errors or passes.is_loaded()
    count = None if uncertain else length_of(loader)

    def check(reading: Reading) -> None:
        if count not in (None, reading.steps):
            passes.take_back(reading)
            raise StateError(
                f"the dataset has promised {count} batches a pass, but the loader's next pass has "
                f"{reading.steps}.\nCall as_dataset after load_state_dict, and again for each "
                "epoch that has another length."
            )

    def elements() -> Iterator[Any]:
        reading = passes.open(keep=1)
        for rows, batch in reading:
            check(reading)
            # TensorFlow takes over an aligned numpy array without a copy.
            element = taken(columns, batch)
            yield (rows, element) if indices else element
        check(reading)

    dataset = dataset_of(loader, elements, spec)
    if count is None:
        return dataset
    return dataset.apply(tf.data.experimental.assert_cardinality(count))
