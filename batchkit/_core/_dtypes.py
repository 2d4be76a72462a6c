"""Facts about numpy dtypes that several layers need."""

from __future__ import annotations

from typing import Any

import numpy as np

DType = np.dtype[Any]


def is_ml_dtype(dtype: DType) -> bool:
    """Whether this is bfloat16 or one of its kin, which ``kind`` and ``str`` do not identify."""
    return bool(dtype.type.__module__ == "ml_dtypes")


def is_float(dtype: DType) -> bool:
    return dtype.kind == "f" or (is_ml_dtype(dtype) and "float" in dtype.name)


def is_numeric(dtype: DType) -> bool:
    """False for what stays on the host: strings, dates, records and objects."""
    return dtype.kind in "biufc" or is_ml_dtype(dtype)


def native(dtype: DType) -> DType:
    return dtype if dtype.isnative else dtype.newbyteorder("=")
