"""Whether time grows no faster than the data, and whether a start or resume grows at all."""

import gzip
import json
import statistics
import tempfile
import time
import tracemalloc
from collections.abc import Callable, Generator
from contextlib import closing
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from .. import same_data
from ..fresh import Fresh
from ..race import touch
from ..report import Report
from ..usage import Tree
from . import Options

BATCH_SIZE = 64
HUGE = 10**10
TOKEN_FILES = 250
ROW_TOKENS = 16


class Numbers:
    def __init__(self, rows: int) -> None:
        self.rows = rows

    def __len__(self) -> int:
        return self.rows

    def __getitem__(self, row: int) -> dict[str, int]:
        return {"id": row}


def _records(rows: int) -> list[dict[str, Any]]:
    values = np.random.default_rng(0).random((rows, 16)).round(4).tolist()
    return [{"id": row, "values": each} for row, each in enumerate(values)]


def _write_json_lines(path: Path, rows: int) -> None:
    data = "".join(json.dumps(record) + "\n" for record in _records(rows)).encode()
    path.write_bytes(gzip.compress(data, compresslevel=1) if path.suffix == ".gz" else data)


def _write_parquet(path: Path, rows: int) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    # Many row groups, since a reader that decodes one for each row is what this is to catch.
    pq.write_table(pa.Table.from_pylist(_records(rows)), path, row_group_size=1000)


def _passes(reader: str | None, path: Path, rows: int) -> Generator[float, None, None]:
    import batchkit as bk

    while True:
        ids = []
        start = time.perf_counter()
        source = getattr(bk.sources, reader)(path) if reader else Numbers(rows)
        with bk.Loader(source, BATCH_SIZE, shuffle=True) as loader:
            for batch in loader:
                touch(batch)
                ids.append(batch["id"].copy())
        seconds = time.perf_counter() - start
        if not np.array_equal(np.sort(np.concatenate(ids)), np.arange(rows)):
            raise same_data.DifferentData(f"{path.name} did not give each row once")
        yield seconds


def _first_batch(resume: bool) -> Generator[tuple[float, float], None, None]:
    import batchkit as bk

    step = HUGE // BATCH_SIZE // 2 if resume else 0
    start = time.perf_counter()
    with bk.Loader(Numbers(HUGE), BATCH_SIZE, shuffle=True) as loader:
        if resume:
            middle = {"step": step, "position": step * BATCH_SIZE}
            loader.load_state_dict({**loader.state_dict(), **middle})
        batches = iter(loader)
        batch = next(batches)
        seconds, megabytes = time.perf_counter() - start, Tree().megabytes()
        if batch.step != step or not np.array_equal(batch["id"], loader.replay(0, step)["id"]):
            raise same_data.DifferentData(f"the loader did not start at step {step}")
    yield seconds, megabytes


