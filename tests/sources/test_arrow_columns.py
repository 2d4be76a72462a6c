"""Arrow(columns=), hive partitions, and the fields of structs."""

import os
import pickle
import shutil
import sys

import numpy as np
import pytest

import batchkit as bk
from batchkit.sources import Arrow
from batchkit.sources._tables import _arrow

pytestmark = pytest.mark.main_env("pyarrow")


@pytest.fixture
def pa():
    import pyarrow.parquet

    return pyarrow


def write(pa, path, columns, form="parquet"):
    path.parent.mkdir(parents=True, exist_ok=True)
    table = pa.table(columns)
    if form == "parquet":
        pa.parquet.write_table(table, path, row_group_size=max(len(table) // 2, 1))
        return path
    options = pa.ipc.IpcWriteOptions(compression="lz4" if "lz4" in form else None)
    new = pa.ipc.new_stream if "stream" in form else pa.ipc.new_file
    with new(path, table.schema, options=options) as writer:
        writer.write_table(table, max_chunksize=2)
    return path


def whole(source, **options):
    (batch,) = bk.Loader(source, len(source), backend="numpy", **options)
    return {key: np.asarray(value, object).tolist() for key, value in batch.items()}


FORMS = ["parquet", "file", "file lz4", "stream", "stream lz4"]


@pytest.mark.parametrize("form", FORMS)
def test_only_the_named_columns_are_given_in_their_order(pa, tmp_path, form):
    write(pa, tmp_path / "0.data", {"a": [1, 2, 3], "odd": [0, 0, 0], "a.b": list("xyz")}, form)
    write(pa, tmp_path / "1.data", {"a.b": ["w"], "a": [4], "odd": ["of another type"]}, form)
    source = pickle.loads(pickle.dumps(Arrow(tmp_path, columns=["a.b", "a"])))
    assert list(whole(source).items()) == [("a.b", list("xyzw")), ("a", [1, 2, 3, 4])]
    assert list(source[3].items()) == [("a.b", "w"), ("a", 4)]
    paths, rows = source.locate([3, 2, 0])
    assert [os.path.basename(path) for path in paths] == ["1.data", "0.data", "0.data"]
    assert rows.tolist() == [0, 2, 0]
    assert source.locate([])[0] == []


def test_a_tenth_of_the_columns_reads_about_a_tenth_of_the_bytes(pa, tmp_path):
    def bytes_read():
        with open("/proc/self/io") as counts:
            return int(counts.readline().split()[1])

    values = np.random.default_rng(0).random((100, 6000))
    path = write(pa, tmp_path / "wide.parquet", {f"c{i}": c for i, c in enumerate(values)})
    whole(Arrow(path, columns=["c0"]))  # Imports read files too.
    before = bytes_read()
    source = Arrow(path, columns=[f"c{i}" for i in range(0, 100, 10)])
    assert whole(source)["c90"] == values[90].tolist()
    source.fingerprint()
    assert bytes_read() - before < 0.15 * path.stat().st_size


@pytest.mark.parametrize("form", FORMS)
def test_the_fingerprint_follows_columns_and_partitions_but_not_the_folder(pa, tmp_path, form):
    write(pa, tmp_path / "a" / "k=1" / "0.data", {"x": [1], "y": [2]}, form)
    shutil.copytree(tmp_path / "a", tmp_path / "moved")
    shutil.copytree(tmp_path / "a" / "k=1", tmp_path / "other" / "k=2")
    write(pa, tmp_path / "longer" / "k=1" / "0.data", {"x": [1, 1], "y": [2, 2]}, form)
    first, moved, *others = (
        Arrow(tmp_path / folder, columns=list(columns)).fingerprint()
        for folder, columns in [
            ("a", "xk"), ("moved", "xk"), ("a", "yk"), ("other", "xk"), ("longer", "xk")
        ]
    )  # fmt: skip
    assert first == moved
    assert first not in others


@pytest.mark.parametrize(
    ("columns", "error", "message"),
    [
        ("x", TypeError, "list of names"),
        ([0], TypeError, "list of names"),
        ([], ValueError, "at least one"),
        (["x", "x"], ValueError, "each once"),
        (["z"], bk.SourceError, r"no column 'z'.*\n.*\['x', 'k'\]"),
        (["k"], bk.SourceError, "1.data has no column 'k'"),
    ],
)
def test_wrong_columns_are_refused(pa, tmp_path, columns, error, message):
    write(pa, tmp_path / "k=1" / "0.data", {"x": [1]})
    write(pa, tmp_path / "1.data", {"x": [1]})
    with pytest.raises(error, match=message):
        Arrow(tmp_path, columns=columns)


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        ([-1, 7, 7], [-1, 7, 7]),
        (["007", "7", "8"], ["007", "7", "8"]),
        (["a/b c", "x=é", "z"], ["a/b c", "x=é", "z"]),
        (["1", "2", str(2**63)], ["1", "2", str(2**63)]),
        (["a", "b", None], ["a", "b", None]),
    ],
)
def test_partition_values_are_columns(pa, tmp_path, caplog, labels, expected):
    import pandas as pd

    frame = pd.DataFrame({"x": [0, 1, 2], "label": labels})
    frame.to_parquet(tmp_path / "data", partition_cols=["label"])
    source = Arrow(tmp_path / "data", columns=["label", "x"])
    batch = whole(source)
    assert list(batch) == ["label", "x"]
    assert dict(zip(batch["x"], batch["label"])) == dict(enumerate(expected))
    assert [row["label"] for row in source] == batch["label"]
    assert whole(Arrow(tmp_path / "data", columns=["label"])) == {"label": batch["label"]}
    assert list(whole(Arrow(tmp_path / "data")).items()) == list(batch.items())[::-1]
    assert not caplog.text


