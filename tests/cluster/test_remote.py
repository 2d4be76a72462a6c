"""File sources on a real web server and a real S3 client, with faults."""

import gzip
import json
import logging
import os
import pickle
import shutil
import signal
import subprocess
import threading
import traceback

import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

import batchkit as bk
from batchkit._files import _store
from tests.servers import SECRET, Server, size_of
from tests.shards import tar_bytes
from tests.sources.token_files import llmc, megatron, npy, rows_of
from tests.support import eventually, everything, python_command, python_env, run_python

pytestmark = pytest.mark.cluster

FILES, ROWS = 24, 20
TOKENS = np.arange(60_000, dtype="u2")


def payload(row):
    return np.random.default_rng(row).bytes(2000)


def table(rows):
    return pa.table(
        {
            "cls": range(rows),
            "odd": [row % 2 == 1 for row in range(rows)],
            "ids": [[row, row] for row in range(rows)],
            "text": ["é" * row for row in range(rows)],
            "pair": [{"a": row, "b": row / 2} for row in range(rows)],
        }
    )


def write_data(folder):
    for kind in "tar", "tgz", "lines", "pets/cat", "pets/a dog":
        (folder / kind).mkdir(parents=True)
    for number in range(FILES):
        rows = range(number * ROWS, (number + 1) * ROWS)
        pairs = [[(f"{row}.cls", b"%d" % row), (f"{row}.bin", payload(row))] for row in rows]
        shard = tar_bytes(member for pair in pairs for member in pair)
        (folder / f"tar/{number:02}.tar").write_bytes(shard)
        if number < 4:
            (folder / f"tgz/{number:02}.tar.gz").write_bytes(gzip.compress(shard))
            text = "".join(json.dumps({"cls": row, "text": "é" * row}) + "\n" for row in rows)
            name, pack = [("jsonl", bytes), ("jsonl.gz", gzip.compress)][number % 2]
            (folder / f"lines/{number:02}.{name}").write_bytes(pack(text.encode()))
            for pet in "cat", "a dog":
                (folder / f"pets/{pet}/{number}.bin").write_bytes(payload(number)[: 500 * number])
    for kind in "tables", "parts/year=2031", "parts/year=2032":
        (folder / kind).mkdir(parents=True)
        pq.write_table(table(100), folder / kind / "0.parquet", row_group_size=30)
    pa.feather.write_feather(table(50), folder / "tables/1.arrow", "uncompressed", chunksize=20)
    pa.feather.write_feather(table(60), folder / "tables/2.feather", "zstd", chunksize=20)
    with pa.ipc.new_stream(folder / "tables/3.arrows", table(1).schema) as stream:
        stream.write_table(table(70), 20)
    (folder / "tokens").mkdir()
    for number, (write, ids) in enumerate(zip([npy, llmc, megatron], np.split(TOKENS, 3))):
        write(folder / f"tokens/{number}", ids)
    for stray in "tar/_SUCCESS", "tar/README.md", "pets/.hidden":
        (folder / stray).write_text("words")


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    write_data(folder := tmp_path_factory.mktemp("served"))
    with Server(folder) as http, Server(folder, s3=True) as s3:
        yield {"http": http, "s3": s3}


@pytest.fixture(params=["http", "s3"])
def server(request, servers, monkeypatch):
    monkeypatch.setattr(_store, "PAUSES", (0.001,) * 4)
    servers[request.param].reset()
    return servers[request.param]


web_only = pytest.mark.parametrize("server", ["http"], indirect=True)


def indexed(server, tmp_path, path="tar/{00..23}.tar", limit=None):
    """A source whose indexes are in its cache, and none of its pieces."""
    where = server.where(tmp_path / "cache", limit)
    bk.sources.Tar(server.url(path), **where)
    shutil.rmtree(tmp_path / "cache/pieces")
    source = bk.sources.Tar(server.url(path), **where)
    server.reset()
    return source


def numbers(batches):
    return [row for batch in batches for row in batch["cls"].tolist()]


