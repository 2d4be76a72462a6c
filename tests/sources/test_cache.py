"""The cache of pieces, behind fsspec's file system in memory. Real servers are in tests/cluster."""

import gzip
import io
import os
import subprocess
import sys
import tarfile
import uuid
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

import batchkit as bk
from batchkit._core._locks import locks_in
from tests.servers import size_of
from tests.support import eventually

PIECE = 10_000  # The bytes of each file, which has ten rows.


def text(number):
    return "".join(f"{row:999}\n" for row in range(10 * number, 10 * number + 10)).encode()


@pytest.fixture
def bucket():
    import fsspec

    memory, root = fsspec.filesystem("memory"), f"memory://{uuid.uuid4().hex}"
    for number in range(40):
        memory.pipe(f"{root}/{number:02}.jsonl", text(number))
    yield root
    memory.rm(root, recursive=True)


def held(cache):
    """The number of each file that the cache holds."""
    try:
        return {int(path.read_bytes()[:999]) // 10 for path in cache.glob("pieces/*.piece")}
    except FileNotFoundError:
        return held(cache)


def emptied(cache):
    for path in cache.glob("pieces/*.piece"):
        path.unlink()


@pytest.mark.main_env
def test_cache_stays_under_its_limit_and_deletes_only_its_own_files(bucket, tmp_path):
    (tmp_path / "pieces").mkdir()
    others = [tmp_path / name for name in ("notes", "pieces/mine.piece", "pieces/a.part")]
    for path in others:
        path.touch()
    source = bk.sources.JsonLines(bucket, cache_dir=tmp_path, cache_limit="50 kB")
    for row in np.random.default_rng(0).permutation(400)[:60].tolist():
        assert source[row] == row
        assert size_of(tmp_path) <= 50_000
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(source.__getitem__, range(0, 400, 7))) == list(range(0, 400, 7))
    assert source.__getitems__(range(400)) == list(range(400))
    assert 4 * PIECE < size_of(tmp_path) <= 50_000
    assert all(path.exists() for path in others)
    assert len(list(tmp_path.glob("indexes/*"))) == 40


@pytest.mark.main_env
def test_pieces_come_ahead_of_the_reading_and_those_that_have_passed_go(bucket, tmp_path):
    source = bk.sources.JsonLines(bucket, cache_dir=tmp_path, cache_limit=25 * PIECE)
    emptied(tmp_path)
    with bk.Loader(source, 10, backend="numpy") as loader:
        for number, batch in enumerate(loader):
            ahead = set(range(number, min(number + 4, 40)))
            assert eventually(lambda ahead=ahead: held(tmp_path) >= ahead)
            assert max(held(tmp_path)) == max(ahead)
            assert batch[0] == 10 * number
    assert len(held(tmp_path)) > 20 and held(tmp_path) == set(range(min(held(tmp_path)), 40))


@pytest.mark.main_env
def test_loaders_that_share_a_source_each_have_their_pieces_fetched_ahead(bucket, tmp_path):
    source = bk.sources.JsonLines(bucket, cache_dir=tmp_path, cache_limit=25 * PIECE)
    emptied(tmp_path)
    halves = [bk.sources.Subset(source, range(start, start + 200)) for start in (0, 200)]
    for step, _ in zip(range(5), zip(*(bk.Loader(half, 10, backend="numpy") for half in halves))):
        assert eventually(lambda step=step: held(tmp_path) >= {step + 2, step + 22})


