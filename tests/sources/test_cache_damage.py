"""Whatever happens to the files of a cache, the rows stay as they are."""

import gzip
import io
import json
import os
import random
import shutil
import tarfile

import numpy as np
import psutil
import pytest

import batchkit as bk
from batchkit.timeseries import Series, Windows
from tests.compatibility.samples import STORED
from tests.support import eventually

pytestmark = pytest.mark.main_env
FILES, ROWS = 4, 60


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    import pyarrow as pa
    import pyarrow.parquet as pq
    import zarr

    root, rng = tmp_path_factory.mktemp("data"), np.random.default_rng(0)
    for number in range(FILES):
        values = rng.integers(1, 60_000, (ROWS, 32))
        lines = "".join(json.dumps({"x": row}) + "\n" for row in values.tolist()).encode()
        (root / f"{number}.jsonl").write_bytes(lines)
        (root / f"{number}.jsonl.gz").write_bytes(gzip.compress(lines))
        values.astype("u2").tofile(root / f"{number}.bin")
        with tarfile.open(root / f"{number}.tar", "w") as archive:
            for key, row in enumerate(values):
                (member := tarfile.TarInfo(f"{key}.bin")).size = row.nbytes
                archive.addfile(member, io.BytesIO(row.tobytes()))
        # Booleans are stored as bits, so the cache keeps a converted copy of them too.
        table = pa.table({"x": list(values), "odd": values[:, 0] % 2 == 1})
        pq.write_table(table, root / f"{number}.parquet", row_group_size=20)
        with pa.ipc.new_file(root / f"{number}.arrow", table.schema) as file:
            file.write_table(table, 20)
        shutil.copy(STORED.parent / "version-3/tfrecord/a.tfrecord", root / f"{number}.tfrecord")
        (root / f"pictures/{number}").mkdir(parents=True)
        for key in range(5):
            (root / f"pictures/{number}/{key}.jpg").write_bytes(rng.bytes(2000))
    series = {"item_id": list("abcdefgh"), "start": ["2020-01-01"] * 8}
    series["target"] = list(rng.random((8, 1000), "f4"))
    pq.write_table(pa.table(series), root / "series.pq", row_group_size=2)
    zarr.create_array(root / "array", data=rng.random((240, 32)), chunks=(40, 32))
    return root


def chunked(root, where):
    import zarr

    return bk.sources.Chunked({"x": zarr.open_array(root / "array", mode="r")}, **where)


def served(kind, pattern, *arguments, **options):
    # This file system of fsspec is the disk, so workers can reach it as they would a server.
    return lambda root, where: kind(f"local://{root}/{pattern}", *arguments, **options, **where)


SOURCES = {
    "JsonLines": served(bk.sources.JsonLines, "*.jsonl"),
    "gzip": lambda root, where: bk.sources.JsonLines(f"{root}/*.jsonl.gz", **where),
    "Tar": served(bk.sources.Tar, "*.tar"),
    "Parquet": served(bk.sources.Arrow, "*.parquet"),
    "Arrow": served(bk.sources.Arrow, "*.arrow"),
    "local Arrow": lambda root, where: bk.sources.Arrow(f"{root}/*.arrow", **where),
    "TFRecord": served(bk.sources.TFRecord, "*.tfrecord"),
    "Tokens": served(bk.sources.Tokens, "*.bin", 16, dtype="u2"),
    "Folder": served(bk.sources.Folder, "pictures"),
    "Chunked": chunked,
    "Series": lambda root, where: Windows(Series.load(root / "series.pq", "D", mmap=True), 900, 90),
}


def damage(cache, draw):
    """Of every piece and of some other files. It leaves their times, as a failing disk would."""
    files = sorted(path for path in cache.rglob("*") if path.is_file())
    assert any(path.suffix == ".piece" for path in files)
    for path in files:
        if path.suffix != ".piece" and draw.random() < 0.6:
            continue
        before = path.stat()
        at = draw.randrange(max(before.st_size, 1))
        with open(path, "r+b") as file:
            file.seek(at)
            kind, byte = draw.choice(["bit", "page", "cut"]), file.read(1) or b"\0"
            file.seek(at if kind == "bit" else at - at % 4096)
            if kind == "cut":
                file.truncate(draw.choice([0, at]))
            elif kind == "bit":
                file.write(bytes([byte[0] ^ 1 << draw.randrange(8)]))
            else:
                file.write(bytes(min(4096, before.st_size - file.tell())))
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
        if path.suffix == ".piece" and draw.random() < 0.2:
            path.unlink()  # As if it were evicted before anybody noticed.


def epoch(loader):
    loader.set_epoch(0)
    return [bk.serde.dumps(dict(batch)) for batch in loader]


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize(
    "kind, workers", [*((kind, 0) for kind in SOURCES), ("Tar", 2), ("Parquet", 2), ("Series", 2)]
)
def test_random_damage_between_epochs_and_runs_changes_no_row(
    data, tmp_path, monkeypatch, kind, workers
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    draw, expected = random.Random(f"{kind} {workers}"), None
    for _ in range(2):
        source = SOURCES[kind](data, {"cache_dir": tmp_path / "batchkit"})
        options = {"num_workers": workers, "pool": bk.Processes("fork")} if workers else {}
        if kind == "TFRecord":  # Its rows are ragged.
            options["transform"] = lambda row: {"text": repr(row)}
        with bk.Loader(
            source, 8, shuffle=True, seed=0, max_errors=999, backend="numpy", **options
        ) as loader:
            for _ in range(3):
                found = epoch(loader)
                assert found == (expected := expected or found)
                wait_until_idle(loader)
                damage(tmp_path, draw)


def wait_until_idle(loader):
    """Workers go on into the next epoch, and a write during a read of mapped memory is unseen."""
    workers = [psutil.Process(pid) for pid in loader.worker_pids]
    assert eventually(lambda: all(each.status() == psutil.STATUS_SLEEPING for each in workers))
