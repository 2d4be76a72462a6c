"""Frames as people have them, and forecasts in their terms."""

import datetime as dt
import json

import numpy as np
import pandas as pd
import pytest

import batchkit as bk
from batchkit.timeseries import Series, Windows

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

NAMES = {"item_id": "shop", "timestamp": "time", "target": "y"}
NAN = np.nan


def frame_of(times):
    parts = [
        pd.DataFrame({"shop": shop, "time": times, "y": np.arange(len(times)) + base})
        for shop, base in [("south", 100.0), ("north", 1.0)]
    ]
    return pd.concat(parts, ignore_index=True)


def times_of(start, freq, **options):
    return pd.date_range(start, periods=14, freq=freq, **options)


def perfect(windows):
    (batch,) = bk.Loader(windows, len(windows))
    return windows.to_dataframe(batch.indices, batch["future_target"])


BERLIN = times_of("2031-03-24", "D", tz="Europe/Berlin")
TIMES = {
    "Fridays": times_of("2031-01-03", "W-FRI"),
    "month ends": times_of("2031-01-31", "ME"),
    "month starts": times_of("2031-01-01", "MS"),
    "the 30th": pd.Index([pd.Timestamp("2031-01-30") + pd.DateOffset(months=n) for n in range(14)]),
    "quarter ends": times_of("2031-03-31", "QE"),
    "ends of February": times_of("2031-02-28", "YE-FEB"),
    "business days": times_of("2031-01-01 17:30", "B"),
    "half past": times_of("2031-01-01 00:30", "h"),
    "seconds as the unit": times_of("2031-01-01 00:07", "15min", unit="s"),
    "hours into summer time": times_of("2031-03-29 15:00", "h", tz="Europe/Berlin"),
    "days into summer time": times_of("2031-03-19", "D", tz="Europe/Berlin"),
    "periods": pd.period_range("2031-01", periods=14, freq="M"),
    "dates": times_of("2031-01-03", "W-FRI").date,
    "datetimes with offsets": pd.Index([dt.datetime.fromisoformat(str(t)) for t in BERLIN], object),
    "text": times_of("2031-01-31", "ME").strftime("%Y-%m-%d"),
    "text with a clock": times_of("2031-01-01 20:30", "h").strftime("%Y-%m-%dT%H:%M:%S.000Z"),
    "text with offsets": BERLIN.map(str),
    "Unix times": 1_700_000_001 + 3600 * np.arange(14),
    "integers": np.arange(10, 80, 5, dtype=np.int32),
}


@pytest.mark.parametrize("kind", TIMES)
def test_forecasts_join_the_frame_also_at_times_that_the_series_never_saw(kind):
    frame = frame_of(TIMES[kind])
    step, freq = frame.groupby("shop").cumcount(), "M" if kind == "the 30th" else None
    series = Series.from_dataframe(frame[(step < 10) & (step != 3)].iloc[::-1], freq, **NAMES)
    cutoffs = frame.assign(cutoff=frame["time"].shift(2))

    found = perfect(Windows(series, 1, 1, lead_time=1, scale="standard"))
    wanted = cutoffs[step.between(2, 9)].sort_values("shop", kind="stable", ignore_index=True)
    assert list(found) == ["shop", "time", "cutoff", "forecast"]
    pd.testing.assert_frame_equal(found[["shop", "time"]], wanted[["shop", "time"]])
    assert found["cutoff"].tolist() == wanted["cutoff"].tolist()
    seen = found["time"] != frame["time"][3]
    assert found["forecast"][seen].tolist() == wanted["y"][seen].tolist()

    ahead = perfect(Windows(series, 2, 4, mode="predict")).merge(frame, on=["shop", "time"])
    assert ahead["y"].tolist() == [11, 12, 13, 14, 110, 111, 112, 113]


def test_a_time_that_is_off_the_pattern_comes_back_and_moves_no_later_one():
    times = times_of("2031-01-03", "W-FRI").to_series()
    times.iloc[-1] -= pd.Timedelta(days=1)
    series = Series.from_dataframe(frame_of(times.array), "W", **NAMES).select(["south"])
    found = perfect(Windows(series, 2, 3, mode="predict", holdout=1))
    assert found["time"].dt.day_name().tolist() == ["Thursday", "Friday", "Friday"]
    assert set(found["shop"]) == {"south"}


