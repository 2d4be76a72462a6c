"""A null is missing, and NaN is a value."""

import json

import numpy as np
import pandas as pd
import pytest

import batchkit as bk
from batchkit.sources import Arrow, Cached, Concat, JsonLines
from batchkit.transforms import Cast, Filter

pytestmark = pytest.mark.main_env("pyarrow")

NAN = float("nan")
VALUES = [1.5, None, NAN, None]


def table(values=VALUES, kind="float32"):
    import pyarrow as pa

    return pa.table({"x": pa.array(values, kind)})


def parquet(folder):
    import pyarrow.parquet as pq

    pq.write_table(table(), folder / "a.parquet", row_group_size=1)
    return Arrow(folder)


def json_lines(folder):
    (folder / "a.jsonl").write_text("\n".join(json.dumps({"x": value}) for value in VALUES))
    return JsonLines(folder)


def nullable(_):
    values = np.array([1.5, 7, NAN, 7], "f4")
    return pd.DataFrame({"x": pd.arrays.FloatingArray(values, values == 7)})


def hugging_face(_):
    import datasets

    return datasets.Dataset(table())


def polars(_):
    import polars as pl

    return pl.from_arrow(table())


def column(source, rule=None, size=4, **options):
    fields = None if rule is None else {"x": rule}
    with bk.Loader(source, size, fields=fields, backend="numpy", **options) as loader:
        return np.concatenate([batch["x"] for batch in loader])


@pytest.mark.parametrize(
    "make",
    [
        lambda _: table(),
        lambda _: table(kind="float64"),
        lambda _: table().cast(table([], "float16").schema),
        lambda _: {"x": table()["x"].dictionary_encode()},
        lambda _: table().to_pandas(types_mapper=pd.ArrowDtype),
        lambda _: pd.DataFrame({"x": pd.Series([1.5, pd.NA, NAN, None], dtype=object)}),
        lambda _: Concat([table(VALUES[:2]), table(VALUES[2:], "float64")]),
        lambda _: Cached(table()),
        lambda folder: Cached(table(), path=folder),
        parquet,
        json_lines,
        nullable,
        pytest.param(hugging_face, marks=pytest.mark.main_env),
        pytest.param(polars, marks=pytest.mark.main_env("polars")),
    ],
)
def test_every_kind_of_table_fills_its_nulls_and_keeps_its_nans(make, tmp_path):
    source = make(tmp_path)
    for size in 1, 4:
        np.testing.assert_array_equal(
            column(source, bk.Stack(missing=-1), size), [1.5, -1, NAN, -1]
        )


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"transform": lambda row: {"x": row["x"]}},
        {"transform": Cast(x="float64") + Cast(x="float32")},
        {"transform": Filter(bool), "num_workers": 1},
    ],
)
def test_a_null_stays_one_on_every_route_and_is_nan_without_missing(options):
    for size in 1, 4:
        filled = column(table(), bk.Stack(missing=0.1), size, **options)
        np.testing.assert_array_equal(filled, np.array([1.5, 0.1, NAN, 0.1], "f4"), strict=True)
    assert np.isnan(column(table(), **options)).tolist() == [False, True, True, True]


@pytest.mark.parametrize("dtype", [None, "float32", "float64", "float16"])
@pytest.mark.parametrize("missing", [0.1, -1, np.float64(0.1), np.float32(2)])
def test_columns_of_any_length_are_filled_as_their_samples_are(dtype, missing):
    source, rule = table(VALUES * 300), bk.Stack(dtype, missing=missing)
    for size in 100, 1200:
        expected = column(source, rule, size, transform=dict)
        np.testing.assert_array_equal(column(source, rule, size), expected, strict=True)


@pytest.mark.main_env
@pytest.mark.parametrize("form", ["torch", "numpy"])
@pytest.mark.parametrize("transform", [None, dict])
def test_a_hugging_face_format_keeps_its_nulls_apart_from_nan(form, transform):
    import datasets

    for values in [1.5, None, NAN, None], [1, None, 2, None]:
        dataset = datasets.Dataset.from_dict({"x": values}).select([3, 2, 1, 0]).with_format(form)
        for size in 1, 4:
            got = column(dataset, bk.Stack(missing=-1), size, transform=transform)
            np.testing.assert_array_equal(got, [-1, values[2], -1, values[0]])


def test_nulls_among_times_categories_and_the_fields_of_a_struct_are_filled():
    day = np.datetime64("2031-01-01")
    assert column(table([None, 1], "date32"), bk.Stack(missing=day))[0] == day
    frame = pd.DataFrame({"x": pd.Categorical([1.5, None])})
    assert column(frame, bk.Stack(missing=0)).tolist() == [1.5, 0]
    nested = table([{"y": 1.5}, {"y": None}, None], None)
    batch = bk.Loader(nested, 3, fields={"x.y": bk.Stack(missing=0)}).peek()
    assert batch["x"]["y"].tolist() == [1.5, 0, 0]


@pytest.mark.parametrize("rule", [None, bk.Stack(), bk.Pad(missing=[]), bk.Ragged()])
def test_the_advice_for_a_null_inside_a_list_works(rule):
    def replace(row):
        return {"x": [0 if x is None else x for x in row["x"]]}

    source = table([[1, 2], [3, None]], None)
    with pytest.raises(bk.CollateError, match=r"(?s)inside a list in row 1.*0 if x is None"):
        column(source, rule)
    assert column(source, rule, transform=replace).ravel().tolist() == [1, 2, 3, 0]


def test_a_state_from_when_nulls_were_plain_nans_loads():
    import pyarrow as pa

    source = table().append_column("s", pa.array([{"y": None}, {"y": 1.0}, None, None]))
    loader = bk.Loader(source, 2, fields={"s": bk.Drop()})
    state = """{"version": 1, "epoch": 0, "step": 1, "position": 2, "finished": false,
    "skipped": 0, "opening": null, "steps": [2, 1, null], "origin": null, "rows": 4,
    "source": "55909e375909500a", "seed": 0, "order": "in turn", "sampler_ranks":
    null, "shuffle_window": null, "cycles": false, "tasks": "batches", "shard":
    null}"""
    loader.load_state_dict(json.loads(state))
    assert [batch.indices.tolist() for batch in loader] == [[2, 3]]