@pytest.mark.parametrize(
    "kind, path",
    [("Tar", "tar/0[0-3].tar"), ("Tar", "tgz/"), ("JsonLines", "lines/"), ("Folder", "pets")],
)
def test_remote_source_gives_the_local_batches_and_downloads_each_byte_once(
    server, tmp_path, kind, path
):
    make = getattr(bk.sources, kind)
    local = make(server.folder / path)
    expected = list(map(everything, bk.Loader(local, 7, shuffle=True, backend="numpy")))
    for workers in 2, 0:
        remote = make(server.url(path), **server.where(tmp_path))
        with bk.Loader(remote, 7, shuffle=True, num_workers=workers, backend="numpy") as loader:
            assert list(map(everything, loader)) == expected
    assert remote.fingerprint() == local.fingerprint()
    paths = set(local.locate(range(len(local)))[0])
    assert server.counts()["bytes"] == sum(map(os.path.getsize, paths))
    last = os.path.relpath(local.locate([len(local) - 1])[0][0], server.folder)
    assert remote.locate([len(local) - 1])[0] == [server.url(last)]


@pytest.mark.parametrize("path, columns", [("tables/", None), ("parts/", ["pair", "year", "odd"])])
def test_remote_tables_give_the_local_batches_and_a_second_run_downloads_nothing(
    server, tmp_path, path, columns
):
    local = bk.sources.Arrow(server.folder / path, columns=columns)
    expected = list(map(everything, bk.Loader(local, 7, shuffle=True, backend="numpy")))
    for workers in 2, 0:
        server.reset()
        remote = bk.sources.Arrow(server.url(path), columns=columns, **server.where(tmp_path))
        with bk.Loader(remote, 7, shuffle=True, num_workers=workers, backend="numpy") as loader:
            assert list(map(everything, loader)) == expected
    np.testing.assert_equal(pickle.loads(pickle.dumps(remote))[-1], local[-1])
    assert remote.pieces().tolist() == local.pieces().tolist()
    assert not columns or remote.fingerprint() == local.fingerprint()
    assert server.counts()["bytes"] == 0


def test_remote_tokens_run_on_across_files_and_a_second_run_downloads_nothing(server, tmp_path):
    expected = rows_of(TOKENS.tolist(), 999, shift=True)
    names = ["tokens/0.npy", "tokens/1.bin", "tokens/2.bin"]
    urls = list(map(server.url, names))
    for workers in 2, 0:
        server.reset()
        source = bk.sources.Tokens(urls, 999, shift=True, **server.where(tmp_path))
        order = bk.ByFile() if workers else True
        with bk.Loader(source, 7, shuffle=order, num_workers=workers, backend="numpy") as loader:
            found = {
                row: {name: values[at].tolist() for name, values in batch.items()}
                for batch in loader
                for at, row in enumerate(batch.indices.tolist())
            }
        assert found == dict(enumerate(expected))
        assert server.counts()["bytes"] <= (1.2 * TOKENS.nbytes if workers else 0)
    local = bk.sources.Tokens([server.folder / name for name in names], 999, shift=True)
    assert source.fingerprint() == local.fingerprint()
    assert source.locate([59])[0] == [server.url("tokens/2.bin")]


def test_ten_of_a_hundred_columns_download_little_more_than_a_tenth(server, tmp_path):
    values = np.random.default_rng(0).random((100, 4000))
    path = server.folder / "wide.parquet"
    pq.write_table(pa.table({f"c{i}": v for i, v in enumerate(values)}), path, row_group_size=2000)
    server.publish()
    columns = [f"c{i}" for i in range(1, 100, 10)]
    source = bk.sources.Arrow(server.url(path.name), columns=columns, **server.where(tmp_path))
    [batch] = bk.Loader(source, 4000, backend="numpy")
    np.testing.assert_equal(list(batch.values()), values[1::10])
    assert server.counts()["bytes"] < 0.12 * path.stat().st_size


@web_only
@pytest.mark.parametrize("name", ["0.parquet", "1.arrow", "3.arrows"])
def test_remote_table_that_is_cut_or_out_of_reach_is_an_error_that_tells_which(
    server, tmp_path, name
):
    whole = (server.folder / "tables" / name).read_bytes()
    (server.folder / f"cut-{name}").write_bytes(whole[:-20])
    with pytest.raises(bk.SourceError, match=f"cut-{name}: .*damaged or cut short"):
        bk.sources.Arrow(server.url(f"cut-{name}"), **server.where(tmp_path))
    source = bk.sources.Arrow(server.url(f"tables/{name}"), **server.where(tmp_path))
    shutil.rmtree(tmp_path / "pieces")
    server.fail("cut")
    with pytest.raises(bk.SourceError, match=f"{name} could not be read at attempt 5"):
        list(bk.Loader(source, 10, max_errors=1000, backend="numpy"))