@pytest.mark.backend("torch")
def test_quantiles_of_each_dimension_are_unscaled():
    frame = frame_of(TIMES["Fridays"]).assign(z=lambda frame: -frame["y"] * 10)
    series = Series.from_dataframe(frame, **NAMES | {"target": ["y", "z"]})
    windows = Windows(series, 4, 2, mode="validation", scale="standard")
    (batch,) = bk.Loader(windows, 2, backend="torch")
    samples = batch["future_target"][:, None] + batch["loc"].new([-1, 0, 1])[:, None, None]
    found = windows.to_dataframe(batch.indices, samples.requires_grad_(), quantiles=[0.5, 1])
    found = found.merge(frame, on=["shop", "time"])
    assert list(found)[2:-2] == ["cutoff", "0.5_y", "0.5_z", "1_y", "1_z"]
    np.testing.assert_allclose(found[["0.5_y", "0.5_z"]], found[["y", "z"]], rtol=1e-6)
    np.testing.assert_allclose(
        found["1_z"] - found["z"], [10 * np.std([1, 2, 3, 4])] * 4, rtol=1e-4
    )
    for forecasts, quantiles in [(samples, None), (samples[:, 0], [0.5]), (samples, [50])]:
        with pytest.raises(ValueError, match="quantiles"):
            windows.to_dataframe(batch.indices, forecasts, quantiles=quantiles)


@pytest.mark.parametrize("times", [range(14), BERLIN, BERLIN.date, BERLIN.strftime("%Y-%m-%d")])
def test_the_frame_of_forecasts_can_be_edited_and_shares_nothing(times):
    windows = Windows(Series.from_dataframe(frame_of(times), **NAMES), 2, 2, mode="validation")
    found = perfect(windows)
    before = found.copy(deep=True)
    for name in found:
        found.loc[0, name] = found.loc[3, name]
    pd.testing.assert_frame_equal(perfect(windows), before)


def test_wide_frames_and_records_give_long_frames():
    days = pd.date_range("2031-01-01", periods=3, name="day")
    wide = Series.from_dataframe(pd.DataFrame({"a": [1, 2, 3], "b": [4, 5, 6]}, days))
    assert perfect(Windows(wide, 2, 1)).to_dict("list") == {
        "item_id": ["a", "b"],
        "day": [days[2]] * 2,
        "cutoff": [days[1]] * 2,
        "forecast": [3, 6],
    }
    windows = Windows(Series.from_records(wide, "D"), 2, 1)
    assert perfect(windows).iloc[1].tolist() == ["b", *days.to_period()[[2, 1]], 6]
    assert windows.to_dataframe([], np.empty((0, 1))).shape == (0, 4)


@pytest.mark.main_env("pyarrow", "polars")
@pytest.mark.parametrize("library", ["polars", "arrow"])
@pytest.mark.parametrize("kind", ["dates", "days into summer time", "text", "integers"])
def test_polars_and_arrow_give_the_same_series_and_get_their_own_kind_back(library, kind):
    import polars as pl
    import pyarrow as pa

    frame = frame_of(TIMES[kind]).assign(floor=np.int8(3), event=["b", "a"] * 14)
    options = NAMES | {"item_id": ["shop", "floor"], "feat_dynamic_cat": "event"}
    theirs = pl.from_pandas(frame).cast({"shop": pl.Categorical, "event": pl.Categorical})
    theirs = theirs if library == "polars" else theirs.to_arrow()
    series = Series.from_dataframe(theirs, **options)
    np.testing.assert_equal(list(series), list(Series.from_dataframe(frame, **options)))
    assert series.item_ids == [("north", 3), ("south", 3)]
    assert series.select([["south", 3]]).item_ids == [("south", 3)]
    found, keys = perfect(Windows(series, 4, 3, mode="backtest")), ["shop", "floor", "time"]
    assert (type(found), found.select(keys).schema) == (type(theirs), theirs.select(keys).schema)
    if isinstance(found, pa.Table):
        found, theirs = pl.from_arrow(found), pl.from_arrow(theirs)
    joined = found.join(theirs, keys)
    assert len(joined) == len(found) == 18
    assert joined["forecast"].to_list() == joined["y"].to_list()


@pytest.mark.main_env("pyarrow", "polars")
@pytest.mark.parametrize("library", ["polars", "arrow"])
def test_an_enum_keeps_its_codes_and_times_may_outgrow_their_integers(library):
    import polars as pl

    shops = pl.Enum(["west", "south", "north"])
    frame = pl.from_pandas(frame_of(np.arange(250, 256))).cast({"shop": shops, "time": pl.UInt8})
    frame = frame if library == "polars" else frame.to_arrow()
    series = Series.from_dataframe(frame, **NAMES, feat_static_cat="shop")
    assert series.categories == {"shop": ["west", "south", "north"]}
    found = perfect(Windows(series, 2, 1, mode="predict"))
    assert found.select(["shop"]).schema == frame.select(["shop"]).schema
    assert pl.DataFrame(found).rows() == [("south", 256, 255, 0), ("north", 256, 255, 0)]


