"""Each source, and the plain way to open the same data and take rows from it."""

import functools
import io
import os
import pickle
import struct
import tarfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import batchkit as bk

from ._columns import COLUMNS, Data

Take = Callable[[np.ndarray], Any]
_LENGTH = struct.Struct("<I")


class Source(NamedTuple):
    """`store(data, path)` gives what the user has, and `ours` and `plain` open that.

    The plain side gives a function from row numbers to rows in `form`: an Arrow "table", a dict of
    "arrays" or of "lists", or "samples", which are `fresh` if no one else holds them. `digest` is
    what a plain state keeps, to notice that the data has changed.
    """

    store: Callable[[Data, Path], Any]
    ours: Callable[[Any], Any]
    plain: Callable[[Any], Take]
    form: str
    digest: Callable[[Any], Any]
    takes: Callable[[str, bool], bool] = lambda kind, nulls: True
    fresh: bool = True
    most_rows: int = 10**9


def _same(stored: Any) -> Any:
    return stored


def _in_json(kind: str, nulls: bool) -> bool:
    return COLUMNS[kind].in_json


def _as_objects(kind: str, nulls: bool) -> bool:
    return kind not in ("category", "time")


def _in_arrays(kind: str, nulls: bool) -> bool:
    return not nulls and kind in ("int", "float", "bool", "vector")


def _written(write: Callable[[Data, Path], object], suffix: str) -> Callable[[Data, Path], Path]:
    def store(data: Data, folder: Path) -> Path:
        path = folder / f"{data.kind}-{data.nulls}-{data.rows}-{len(data.names)}{suffix}"
        if not path.exists():
            write(data, path)
        return path

    return store


def _crc_of_pickle(stored: Any) -> int:
    return zlib.crc32(pickle.dumps(stored))


def _crc_of_file(path: Path) -> int:
    return zlib.crc32(path.read_bytes())


def _stamp(path: Path) -> tuple[int, int]:
    found = path.stat()
    return found.st_size, found.st_mtime_ns


def _samples(samples: Any) -> Take:
    return lambda rows: [samples[row] for row in rows.tolist()]


def _decoded(records: list[bytes], decode: Callable[[bytes], Any]) -> Take:
    return lambda rows: [decode(records[row]) for row in rows.tolist()]


def _arrays(arrays: Any) -> Take:
    return lambda rows: {name: array[rows] for name, array in arrays.items()}


def _lists(lists: dict[str, list[Any]]) -> Take:
    def take(rows: np.ndarray) -> dict[str, list[Any]]:
        numbers = rows.tolist()
        return {name: [values[row] for row in numbers] for name, values in lists.items()}

    return take


def _table(table: pa.Table) -> Take:
    return table.combine_chunks().to_batches()[0].take


class Dataset:
    def __init__(self, samples: list[Any]) -> None:
        self.samples = samples

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, row: int) -> Any:
        return self.samples[row]


class Own(bk.sources.Source):
    def __init__(self, arrays: dict[str, np.ndarray]) -> None:
        self.arrays = arrays

    def __len__(self) -> int:
        return len(self.arrays["id"])

    def read(self, rows: np.ndarray, empty: Any) -> Any:
        return {name: array[rows] for name, array in self.arrays.items()}


class Messages(bk.sources.Records):
    suffixes = (".messages",)

    def scan(self, file: Any) -> Iterator[int]:
        while head := file.read(_LENGTH.size):
            yield file.tell() - len(head)
            file.seek(*_LENGTH.unpack(head), 1)

    def parse(self, record: bytes) -> Any:
        return msgspec.msgpack.decode(record[_LENGTH.size :])


def _write_messages(data: Data, path: Path) -> None:
    records = map(msgspec.msgpack.encode, data.samples)
    path.write_bytes(b"".join(_LENGTH.pack(len(record)) + record for record in records))


def _messages(path: Path) -> Take:
    records = []
    with path.open("rb") as file:
        while head := file.read(_LENGTH.size):
            records.append(file.read(*_LENGTH.unpack(head)))
    return _decoded(records, msgspec.msgpack.decode)


def _write_lines(data: Data, path: Path) -> None:
    path.write_bytes(msgspec.json.Encoder().encode_lines(data.samples))


def _write_tar(data: Data, path: Path) -> None:
    with tarfile.open(path, "w", format=tarfile.USTAR_FORMAT) as shard:
        for sample in data.samples:
            member, content = tarfile.TarInfo(f"{sample['id']}.json"), msgspec.json.encode(sample)
            member.size = len(content)
            shard.addfile(member, io.BytesIO(content))


def _tar(path: Path) -> Take:
    with tarfile.open(path) as shard:
        return _decoded([shard.extractfile(each).read() for each in shard], msgspec.json.decode)


def _write_files(data: Data, path: Path) -> None:
    path.mkdir()
    for sample in data.samples:
        (path / f"{sample['id']:07}.bin").write_bytes(msgspec.json.encode(sample))


def _files(path: Path) -> Take:
    def read(name: str) -> Any:
        with open(name, "rb", buffering=0) as file:
            return msgspec.json.decode(file.read())

    return _decoded(sorted(entry.path for entry in os.scandir(path) if entry.is_file()), read)


def _write_feather(data: Data, path: Path) -> None:
    with pa.ipc.new_file(path, data.table.schema) as file:
        file.write_table(data.table, 10_000)