@pytest.mark.main_env
def test_loader_fetches_ahead_until_it_is_closed_and_keeps_its_workers(tmp_path):
    # The file system in memory would be empty in a worker that is not forked.
    for number in range(40):
        (tmp_path / f"{number:02}.jsonl").write_bytes(text(number))
    url = f"local://{tmp_path}/*.jsonl"
    source = bk.sources.JsonLines(url, cache_dir=tmp_path, cache_limit=25 * PIECE)
    emptied(tmp_path)
    with bk.Loader(source, 5, num_workers=1, prefetch_factor=1, backend="numpy") as loader:
        first = next(iter(loader))
        assert first.tolist() == [0, 1, 2, 3, 4]
        assert eventually(lambda: held(tmp_path) == {0, 1, 2, 3})
        workers = loader.worker_pids
        assert [sum(map(len, loader)) for _ in range(2)] == [400, 400]
        assert loader.worker_pids == workers
        batches = iter(loader)
        next(batches)
        pins = locks_in(f"{tmp_path}/pieces/batchkit.lock")._held
        assert pins
    assert eventually(lambda: not pins)


@pytest.mark.main_env
def test_files_in_an_archive_are_read_by_a_chained_url(bucket, tmp_path):
    import fsspec

    with fsspec.open(f"{bucket}/all.zip", "wb") as file, zipfile.ZipFile(file, "w") as archive:
        for number in range(3):
            archive.writestr(f"in/{number}.jsonl", text(number))
    source = bk.sources.JsonLines(f"zip://in/*.jsonl::{bucket}/all.zip", cache_dir=tmp_path)
    emptied(tmp_path)
    assert list(source) == list(range(30))
    assert source.locate([29])[0] == [f"zip://in/2.jsonl::{bucket}/all.zip"]


@pytest.mark.main_env
def test_rows_are_announced_through_the_sources_that_are_made_of_others(bucket, tmp_path):
    source = bk.sources.JsonLines(bucket, cache_dir=tmp_path)
    emptied(tmp_path)
    joined = bk.sources.Concat([[0] * 5, bk.sources.Subset(source, [70, 390, 200])])
    mixed = bk.sources.Mix([joined, [0]], [1, 1], shuffle=False)
    others = np.flatnonzero(mixed.locate(range(len(mixed)))[1] != 7).tolist()
    loader = bk.Loader(bk.sources.Subset(mixed, others), 1, backend="numpy")
    batches = iter(loader)
    assert next(batches).tolist() == [0]
    assert eventually(lambda: held(tmp_path) == {7, 39})


@pytest.mark.main_env
def test_evicted_row_groups_are_unmapped_so_that_they_leave_the_disk(tmp_path):
    import pyarrow as pa
    import pyarrow.parquet as pq

    table = pa.table({"x": np.arange(40_000), "odd": np.arange(40_000) % 2 == 1})
    pq.write_table(table, tmp_path / "a.parquet", row_group_size=1000)
    source = bk.sources.Arrow(tmp_path / "a.parquet", cache_dir=tmp_path / "c", cache_limit=60_000)
    for batch in bk.Loader(source, 500, backend="numpy"):
        assert (batch["x"] == batch.indices).all() and (batch["odd"] == batch.indices % 2).all()
        assert size_of(tmp_path / "c") <= 60_000
    mapped = [m for m in psutil.Process().memory_maps(False) if str(tmp_path / "c") in m.path]
    assert 0 < len(mapped) <= 24


@pytest.mark.main_env
def test_row_groups_that_far_outgrow_their_footers_figure_do_not_jam_the_cache(tmp_path):
    import pyarrow as pa
    import pyarrow.parquet as pq

    table = pa.table({"text": ["x" * 100] * 20_000})
    pq.write_table(table, tmp_path / "a.parquet", row_group_size=1000, write_statistics=False)
    source = bk.sources.Arrow(tmp_path / "a.parquet", cache_dir=tmp_path / "c", cache_limit="400kB")
    batches = bk.Loader(source, 500, backend="numpy")
    assert [set(batch["text"]) for batch in batches] == [{"x" * 100}] * 40