def test_folders_globs_ranges_and_lists_of_urls_choose_files_by_name(server, tmp_path):
    counts = {
        "tar/": 24,
        "tgz": 4,
        "t*/0[01].*": 4,
        "**/03.tar*": 2,
        "tar/{08..11}.tar": 4,
        "tgz/00.tar.gz": 1,
    }
    for path, files in counts.items():
        assert len(bk.sources.Tar(server.url(path), **server.where(tmp_path))) == files * ROWS
    mixed = [server.url("tar/01.tar"), server.folder / "tar/00.tar"]
    source = bk.sources.Tar(mixed, **server.where(tmp_path))
    assert [row["cls"] for row in source.__getitems__([0, ROWS])] == [ROWS, 0]
    with pytest.raises(bk.SourceError, match=r"has no tar file; it holds 00\.jsonl"):
        bk.sources.Tar(server.url("lines/"), **server.where(tmp_path))


def test_indexes_copied_to_another_machine_spare_it_every_download_but_of_its_rows(
    server, tmp_path
):
    url = server.url("tar/{00..05}.tar")
    bk.sources.Tar(url, **server.where(tmp_path / "one"))
    shutil.copytree(tmp_path / "one/indexes", tmp_path / "other/indexes")
    server.reset()
    source = bk.sources.Tar(url, **server.where(tmp_path / "other"))
    assert server.counts()["bytes"] == 0
    assert source[-1]["bin"] == payload(6 * ROWS - 1)
    assert server.counts()["bytes"] == (server.folder / "tar/05.tar").stat().st_size


@pytest.mark.parametrize("how", ["503", "429", "drop", "cut", "short"])
def test_passing_faults_are_retried_and_change_no_row(server, tmp_path, how):
    # s3fs waits and tries again by itself, which makes each of its faults slow.
    times = 1 if server.s3 else 3
    server.fail(how, times, path="tar/00")
    server.fail("503", times, path="tar/01", method="")
    source = bk.sources.Tar(server.url("tar/{00..01}.tar"), **server.where(tmp_path))
    shutil.rmtree(tmp_path / "pieces")
    server.fail(how, times, path="tar/01")
    assert [row["bin"] for row in source] == list(map(payload, range(2 * ROWS)))
    assert server.counts()["faults"] == 3 * times


@web_only
def test_folder_that_cannot_be_listed_is_not_passed_over(server, tmp_path):
    server.fail("503", path="pets/cat")
    with pytest.raises(bk.SourceError, match=r"pets/cat could not be read.*503"):
        bk.sources.Folder(server.url("pets"), **server.where(tmp_path))


@web_only
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("how", ["503", "cut", "403", "404"])
def test_lasting_fault_is_an_error_and_never_a_skipped_row(server, tmp_path, how, workers):
    source = indexed(server, tmp_path, "tar/{00..02}.tar")
    server.fail(how, path="01.tar")
    loader = bk.Loader(source, ROWS, max_errors=1000, num_workers=workers, backend="numpy")
    seen = []
    with loader, pytest.raises(bk.SourceError, match=r"tar/01\.tar"):
        seen.extend(loader)
    assert numbers(seen) == list(range(ROWS))
    assert server.counts()["faults"] <= 15  # Not again for each row.
    server.reset()
    assert [source[row]["cls"] for row in (0, ROWS)] == [0, ROWS]


@pytest.mark.parametrize("status, words", [("403", "is refused"), ("404", "does not exist")])
def test_refusal_is_explained_at_once_and_shows_no_credentials(
    server, tmp_path, caplog, status, words
):
    caplog.set_level(logging.DEBUG, "batchkit")
    url = server.url("tar/00.tar")
    if not server.s3:
        url = url.replace("://", f"://user:{SECRET}@") + f"?X-Amz-Signature={SECRET}"
    server.fail("503", 1)
    source = bk.sources.Tar(url, **server.where(tmp_path))
    shown = [repr(source), source[0], source.locate([0]), bk.Loader(source, 2).state_dict()]
    shown += [(path, path.is_file() and path.read_bytes()) for path in tmp_path.rglob("*")]
    shutil.rmtree(tmp_path / "pieces")
    server.fail(status, method="")
    for action in lambda: source[0], lambda: bk.sources.Tar(url, **server.where(tmp_path)):
        with pytest.raises(bk.SourceError, match=rf"tar/00\.tar {words}") as error:
            action()
        shown += traceback.format_exception(error.value)
    assert SECRET not in repr(shown) + caplog.text