def _write_tokens(folder: Path, rows: int) -> None:
    """Sparse files, which take no room on the disk and hold only zeros."""
    folder.mkdir()
    for number in range(TOKEN_FILES):
        with open(folder / f"{number:03}.bin", "wb") as file:
            file.truncate(rows // TOKEN_FILES * ROW_TOKENS * 2)


def _by_file_starts(
    folder: Path, rows: int, resume: bool
) -> Generator[tuple[float, float], None, None]:
    import batchkit as bk

    step = rows // BATCH_SIZE // 2 if resume else 0

    def to_first_batch() -> float:
        start = time.perf_counter()
        source = bk.sources.Tokens(folder / "*.bin", ROW_TOKENS, dtype="uint16")
        with bk.Loader(source, BATCH_SIZE, shuffle=bk.ByFile()) as loader:
            if resume:
                middle = {"step": step, "position": step * BATCH_SIZE}
                loader.load_state_dict({**loader.state_dict(), **middle})
            batch = next(iter(loader))
            touch(batch)
            seconds = time.perf_counter() - start
            again = loader.replay(0, step).indices
        if (len(source), batch.step) != (rows, step) or not np.array_equal(batch.indices, again):
            raise same_data.DifferentData(f"the loader did not start at step {step} of {rows} rows")
        return seconds

    while True:
        seconds = to_first_batch()
        # Tracing slows the loader down, so memory has a run of its own.
        tracemalloc.start()
        to_first_batch()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        yield seconds, peak / 1e6


def _tenfold(report: Report, options: Options, folder: Path) -> None:
    sources: list[tuple[str, str | None, str, Callable[[Path, int], None] | None]] = [
        ("rows by number", None, "", None),
        ("JSON Lines", "JsonLines", ".jsonl", _write_json_lines),
        ("JSON Lines, gzip", "JsonLines", ".jsonl.gz", _write_json_lines),
    ]
    if find_spec("pyarrow"):
        sources.append(("Parquet", "Arrow", ".parquet", _write_parquet))
    sizes = (2_000, 20_000) if options.quick else (10_000, 100_000)
    lines = []
    for name, reader, suffix, write in sources:
        paths = [folder / f"{rows}{suffix}" for rows in sizes]
        if write:
            for path, rows in zip(paths, sizes):
                write(path, rows)
        with (
            closing(Fresh(name, _passes, reader, paths[0], sizes[0])) as small,
            closing(Fresh(name, _passes, reader, paths[1], sizes[1])) as large,
        ):
            # The first pass pays for imports, which would flatter the ratio.
            _, *rounds = [(next(small), next(large)) for _ in range(options.pace.rounds + 1)]
        short, long = map(statistics.median, zip(*rounds))
        ratios = [more / fewer for fewer, more in rounds]
        ratio, spread = statistics.median(ratios), f"{min(ratios):.1f}x to {max(ratios):.1f}x"
        lines.append((name, f"{short:.3f} s", f"{long:.3f} s", spread, f"{sizes[1] / long:,.0f}"))
        report.target(f"{name}: time for 10x the rows", "<= 10x", f"{ratio:.2f}x", ratio <= 10)
    report.text(
        "Opening the source and one shuffled pass, inline. Work that is exactly linear gives 10x, "
        "so read the result with its range."
    )
    report.table(["source", *(f"{rows:,} rows" for rows in sizes), "range", "rows/s"], lines)


def _huge(report: Report) -> None:
    lines = []
    for name, resume in [("first batch", False), ("resume in the middle", True)]:
        with closing(Fresh(name, _first_batch, resume)) as fresh:
            seconds, megabytes = next(fresh)
        lines.append((name, f"{seconds:.4f}", f"{megabytes:.0f}"))
        measured, met = f"{seconds:.4f} s, {megabytes:.0f} MB", seconds < 1 and megabytes < 100
        report.target(f"10^10 rows: {name}", "< 1 s, < 100 MB", measured, met)
    report.table(["10^10 rows, shuffled", "seconds", "MB, whole process"], lines)


def _by_file(report: Report, options: Options, folder: Path) -> None:
    sizes = 10**6, 10**9
    for rows in sizes:
        _write_tokens(folder / str(rows), rows)
    lines = []
    for name, resume in [("first batch", False), ("resume in the middle", True)]:
        arguments = [(name, _by_file_starts, folder / str(rows), rows, resume) for rows in sizes]
        with closing(Fresh(*arguments[0])) as small, closing(Fresh(*arguments[1])) as large:
            # The first round pays for imports.
            _, *rounds = [(next(small), next(large)) for _ in range(options.pace.rounds + 1)]
        fewer, more = np.median(rounds, axis=0)
        lines.append((name, *(f"{s:.4f} s, {mb:.2f} MB" for s, mb in (fewer, more))))
        for what, ratio in zip(("time", "memory"), (more / fewer).tolist()):
            title = f"ByFile, {name}: {what} for 1,000x the rows"
            report.target(title, "<= 1.25x", f"{ratio:.2f}x", ratio <= 1.25)
    report.text(
        f"Opening {TOKEN_FILES} local token files, and reading one batch in ByFile's order. Memory "
        "is the most that Python and numpy hold at once. The smaller source has one piece in "
        "each file, and the larger has four."
    )
    report.table(["ByFile", "10^6 rows", "10^9 rows"], lines)


def run(report: Report, options: Options) -> None:
    report.text("## Scaling")
    with tempfile.TemporaryDirectory() as folder:
        _tenfold(report, options, Path(folder))
        _by_file(report, options, Path(folder))
    _huge(report)