def test_an_index_of_ids_and_times_needs_no_names():
    frame = frame_of(TIMES["Fridays"]).set_axis(["item_id", "time", "target"], axis=1)
    series = Series.from_dataframe(frame.set_index(["item_id", "time"]))
    np.testing.assert_equal(list(series), list(Series.from_dataframe(frame, timestamp="time")))


def test_series_need_no_dates():
    frame = pd.DataFrame({"shop": list("abababa"), "y": [1, 10, 2, 20, 3, 30, 4]})
    series = Series.from_dataframe(frame, item_id="shop", target="y")
    records = [{"item_id": "a", "target": [1, 2, 3, 4]}, {"item_id": "b", "target": [10, 20, 30]}]
    np.testing.assert_equal(list(series), list(Series.from_records(records, series.freq)))
    windows = Windows(series, 2, 1, mode="predict")
    assert windows.locate([0, 1])[1].tolist() == perfect(windows)["timestamp"].tolist() == [4, 3]
    assert windows[0]["past_time_feat"].shape == (2, 1)
    with pytest.raises(ValueError, match="no calendar"):
        Windows(series, 2, 1, time_features=["day_of_week"])


def test_midnights_as_text_keep_their_days_across_a_change_of_the_clocks():
    north, _ = Series.from_dataframe(frame_of(BERLIN.map(str)), **NAMES)
    assert (str(north["start"]), north["target"].tolist()) == ("2031-03-24", [*range(1, 15)])


def sales():
    rows = [
        ("north", "2031-01-01", 3, 1.5, "sale"),
        ("north", "2031-01-04", None, 2.5, None),
        ("south", "2031-01-02", 7, None, "fair"),
        ("south", "2031-01-03", 8, 4.0, "sale"),
    ]
    return pd.DataFrame(rows, columns=["shop", "time", "y", "price", "event"])


SPARSE = NAMES | {"freq": "D", "feat_dynamic_real": "price", "feat_dynamic_cat": "event"}
FILL = {"y": 0, "price": "ffill", "event": "none"}


@pytest.mark.parametrize(("end", "days"), [("global", 4), ("2031-01-05", 5), ("2031-01-02", 2)])
def test_fill_and_end_complete_sparse_sales(end, days):
    series = Series.from_dataframe(sales(), **SPARSE, fill=FILL, end=end)
    assert series.categories == {"event": ["fair", "sale", "none"]}
    north, south = (
        np.vstack([each[name] for name in ("target", "feat_dynamic_real", "feat_dynamic_cat")]).T
        for each in series
    )
    assert north.tolist() == [[3, 1.5, 1], *[[0, 1.5, 2]] * 2, *[[0, 2.5, 2]] * 2][:days]
    assert south.tolist() == [[7, 0, 0], [8, 4, 1], [0, 4, 2], [0, 4, 2]][: days - 1]


def test_an_unknown_way_to_fill_is_refused():
    with pytest.raises(ValueError, match="a number or 'ffill', not 'bfill'"):
        Series.from_dataframe(sales(), **SPARSE, fill={"price": "bfill"})


@pytest.mark.parametrize("dtype", [object, "category"])
def test_serving_keeps_the_codes_of_training(dtype):
    options = SPARSE | {"feat_static_cat": "shop", "fill": FILL}
    train = Series.from_dataframe(sales(), **options)
    saved = json.loads(json.dumps(train.categories))
    served = sales()[3:].astype({"shop": dtype, "event": dtype})
    (south,) = Series.from_dataframe(served, **options, categories=saved)
    assert (south["feat_static_cat"].tolist(), south["feat_dynamic_cat"].tolist()) == ([1], [[1]])
    with pytest.raises(bk.SourceError, match="'south', in row 0, holds 'flood', which is not in"):
        Series.from_dataframe(served.assign(event="flood"), **options, categories=saved)


def test_select_gives_the_series_with_those_ids():
    series = Series.from_dataframe(sales(), **SPARSE, fill={"event": "none"})
    chosen = series.select(["south", "north"])
    np.testing.assert_equal(list(chosen), list(series)[::-1])
    assert (chosen.item_ids, chosen.categories) == (["south", "north"], series.categories)
    with pytest.raises(bk.SourceError, match="there is no series 'west'"):
        series.select(["west"])
    with pytest.raises(TypeError, match="a list of ids"):
        series.select("north")


@pytest.mark.parametrize("name", ["sales.csv", "sales.csv.gz", "sales.TSV"])
def test_load_points_a_table_to_from_dataframe(tmp_path, name):
    sales().to_csv(tmp_path / name)
    for path in (tmp_path / name, tmp_path):
        with pytest.raises(bk.SourceError, match=r"Series\.from_dataframe"):
            Series.load(path, "D")
