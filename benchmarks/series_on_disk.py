"""How much private memory a loader holds while it cuts windows from series on disk."""

import os
import re
import tempfile
import time
from collections.abc import Generator
from contextlib import closing
from pathlib import Path

import numpy as np

from .fresh import Fresh
from .report import Report
from .usage import Tree

POINTS, SERIES_IN_A_FILE, BATCHES, MOST_MEGABYTES = 2000, 25_000, 2000, 200


def _write(folder: Path, files: int, form: str) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    folder.mkdir()
    rng = np.random.default_rng(0)
    offsets = np.arange(SERIES_IN_A_FILE + 1, dtype=np.int32) * POINTS
    target = pa.ListArray.from_arrays(offsets, rng.random(offsets[-1], np.float32))
    for file in range(files):
        ids = [f"series {file}-{row}" for row in range(SERIES_IN_A_FILE)]
        starts = np.datetime64("2011-01-01T00", "s") + 3600 * rng.integers(0, 10**5, len(ids))
        table = pa.table({"item_id": ids, "start": starts, "target": target})
        if form == "Parquet":
            # A file is one row group, as pandas and pyarrow write it by default.
            pq.write_table(table, folder / f"{file:03}.parquet", use_dictionary=False)
            continue
        with pa.ipc.new_file(str(folder / f"{file:03}.arrow"), table.schema) as writer:
            writer.write_table(table, 1024)


def _private_megabytes() -> float:
    """Of the whole program and its workers, without the pages of mapped files."""
    texts = [Path(f"/proc/{each.pid}/smaps_rollup").read_text() for each in Tree().processes]
    return sum(map(int, re.findall(r"Pss_Anon: +(\d+)", "".join(texts)))) * 1024 / 1e6


def _load(folder: Path, workers: int) -> Generator[tuple[float, float, float], None, None]:
    import batchkit as bk
    from batchkit.timeseries import Series, Windows

    os.environ["XDG_CACHE_HOME"] = str(folder / "cache")
    start = time.perf_counter()
    windows = Windows(Series.load(folder / "data", "h", mmap=True), 768, 48, scale="mean")
    opened = time.perf_counter()
    with bk.Loader(
        windows, 64, sampler=windows.sampler(64 * BATCHES), num_workers=workers
    ) as loader:
        batches = sum(1 for _ in loader)
        yield opened - start, batches / (time.perf_counter() - opened), _private_megabytes()


def run(report: Report, files: int) -> None:
    series = files * SERIES_IN_A_FILE
    size = f"{series * POINTS * 4 / 1e9:g} GB"
    report.text(f"### From disk: {size}, {series:,} series of {POINTS:,} points")
    rows, most = [], 0.0
    for form in ("Arrow", "Parquet"):
        with tempfile.TemporaryDirectory() as folder:
            _write(Path(folder, "data"), files, form)
            for workers in (0, 2):
                with closing(Fresh(form, _load, Path(folder), workers)) as steps:
                    seconds, speed, megabytes = next(steps)
                rows.append([form, workers, f"{seconds:.1f}", f"{speed:,.0f}", f"{megabytes:.0f}"])
                most = max(most, megabytes)
    heads = ["files", "workers", "seconds to open", "batches/s", "private MB, with imports"]
    report.table(heads, rows)
    report.text("The first loader decodes the Parquet files into the cache, for the second too.")
    what = f"Private memory with {size} of series on disk"
    report.target(what, f"< {MOST_MEGABYTES} MB", f"{most:.0f} MB", most < MOST_MEGABYTES)
