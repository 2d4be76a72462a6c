"""The kinds of source. Each is made from a function that gives the sample of a row."""

import contextlib
import gzip
import json

import numpy as np

from batchkit.sources import Arrow, Cached, Concat, Interleave, JsonLines, Mix, Subset


class Rows:
    def __init__(self, make, rows):
        self.make, self.rows = make, rows

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, row):
        return self.make(self.rows[row])


class ManyRows(Rows):
    def __getitems__(self, rows):
        return [self[row] for row in rows]


class RowsOfEpoch(Rows):
    shift = 0

    def set_epoch(self, epoch):
        self.shift = epoch

    def __getitem__(self, row):
        return self.make(self.rows[row] + self.shift)


class Stream:
    shift = 0

    def __init__(self, make, rows):
        self.make, self.rows = make, rows

    def __iter__(self):
        return (self.make(row + self.shift) for row in self.rows)


class StreamOfEpoch(Stream):
    def set_epoch(self, epoch):
        self.shift = epoch


class Refilling(Stream):
    def __iter__(self):
        held = None
        for sample in super().__iter__():
            held = refilled(held, sample)
            yield held


def refilled(old, new):
    """`new`, in the containers and arrays of `old` wherever they fit."""
    if type(old) is not type(new):
        return new
    if isinstance(new, dict):
        parts = {key: refilled(old.get(key), part) for key, part in new.items()}
        old.clear()
        old.update(parts)
    elif type(new) is tuple and len(old) == len(new):
        return tuple(map(refilled, old, new))
    elif isinstance(new, list):
        old[:] = new
    elif getattr(new, "ndim", 0) and (old.shape, old.dtype) == (new.shape, new.dtype):
        try:
            old[...] = new
        except (ValueError, RuntimeError):  # It is read-only, or it records gradients.
            return new
    else:
        return new
    return old


def _columns(make, rows):
    samples = [make(row) for row in rows]
    return {name: [sample[name] for sample in samples] for name in make(0)}


def _arrays(make, rows):
    columns = _columns(make, rows)
    for name, values in columns.items():
        with contextlib.suppress(ValueError, TypeError, RuntimeError):
            columns[name] = np.array(values)
    return columns


def _arrow_column(values, layout):
    import pyarrow as pa

    values = [value.tolist() if getattr(value, "ndim", 0) > 1 else value for value in values]
    try:
        column = pa.array(values)
    except (pa.ArrowException, OverflowError, TypeError):
        column = pa.array(list(map(str, values)))
    kind = column.type
    with contextlib.suppress(pa.ArrowException):
        if layout == "large" and pa.types.is_list(kind):
            return column.cast(pa.large_list(kind.value_type))
        if layout == "large" and pa.types.is_string(kind):
            return column.cast(pa.large_string())
        if layout == "fixed" and pa.types.is_list(kind) and values and values[0] is not None:
            return column.cast(pa.list_(kind.value_type, max(len(values[0]), 1)))
        if layout == "dictionary" and pa.types.is_string(kind):
            return column.dictionary_encode()
    return column


def _table(make, rows, layout):
    import pyarrow as pa

    cut = 3 if layout == "sliced" else 0
    columns = _columns(make, range(rows.start, rows.stop + cut))
    table = pa.table({name: _arrow_column(values, layout) for name, values in columns.items()})
    if layout == "chunked" and rows:
        return pa.Table.from_batches(table.to_batches(max_chunksize=13))
    return table.slice(cut)


def _parquet(make, rows, layout):
    import pyarrow.parquet as pq

    table, half = _table(make, rows, layout), len(rows) // 2
    parts = [table[:half], table[half:]] if layout == "chunked" else [table]
    paths = [f"{rows.start}-{number}.parquet" for number in range(len(parts))]
    for part, path in zip(parts, paths):
        pq.write_table(part, path, row_group_size=25)
    return Arrow(paths)


