"""From nothing to a state and the end of an epoch, where there are many parts and not many rows."""

import functools
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import batchkit as bk

from .. import by_hand
from ._case import Case, Setting, Sides
from ._compare import by_id
from ._plain import Order, by_rows, by_stream

BATCH = EACH = 32


def _parts(setting: Setting) -> list[list[dict[str, Any]]]:
    starts = range(0, setting.rows, EACH)
    return [[{"id": row, "x": row / 2} for row in range(at, at + EACH)] for at in starts]


def _ours(source: Callable[[], Any], **options: Any) -> Iterator[Any]:
    with bk.Loader(source(), BATCH, backend="numpy", **options) as loader:
        yield from loader
        loader.state_dict()


def _shuffled(samples: list[Any]) -> Iterator[Any]:
    def make(rows: np.ndarray) -> Any:
        return by_hand.stack([samples[row] for row in rows.tolist()])

    return iter(by_rows(make, Order(len(samples), BATCH)))


def _of_table(table: pa.Table) -> Iterator[Any]:
    columns = {name: table[name].to_numpy() for name in table.column_names}
    order = Order(len(table), BATCH)
    return iter(by_rows(lambda rows: {k: v[rows] for k, v in columns.items()}, order))


def _lists(join: Callable[[Any], Any], setting: Setting) -> Sides:
    parts = _parts(setting)
    ours = functools.partial(_ours, lambda: join(parts), shuffle=True)
    return Sides(ours, lambda: _shuffled(list(chain(*parts))), by_id)


def _tables(join: Callable[[Any], Any], setting: Setting) -> Sides:
    parts = list(map(pa.Table.from_pylist, _parts(setting)))
    ours = functools.partial(_ours, lambda: join(parts), shuffle=True)
    return Sides(ours, lambda: _of_table(pa.concat_tables(parts)), by_id)


def _streams(join: Callable[[Any], Any], setting: Setting) -> Sides:
    parts = _parts(setting)
    plain = by_stream(lambda *_: chain.from_iterable(zip(*parts)), BATCH, by_hand.stack)
    return Sides(lambda: _ours(lambda: join(parts)), plain.__iter__, by_id)


def _files(suffix: str, setting: Setting) -> Sides:
    (folder := setting.folder / f"many-{setting.rows}-{suffix}").mkdir()
    paths = [folder / f"{number:05}.{suffix}" for number in range(setting.rows // EACH)]
    for path, part in zip(paths, _parts(setting)):
        if suffix == "parquet":
            pq.write_table(pa.Table.from_pylist(part), path)
        else:
            path.write_bytes(msgspec.json.Encoder().encode_lines(part))

    def plain() -> Iterator[Any]:
        if suffix == "parquet":
            return _of_table(pq.read_table(folder))
        decode = msgspec.json.Decoder().decode_lines
        return _shuffled([row for path in paths for row in decode(path.read_bytes())])

    source = bk.sources.Arrow if suffix == "parquet" else bk.sources.JsonLines
    return Sides(lambda: _ours(lambda: source(folder), shuffle=True), plain, by_id)


def _columns(form: str, setting: Setting) -> Sides:
    ids = np.arange(16 * BATCH)
    columns = {"id": ids, **{f"c{n}": ids / (n + 1) for n in range(setting.rows // EACH)}}
    table = pa.table(columns)
    if form == "samples":
        samples = table.to_pylist()
        return Sides(
            lambda: _ours(lambda: samples, shuffle=True), lambda: _shuffled(samples), by_id
        )
    source = table if form == "table" else columns
    return Sides(lambda: _ours(lambda: source, shuffle=True), lambda: _of_table(table), by_id)


def _mix(parts: list[Any]) -> Any:
    return bk.sources.Mix(parts, [1] * len(parts))


def cases() -> Iterator[Case]:
    known = {
        "concat/lists": (_lists, bk.sources.Concat),
        "concat/tables": (_tables, bk.sources.Concat),
        "mix/lists": (_lists, _mix),
        "mix/tables": (_tables, _mix),
        "streams/interleave": (_streams, bk.sources.Interleave),
        "streams/lanes": (_streams, bk.sources.Streams),
        **{f"files/{suffix}": (_files, suffix) for suffix in ("jsonl", "parquet")},
        **{f"columns/{form}": (_columns, form) for form in ("arrays", "table", "samples")},
    }
    for name, parts in known.items():
        yield Case(f"many/{name}", functools.partial(*parts), 500 * EACH, grows=True)
