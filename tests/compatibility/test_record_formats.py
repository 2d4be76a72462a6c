"""Caches hold the indexes of record files, and states hold their fingerprints."""

import datetime as dt
import shutil

import pytest

import batchkit as bk
from tests.compatibility.samples import STORED

SAMPLE = STORED.parent / "version-3" / "tfrecord"


def remote_source(cache):
    import fsspec

    (memory := fsspec.filesystem("memory")).put_file(SAMPLE / "a.tfrecord", "/a.tfrecord")
    memory.store["/a.tfrecord"].created = dt.datetime(2031, 1, 1, tzinfo=dt.timezone.utc)
    return bk.sources.TFRecord("memory://a.tfrecord", cache_dir=cache)


@pytest.mark.main_env
def test_a_stored_index_of_a_tfrecord_file_is_used_as_it_is(tmp_path):
    shutil.copytree(SAMPLE / "indexes", tmp_path / "indexes")
    before = {path: path.stat().st_ino for path in tmp_path.glob("indexes/*")}
    source = remote_source(tmp_path)
    assert {path: path.stat().st_ino for path in tmp_path.glob("*/*")} == before
    assert [row["id"].item() for row in source] == list(range(20, 30))
    assert source.fingerprint() == bk.sources.TFRecord(SAMPLE).fingerprint() == "bdb41093979912b1"


def test_the_fingerprint_of_a_users_format_stays(tmp_path):
    class Pairs(bk.sources.Records):
        suffixes = (".bin",)

        def scan(self, file):
            return range(0, file.seek(0, 2), 2)

        def parse(self, record):
            return record

    (tmp_path / "a.bin").write_bytes(b"abcdef")
    assert Pairs(tmp_path).fingerprint() == "97eff842d34fdbd5"
