"""What a loader takes as a source, as it is."""

import sys

import numpy as np
import pytest

import batchkit as bk
from batchkit.sources import Subset
from tests.support import everything, indices, plain

COLUMNS = {
    "x": np.arange(40, dtype=">f4").reshape(10, 4)[:, ::2],
    "y": np.arange(10, dtype=np.int16),
    "name": np.array([f"n{i}" for i in range(10)]),
    "meta": {"ids": [[1] * i for i in range(10)]},
}


@pytest.mark.parametrize("count", [0, 2])
@pytest.mark.parametrize("transform", [None, dict])
def test_columns_give_the_batches_that_their_rows_would(count, transform):
    rows = [
        {"x": COLUMNS["x"][i], "y": np.int16(i), "name": f"n{i}", "meta": {"ids": [1] * i}}
        for i in range(10)
    ]
    options = {"shuffle": True, "fields": {"meta.ids": bk.Pad(), "x": bk.Stack("f8")}}
    batches = list(bk.Loader(COLUMNS, 4, transform=transform, num_workers=count, **options))
    assert list(map(everything, batches)) == list(map(everything, bk.Loader(rows, 4, **options)))
    assert (batches[0]["x"].dtype, batches[0]["y"].dtype) == (np.float64, np.int16)


@pytest.mark.parametrize("wrap", [dict, lambda columns: Subset(columns, range(len(columns["y"])))])
def test_columns_take_no_python_work_for_each_row(wrap):
    def work(rows):
        columns = {"x": np.zeros((rows, 3)), "y": np.arange(rows)}
        loader, events = bk.Loader(wrap(columns), rows, shuffle=True), []
        sys.settrace(lambda *_: (count := lambda *_: events.append(1) or count))
        try:
            (batch,) = loader
        finally:
            sys.settrace(None)
        assert (batch["y"] == batch.indices).all()
        return len(events)

    assert 0 < work(100) > work(9100) - 1000


def test_a_transform_cannot_change_the_columns():
    columns = {"x": np.ones((2, 300_000))}
    list(bk.Loader(columns, transform=lambda row: row["x"].__imul__(0)))
    assert columns["x"].all()


def test_a_dataframe_and_a_series_are_read_by_position():
    import pandas as pd

    frame = pd.DataFrame({"x": np.float32([1, 2, 3]), "s": list("abc")}, index=[2, 0, 7])
    (batch,) = bk.Loader(frame, 3, num_workers=1)
    assert (plain(batch), batch["x"].dtype) == ({"x": [1, 2, 3], "s": ["a", "b", "c"]}, np.float32)
    assert plain(list(bk.Loader(frame["x"], 2))) == [[1, 2], [3]]


@pytest.mark.main_env("pyarrow")
@pytest.mark.parametrize("count", [0, 2])
def test_arrow_tables_and_files_give_the_same_batches(count, tmp_path):
    import pyarrow as pa
    import pyarrow.parquet as pq

    table = pa.table({"i": range(9), "ids": [[i] * i for i in range(9)], "s": list("abcdefghi")})
    pq.write_table(table, tmp_path / "t.parquet", row_group_size=2)
    options = {"shuffle": True, "fields": {"ids": bk.Pad(-1)}, "num_workers": count}
    expected = list(map(everything, bk.Loader(table.to_pylist(), 4, **options)))
    for source in (table, dict(zip(table.column_names, table.columns)), bk.sources.Arrow(tmp_path)):
        assert list(map(everything, bk.Loader(source, 4, **options))) == expected


@pytest.mark.backend("torch")
def test_tensors_are_columns_and_a_transform_still_gets_tensors():
    import torch

    source = torch.utils.data.TensorDataset(torch.eye(2), torch.tensor([5, 6]))
    assert plain(list(bk.Loader(source, 2))) == [[[[1, 0], [0, 1]], [5, 6]]]
    assert plain(list(bk.Loader(source, 2, transform=lambda row: row[1].neg()))) == [[-5, -6]]


def test_a_dict_with_numbers_for_keys_holds_rows():
    assert plain(list(bk.Loader({1: [3, 4], 0: [1, 2]}, 2))) == [[[1, 2], [3, 4]]]


@pytest.mark.main_env
@pytest.mark.parametrize("count", [0, 2])
def test_hugging_face_datasets_work_as_they_are(count):
    import datasets

    dataset = datasets.Dataset.from_dict({"i": list(range(9)), "s": list("abcdefghi")})
    for source in (dataset, dataset.with_format("numpy")):
        for batch in bk.Loader(source, 4, shuffle=True, num_workers=count):
            assert plain(batch["i"]) == batch.indices.tolist()
    stream = dataset.to_iterable_dataset(num_shards=3)
    loader = bk.Loader(stream.shuffle(seed=0), 9, transform=dict, num_workers=count)
    (first,), (second,) = loader, loader
    assert sorted(first["i"]) == sorted(second["i"]) == list(range(9)) == indices([first])[0]
    assert plain(first) != plain(second)
    with pytest.raises(bk.SourceError, match=r"dataset\['train'\]"):
        bk.Loader(datasets.DatasetDict(train=dataset))


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ({"x": [1, 2], "y": np.zeros(3)}, "column 'x' has 2 rows but column 'y' has 3"),
        ({"x": [1], "y": 5}, "column 'y' is a int with no rows"),
        ({"text": "abc"}, "column 'text' is a str"),
        ({}, "no rows"),
        ("train.jsonl", "JsonLines"),
        (5, "not a source of rows"),
    ],
)
def test_what_is_no_source_is_refused(source, words):
    with pytest.raises(bk.SourceError, match=words):
        bk.Loader(source)
