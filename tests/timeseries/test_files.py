import json

import numpy as np
import pytest

import batchkit as bk
from batchkit.timeseries import Series

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")

LINE = '{"start": "2031-02-03", "target": [1, 2]}\n'


def dataset(freq, length, dimensions=()):
    from gluonts.dataset.common import ListDataset

    rng = np.random.default_rng(0)
    records = []
    for number in range(3):
        target = rng.random((*dimensions, length + number))
        target[..., 1:3] = np.nan, np.inf
        records.append(
            {
                "item_id": f"item {number}",
                "start": f"2031-02-0{number + 3} 04:15",
                "target": target,
                "feat_static_cat": [number],
                "feat_dynamic_real": rng.random((2, length + number)),
            }
        )
    return ListDataset(records, freq, one_dim_target=not dimensions)


def assert_loads_what_was_saved(folder, writer, freq, dimensions=()):
    from gluonts.dataset.common import MetaData, TrainDatasets

    train, test = dataset(freq, 5, dimensions), dataset(freq, 7, dimensions)
    TrainDatasets(MetaData(freq=freq), train, test).save(folder, writer)
    (file,) = (folder / "test").iterdir()
    for path, wanted in [(folder, train), (folder / "test", test), (str(file), test)]:
        np.testing.assert_equal(list(Series.load(path)), wanted)


@pytest.mark.parametrize("freq", ["1H", "D", "B", "W", "2W", "M", "Q", "Y", "15min"])
@pytest.mark.parametrize("use_gzip", [False, True])
@pytest.mark.gluonts
def test_json_lines_that_gluonts_wrote_are_read(tmp_path, freq, use_gzip):
    from gluonts.dataset.jsonl import JsonLinesWriter

    assert_loads_what_was_saved(tmp_path / "data", JsonLinesWriter(use_gzip), freq)


@pytest.mark.main_env("pyarrow")
@pytest.mark.parametrize("form", ["file", "stream", "nested", "zstd", "parquet"])
@pytest.mark.parametrize(("freq", "dimensions"), [("h", ()), ("W", (2,)), ("M", ())])
@pytest.mark.gluonts
def test_arrow_and_parquet_that_gluonts_wrote_are_read(tmp_path, form, freq, dimensions):
    from gluonts.dataset.arrow import ArrowWriter, ParquetWriter

    writers = {
        "file": ArrowWriter(),
        "stream": ArrowWriter(stream=True, suffix=".arrow"),
        "nested": ArrowWriter(flatten_arrays=False),
        "zstd": ArrowWriter(compression="zstd"),
        "parquet": ParquetWriter(),
    }
    assert_loads_what_was_saved(tmp_path / "data", writers[form], freq, dimensions)


def test_every_spelling_of_a_missing_value_is_nan_in_a_file_from_windows(tmp_path):
    text = '\ufeff{"start": "2031-02-03", "target": [1, NaN, "NaN", null]}\r\n\r\n'
    (tmp_path / "data.json").write_bytes(text.encode())
    (record,) = Series.load(tmp_path / "data.json", "D")
    np.testing.assert_array_equal(record["target"], [1, np.nan, np.nan, np.nan])


def test_shards_are_read_in_order_and_an_empty_one_is_harmless(tmp_path):
    for name, text in {"a.json": LINE, "b.json": "", "c.json": LINE.replace("1,", "3,")}.items():
        (tmp_path / name).write_text(text)
    (tmp_path / "metadata.json").write_text(json.dumps({"freq": "D"}))
    series = Series.load(tmp_path)
    assert [(each["item_id"], each["target"][0]) for each in series] == [(0, 1), (1, 3)]
    assert (series.freq, Series.load(tmp_path, "h").freq) == ("D", "h")


@pytest.mark.parametrize(
    ("files", "freq", "message"),
    [
        ({"data.json": LINE}, None, "Pass freq"),
        ({"data.json": LINE, "metadata.json": "{}"}, None, "metadata.json does not give"),
        ({"data.json": LINE, "metadata.json": "{"}, None, "metadata.json does not give"),
        ({"data.json": LINE + "\n" + LINE[:20]}, "D", "data.json, line 3: not valid JSON"),
        (
            {"data.json": LINE + LINE.replace("2]", '"x"]')},
            "D",
            "line 2: target of series 1 holds 'x'",
        ),
        ({"data.json": LINE + "\n5"}, "D", "data.json, line 3: record 1 is of type int"),
        ({"data.json": f"[{LINE.strip()}]"}, "D", "Give Series.from_records the list"),
        ({"data.json": ""}, "D", "no rows"),
        ({"train.json": LINE, "test.json": LINE}, "D", "several splits: train.json, test.json"),
        ({"notes.txt": "hello"}, "D", "has no JSON Lines"),
    ],
)
def test_a_bad_dataset_is_refused_with_its_place(tmp_path, files, freq, message):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    with pytest.raises(bk.SourceError, match=message):
        Series.load(tmp_path, freq)


@pytest.mark.main_env("pyarrow")
def test_a_parquet_shard_with_no_rows_is_passed_over(tmp_path):
    import pandas as pd

    frame = pd.DataFrame({"start": ["2031-01-01"], "target": [[1.0, 2.0]]})
    frame.to_parquet(tmp_path / "0.parquet")
    frame.iloc[:0].to_parquet(tmp_path / "1.parquet")
    series = Series.load(tmp_path, "D")
    assert [record["target"].tolist() for record in series] == [[1, 2]]
