"""Paths and URLs as people write them, and what lies beside the shards."""

import pathlib

import pytest

import batchkit as bk
from tests.shards import tar_bytes
from tests.sources import folders

TAR = tar_bytes([("1.cls", b"1")])


def make(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder


@pytest.mark.main_env
@pytest.mark.parametrize("kind", folders.FORMATS)
def test_each_folder_gives_its_shards_or_a_refusal_whose_glob_works(tmp_path, caplog, kind):
    folders.write(tmp_path / "data", [kind])
    for root in tmp_path / "data", f"local://{tmp_path}/data":
        folders.check(kind, root, cache_dir=tmp_path / "cache")
    assert not [record for record in caplog.records if record.levelno >= 30]


@pytest.mark.main_env
def test_series_are_loaded_from_the_same_files(tmp_path):
    from batchkit.timeseries import Series

    def read(path):
        path += "*" * path.endswith("*/")  # It takes a pathlib.Path, which has no last slash.
        return [record["target"].item() for record in Series.load(path, "D")]

    folders.write(tmp_path, ["JsonLines"])
    folders.check("JsonLines", tmp_path, read)


@pytest.mark.main_env
def test_each_folder_of_classes_gives_its_labels_or_a_refusal(tmp_path):
    folders.write(tmp_path / "data", [])
    for root in tmp_path / "data", f"local://{tmp_path}/data":
        folders.check_classes(root, cache_dir=tmp_path / "cache")


@pytest.mark.parametrize("target", ["v2", "v2/a.tar"])
def test_a_link_does_not_make_a_shard_come_twice(tmp_path, target):
    make(tmp_path, {"v2/a.tar": TAR})
    (tmp_path / "v2/loop").symlink_to(tmp_path)
    assert len(bk.sources.Tar(tmp_path)) == len(bk.sources.Tar(tmp_path / "**/*.tar")) == 1
    (tmp_path / "latest.tar").symlink_to(tmp_path / target)
    with pytest.raises(bk.SourceError, match="are one file"):
        bk.sources.Tar(tmp_path)
    assert len(bk.sources.Tar([tmp_path / "latest.tar", tmp_path / target])) == 2


def test_the_name_of_the_current_folder_is_no_part_of_a_glob(tmp_path, monkeypatch):
    monkeypatch.chdir(make(tmp_path, {"x[1]/a.tar": TAR, "x1/b.tar": TAR}) / "x[1]")
    assert bk.sources.Tar("*.tar").locate([0])[0] == [f"{tmp_path}/x[1]/a.tar"]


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
