"""Columns, and a generator of their arrays, as a ``tf.data.Dataset``."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from batchkit._core._dtypes import is_ml_dtype
from batchkit._core._tensors import in_field
from batchkit.backends._batcher import lacks_dtype
from batchkit.backends._tensorflow import _tf

from ._layout import Column, each


def dataset_of(elements: Callable[[], Iterator[Any]], spec: Any) -> Any:
    tf = _tf()
    options = tf.data.Options()
    # TensorFlow would read ahead unasked, and a saved state would skip what it had read.
    options.experimental_optimization.inject_prefetch = False
    return tf.data.Dataset.from_generator(elements, output_signature=spec).with_options(options)


def tensor_specs(columns: Any) -> Any:
    return each(_spec, columns)


def _spec(column: Column) -> Any:
    tf, dtype = _tf(), column.dtype
    if dtype.kind == "O":
        return tf.TensorSpec(column.shape, tf.string)
    try:
        return tf.TensorSpec(column.shape, tf.as_dtype(dtype if is_ml_dtype(dtype) else dtype.name))
    except TypeError as error:
        raise in_field(lacks_dtype("tensorflow", dtype), column.place.path) from error