@web_only
def test_url_that_is_signed_anew_is_the_same_file_and_another_query_is_not(server, tmp_path):
    size = (server.folder / "tar/00.tar").stat().st_size
    for query, downloads in [("id=1&sig=a", 1), ("id=1&sig=b", 1), ("id=2&sig=b", 2)]:
        bk.sources.Tar(server.url(f"tar/00.tar?{query}"), **server.where(tmp_path))[0]
        assert server.counts()["bytes"] == downloads * size


@pytest.mark.parametrize("new", [[("1.cls", b"2")], []], ids=["same size", "emptied"])
def test_file_that_changed_is_an_error_and_a_new_source_reads_the_new_rows(server, tmp_path, new):
    path = server.folder / "changing.tar"
    path.write_bytes(tar_bytes([("1.cls", b"1")]))
    server.publish()
    source = indexed(server, tmp_path, path.name)
    path.write_bytes(tar_bytes(new) if new else b"")
    server.publish()
    with pytest.raises(bk.SourceError, match=r"changing\.tar has changed"):
        source[0]
    path.write_bytes(tar_bytes([("1.cls", b"3")]))
    server.publish()
    again = bk.sources.Tar(server.url(path.name), **server.where(tmp_path / "cache"))
    assert again[0]["cls"] == 3


@web_only
def test_server_that_takes_no_ranges_still_gives_the_rows_of_small_files(server, tmp_path):
    (server.folder / "blank.jsonl").write_text("\n\n1\n\nbad\n")
    source = bk.sources.JsonLines(server.url("blank.jsonl"), **server.where(tmp_path))
    shutil.rmtree(tmp_path / "pieces")
    server.fail("whole")
    assert source[0] == 1
    with pytest.raises(bk.SourceError, match=r"blank\.jsonl, line 5: not valid JSON"):
        source[1]


@pytest.fixture
def own_server(tmp_path_factory):
    """Its counts have nothing of the downloads that other tests' loaders began ahead."""
    with Server(tmp_path_factory.mktemp("served")) as server:
        yield server


def test_large_file_is_fetched_a_span_at_a_time_and_once(own_server, tmp_path):
    server = own_server
    lines = [json.dumps([row, "x" * 999_990]) for row in range(70)]
    (path := server.folder / "large.jsonl").write_text("\n".join(lines))
    try:
        source = bk.sources.JsonLines(server.url(path.name), **server.where(tmp_path))
        assert source.pieces().tolist() == [34, 34, 2]
        assert [row[0] for row in source.__getitems__(range(70))] == list(range(70))
        assert server.counts()["bytes"] == path.stat().st_size
        shutil.rmtree(tmp_path / "pieces")
        server.reset()
        assert source[68][0] == 68
        assert server.counts()["bytes"] < 2_100_000
        server.fail("whole")
        with pytest.raises(bk.SourceError, match="Range requests"):
            source[0]
    finally:
        path.unlink()


