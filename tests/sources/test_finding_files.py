"""Paths and URLs as people write them, and what lies beside the shards."""

import gzip
import pathlib

import pytest

import batchkit as bk
from tests.shards import tar_bytes

TAR = tar_bytes([("1.cls", b"1")])
LINE = b'{"cls": 1}\n'


def make(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder


@pytest.mark.main_env
@pytest.mark.parametrize(
    "kind, files, rows, warning",
    [
        ("Tar", {"a.tar": TAR, "_b.tar": TAR, "_SUCCESS": b""}, 1, "leading '_': _b.tar."),
        ("Tar", {"a.tar": TAR, "a.tar.gz": gzip.compress(TAR)}, 2, "as rows: a.tar.gz."),
        ("Tar", {"1/a.tar": TAR, "2/a.tar": TAR, "_SUCCESS": b""}, 2, None),
        ("JsonLines", {"a.jsonl": LINE, "dataset_info.json": b"{}"}, 2, "rows: dataset_info.json."),
        ("JsonLines", {"0.json": LINE, "1.json": LINE}, 2, None),
    ],
)
def test_a_file_that_may_be_lost_or_come_twice_is_named(
    tmp_path, caplog, kind, files, rows, warning
):
    url = f"local://{make(tmp_path / 'data', files)}"
    for path in [url, tmp_path / "data"] if kind == "Tar" else [url]:
        caplog.clear()
        assert len(getattr(bk.sources, kind)(path, cache_dir=tmp_path / "cache")) == rows
        assert [warning in message for message in caplog.messages] == ([True] if warning else [])


def test_a_glob_reads_files_without_an_extension_if_it_matches_no_others(tmp_path):
    make(tmp_path, {"000000_0": TAR, "000001_0": TAR, "notes.txt": b""})
    assert len(bk.sources.Tar(tmp_path / "*")) == 2


def test_a_path_may_be_a_file_uri_and_a_set_of_paths_must_be_sorted(tmp_path):
    make(tmp_path, {"é x/a.tar": TAR, "100%25/a.tar": TAR})
    assert len(bk.sources.Tar([(tmp_path / "é x").as_uri(), f"file://{tmp_path}/100%25"])) == 2
    with pytest.raises(TypeError, match="sorted"):
        bk.sources.Tar(tmp_path.glob("*"))


@pytest.mark.parametrize("kind", ["Tar", "JsonLines", "Folder"])
@pytest.mark.parametrize(
    "path, advice",
    [
        (pathlib.Path("http://me:hidden@127.0.0.1/a?sig=hidden"), "URL as a str"),
        ("pipe:curl -H 'Authorization: hidden' http://127.0.0.1/a", "URL itself"),
    ],
)
def test_a_url_in_a_form_that_cannot_be_read_is_refused_and_not_quoted(kind, path, advice):
    with pytest.raises(bk.SourceError, match=advice) as error:
        getattr(bk.sources, kind)(path)
    assert "hidden" not in str(error.value)


@pytest.mark.main_env
@pytest.mark.parametrize("kind", ["Tar", "JsonLines", "Arrow"])
@pytest.mark.parametrize(
    "data, cause",
    [
        (b"version https://git-lfs.github.com/spec/v1\nsize 12\n", "git lfs pull"),
        (b"\n<!DOCTYPE html><html>Sign in</html>", "is a web page"),
        (b"PK\3\4" + bytes(999), "is a zip archive"),
        (TAR, "bk.sources.Tar"),
    ],
    ids=["lfs", "html", "zip", "tar"],
)
def test_a_file_of_another_format_is_refused_as_what_it_is(tmp_path, kind, data, cause):
    if (kind, data) == ("Tar", TAR):
        data, cause = b"PAR1", "bk.sources.Arrow"
    with pytest.raises(bk.SourceError, match=f"(?s)a\\.data .*{cause}"):
        getattr(bk.sources, kind)(make(tmp_path, {"a.data": data}) / "a.data")
