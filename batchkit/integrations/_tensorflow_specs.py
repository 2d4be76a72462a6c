"""Columns as ``tf.TensorSpec``."""

from __future__ import annotations

from typing import Any

from batchkit._core._dtypes import is_ml_dtype
from batchkit._core._tensors import in_field
from batchkit.backends._batcher import lacks_dtype
from batchkit.backends._tensorflow import _tf

from ._layout import Column, each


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
