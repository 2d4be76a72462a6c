"""dtypes to and from their descriptions. Both directions raise ValueError for what has none."""

from __future__ import annotations

import functools
import re
from typing import Any

import numpy as np

from batchkit._core._dtypes import ML_DTYPE_NAME, DType, is_ml_dtype
from batchkit._core._errors import SerdeError, require

from ._format import MAX_AXES

_MAX_NESTING = 8
_NUMBERS = {code: np.dtype(code).str for code in "?bBhHiIlLqQefdgFDG"}  # numpy spells each anew.
# np.dtype also parses Python expressions and object codes; only these forms may reach it.
_PLAIN = re.compile(
    r"[<>|]([biufcSUV][1-9]\d{0,8}|[mM]8(\[([1-9]\d{0,8})?(Y|M|W|D|h|m|s|[munpfa]s)\])?)"
)


def describe(dtype: DType, nesting: int = 0) -> Any:
    if dtype.isbuiltin == 1 and dtype.char in _NUMBERS:
        return _NUMBERS[dtype.char]
    if nesting > _MAX_NESTING:
        raise ValueError(f"its dtype is nested more than {_MAX_NESTING} levels deep")
    if is_ml_dtype(dtype) and dtype.isnative and ML_DTYPE_NAME.fullmatch(dtype.name):
        return dtype.name
    if dtype.subdtype is not None:
        return [describe(dtype.subdtype[0], nesting + 1), list(dtype.subdtype[1])]
    if dtype.names and dtype.itemsize and dtype.fields and len(dtype.fields) == len(dtype.names):
        fields = [dtype.fields[name] for name in dtype.names]
        return {
            "names": list(dtype.names),
            "formats": [describe(field[0], nesting + 1) for field in fields],
            "offsets": [field[1] for field in fields],
            "itemsize": dtype.itemsize,
        }
    if dtype.names is None and dtype.isbuiltin != 2 and _PLAIN.fullmatch(dtype.str):
        return dtype.str
    raise ValueError(f"the dtype {dtype} has no form in bytes")


def parse(description: Any, nesting: int = 0) -> DType:
    if type(description) is str:
        return _named(description)
    if nesting <= _MAX_NESTING:
        if type(description) is list and nesting:
            base, shape = description
            return np.dtype((parse(base, nesting + 1), checked_shape(shape)))
        if type(description) is dict and len(description) == 4 and description["itemsize"]:
            formats = [parse(part, nesting + 1) for part in description["formats"]]
            layout: Any = {key: description[key] for key in ("names", "offsets", "itemsize")}
            layout["formats"] = formats
            record: DType = np.dtype(layout)
            return record
    raise ValueError("a dtype's description is malformed")


@functools.lru_cache(maxsize=256)
def _named(name: str) -> DType:
    if _PLAIN.fullmatch(name):
        return np.dtype(name)
    if ML_DTYPE_NAME.fullmatch(name):
        ml_dtypes = require("ml_dtypes", f"An array of {name}", SerdeError)
        return np.dtype(getattr(ml_dtypes, name))  # type: ignore[no-any-return]
    raise ValueError(f"there is no dtype {name[:40]!r}")


def checked_shape(shape: Any) -> tuple[int, ...]:
    if type(shape) is not list or len(shape) > MAX_AXES:
        raise ValueError(f"a shape must be a list of at most {MAX_AXES} sizes")
    for size in shape:
        if type(size) is not int or size < 0:
            raise ValueError("a shape holds something that is not a size")
    return tuple(shape)
