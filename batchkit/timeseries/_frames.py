"""Series from the rows of a DataFrame."""

from __future__ import annotations

import difflib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from batchkit._core._dtypes import DType
from batchkit._core._errors import SourceError, name_type
from batchkit._core._tensors import Array

from ._frequency import Frequency, pandas
from ._packed import KNOWN_AHEAD, STATIC, Packed, first_rows, name_series
from ._timeline import Timeline
from ._values import categories, reals


def pack_frame(
    frame: Any,
    freq: Frequency | None,
    target: Any,
    timestamp: Any,
    item_id: Any,
    features: Mapping[str, Any],
    future_length: int,
    dtype: DType | None,
) -> Packed:
    with pandas() as pd:
        if isinstance(frame, pd.Series):
            frame = frame.to_frame()
        if not isinstance(frame, pd.DataFrame):
            raise TypeError(f"Expected a pandas DataFrame, not a {name_type(type(frame))}.")
    if frame.empty:
        raise SourceError("the DataFrame is empty.\nGive at least one series.")
    columns = {name: _listed(given) for name, given in features.items() if _listed(given)}
    times = frame.index if timestamp is None else _column(frame, timestamp)
    if item_id is None and "item_id" in [*frame.columns, *frame.index.names]:
        item_id = "item_id"
    if target is None and item_id is None and not columns and "target" not in frame.columns:
        return _wide(frame, times, timestamp, freq, future_length, dtype)
    target = "target" if target is None else target
    if not _listed(target):
        raise ValueError("target must name at least one column.")
    items, ids = _items(frame, item_id, target)
    line = Timeline(times, items, ids, freq)
    lengths = _target_lengths(line, ids, future_length)
    tables = {}
    for field, names in {"target": _listed(target), **columns}.items():
        parts = [_values(_column(frame, name), field, items, ids, dtype) for name in names]
        rows = np.stack(parts, axis=1)[line.order]
        if field in STATIC:
            tables[field] = _constant(rows, names, line, ids)
        else:
            tables[field] = _spread(
                rows, field, line, line.lengths if field in KNOWN_AHEAD else lengths
            )
    if not _is_list(target):
        tables["target"] = tables["target"][:, 0]
    ahead = future_length if columns.keys() & KNOWN_AHEAD else 0
    return Packed(line.freq, ids, line.starts, lengths, ahead, tables)


def _wide(
    frame: Any,
    times: Any,
    timestamp: Any,
    freq: Frequency | None,
    future_length: int,
    dtype: DType | None,
) -> Packed:
    ids = [name for name in frame.columns.tolist() if timestamp is None or name != timestamp]
    if not ids:
        raise SourceError("the DataFrame has only times.\nGive it a column for each series.")
    items = np.zeros(len(frame), np.int64)
    line = Timeline(times, items, ids, freq)
    lengths = _target_lengths(line, ids, future_length)
    parts = [_values(_column(frame, name), "target", items, [name], dtype) for name in ids]
    table = _spread(np.stack(parts, axis=1)[line.order], "target", line, lengths)
    starts, lengths = line.starts.repeat(len(ids)), lengths.repeat(len(ids))
    return Packed(line.freq, ids, starts, lengths, 0, {"target": table.T.ravel()})


def _is_list(names: Any) -> bool:
    return hasattr(names, "__len__") and not isinstance(names, str)


def _listed(names: Any) -> list[Any]:
    return [] if names is None else list(names) if _is_list(names) else [names]


def _column(frame: Any, name: Any) -> Any:
    if name in frame.columns:
        column = frame[name]
        if column.ndim > 1:
            raise SourceError(f"the DataFrame has several columns {name!r}.\nRename all but one.")
        return column
    if name in frame.index.names:
        return frame.index.get_level_values(name).to_series()
    known = [str(column) for column in frame.columns]
    near = difflib.get_close_matches(str(name), known, n=10, cutoff=0)
    raise SourceError(f"the DataFrame has no column {name!r}.\nName one that it has, as in {near}.")


def _items(frame: Any, item_id: Any, target: Any) -> tuple[Array, list[Any]]:
    """The number of each row's series, and the ids in sorted order."""
    if item_id is None:
        return np.zeros(len(frame), np.int64), [0 if _is_list(target) else target]
    if _is_list(item_id):
        raise TypeError("item_id must name one column. Join several into one first.")
    items, ids = _column(frame, item_id).factorize(sort=True)
    if items.min() < 0:
        raise SourceError(
            f"row {items.argmin()} of the DataFrame has no {item_id!r}.\nGive it one, or drop it."
        )
    return items, ids.tolist()


def _target_lengths(line: Timeline, ids: Sequence[Any], future_length: int) -> Array:
    shortest = int(line.lengths.argmin())
    if line.lengths[shortest] < future_length:
        raise SourceError(
            f"{name_series(ids[shortest])} has {line.lengths[shortest]} steps, fewer than "
            f"future_length, {future_length}.\nGive every series a row for each future step."
        )
    return line.lengths - future_length


def _values(
    column: Any, field: str, items: Array, ids: Sequence[Any], dtype: DType | None
) -> Array:
    def where(row: int) -> str:
        return f"column {column.name!r} of {name_series(ids[items[row]])}, in row {row},"

    if not field.endswith("_cat"):
        return reals(column.to_numpy(), dtype, where)
    if column.dtype.name == "category":
        column = column.cat.codes.where(column.notna()).rename(column.name)
    return categories(column.to_numpy(), where)


def _constant(rows: Array, names: Sequence[Any], line: Timeline, ids: Sequence[Any]) -> Array:
    table: Array = rows[line.heads]
    first = table[line.items]
    differs = (rows != first) & ~(np.isnan(rows) & np.isnan(first))
    if differs.any():
        row, column = np.argwhere(differs)[0]
        raise SourceError(
            f"column {names[column]!r} changes within {name_series(ids[line.items[row]])}.\n"
            "Give it one value for each series, or pass it as a dynamic feature."
        )
    return table


def _spread(rows: Array, field: str, line: Timeline, lengths: Array) -> Array:
    # A feature's gap is zero, like padding: a NaN would pass through a model into its loss.
    gap = np.nan if field == "target" else 0
    table = np.full((lengths.sum(), rows.shape[1]), gap, rows.dtype)
    kept = line.steps < lengths[line.items]
    table[(first_rows(lengths)[line.items] + line.steps)[kept]] = rows[kept]
    return table
