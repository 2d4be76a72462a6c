"""Joined rows never give two classes one label."""

import pytest

import batchkit as bk
from batchkit.sources import Arrow, Concat, Folder, Mix, Subset
from tests.sources.test_folder import make

JOINS = [
    Concat,
    lambda parts: Concat([Concat([[{}], Subset(parts[0], [0, 1])]), parts[1]]),
    lambda parts: Mix(parts, [1, 1]),
    lambda parts: Mix({"a": parts[0]}, {"a": 1}).then(1, {"a": 1, "b": 1}, add={"b": parts[1]}),
]
CLASH = "0 is 'cat' in .*, but 'dog' in "


@pytest.mark.parametrize("join", JOINS)
def test_folders_are_joined_only_with_one_numbering(tmp_path, join):
    make(tmp_path, "a/cat/1", "a/dog/1", "b/dog/1", "b/eel/1")
    with pytest.raises(bk.SourceError, match=CLASH):
        join([Folder(tmp_path / part) for part in "ab"])
    join([Folder(tmp_path / "a"), Folder(tmp_path / "b", classes=["cat", "dog", "eel"])])
    join([Folder(tmp_path / part, classes=[]) for part in "ab"])


@pytest.mark.main_env("datasets")
def test_class_labels_are_joined_only_with_one_numbering(tmp_path):
    import datasets

    tables = []
    for number, names in enumerate([["cat", "dog"], ["dog", "eel"]]):
        features = datasets.Features(
            label=datasets.ClassLabel(names=names), x=datasets.Value("int8")
        )
        tables.append(datasets.Dataset.from_dict({"label": [0, 1], "x": [0, 0]}, features))
        tables[-1].to_parquet(tmp_path / f"{number}.parquet")
    files = [Arrow(path) for path in sorted(tmp_path.iterdir())]
    for join, parts in (Concat, tables), (Concat, files), (Arrow, tmp_path):
        with pytest.raises(bk.SourceError, match=CLASH):
            join(parts)
    assert len(Arrow(tmp_path, columns=["x"])) == 4
    numbers = {"cat": 0, "dog": 1, "eel": 2}
    aligned = Concat([table.align_labels_with_mapping(numbers, "label") for table in tables])
    assert [row["label"] for row in aligned] == [0, 1, 1, 2]
