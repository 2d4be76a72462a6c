import datetime
import warnings
import zoneinfo

import numpy as np
import pandas as pd
import pytest

import batchkit as bk
from batchkit.timeseries import Series, Windows

GOOD = {"item_id": "good", "start": "2031-02-03", "target": [1, 2, 3]}


def one(freq="D", dtype=None, **fields):
    return Series.from_records([GOOD | fields], freq, dtype=dtype)


@pytest.mark.parametrize(
    "names",
    [
        ["h", "H", "1H", pd.offsets.Hour()],
        ["M", "ME", "MS", "1M", pd.offsets.MonthBegin()],
        ["5min", "5T"],
        ["s", "S"],
        ["W-SUN", "W"],
        ["Q-DEC", "Q", "QE", "QS", "QS-JAN"],
        ["Y-DEC", "A", "YE", "YS", "AS-JAN"],
        ["B", pd.offsets.BDay()],
    ],
    ids=lambda names: names[0],
)
def test_names_of_one_frequency_agree_and_none_warns(names):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for name in names:
            series = one(name)
            assert series.freq == names[0]
            assert series[0]["start"] == one(names[0])[0]["start"]
            ours, wanted = (Windows(each, 2, 1) for each in (series, one(names[0])))
            np.testing.assert_equal(ours[0], wanted[0])
            assert ours.locate([0])[1].equals(wanted.locate([0])[1])


@pytest.mark.parametrize("freq", ["hourly", "0h", "-1D", "m", "h-MON", "W-DEC", "", None, 0, 0.5])
def test_an_unknown_frequency_is_refused(freq):
    with pytest.raises(bk.SourceError, match="is not a frequency"):
        one(freq)


@pytest.mark.parametrize(
    "target",
    [
        [1, float("nan"), "NaN", None],
        [1, "Nan", pd.NA, "nan"],
        np.ma.array([1, 2, 3, 4], mask=[0, 1, 1, 1]),
        pd.Series([1, None, None, None], dtype="Int64"),
    ],
)
def test_missing_values_are_unobserved(target):
    series = one(target=target)
    np.testing.assert_array_equal(series[0]["target"], [1, np.nan, np.nan, np.nan])
    window = Windows(series, 3, 1)[0]
    assert window["past_target"].tolist() == window["past_observed_values"].tolist() == [1, 0, 0]


@pytest.mark.parametrize(
    "start",
    [
        "2031-02-03T04:15:00",
        "2031/02/03 04:15",
        "3 Feb 2031 04:15",
        np.datetime64("2031-02-03T04:15"),
        pd.Timestamp("2031-02-03 04:15", tz="Asia/Tokyo"),
        pd.Period("2031-02-03 04:15", "15min"),
    ],
    ids=repr,
)
def test_a_start_may_be_any_kind_of_time(start):
    assert one("15min", start=start)[0]["start"] == pd.Period("2031-02-03 04:15", "15min")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"target": None}, "has no 'target'"),
        ({"start": None}, "has no 'start'"),
        ({"start": "01/02/2031"}, "not a clear time"),
        ({"start": "2031-13-45"}, "not a clear time"),
        ({"start": 1927843200}, "not a clear time"),
        ({"start": pd.NaT}, "not a clear time"),
        ({"start": pd.Period("2031-02", "M")}, "frequency 'M', but freq is 'D'"),
        ({"target": [1, "1,5"]}, "'1,5', which is not a number"),
        ({"target": np.array([1j])}, "not a number"),
        ({"target": [[1, 2], [3]]}, "unequal length"),
        ({"target": 5}, r"shape \(\)"),
        ({"target": [1e39]}, "beyond float32"),
        ({"target": [2**24 + 1]}, "16777217, which is too large for float32"),
        ({"target": [[1, 2, 3]]}, "target of width 1 but series 'good' has a univariate target"),
        ({"feat_static_cat": [1.5]}, "1.5, which is not a category"),
        ({"feat_static_cat": [2**60 + 1, 3.0]}, "which is not a category"),
        ({"feat_static_cat": [None]}, "nan, which is not a category"),
        ({"feat_static_real": [1]}, "feat_static_real of width 1 but series 'good' has no"),
        ({"feat_dynamic_real": [[1, 2]]}, "2 steps of feat_dynamic_real but its target has 3"),
        ({"past_feat_dynamic_real": [[1] * 4]}, "4 steps of past_feat_dynamic_real"),
        ({"feat_dynamic_real": [[1] * 4], "feat_dynamic_cat": [[1] * 5]}, "4 steps of"),
        ({"dynamic_feat": [[1, 2, 3]]}, "would be lost"),
    ],
    ids=str,
)
def test_a_bad_record_is_refused_by_name(fields, message):
    with pytest.raises(bk.SourceError, match=message) as caught:
        Series.from_records([GOOD, GOOD | {"item_id": "bad"} | fields], "D")
    assert "series 'bad'" in str(caught.value)


def test_a_feature_that_is_too_long_in_one_series_is_refused():
    records = [GOOD | {"item_id": n, "feat_dynamic_real": [[1] * n]} for n in (3, 4)]
    with pytest.raises(bk.SourceError, match="features of series 4 go on for 1 steps"):
        Series.from_records(records, "D")