def test_a_folder_that_the_user_spelled_out_is_no_column(pa, tmp_path):
    path = write(pa, tmp_path / "lr=0.1" / "0.parquet", {"x": [1]})
    assert list(Arrow(path)) == list(Arrow(path.parent)) == [{"x": 1}]


def test_a_state_from_before_partitions_were_columns_loads(pa, tmp_path):
    path = write(pa, tmp_path / "k=1" / "0.parquet", {"x": [1, 2, 3]})
    first = bk.Loader(Arrow(path), 1, backend="numpy")
    next(iter(first))
    state, loader = first.state_dict(), bk.Loader(Arrow(tmp_path), 1, backend="numpy")
    with pytest.raises(bk.StateError):
        loader.load_state_dict(state)
    loader.load_state_dict({**state, "version": 2})
    assert [(batch["x"].item(), batch["k"].item()) for batch in loader] == [(2, 1), (3, 1)]


@pytest.mark.parametrize("form", ["parquet", "file"])
def test_the_fields_of_a_struct_are_matched_by_name(pa, tmp_path, form):
    first = {"a": 1, "b": 2, "c": {"u": "x", "v": "y"}}
    second = {"c": {"v": "z", "u": None}, "b": 3, "a": 4}
    rows = [{"one": first, "many": [first]}, {"one": second, "many": [None, second]}]
    for number, row in enumerate(rows):
        write(pa, tmp_path / f"{number}.data", {key: [value] for key, value in row.items()}, form)
    assert list(Arrow(tmp_path)) == rows
    [batch] = bk.Loader(Arrow(tmp_path, columns=["one"]), 2, fields={"one.c": bk.Keep()})
    assert (batch["one"]["a"].tolist(), batch["one"]["b"].tolist()) == ([1, 4], [2, 3])
    write(pa, tmp_path / "2.data", {"one": [{"a": 1, "b": 2, "d": first["c"]}]}, form)
    with pytest.raises(bk.SourceError, match="Column 'one' is struct"):
        Arrow(tmp_path, columns=["one"])


def test_more_files_than_may_be_mapped_are_read(pa, tmp_path, monkeypatch):
    monkeypatch.setattr(_arrow, "_MOST_MAPPED", 10)
    for row in range(60):
        write(pa, tmp_path / f"{row:02}.arrow", {"x": [row], "ids": [[row]]}, "file")
    loader = bk.Loader(Arrow(tmp_path), 4, shuffle=True, backend="numpy")
    for batch in [*loader, *loader]:
        assert batch["x"].tolist() == batch["ids"][:, 0].tolist() == batch.indices.tolist()
    if sys.platform == "linux":
        with open("/proc/self/maps") as maps:
            assert 0 < sum(str(tmp_path) in line for line in maps) <= 14


@pytest.mark.parametrize("in_memory", [False, True])
def test_lists_and_strings_take_no_python_work_for_each_row(pa, tmp_path, in_memory, pytestconfig):
    ids = [[row] * (row % 5) for row in range(2000)]
    columns = {"ids": pa.array(ids, pa.list_(pa.int32())), "text": list(map(str, ids))}
    path = write(pa, tmp_path / "0.parquet", columns)
    source = pa.parquet.read_table(path) if in_memory else Arrow(path)
    loader = bk.Loader(source, 2000, fields={"ids": bk.Pad(-1)}, backend="numpy")
    list(loader)
    events = []
    sys.setprofile(lambda *event: events.append(None))
    try:
        (batch,) = loader
    finally:
        sys.setprofile(None)
    assert len(events) < 2000 or "kernels" in pytestconfig.getoption("--without")
    assert batch["ids"].dtype == np.int32
    assert batch["ids"].tolist() == [row + [-1] * (4 - len(row)) for row in ids]
    assert batch["text"] == columns["text"]


def test_folder_that_only_one_of_the_paths_spells_is_no_column(pa, tmp_path):
    folders = [tmp_path / "lr=0.1" / "out", tmp_path / "plain"]
    for folder in folders:
        write(pa, folder / "a.parquet", {"x": [1]})
    assert list(Arrow(folders)) == [{"x": 1}, {"x": 1}]
