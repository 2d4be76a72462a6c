"""Reading the rows of a batch, whichever loader and framework it comes from."""

import hashlib
import zlib
from collections.abc import Iterable, Mapping
from mmap import PAGESIZE
from typing import Any

import numpy as np

from ..race import as_array
from ..same_data import weights


def fields(batch: Any) -> dict[Any, Any]:
    """Each field as an array, or as the list that it is. torch gives a tuple's fields as a list."""
    if not isinstance(batch, Mapping):
        batch = dict(enumerate(batch if isinstance(batch, (tuple, list)) else [batch]))
    return {
        name: value if isinstance(value, (list, tuple)) else as_array(value)
        for name, value in batch.items()
    }


def consume(batch: Any) -> int:
    """Count the rows, and read from every page: memory that was only mapped is not paid for yet."""
    for value in fields(batch).values():
        if isinstance(value, np.ndarray) and value.nbytes > PAGESIZE:
            value.ravel("K")[:: PAGESIZE // value.itemsize].tobytes()
    return len(value)


def digest(batches: Iterable[Any]) -> str:
    """Sum up the rows, whichever of them share a batch, and however far zeros pad a second axis."""
    layouts, rows = set(), []
    for batch in batches:
        columns = sorted(fields(batch).items())
        layouts.add(repr([(name, _layout(column)) for name, column in columns]))
        rows.append(sum(_hashes(column, salt) for salt, (_, column) in enumerate(columns)))
    ordered = np.sort(np.concatenate(rows))
    checksum = hashlib.sha256(ordered.tobytes()).hexdigest()[:16]
    return f"{len(ordered)} rows of {' or '.join(sorted(layouts))} with the checksum {checksum}"


def _layout(column: Any) -> object:
    if not isinstance(column, np.ndarray):
        return "list"
    return column.dtype.name, column.shape[1:] if column.ndim > 2 else column.ndim


def _hashes(column: Any, salt: int) -> np.ndarray:
    if not isinstance(column, np.ndarray):
        column = np.array([zlib.crc32(repr(value).encode()) for value in column])
    flat = np.ascontiguousarray(column).reshape(len(column), -1)
    in_words = column.ndim > 2 and flat[0].nbytes % 8 == 0
    words = flat.view(np.uint64 if in_words else f"u{flat.itemsize}")
    return words @ weights(words.shape[1], salt)
