import os
import pickle
import shutil

import pytest

import batchkit as bk


def make(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(os.fsencode(name))
    return folder


def test_rows_are_the_files_with_the_label_of_their_first_subfolder(tmp_path, caplog):
    names = ["cat/1.jpg", "cat/more/2.JPG", "cat-like/\udce9.jpg", "dog/é.jpg"]
    make(tmp_path, *names, "README", "cat/.DS_Store", ".git/x.jpg", "cat/notes.txt")
    (tmp_path / "cow").mkdir()
    (tmp_path / "cat/loop").symlink_to(tmp_path)
    source = bk.sources.Folder(tmp_path, "*.jpg")
    rows = [
        {"data": os.fsencode(name), "path": name, "label": label}
        for name, label in zip(names, [0, 0, 1, 3])
    ]
    assert source.classes == ["cat", "cat-like", "cow", "dog"]
    assert list(source) == list(pickle.loads(pickle.dumps(source))) == rows
    assert source.__getitems__([3, -4]) == [rows[3], rows[0]]
    assert source.locate([3])[0] == [str(tmp_path / "dog/é.jpg")]
    assert len(bk.sources.Folder(tmp_path)) == 5
    assert not caplog.records


def labels_of(source):
    return {row["path"].partition("/")[0]: row["label"] for row in source}


def test_classes_gives_the_labels_and_must_name_every_subfolder_that_has_rows(tmp_path):
    make(tmp_path, "10/a", "2/a")
    source = bk.sources.Folder(tmp_path, classes=map(str, range(11)))
    assert labels_of(source) == {"10": 10, "2": 2} and len(source.classes) == 11
    with pytest.raises(bk.SourceError, match=r"does not name: 10\.\n.*pattern="):
        bk.sources.Folder(tmp_path, classes=["2"])
    assert labels_of(bk.sources.Folder(tmp_path, "2/*", classes=["2"])) == {"2": 0}
    for classes, error in ("2", TypeError), ({"2"}, TypeError), (["2", "2"], ValueError):
        with pytest.raises(error, match="classes must"):
            bk.sources.Folder(tmp_path, classes=classes)


def test_files_beside_the_subfolders_are_refused_with_both_ways_out(tmp_path):
    make(tmp_path, "1.jpg", "2.jpg", "thumbs/1.jpg")
    with pytest.raises(bk.SourceError, match=r"1.jpg, 2.jpg.\n.*classes=\[\].*pattern='\*/\*'"):
        bk.sources.Folder(tmp_path)
    assert [list(row) for row in bk.sources.Folder(tmp_path, classes=[])] == [["data", "path"]] * 3
    assert labels_of(bk.sources.Folder(tmp_path, "*/*")) == {"thumbs": 0}


def test_a_state_from_before_a_split_took_the_classes_of_train_loads(tmp_path):
    make(tmp_path, "val/cat/1", "val/fox/1")
    first = bk.Loader(bk.sources.Folder(tmp_path / "val"), 1, backend="numpy")
    next(iter(first))
    make(tmp_path, "train/cat/1", "train/dog/1", "train/fox/1")
    loader = bk.Loader(bk.sources.Folder(tmp_path / "val"), 1, backend="numpy")
    loader.load_state_dict({**first.state_dict(), "version": 2})
    assert [batch["label"].item() for batch in loader] == [2]


def test_without_subfolders_there_is_no_label(tmp_path):
    source = bk.sources.Folder(make(tmp_path, "b", "a", "_c"))
    [batch] = bk.Loader(source, 3, num_workers=1, backend="numpy")
    assert dict(batch) == {"data": [b"_c", b"a", b"b"], "path": ["_c", "a", "b"]}
    assert source.classes == []


@pytest.mark.parametrize("pattern, rows", [("**/*.png", 3), ("a/*", 2), ("1.*", 2)])
def test_pattern_is_for_the_name_or_with_a_slash_for_the_path(tmp_path, pattern, rows):
    make(tmp_path, "a/1.png", "a/x/2.png", "b/3.png", "b/1.txt")
    assert len(bk.sources.Folder(tmp_path, pattern)) == rows


def test_fingerprint_follows_the_names_and_labels_not_the_place(tmp_path):
    fingerprint = bk.sources.Folder(make(tmp_path / "one", "b/1", "c/2")).fingerprint()
    moved = shutil.copytree(tmp_path / "one", tmp_path / "two")
    assert bk.sources.Folder(moved).fingerprint() == fingerprint
    (moved / "a").mkdir()
    assert bk.sources.Folder(moved).fingerprint() != fingerprint


def test_path_or_pattern_that_gives_no_file_is_refused(tmp_path):
    with pytest.raises(bk.SourceError, match="no rows"):
        bk.sources.Folder(tmp_path)
    with pytest.raises(bk.SourceError, match=r"such as 'a\.png', matches '\*\.jpg'"):
        bk.sources.Folder(make(tmp_path, "a.png"), "*.jpg")
    with pytest.raises(bk.SourceError, match="is not a folder"):
        bk.sources.Folder(tmp_path / "a.png")


def test_error_of_a_transform_names_the_file_of_its_row(tmp_path):
    (make(tmp_path, "pictures/1.jpg") / "a.jsonl").write_text("1\n[]\n")
    folder, lines = bk.sources.Folder(tmp_path / "pictures"), bk.sources.JsonLines(tmp_path)
    places = {
        folder: r".*/pictures/1\.jpg",
        bk.sources.Concat([[1], lines]): r"row 1 of .*/a\.jsonl",
    }
    for source, place in places.items():
        with pytest.raises(bk.SampleError, match=f"\nThat row is {place}"):
            list(bk.Loader(source, 3, transform=int, backend="numpy"))


def test_what_windows_and_macos_add_gives_no_row_and_shifts_no_label(tmp_path, caplog):
    added = "dog/Thumbs.db", "desktop.ini", "__MACOSX/cat/._1.jpg", "cat/Icon\r"
    source = bk.sources.Folder(make(tmp_path, "cat/1.jpg", "dog/1.jpg", *added))
    assert [(row["path"], row["label"]) for row in source] == [("cat/1.jpg", 0), ("dog/1.jpg", 1)]
    assert not caplog.records
    with pytest.raises(bk.SourceError, match="pattern="):
        bk.sources.Folder(tmp_path / "*/*.jpg")
