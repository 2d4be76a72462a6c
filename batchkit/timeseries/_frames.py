"""Series from the rows of a DataFrame."""

from __future__ import annotations

import difflib
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from batchkit._core._errors import SourceError
from batchkit._core._offsets import first_rows, ranges
from batchkit._core._tensors import Array

from ._cells import CellReader, Grid
from ._codes import factorize, taken
from ._frame_style import FrameStyle, Stamps
from ._frequency import Frequency, pandas
from ._gaps import check_gaps
from ._ids import check_one_series, name_series
from ._libraries import to_pandas
from ._packed import KNOWN_AHEAD, STATIC, Packed
from ._timeline import Timeline

_LIKE_A_TIME = re.compile(r"\s*\d{1,4}[-/.]\d\d?([-/.]\d{1,4}\b|\s*$)")


class Roles(NamedTuple):
    """The arguments of ``from_dataframe`` that name columns."""

    target: Any
    timestamp: Any
    item_id: Any
    features: Mapping[str, Any]

    def named(self) -> list[Any]:
        given = self.target, self.item_id, *self.features.values()
        return [name for names in given for name in _listed(names)]


def pack_frame(
    frame: Any,
    roles: Roles,
    freq: Frequency | None,
    future_length: int,
    end: Any,
    max_gap: int | None,
    reader: CellReader,
) -> Packed:
    target, timestamp, item_id, features = roles
    names_all = not any(name is None for name in (target, timestamp, item_id))
    frame, library = to_pandas(frame, [timestamp, *roles.named()] if names_all else None)
    if frame.empty:
        raise SourceError("the DataFrame is empty.\nGive at least one series.")
    columns = {name: _listed(given) for name, given in features.items() if _listed(given)}
    if item_id is None and "item_id" in [*frame.columns, *frame.index.names]:
        item_id = "item_id"
    may_hide_ids = item_id is None
    item_id = item_id if _listed(item_id) else None
    is_wide = target is None and item_id is None and not columns and "target" not in frame.columns
    if is_wide:
        ids = [name for name in frame.columns.tolist() if timestamp is None or name != timestamp]
        if not ids:
            raise SourceError("the DataFrame has only times.\nGive it a column for each series.")
        items, columns = np.zeros(len(frame), np.int64), {"target": ids}
    else:
        target = "target" if target is None else target
        if not _listed(target):
            raise ValueError("target must name at least one column.")
        columns = {"target": _listed(target), **columns}
        items, ids = _items(frame, item_id, target)
    used = dict.fromkeys(name for names in columns.values() for name in names)
    reader.check_fill(used)
    levels = [name for name in frame.index.names if name not in _listed(item_id)]
    if timestamp is None and frame.index.nlevels > len(levels) == 1:
        timestamp = levels[0]  # The index has the ids, and one more level.
    times = _times(frame, timestamp, None if item_id is None else items, used, is_wide)
    if may_hide_ids:
        has_times = timestamp is not None or times.dtype.kind not in "iu" or times.name
        check_one_series(frame, {times.name, *(() if is_wide else used)}, bool(has_times), is_wide)
    word = end if isinstance(end, str) else None
    line = Timeline(times, items, ids, freq, None if word == "each" else end)
    check_gaps(line, max_gap, reader.fills(columns["target"]))
    lengths = _target_lengths(line, ids, future_length)
    if future_length and not is_wide and (end is None or word == "global"):
        _check_future_rows(frame, columns["target"], line, ids, future_length, end is None)
    tables, gaps = {}, {}
    for field, names in columns.items():
        grid = _grid(line, items, ids, field, lengths)
        parts, marks = [], {}
        for at, name in enumerate(names):
            if is_wide:
                grid = _of_one_series(grid, name)
            values, marked = reader.values(_column(frame, name), field, grid)
            parts.append(values)
            if marked is not None:
                marks[at] = marked[line.runs.heads] if field in STATIC else marked
        table = np.concatenate(parts) if is_wide else np.stack(parts, axis=1)
        tables[field] = _constant(table, names, line, ids) if field in STATIC else table
        if marks:
            gaps[field] = np.zeros(tables[field].shape, np.int8)
            gaps[field][:, list(marks)] = np.stack(list(marks.values()), axis=1)
    starts, stamps = line.starts, Stamps.of(line)
    if is_wide:
        starts, lengths = starts.repeat(len(ids)), lengths.repeat(len(ids))
        stamps = stamps.select(np.zeros(len(ids), np.int64))
        keys = {"item_id" if frame.columns.name is None else frame.columns.name: ids}
    else:
        if not _is_list(target):
            tables["target"] = tables["target"][:, 0]
        heads = line.runs.in_frame(line.runs.heads)
        keys = {name: _column(frame, name).array.take(heads) for name in _listed(item_id)}
    ahead = future_length if columns.keys() & KNOWN_AHEAD else 0
    packed = Packed(line.freq, ids, starts, lengths, ahead, tables)
    time_name = "timestamp" if times.name is None else times.name
    dimensions = _listed(target) if _is_list(target) else None
    with pandas() as pd:
        id_columns = pd.DataFrame(keys, range(len(ids)))
    packed.style = FrameStyle(library, id_columns, time_name, stamps, line.zone, dimensions)
    packed.categories, packed.numbered, packed.gaps = reader.labels, reader.numbered, gaps
    return packed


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
    ids: list[tuple[Any, ...]] = []
    for name in _listed(item_id):
        codes, distinct = factorize(_column(frame, name))
        if codes.min() < 0:
            raise SourceError(
                f"row {codes.argmin()} of the DataFrame has no {name!r}.\nGive it one, or drop it."
            )
        ranks, distinct = distinct.factorize(sort=True)
        labels = distinct.tolist()
        if (ranks[1:] < ranks[:-1]).any():
            codes = taken(ranks, codes, out=codes)
        if not ids:
            items, ids = codes, [(label,) for label in labels]
            continue
        with pandas() as pd:
            items, pairs = pd.factorize(items.astype(np.int64) * len(labels) + codes, sort=True)
        ids = [(*ids[pair // len(labels)], labels[pair % len(labels)]) for pair in pairs.tolist()]
    return items, ids if len(ids[0]) > 1 else [label for (label,) in ids]


def _is_number(cell: Any) -> bool:
    try:
        float(cell)
    except (TypeError, ValueError):
        return False
    return True


def _times(
    frame: Any, timestamp: Any, items: Array | None, used: Mapping[Any, None], is_wide: bool
) -> Any:
    if timestamp is not None:
        return _column(frame, timestamp)
    if frame.index.inferred_type != "integer":
        return frame.index
    # If a column holds times, timestamp was forgotten, and the row numbers are not the steps.
    for name, column in frame.head(1).items():
        cell = column.iloc[0]
        is_time = hasattr(cell, "year") or (isinstance(cell, str) and _LIKE_A_TIME.match(cell))
        # A wide frame uses every column, but only one that holds numbers can be a series.
        is_data = is_time and (_is_number(cell) if is_wide else name in used)
        if is_time and (not is_data or hasattr(cell, "year")):
            raise SourceError(
                f"the index holds integer values, but column {name!r} holds times such as {cell}.\n"
                f"Pass timestamp={name!r}, or drop the column."
            )
    if items is None or frame.index.name is not None:
        return frame.index
    with pandas() as pd:
        return pd.Series(items).groupby(items).cumcount()


def _target_lengths(line: Timeline, ids: Sequence[Any], future_length: int) -> Array:
    shortest = int(line.lengths.argmin())
    if line.lengths[shortest] < future_length:
        raise SourceError(
            f"{name_series(ids[shortest])} has {line.lengths[shortest]} steps, fewer than "
            f"future_length, {future_length}.\nGive every series a row for each future step."
        )
    return line.lengths - future_length


def _check_future_rows(
    frame: Any,
    names: Sequence[Any],
    line: Timeline,
    ids: Sequence[Any],
    future_length: int,
    own_ends: bool,
) -> None:
    """Raise if the last ``future_length`` steps hold targets although future rows are blank.

    If no series ends with a blank row, the targets there are placeholders.
    """
    runs, counts = line.runs, line.runs.rows.clip(0, future_length)
    late, items = ranges(runs.heads + runs.rows - counts, counts), runs.series.repeat(counts)
    is_late = line.steps_at(late, items) >= (line.lengths - future_length)[items]
    late, items, given = late[is_late], items[is_late], np.zeros(is_late.sum(), bool)
    for name in names:
        given |= _column(frame, name).notna().to_numpy()[runs.in_frame(late)]
    loses = np.bincount(items[given], minlength=len(ids)) > 0
    ends = line.starts + line.lengths * line.freq.multiple
    if given[np.diff(items, append=-1) != 0].all():
        # A series without future rows then shows only by ending that much earlier than most.
        loses = own_ends & (ends == ends.max() - future_length * line.freq.multiple)
        loses &= (ends == ends.max()).sum() >= (~loses).sum()
    if loses.any():
        others = f" So would {loses.sum() - 1:,} more series." if loses.sum() > 1 else ""
        last = line.freq.period(ends.max() - line.freq.multiple)
        ways = f"end={str(last) if line.freq.is_dated else last!r}"
        if own_ends:
            ways = "end='each'"
            if ends[loses].max() <= ends.max() - future_length * line.freq.multiple:
                ways = f"end='global' to add them, or {ways}"
        raise SourceError(
            f"{name_series(ids[int(loses.argmax())])} has no future rows, or too few, so it would "
            f"lose targets in its last {future_length} steps to future_length.{others}\nGive every "
            f"series its future rows, or pass {ways} to give up those targets."
        )


def _grid(line: Timeline, items: Array, ids: Sequence[Any], field: str, lengths: Array) -> Grid:
    runs = line.runs
    places: Array | slice = slice(None)
    if field in STATIC:
        rows, firsts, size = runs.order, runs.heads, len(runs.codes)
    else:
        lengths = line.lengths if field in KNOWN_AHEAD else lengths
        kept, places = line.places(lengths)
        rows = runs.order if isinstance(kept, slice) else runs.in_frame(kept)
        firsts, size = first_rows(lengths), int(lengths.sum())
    return Grid(
        rows,
        places,
        firsts,
        size,
        name=lambda row: name_series(ids[items[row]]),
        name_at=lambda place: name_series(ids[int(firsts.searchsorted(place, "right")) - 1]),
    )


def _of_one_series(grid: Grid, item_id: Any) -> Grid:
    return grid._replace(name=lambda row: name_series(item_id))


def _constant(rows: Array, names: Sequence[Any], line: Timeline, ids: Sequence[Any]) -> Array:
    table: Array = rows[line.runs.heads]
    first = table.repeat(line.runs.rows, axis=0)
    differs = (rows != first) & ~(np.isnan(rows) & np.isnan(first))
    if differs.any():
        row, column = np.argwhere(differs)[0]
        raise SourceError(
            f"column {names[column]!r} changes within {name_series(ids[line.runs.items[row]])}.\n"
            "Give it one value for each series, or pass it as a dynamic feature."
        )
    return table