def _arrow_file(make, rows, layout):
    import pyarrow as pa

    table = _table(make, rows, layout)
    with pa.ipc.new_file(path := f"{rows.start}.arrow", table.schema) as file:
        file.write_table(table)
    return Arrow(path)


def _hugging_face(make, rows, layout):
    import datasets

    dataset = datasets.Dataset(_table(make, rows, layout), fingerprint="rows")
    if layout == "selected":
        return dataset.select(range(len(dataset) - 1, -1, -1))
    return dataset.with_format(layout) if layout in ("numpy", "torch") else dataset


def _json_lines(make, rows, layout):
    def line(row):
        try:
            return json.dumps(make(row), ensure_ascii=layout == "large")
        except BadRow:
            return '{"cut": '

    data = "".join(f"{line(row)}\n" for row in rows).encode()
    with open(path := f"{rows.start}.jsonl", "wb") as file:
        file.write(gzip.compress(data, mtime=0) if layout == "chunked" else data)
    return JsonLines(path)


def _tensor_dataset(make, rows, layout):
    import torch

    return torch.utils.data.TensorDataset(*map(torch.tensor, _arrays(make, rows).values()))


def _data_frame(make, rows, layout):
    import pandas as pd

    return pd.DataFrame(_columns(make, rows))


class BadRow(ValueError):
    pass


IN_CODE = {"rows": Rows, "getitems": ManyRows, "rows-of-epoch": RowsOfEpoch}
STREAMS = {
    "stream": Stream,
    "stream-of-epoch": StreamOfEpoch,
    "refilling": Refilling,
    "generator": lambda make, rows: iter(Stream(make, rows)),
}
HELD = {
    "list": lambda make, rows: list(map(make, rows)),
    "columns-of-lists": _columns,
    "columns": _arrays,
}
STORED = {
    "arrow-table": _table,
    "parquet": _parquet,
    "arrow-file": _arrow_file,
    "hugging-face": _hugging_face,
    "json-lines": _json_lines,
    "data-frame": _data_frame,
    "tensor-dataset": _tensor_dataset,
}
LAYOUTS = ["large", "fixed", "dictionary", "sliced", "chunked", "selected", "numpy", "torch"]
# Each is given a function that makes a source of some rows, and the number of rows.
COMBINED = {
    "concat": lambda of, n: Concat([of(range(n // 3)), of(range(n // 3, n))]),
    "subset": lambda of, n: Subset(of(range(n)), [row * 7 % n for row in range(n - n // 4)]),
    "mix": lambda of, n: Mix([of(range(n)), of(range(500, 509))], [3, 1]),
    "mix-with-length": lambda of, n: Mix([of(range(n)), of(range(500, 509))], [1, 2], length=n),
    "mix-in-turn": lambda of, n: Mix([of(range(n)), of(range(500, 509))], [3, 1], shuffle=False),
    "mix-with-seed": lambda of, n: Mix(
        [of(range(n)), of(range(500, 509))], [1, 2], length=3 * n, shuffle=True, seed=5
    ),
    "nested": lambda of, n: Subset(COMBINED["concat"](of, n), np.arange(n) % 5 != 1),
    "concat-with-list": lambda of, n: Concat([of(range(n)), list(Concat([of(range(500, 509))]))]),
}
OF_ANY = {
    "cached": lambda of, n: Cached(of(range(n))),
    "interleave": lambda of, n: Interleave([of(range(n)), of(range(500, 509))]),
    "interleave-at-once": lambda of, n: Interleave(
        [of(range(300, 305)), of(range(n)), of(range(500, 540))], at_once=2
    ),
}


def source(kind, combined, layout, make, count):
    def of(rows):
        if kind in STORED:
            return STORED[kind](make, rows, layout)
        return {**IN_CODE, **STREAMS, **HELD}[kind](make, rows)

    return {**COMBINED, **OF_ANY}[combined](of, count) if combined else of(range(count))
