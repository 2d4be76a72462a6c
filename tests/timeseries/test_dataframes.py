import numpy as np
import pandas as pd
import pytest

import batchkit as bk
from batchkit.timeseries import Series, Windows

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning:gluonts")

LONG = {"timestamp": "time", "item_id": "shop"}


def frame_of(times, shop="north"):
    return pd.DataFrame({"shop": shop, "time": times, "target": np.arange(len(times)) + 1.0})


def shops(freq="h"):
    frame = pd.concat(
        frame_of(pd.date_range(start, periods=periods, freq=freq), shop)
        for shop, start, periods in [("south", "2031-03-04", 14), ("north", "2031-02-03", 12)]
    )
    frame = frame.assign(price=frame["target"] / 8, guests=frame["target"] * 3)
    return frame.assign(size=frame["shop"].map({"north": 2.5, "south": 4.0})).reset_index(drop=True)


@pytest.mark.parametrize("target", ["target", ["target", "guests"]], ids=str)
@pytest.mark.parametrize("future_length", [0, 3])
@pytest.mark.gluonts
def test_a_shuffled_long_frame_gives_the_series_that_gluonts_reads(target, future_length):
    from gluonts.dataset.pandas import PandasDataset

    frame = shops().assign(kind=lambda frame: frame["shop"].astype("category"))
    options = LONG | {"target": target, "future_length": future_length}
    options |= {"feat_dynamic_real": ["price"], "past_feat_dynamic_real": ["guests", "price"]}
    theirs = PandasDataset.from_long_dataframe(
        frame, freq="h", static_feature_columns=["kind", "size"], **options
    )
    shuffled = frame.sample(frac=1, random_state=0)
    before = shuffled.copy()
    ours = Series.from_dataframe(
        shuffled, feat_static_cat="kind", feat_static_real=["size"], **options
    )
    np.testing.assert_equal(list(ours), list(theirs))
    pd.testing.assert_frame_equal(shuffled, before)


def test_a_wide_frame_has_a_series_in_each_column():
    times = pd.to_datetime(["2031-01-05", "2031-01-01", "2031-01-02", "2031-01-03"])
    frame = pd.DataFrame({"b": [5, 1, 2, 3], "a": pd.array([50, None, 20, 30], "Int64")}, times)
    start = pd.Period("2031-01-01", "D")
    wanted = [
        {"item_id": "b", "start": start, "target": [1, 2, 3, np.nan, 5]},
        {"item_id": "a", "start": start, "target": [np.nan, 20, 30, np.nan, 50]},
    ]
    np.testing.assert_equal(list(Series.from_dataframe(frame)), wanted)
    np.testing.assert_equal(list(Series.from_dataframe(frame.to_period("D"))), wanted)
    np.testing.assert_equal(list(Series.from_dataframe(frame["b"])), wanted[:1])
    as_text = frame.reset_index().astype({"index": str})
    np.testing.assert_equal(list(Series.from_dataframe(as_text, timestamp="index")), wanted)


@pytest.mark.main_env("pyarrow")
@pytest.mark.parametrize(
    "convert",
    [
        lambda frame: frame.convert_dtypes(),
        lambda frame: frame.convert_dtypes(dtype_backend="pyarrow"),
        lambda frame: frame.astype({"time": "datetime64[s]", "shop": "category"}),
        lambda frame: frame.astype({"time": "category"}),
        lambda frame: frame.astype({"time": str}).astype({"time": "string[pyarrow]"}),
        lambda frame: frame.assign(time=frame["time"].dt.date),
        lambda frame: frame.assign(time=frame["time"].dt.to_period("D").astype(object)),
    ],
    ids=["nullable", "arrow", "seconds", "categories", "text", "dates", "periods"],
)
def test_the_types_of_the_columns_do_not_matter(convert):
    frames = convert(shops("D")), shops("D")
    np.testing.assert_equal(*(list(Series.from_dataframe(frame, **LONG)) for frame in frames))


def test_index_levels_serve_as_columns():
    indexed = shops().set_index(["shop", "time"])
    np.testing.assert_equal(*(list(Series.from_dataframe(f, **LONG)) for f in (indexed, shops())))


