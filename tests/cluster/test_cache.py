"""The cache with real servers, and on a disk that is really full."""

import os
import subprocess

import pytest

import batchkit as bk
from tests.servers import Server
from tests.support import python_command, python_env

pytestmark = pytest.mark.cluster


def test_all_that_could_choose_another_file_has_pieces_of_its_own(tmp_path):
    (tmp_path / "a.jsonl").write_text("1\n")
    with Server(tmp_path) as server:
        url = server.url("a.jsonl")

        def is_new(url, **options):
            server.reset()
            bk.sources.JsonLines(url, storage_options=options, cache_dir=tmp_path / "cache")[0]
            return server.counts()["bytes"] > 0

        assert all(is_new(f"{url}?{name}={n}") for name in ("file_token", "sp") for n in (1, 2))
        assert all(is_new(url, headers={"X-Tenant": name}) for name in "ab")
        assert all(is_new(url, client_kwargs={"cookies": {"user": name}}) for name in "ab")
        users = ["a:1", "b:1", "b:2"]
        assert [is_new(url.replace("//", f"//{user}@")) for user in users] == [True, True, False]
        assert is_new(url)
        signatures = ["X-Amz-Date=1&X-Amz-Signature=1", "sv=1&sp=r&se=2&sig=3"]
        signatures += ["Expires=1&Signature=2&Key-Pair-Id=3", "X-Goog-Date=1&X-Goog-Signature=2"]
        assert not any(is_new(f"{url}?{signature}") for signature in signatures)


def test_buckets_of_one_name_on_two_endpoints_share_no_pieces(tmp_path):
    (data := tmp_path / "data").mkdir()
    (data / "a.jsonl").write_text("1\n")
    with Server(data, s3=True) as one, Server(data, s3=True) as other:
        for server, downloads in [(one, 2), (other, 2), (one, 0)]:
            server.reset()
            bk.sources.JsonLines(server.url("a.jsonl"), **server.where(tmp_path / "cache"))[0]
            assert server.counts()["bytes"] == downloads


def test_full_disk_is_named_with_advice_that_applies_and_ends_no_process(tmp_path):
    import pyarrow as pa
    import pyarrow.parquet as pq

    table = pa.table({"start": ["2020-01-01"], "target": [[1.0] * 2_000_000]})
    pq.write_table(table, tmp_path / "a.parquet")
    os.mkdir(small := tmp_path / "small")
    program = f"""
        import ctypes, os, tempfile, numpy as np, pytest, batchkit as bk
        from batchkit.timeseries import Series, Windows

        # tools/loopback-only has mounts of its own, and this process makes yet another set.
        assert not ctypes.CDLL(None).mount(b"tmpfs", b"{small}", b"tmpfs", 0, b"size=1m")
        full = "(?s){small}.*No space left.*"
        os.environ["XDG_CACHE_HOME"] = "{small}"
        with pytest.raises(bk.SourceError, match=full + "Set XDG_CACHE_HOME"):
            Series.load("{tmp_path}/a.parquet", "min", mmap=True)
        os.environ["XDG_CACHE_HOME"] = "{tmp_path}"
        series = Series.load("{tmp_path}/a.parquet", "min", mmap=True)
        tempfile.tempdir = "{small}"
        with pytest.raises(bk.SourceError, match=full + "Set TMPDIR"):
            bk.Loader(Windows(series, 48, 12), 4).peek()
        rows = range(3000), lambda row: np.full(300, row)
        with pytest.raises(bk.SourceError, match=full + "Make room"):
            bk.sources.Cached(*rows, path="{small}/rows")
        assert not ctypes.CDLL(None).mount(b"", b"{small}", b"", 32, b"size=20m")  # A remount.
        assert [row[0] for row in bk.sources.Cached(*rows, path="{small}/rows")] == [*range(3000)]
    """
    command = ["unshare", "--map-root-user", "--mount", *python_command(program)]
    done = subprocess.run(command, env=python_env(), capture_output=True, text=True)
    assert not done.returncode, done.stderr