@web_only
def test_downloads_run_ahead_side_by_side_within_the_limit_and_fetch_each_piece_once(
    server, tmp_path
):
    total = sum(path.stat().st_size for path in server.folder.glob("tar/*.tar"))
    with Server(server.folder, latency=0.02) as slow:
        source = indexed(slow, tmp_path, limit=total // 4)
        ahead = source.__reader__.stored.ahead()
        ahead.expect(np.arange(FILES), np.arange(FILES))
        assert eventually(lambda: len(list(tmp_path.glob("cache/pieces/*.piece"))) == 2)
        assert slow.counts()["most_at_once"] == 2
        ahead.stop()
        sizes, is_over = [], threading.Event()

        def watch():
            while not is_over.wait(0.002):
                sizes.append(size_of(tmp_path / "cache"))

        threading.Thread(target=watch, daemon=True).start()
        with bk.Loader(source, 10, num_workers=2, prefetch_factor=1, backend="numpy") as loader:
            assert numbers(loader) == list(range(FILES * ROWS))
        is_over.set()
        assert total // 8 < max(sizes) <= total // 4
        assert slow.counts()["bytes"] == total


@web_only
def test_process_killed_in_mid_download_leaves_nothing_that_misleads_or_blocks(server, tmp_path):
    source = indexed(server, tmp_path, "tar/{00..01}.tar")
    server.fail("stall", 1)
    code = "import pickle, sys; pickle.load(sys.stdin.buffer)[0]"
    with subprocess.Popen(python_command(code), stdin=subprocess.PIPE, env=python_env()) as victim:
        victim.stdin.write(pickle.dumps(source))
        victim.stdin.close()
        assert eventually(lambda: server.counts()["bytes"], 100)
        assert list(tmp_path.glob("cache/pieces/*.part"))
        waiting = []
        thread = threading.Thread(target=lambda: waiting.extend(source))
        thread.start()
        thread.join(0.2)
        assert not waiting  # The piece is being fetched, so it is not fetched again.
        victim.send_signal(signal.SIGKILL)
    thread.join()
    assert [row["bin"] for row in waiting] == list(map(payload, range(2 * ROWS)))
    assert not list(tmp_path.glob("cache/pieces/*.part"))


@web_only
def test_full_disk_is_named_and_no_row_is_skipped(server, tmp_path):
    (tmp_path / "small").mkdir()
    program = f"""
        import ctypes, batchkit as bk
        # tools/loopback-only has mounts of its own, and this process makes yet another set.
        libc = ctypes.CDLL(None)
        assert not libc.mount(b"tmpfs", b"{tmp_path}/small", b"tmpfs", 0, b"size=200k")
        source = bk.sources.Tar(
            "{server.url("tar/{00..07}.tar")}", cache_dir="{tmp_path}/small", cache_limit="1GB"
        )
        list(bk.Loader(source, 4, max_errors=1000))
    """
    command = ["unshare", "--map-root-user", "--mount", *python_command(program)]
    done = subprocess.run(command, env=python_env(), capture_output=True, text=True)
    assert f"The cache in {tmp_path}/small cannot be used: No space left" in done.stderr


@web_only
def test_url_without_cache_dir_uses_the_users_cache_folder_from_fresh_workers(server, tmp_path):
    program = f"""
        import batchkit as bk, shutil
        source = bk.sources.Tar("{server.url("tgz/")}")
        shutil.rmtree("{tmp_path}/batchkit/pieces")
        loader = bk.Loader(source, 8, num_workers=2, pool=bk.Processes("spawn"))
        assert [row for batch in loader for row in batch["cls"]] == list(range({4 * ROWS}))
    """
    run_python(program, env={"XDG_CACHE_HOME": str(tmp_path)})
    assert len(list(tmp_path.glob("batchkit/pieces/*.piece"))) == 4


@web_only
def test_url_with_a_space_shows_no_credentials(server, tmp_path):
    with pytest.raises(bk.SourceError, match=r"no such\.tar does not exist") as error:
        bk.sources.Tar(server.url(f"no such.tar?sig={SECRET}"), **server.where(tmp_path))
    assert SECRET not in str(error.value)


def test_partitions_have_their_local_values_however_a_url_escapes_them(server, tmp_path):
    kinds = pa.table({"x": [0, 1], "kind": ["a/b 100%", "é"]})
    pq.write_to_dataset(kinds, server.folder / f"kinds-{server.port}", ["kind"])
    server.publish()
    url = server.url(f"kinds-{server.port}/")
    source = bk.sources.Arrow(url, columns=["x", "kind"], **server.where(tmp_path))
    assert {row["x"]: row["kind"] for row in source} == {0: "a/b 100%", 1: "é"}


def test_client_is_not_held_to_ten_requests_at_once(server, tmp_path):
    source = indexed(server, tmp_path, "tar/{00..15}.tar")
    server.delay(0.5)
    try:
        assert len(source.__getitems__(range(0, len(source), ROWS))) == 16
    finally:
        server.delay(0)
    assert server.counts()["most_at_once"] > 10