def test_a_gap_is_unobserved_keeps_its_real_features_and_has_a_code_of_its_own():
    frame = shops().query("shop == 'north' and target != 2").assign(day=7)
    series = Series.from_dataframe(frame, **LONG, feat_dynamic_real="price", feat_dynamic_cat="day")
    window = Windows(series, 3, 1)[0]
    assert window["past_target"].tolist() == [1, 0, 3]
    assert window["past_observed_values"].tolist() == [1, 0, 1]
    assert window["past_time_feat"][:, -1].tolist() == [1 / 8, 1 / 8, 3 / 8]
    assert window["past_feat_dynamic_cat"].tolist() == [[7], [8], [7]]


@pytest.mark.parametrize(
    ("offset", "freq"),
    [
        *((same, same) for same in ["100ms", "s", "15min", "90min", "h", "D", "2D", "B", "W-WED"]),
        ("2W", "2W-SUN"),
        ("MS", "M"),
        ("ME", "M"),
        ("2MS", "2M"),
        ("QS", "Q-DEC"),
        ("QE", "Q-DEC"),
        ("QE-OCT", "Q-OCT"),
        ("YS", "Y-DEC"),
        ("YE", "Y-DEC"),
        ("YS-JUL", "Y-JUN"),
    ],
)
def test_the_frequency_is_found_in_spite_of_gaps(offset, freq):
    frame = shops(offset).query("target != 2")
    series = Series.from_dataframe(frame, **LONG)
    assert series.freq == freq
    np.testing.assert_array_equal(series[0]["target"], [1, np.nan, *range(3, 13)])
    np.testing.assert_equal(list(series), list(Series.from_dataframe(frame, offset, **LONG)))


def at(*times):
    return pd.to_datetime([f"2031-{time}" for time in times], format="ISO8601")


@pytest.mark.parametrize(
    ("times", "freq", "message"),
    [
        (at("02-03 01:00", "02-03 02:00", "02-03 01:00"), None, "2031-02-03 01:00:00 twice"),
        (at("02-03 01:00", "02-03 01:30"), "h", "does not fit the frequency 'h'"),
        (at("02-03 01:00", "02-03 04:00"), "2h", "does not fit the frequency '2h'"),
        (at("02-03 01:00", "02-03 02:00", "02-03 02:20"), None, "frequency is unclear"),
        (at("02-03", "02-04", "02-05"), None, "frequency is unclear"),
        (at("02-07", "02-08"), "B", "not a business day"),
        (pd.to_datetime(["1970-01-01", "2031-02-03"]), "s", "jumps from 1970-01-01"),
        (pd.to_datetime(["2031-02-03", None]), "h", "NaT in row 27"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_times_are_refused_by_the_name_of_their_series(times, freq, message):
    frame = pd.concat([shops(freq or "h"), frame_of(times, "west")])
    with pytest.raises(bk.SourceError, match=f"series 'west' .*{message}"):
        Series.from_dataframe(frame, freq, **LONG)


@pytest.mark.parametrize(
    ("times", "message"),
    [
        (at("02-03", "02-04"), "too few rows"),
        (at("02-03", "02-04", "02-06"), "frequency is unclear"),
        (at("02-06", "02-07", "02-10", "02-11"), "freq='B' for business days"),
        (["01/02/2031", "02/02/2031", "03/02/2031"], "'01/02/2031' in row 0"),
        (["2031-03-30T01:00+01:00", "2031-03-30T03:00+02:00"], "several UTC offsets"),
        (pd.date_range("2031-02-03", periods=9, freq="2B"), "freq='2B'"),
        (["2031-02-03 01-15", "2031-02-03 02-15", "2031-02-03 03-15"], "01-15' in row 0"),
        ([20310130, 20310131, 20310201], "look like dates"),
        ([1.5, 2.5, 3.5], "floating values"),
    ],
)
def test_times_that_could_mean_two_things_are_refused(times, message):
    with pytest.raises(bk.SourceError, match=message):
        Series.from_dataframe(frame_of(times), **LONG)


def test_a_change_of_the_clocks_is_refused_for_hours_and_harmless_for_days():
    hours, days = (
        pd.date_range("2031-10-25", periods=48, freq=freq, tz="Europe/Berlin") for freq in "hD"
    )
    with pytest.raises(bk.SourceError, match=r"(?s)'north' has a change of the clocks.*UTC"):
        Series.from_dataframe(frame_of(hours), **LONG)
    for times, start in [(hours.tz_convert("UTC"), "2031-10-24 22:00"), (days, "2031-10-25")]:
        (record,) = Series.from_dataframe(frame_of(times), **LONG)
        assert (str(record["start"]), record["target"].tolist()) == (start, [*range(1, 49)])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "gests"}, r"(?s)no column 'gests'.*\['guests'"),
        ({"target": "shop"}, "'shop' of series 'south', in row 0, holds 'south'"),
        ({"target": "time"}, "holds times"),
        ({"feat_dynamic_cat": "price"}, "'south', in row 0, holds 0.125, which is not a category"),
        ({"fill": {"price": 0}}, "fill names 'price', which is neither"),
        ({"end": "2031-02-10"}, "'south' starts at 2031-03-04 00:00:00, which is after end"),
        ({"end": "9031-02-10"}, "end is far beyond"),
        ({"timestamp": None}, "Pass timestamp='time'"),
        ({"feat_static_real": "price"}, "'price' changes within series 'north'"),
        ({"future_length": 13}, "series 'north' has 12 steps"),
        ({"item_id": None, "freq": "D"}, "does not fit"),
    ],
    ids=str,
)
def test_a_wrong_column_is_named(options, message):
    with pytest.raises(bk.SourceError, match=message):
        Series.from_dataframe(shops(), **LONG | options)