@pytest.mark.main_env
def test_a_program_may_end_while_row_groups_are_being_fetched(tmp_path):
    import pyarrow as pa
    import pyarrow.parquet as pq

    pq.write_table(pa.table({"x": np.arange(200_000)}), tmp_path / "a.parquet", row_group_size=500)
    for run in range(3):
        source = f"bk.sources.Arrow('local://{tmp_path}/a.parquet', cache_dir='{tmp_path}/{run}')"
        code = f"import batchkit as bk; batches = iter(bk.Loader({source})); next(batches)"
        done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
        assert (done.returncode, done.stderr) == (0, "")


def test_local_files_with_a_cache_are_indexed_and_unpacked_once_for_all_runs(tmp_path):
    (path := tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(text(0)))
    first = bk.sources.JsonLines(path, cache_dir=tmp_path / "cache")
    # Blanked behind the source's back: only the cache can give the rows now.
    status = path.stat()
    path.write_bytes(bytes(status.st_size))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    again = bk.sources.JsonLines(path, cache_dir=tmp_path / "cache")
    assert list(again) == list(range(10))
    assert again.fingerprint() == first.fingerprint()
    path.write_bytes(gzip.compress(text(1)))
    assert list(bk.sources.JsonLines(path, cache_dir=tmp_path / "cache")) == list(range(10, 20))
    with pytest.raises(bk.SourceError, match="has changed"):
        again[0]


def test_entries_that_are_cut_or_damaged_are_made_again(tmp_path, caplog):
    (path := tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(text(0)))
    source = bk.sources.JsonLines(path, cache_dir=tmp_path / "cache")
    for entry in tmp_path.glob("cache/*/*.index"), tmp_path.glob("cache/*/*.piece"):
        for file in entry:
            file.write_bytes(file.read_bytes()[:-5])
    assert list(source) == list(range(10))
    assert list(bk.sources.JsonLines(path, cache_dir=tmp_path / "cache")) == list(range(10))
    assert "is damaged, and is made again" in caplog.text


def test_limit_that_no_piece_fits_is_refused_at_the_start_with_a_figure_that_works(tmp_path):
    (path := tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(text(0)))
    with pytest.raises(bk.SourceError, match=r"(?s)a\.jsonl\.gz takes 10000 bytes.*least 40000"):
        bk.sources.JsonLines(path, cache_dir=tmp_path, cache_limit=9999)
    with pytest.raises(bk.SourceError, match="least 40000"):  # Its seal takes room too.
        bk.sources.JsonLines(path, cache_dir=tmp_path / "new", cache_limit=PIECE)
    assert bk.sources.JsonLines(path, cache_dir=tmp_path, cache_limit=40000)[9] == 9


@pytest.mark.parametrize(
    "limit, size", [("50GB", 50 * 10**9), (" 1.5 MiB", 3 << 19), ("2t", 2 * 10**12), (5e4, 50_000)]
)
def test_limit_is_bytes_or_text(tmp_path, limit, size):
    (path := tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(text(0)))
    assert (
        bk.sources.JsonLines(path, cache_dir=tmp_path, cache_limit=limit).__reader__.stored.limit
        == size
    )


@pytest.mark.parametrize(
    "name, value",
    [
        *(("cache_limit", limit) for limit in ["lots", "-1GB", 0, True, float("nan")]),
        ("cache_dir", "s3://bucket/cache"),
        ("storage_options", "key=secret"),
    ],
)
def test_keyword_that_makes_no_sense_is_refused_by_name(tmp_path, name, value):
    with pytest.raises((TypeError, ValueError), match=name):
        bk.sources.Tar(tmp_path, **{name: value})


def test_cache_folder_that_cannot_be_used_is_named(tmp_path):
    (path := tmp_path / "a.jsonl").write_bytes(text(0))
    with pytest.raises(bk.SourceError, match=r"(?s)cache in .*a\.jsonl cannot.*Set cache_dir"):
        bk.sources.JsonLines(path, cache_dir=path)


