"""Facts about numpy dtypes that several layers need."""

from __future__ import annotations

import re
from typing import Any

import numpy as np

from ._errors import require

DType = np.dtype[Any]

ML_DTYPE_NAME = re.compile(r"bfloat16|float[468]_e\dm\d[a-z0-9]*|u?int[124]|b?complex32")
_NUMBER_NAME = re.compile(r"(b?float|u?int|complex)\d\w*|float|half|double|int|bool")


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


def names_a_dtype(value: Any) -> bool:
    """Whether an argument of ``Batch.to`` is a dtype, of any framework, and not a device."""
    if isinstance(value, str):
        return _NUMBER_NAME.fullmatch(value) is not None
    return isinstance(value, (type, np.dtype)) or type(value).__name__ in ("dtype", "DType")


def as_dtype(value: Any) -> DType:
    """The native numpy dtype for a dtype of any framework, or for its name."""
    if isinstance(value, str) and value in ("float", "int"):
        raise TypeError(f"{value!r} has another width in each framework. Write '{value}32' or so.")
    if type(value).__module__ == "torch":
        value = str(value).removeprefix("torch.")
    if isinstance(value, str) and ML_DTYPE_NAME.fullmatch(value):
        value = getattr(require("ml_dtypes", f"The dtype {value}"), value, value)
    try:
        return native(np.dtype(getattr(value, "as_numpy_dtype", value)))
    except TypeError:
        raise TypeError(f"dtype must be a dtype, such as 'float32', not {value!r}.") from None