def _pandas(data: Data, _: Path) -> Any:
    import pandas as pd

    return data.table.to_pandas(types_mapper=pd.ArrowDtype if data.nulls else None)


def _polars(data: Data, _: Path) -> Any:
    import polars

    return polars.from_arrow(data.table)


def _of_polars(frame: Any) -> Take:
    return _table(frame.to_arrow())


def _hugging_face(data: Data, _: Path) -> Any:
    import datasets

    return datasets.Dataset(data.table, fingerprint="breadth")


def _write_hdf5(data: Data, path: Path) -> None:
    import h5py

    with h5py.File(path, "w") as file:
        for name, array in data.arrays.items():
            file.create_dataset(name, data=array, chunks=(min(4096, data.rows), *array.shape[1:]))


def _hdf5(path: Path) -> dict[str, Any]:
    import h5py

    return dict(h5py.File(path))


def _write_zarr(data: Data, path: Path) -> None:
    import zarr

    for name, array in data.arrays.items():
        zarr.create_array(path / name, data=array, chunks=(4096, *array.shape[1:]))


def _zarr(path: Path) -> dict[str, Any]:
    import zarr

    return {each.name: zarr.open_array(each, mode="r") for each in sorted(path.iterdir())}


def _chunked(write: Any, suffix: str, opened: Callable[[Path], dict[str, Any]]) -> Source:
    return Source(
        _written(write, suffix),
        lambda path: bk.sources.Chunked(opened(path)),
        lambda path: _arrays({name: array[:] for name, array in opened(path).items()}),
        "arrays",
        _stamp,
        _in_arrays,
    )


def _halves(rows: Any) -> list[Any]:
    return [rows[: len(rows) // 2], rows[len(rows) // 2 :]]


def _backwards(rows: Any) -> Any:
    return bk.sources.Subset(rows, np.arange(len(rows))[::-1])


_LIST = Source(
    lambda data, _: data.samples, _same, _samples, "samples", _crc_of_pickle, _as_objects, False
)
_TABLE = Source(lambda data, _: data.table, _same, _table, "table", _crc_of_pickle)
_ARRAYS = Source(lambda data, _: data.arrays, _same, _arrays, "arrays", _crc_of_pickle, _in_arrays)
_FILE = functools.partial(Source, form="samples", digest=_crc_of_file, takes=_in_json)
_COMBINED = {
    "concat": lambda rows: bk.sources.Concat(_halves(rows)),
    "subset": _backwards,
    "mix": lambda rows: bk.sources.Mix(_halves(rows), [1, 1]),
}

SOURCES = {
    "list": _LIST,
    "dataset": _LIST._replace(ours=Dataset, plain=lambda samples: _samples(Dataset(samples))),
    "lists": _LIST._replace(store=lambda data, _: data.lists, plain=_lists, form="lists"),
    "arrays": _ARRAYS,
    "own": _ARRAYS._replace(ours=Own),
    "table": _TABLE,
    "pandas": _TABLE._replace(store=_pandas, plain=lambda frame: _table(pa.table(frame))),
    "polars": _TABLE._replace(store=_polars, plain=_of_polars),
    "datasets": _TABLE._replace(
        store=_hugging_face,
        plain=lambda dataset: _table(dataset.data.table),
        takes=lambda kind, nulls: kind not in ("category", "time", "vector"),
    ),
    "parquet": Source(
        _written(lambda data, path: pq.write_table(data.table, path, 10_000), ".parquet"),
        bk.sources.Arrow,
        lambda path: _table(pq.read_table(path)),
        "table",
        _stamp,
        # Parquet cannot read back a null in place of a list of fixed size.
        lambda kind, nulls: (kind, nulls) != ("vector", True),
    ),
    "feather": Source(
        _written(_write_feather, ".feather"),
        bk.sources.Arrow,
        lambda path: _table(pa.ipc.open_file(pa.memory_map(str(path))).read_all()),
        "table",
        _stamp,
    ),
    "jsonlines": _FILE(
        _written(_write_lines, ".jsonl"),
        bk.sources.JsonLines,
        lambda path: _decoded(path.read_bytes().splitlines(), msgspec.json.decode),
    ),
    "records": _FILE(_written(_write_messages, ".messages"), Messages, _messages),
    "tar": _FILE(_written(_write_tar, ".tar"), bk.sources.Tar, _tar, most_rows=4096),
    "folder": _FILE(
        _written(_write_files, "-files"), bk.sources.Folder, _files, digest=_stamp, most_rows=4096
    ),
    "hdf5": _chunked(_write_hdf5, ".h5", _hdf5),
    "zarr": _chunked(_write_zarr, ".zarr", _zarr),
    "cached": _LIST._replace(
        ours=bk.sources.Cached,
        plain=lambda samples: _decoded(list(map(pickle.dumps, samples)), pickle.loads),
        fresh=True,
    ),
    **{f"{name}-lists": _LIST._replace(ours=make) for name, make in _COMBINED.items()},
    **{f"{name}-tables": _TABLE._replace(ours=make) for name, make in _COMBINED.items()},
}

# These sources give the sample inside their own row, so their loaders need a transform.
UNWRAP = {"tar": lambda row: row["json"], "folder": lambda row: msgspec.json.decode(row["data"])}