def test_a_row_without_an_id_is_not_dropped_in_silence():
    frame = shops()
    frame.loc[3, "shop"] = None
    with pytest.raises(bk.SourceError, match="row 3 of the DataFrame has no 'shop'"):
        Series.from_dataframe(frame, **LONG)


def test_a_column_called_item_id_tells_the_series_apart():
    days = pd.date_range("2031-02-03", periods=6)
    frame = pd.DataFrame({"item_id": [7, 7, 7, 8, 8, 8], "target": range(6)}, days)
    found = {each["item_id"]: each["target"].tolist() for each in Series.from_dataframe(frame)}
    assert found == {7: [0, 1, 2], 8: [3, 4, 5]}
    with pytest.raises(bk.SourceError, match="no column 'target'"):
        Series.from_dataframe(frame.rename(columns={"target": "sold"}))


@pytest.mark.parametrize(
    ("months", "freq", "start"), [(3, "Q-DEC", "2031Q4"), (12, "Y-DEC", "2031")]
)
def test_days_within_a_month_stand_for_quarters_and_years_of_the_calendar(months, freq, start):
    times = [pd.Timestamp("2031-12-15") + pd.DateOffset(months=months * n) for n in range(4)]
    series = Series.from_dataframe(frame_of(times), **LONG)
    assert (series.freq, str(series[0]["start"])) == (freq, start)


@pytest.mark.parametrize("freq", [None, "D"])
@pytest.mark.parametrize("days", [["2031-02-03", "2031-02-04"], ["3.2.2031", "4.2.2031"]])
def test_a_wide_frame_with_its_times_as_text_is_told_to_name_them(days, freq):
    with pytest.raises(bk.SourceError, match="Pass timestamp='day'"):
        Series.from_dataframe(pd.DataFrame({"day": days, "value": [1, 2]}), freq)


def test_decimals_as_text_are_not_taken_for_times():
    assert Series.from_dataframe(pd.DataFrame({"a": ["1.5", "2.5"]}))[0]["target"][1] == 2.5


def test_a_batch_in_place_of_its_indices_is_named():
    windows = Windows(Series.from_dataframe(pd.DataFrame({"a": range(9)})), 2, 1)
    batch = bk.Loader(windows, 2, backend="numpy").peek()
    with pytest.raises(bk.SourceError, match=r"not a batch.\nPass batch.indices"):
        windows.to_dataframe(batch, batch["future_target"])