def test_large_values_are_kept_or_rounded_as_asked():
    target = [2**24 + 1, 0.1, 2**30]
    assert one(target=target, dtype="float64")[0]["target"].tolist() == target
    assert one(target=target, dtype="float32")[0]["target"][0] == 2**24
    assert one(target=[2**30, "-Infinity"])[0]["target"].tolist() == [2**30, -np.inf]
    window = Windows(one(dtype="float64"), 2, 1)[0]
    assert {value.dtype.name for value in window.values()} == {"float64", "int64"}


def test_records_are_copied_and_left_unchanged():
    target = np.array([np.nan, 0], np.float32)

    def records():
        for number in range(2):
            target[1] = number
            yield {"start": "2031-02-03", "target": target}

    series = Series.from_records(records(), "D")
    assert np.isnan(target[0])
    series[0]["target"][1] = 9
    assert [(record["item_id"], record["target"][1]) for record in series] == [(0, 0), (1, 1)]


@pytest.mark.parametrize("records", [[], [[1, 2]], GOOD, "train.json", pd.DataFrame([GOOD])])
def test_what_is_not_records_is_refused(records):
    with pytest.raises((TypeError, bk.SourceError), match="series"):
        Series.from_records(records, "D")


def test_a_period_of_another_multiple_is_refused_and_one_of_the_unit_is_a_start():
    with pytest.raises(bk.SourceError, match="frequency '15min', but freq is '5min'"):
        one("5min", start=pd.Period("2031-02-03 04:15", "15min"))
    series = one("5min", start=pd.Period("2031-02-03 04:15", "min"))
    assert str(Windows(series, 2, 1).locate([0])[1][0]) == "2031-02-03 04:25"


@pytest.mark.parametrize("start", ["2031-02-03 04-30-00", "2031-02-03T04-15", "3 Feb 2031 04-15"])
def test_minutes_after_a_dash_are_not_taken_for_a_utc_offset(start):
    with pytest.raises(bk.SourceError, match="not a clear time"):
        one("15min", start=start)


@pytest.mark.parametrize("name", ["target", "feat_dynamic_real"])
@pytest.mark.parametrize("make", [pd.date_range, pd.period_range])
def test_times_that_come_with_values_must_be_those_of_the_series(name, make):
    days = make("2031-02-03", periods=4, freq="D")
    assert one(**{name: pd.Series([4, 5, 6], days[:3])})[0][name].ravel().tolist() == [4, 5, 6]
    for rows in ([2, 0, 1], [0, 1, 3], [1, 2, 3]):
        with pytest.raises(bk.SourceError, match=f"{name} of series 'good' has the time"):
            one(**{name: pd.Series([4, 5, 6], days[rows])})
    frame = pd.DataFrame(np.arange(9).reshape(3, 3), days[:3])
    with pytest.raises(bk.SourceError, match="Transpose it"):
        one(**{name: frame})
    assert one(**{name: frame.T})[0][name][0].tolist() == [0, 3, 6]


def test_a_change_of_the_clocks_within_a_record_is_refused_for_hours():
    start = pd.Timestamp("2031-03-30 00:00", tz="Europe/Berlin")
    for steps in (3, 365 * 24):
        with pytest.raises(bk.SourceError, match=r"(?s)'good' has a change of the clocks.*UTC"):
            one("h", start=start, target=np.ones(steps))
    assert str(one("h", start=start, target=[1, 2])[0]["start"]) == "2031-03-30 00:00"
    assert str(one("h", start=start.tz_convert("UTC"))[0]["start"]) == "2031-03-29 23:00"
    assert str(one("D", start=start)[0]["start"]) == "2031-03-30"


@pytest.mark.parametrize(("year", "freq"), [(2031, "2500000h"), (2031, "999999999h"), (3000, "h")])
def test_a_zoned_series_beyond_pandas_years_is_refused(year, freq):
    start = datetime.datetime(year, 1, 1, tzinfo=zoneinfo.ZoneInfo("Europe/Paris"))
    with pytest.raises(bk.SourceError, match=r"series 0 .* the clocks in Europe/Paris"):
        bk.timeseries.Series.from_records([{"start": start, "target": [1] * 9000}], freq)


def test_durations_in_a_list_do_not_pass_for_counts_of_some_unit():
    record = {"start": "2031-02-03", "target": [np.timedelta64(1, "m"), np.timedelta64(1, "h")]}
    with pytest.raises(bk.SourceError, match="target of series 0 holds times"):
        Series.from_records([record], "D")


@pytest.mark.filterwarnings("error")
def test_one_start_gives_the_period_of_each_frequency():
    starts = {
        "15min": "2031-02-05 12:07",
        "B": "2031-02-05",
        "W-MON": "2031-02-04/2031-02-10",
        "W": "2031-02-03/2031-02-09",
        "2Q": "2031Q1",
    }
    for freq, text in [*starts.items()] * 2:
        series = Series.from_records([{"start": "2031-02-05 12:07", "target": [1]}], freq)
        start = series[0]["start"]
        assert (str(start), start.freqstr) == (text, series.freq)