@pytest.mark.parametrize("has_cache", [False, True])
def test_rows_are_announced_only_to_a_source_that_has_a_cache(tmp_path, has_cache):
    heard = []
    (path := tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(text(0)))
    lines = bk.sources.JsonLines(path, cache_dir=tmp_path / "cache" if has_cache else None)
    source = bk.sources.Concat([lines, [1, 2]])
    source.__reader__.needs = lambda rows, places: heard.extend(rows.tolist()) or ()
    assert len(list(bk.Loader(source, 4, backend="numpy"))) == 3
    assert heard == list(range(12 * has_cache))


@pytest.mark.main_env
@pytest.mark.parametrize("kind", ["zip", "tar"])
def test_archives_with_members_alike_give_their_own_rows_and_so_does_one_rewritten(tmp_path, kind):
    def write(name, row):
        if kind == "tar":  # The member has the same time in each, as in a reproducible build.
            with tarfile.open(tmp_path / name, "w") as archive:
                (member := tarfile.TarInfo("a.jsonl")).size, member.mtime = 2, 1
                archive.addfile(member, io.BytesIO(b"%d\n" % row))
        else:
            with zipfile.ZipFile(tmp_path / name, "w") as archive:
                archive.writestr("a.jsonl", f"{row}\n")
        os.utime(tmp_path / name, (row, row))
        return f"{kind}://a.jsonl::{tmp_path}/{name}"

    urls = [write("one", 1), write("other", 2)]
    assert list(bk.sources.JsonLines(urls, cache_dir=tmp_path / "cache")) == [1, 2]
    assert list(bk.sources.JsonLines(write("one", 3), cache_dir=tmp_path / "cache")) == [3]


@pytest.mark.main_env
def test_cache_of_fsspec_in_front_of_a_url_is_refused_by_name(bucket, tmp_path):
    with pytest.raises(bk.SourceError, match=r"(?s)starts with simplecache::.*Leave that out"):
        bk.sources.JsonLines(f"simplecache::{bucket}/00.jsonl", cache_dir=tmp_path)


@pytest.mark.main_env
def test_nothing_of_a_file_without_a_version_serves_a_later_source(bucket, tmp_path):
    import fsspec

    memory = fsspec.filesystem("memory")
    for number in range(2):
        memory.pipe(url := f"{bucket}/timeless.jsonl", text(number))
        memory.store[memory._strip_protocol(url)].created = None
        assert bk.sources.JsonLines(url, cache_dir=tmp_path)[0] == 10 * number
        del memory.store[memory._strip_protocol(url)]
    assert not list(tmp_path.glob("indexes/*"))


def test_pieces_without_seals_are_not_trusted_and_give_their_room_back(tmp_path):
    (path := tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(text(0)))
    bk.sources.JsonLines(path, cache_dir=tmp_path)
    (piece,) = tmp_path.glob("pieces/*.piece")
    piece.with_suffix(".seal").unlink()
    for stale in piece, piece.with_stem("0" * 40):
        stale.write_bytes(text(1))
    (tmp_path / "pieces/batchkit.lock").write_bytes((2 * PIECE).to_bytes(8, "little"))
    assert list(bk.sources.JsonLines(path, cache_dir=tmp_path)) == list(range(10))
    assert held(tmp_path) == {0}


@pytest.mark.main_env
def test_full_cache_is_listed_no_more_often_for_more_files(tmp_path, monkeypatch):
    import fsspec

    listed, listdir = [], os.listdir
    monkeypatch.setattr(os, "listdir", lambda at: listed.extend(names := listdir(at)) or names)
    fsspec.filesystem("memory").pipe({f"/many/{n}.jsonl": text(n) for n in range(400)})
    limit = 200 * PIECE
    source = bk.sources.JsonLines("memory://many", cache_dir=tmp_path, cache_limit=limit)
    assert source.__getitems__(range(0, 4000, 10))
    assert len(listed) < 10 * 400 and 0.9 * limit < size_of(tmp_path) <= limit
