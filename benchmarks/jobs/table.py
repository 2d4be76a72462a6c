"""A recommender's table: many narrow columns, in large shuffled batches."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from . import Job, Peer, Side, ours
from ._job import our_loader

BATCH = 4096
ROWS = 100 * BATCH
COLUMNS = 39


def write_table(folder: Path) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    values = np.random.default_rng(0).integers(100_000, size=(COLUMNS, ROWS), dtype=np.int32)
    table = pa.table({f"c{number}": column for number, column in enumerate(values)})
    pq.write_table(table, folder / "table.parquet", row_group_size=100_000, use_dictionary=False)


def our_table(folder: Path, num_workers: int) -> Any:
    import batchkit as bk

    source = bk.sources.Arrow(folder / "table.parquet")
    return our_loader(source, BATCH, shuffle=True, num_workers=num_workers)


class Take:
    def __init__(self, folder: Path) -> None:
        import pyarrow.parquet as pq

        table = pq.read_table(folder / "table.parquet")
        self.columns = {name: table[name].to_numpy() for name in table.column_names}
        self.rng = np.random.default_rng(0)

    def __iter__(self) -> Iterator[dict[str, np.ndarray]]:
        for rows in self.rng.permutation(ROWS).reshape(-1, BATCH):
            yield {name: column.take(rows) for name, column in self.columns.items()}


JOBS = [
    Job(
        "parquet-columns",
        "39 int32 Parquet columns, shuffled, in batches of 4,096",
        ours(our_table, "pyarrow"),
        [Peer("columns in memory", 1.2, [Side("np.take", Take)])],
        write_table,
    )
]
