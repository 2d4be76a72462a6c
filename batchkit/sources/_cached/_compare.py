"""Comparing rows that were made again with those in a folder."""

from __future__ import annotations

import reprlib
from typing import Any

import numpy as np

from batchkit._core._nulls import is_null
from batchkit._core._tree import children, join

from ._maker import EncodedRows
from ._record import RecordDecoder, RecordEncoder
from ._samples import StoredSamples


def difference(stored: StoredSamples, start: int, records: EncodedRows) -> str | None:
    """The first in what the source's rows from ``start`` to ``records.stop`` became."""
    rows, data = stored.made_from(start, records.stop)
    then = stored.source_rows[rows.start : rows.stop]
    if np.array_equal(then, records.source_rows) and np.array_equal(data, records.data):
        return None
    for row in range(start, records.stop):
        old, new = np.flatnonzero(then == row), np.flatnonzero(records.source_rows == row)
        if len(old) != len(new):
            return f"row {row} of the source gave {len(old)} samples, and gives {len(new)}"
        for old_at, edge in zip(old.tolist(), records.edges[new].tolist()):
            sample = RecordDecoder(records.data.data, edge, views=False).sample()
            if found := _between(stored.row(rows[old_at]), sample, ""):
                return f"in row {row} of the source, {found}"
    return None


def _between(old: Any, new: Any, path: str) -> str | None:
    """Equal values may differ in their bytes, as sets do by their order."""
    subject = f"field {path!r}" if path else "the sample"
    parts, others = children(old), children(new)
    if type(old) is type(new) and parts is not None and others is not None:
        if list(parts) == list(others):
            found = (_between(parts[key], others[key], join(path, key)) for key in parts)
            return next(filter(None, found), None)
        if isinstance(old, (list, tuple)):
            return f"{subject} had length {len(old)}, and has {len(new)}"
        return f"{subject} had the fields {list(parts)}, and has {list(others)}"
    if isinstance(old, (set, frozenset)) and type(old) is type(new) and old == new:
        return None
    if RecordEncoder().record(old)[0] == RecordEncoder().record(new)[0]:
        return None
    if type(old) is type(new) and isinstance(old, (float, np.floating, np.ndarray)):
        then, now = np.asarray(old), np.asarray(new)
        # Version 1 stored a table's null as a plain NaN.
        is_alike = then.dtype.kind == "f" and then.dtype == now.dtype
        if is_alike and np.array_equal(then, now, equal_nan=True):
            return None
    if isinstance(old, np.ndarray) and isinstance(new, np.ndarray):
        if (old.dtype, old.shape) != (new.dtype, new.shape):
            return f"{subject} was {old.dtype} {old.shape}, and is {new.dtype} {new.shape}"
        return f"{subject} has other values"
    return f"{subject} was {_shown(old)}, and is {_shown(new)}"


def _shown(value: Any) -> str:
    return "a table's null" if value is not None and is_null(value) else reprlib.repr(value)
