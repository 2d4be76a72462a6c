"""Tar shards and Parquet files: on the disk, and on a server that answers after 30 ms."""

import json
import subprocess
import sys
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ..fresh import Failed
from ..race import Pace
from ..report import Report
from . import Job, Measurement, Peer, ours, torch_loader, torch_sides
from ._job import our_loader

BATCH = 64
SHARDS = 32
SAMPLES = 256  # In each tar shard, of 16 kB.
GROUPS, GROUP_ROWS = 4, 512  # In each Parquet file, of 128 tokens.
LATENCY = 0.03
ROOT = Path(__file__).parents[2]


def samples() -> Any:
    rng = np.random.default_rng(0)
    return ({"jpg": rng.bytes(16_000), "cls": row} for row in range(SHARDS * SAMPLES))


def write_shards(folder: Path) -> None:
    from tests.shards import tar_bytes

    rows = samples()
    for number in range(SHARDS):
        members = []
        for _, row in zip(range(SAMPLES), rows):
            key = f"{row['cls']:06}"
            members += [(f"{key}.cls", b"%d" % row["cls"]), (f"{key}.jpg", row["jpg"])]
        (folder / f"{number:02}.tar").write_bytes(tar_bytes(members))


def write_tables(folder: Path) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    rng, rows = np.random.default_rng(0), GROUPS * GROUP_ROWS
    for number in range(SHARDS):
        tokens = list(rng.integers(50_000, size=(rows, 128), dtype=np.int32))
        table = pa.table({"cls": np.arange(rows) + number * rows, "tokens": tokens})
        pq.write_table(table, folder / f"{number:02}.parquet", row_group_size=GROUP_ROWS)
    wide = pa.table({f"c{number}": rng.random(40_000, np.float32) for number in range(100)})
    (folder / "wide").mkdir()
    pq.write_table(wide, folder / "wide/0.parquet", row_group_size=10_000)


def names(root: object, extension: str) -> list[str]:
    return [f"{str(root).rstrip('/')}/{number:02}.{extension}" for number in range(SHARDS)]


def our_shards(root: object, num_workers: int, **where: Any) -> Any:
    import batchkit as bk

    source = bk.sources.Tar(names(root, "tar"), **where)
    return our_loader(source, BATCH, shuffle=True, num_workers=num_workers)


def our_tables(root: object, num_workers: int, **where: Any) -> Any:
    import batchkit as bk

    source = bk.sources.Arrow(names(root, "parquet"), **where)
    return our_loader(source, BATCH, shuffle=True, num_workers=num_workers)


def collate(rows: list[dict[str, Any]]) -> dict[str, Any]:
    fields = {name: [row[name] for row in rows] for name in ("__key__", "jpg") if name in rows[0]}
    return {**fields, "cls": np.array([int(row["cls"]) for row in rows])}


def their_shards(root: object, num_workers: int) -> Any:
    import webdataset

    rows = webdataset.WebDataset(names(root, "tar"), shardshuffle=SHARDS).shuffle(1000)
    return torch_loader(rows, BATCH, num_workers, collate_fn=collate)


def on_a_server(name: str, report: Report, folder: Path, pace: Pace) -> None:
    """The clients of cloud storage know outside addresses, so they run where none is in reach."""
    isolated = [sys.executable, str(ROOT / "tools/loopback-only")]
    if subprocess.run([*isolated, "--check"], capture_output=True).returncode:
        return report.text("Left out: no network namespace can be made here.")
    command = [sys.executable, "-m", f"{__package__}._served", name, str(folder), str(pace.rounds)]
    done = subprocess.run([*isolated, *command], cwd=ROOT, capture_output=True, text=True)
    if done.returncode:
        raise Failed(f"{name} gave no result:\n{done.stderr}")
    result = json.loads(done.stdout.splitlines()[-1])
    report.table(result["header"], result["rows"])
    for target in result.get("targets", ()):
        report.target(*target)
    for peer, goal, measured in result.get("ratios", ()):
        report.charted[name, peer] = measured
        if goal is not None:
            report.ratio(f"{name}: batchkit / {peer}", goal, measured)


def served(name: str, about: str, write: Any) -> Measurement:
    return Measurement(name, about, partial(on_a_server, name), write)


JOBS = [
    Job(
        "tar-local",
        "tar shards of 16 kB samples on the disk, shuffled and undecoded, in batches of 64",
        ours(our_shards),
        [Peer("webdataset", 3, torch_sides(their_shards, "webdataset"))],
        write_shards,
    ),
    served("tar-remote", "a first epoch of the same shards, indexed, 30 ms away", write_shards),
    served("tar-warm", "the same shards from a warm cache", write_shards),
    served("tar-litdata", "the same samples in litdata's format, on disk and on S3", write_shards),
    served("parquet-remote", "a first epoch of Parquet files of tokens, 30 ms away", write_tables),
    served("parquet-warm", "the same files from a warm cache", write_tables),
    served("parquet-10-of-100", "the bytes that 10 of 100 columns download", write_tables),
]
