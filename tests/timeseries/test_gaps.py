"""What is missing from the data gets its one meaning, or an error whose advice works."""

import json
import re

import numpy as np
import pandas as pd
import pytest

import batchkit as bk
from batchkit.timeseries import Series, Windows

NAN = np.nan
NAMES = {"item_id": "shop", "timestamp": "time"}
DAY = pd.Timestamp("2031-01-01")


def frame_of(times, shop="north", **columns):
    return pd.DataFrame({"shop": shop, "time": times, "target": 1.0, **columns})


def days(*numbers):
    return DAY + pd.to_timedelta(np.hstack(numbers), "D")


@pytest.fixture(params=["pandas", pytest.param("polars", marks=pytest.mark.main_env("polars"))])
def read(request):
    def read(frame, freq=None, **options):
        if request.param == "polars":
            import polars as pl

            frame = pl.from_pandas(frame)
        return Series.from_dataframe(frame, freq, **options)

    return read


@pytest.fixture(params=["records", "file", "mapped"])
def load(request, tmp_path):
    def load(records, freq, **options):
        if request.param == "records":
            return Series.from_records(records, freq, **options)
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.arrow"
        pd.DataFrame(records).to_feather(path, compression="uncompressed")
        return Series.load(path, freq, mmap=request.param == "mapped", **options)

    return load


def advised(error, name):
    return int(re.search(rf"{name}=(\d+)", str(error.value))[1])


@pytest.mark.parametrize("field", ["feat_dynamic_real", "past_feat_dynamic_real"])
def test_a_real_feature_keeps_its_last_value_but_not_that_of_another_series(read, field):
    north = frame_of(days(0, 2, 3, 4), price=[9, 8, None, 7])
    frame = pd.concat([north, frame_of(days(0, 1), "south", price=[None, 5.0])])
    found = [each[field].tolist() for each in read(frame, "D", **NAMES, **{field: "price"})]
    assert found == [[[9, 9, 8, 8, 7]], [[0, 5]]]


@pytest.mark.main_env("pyarrow")
@pytest.mark.parametrize("field", ["feat_dynamic_real", "past_feat_dynamic_real"])
def test_records_and_files_carry_features_however_long_the_gap(load, field):
    values = np.random.default_rng(0).random((2, 2, 2500))
    values[values < 0.3] = values[0, 0, 100:2400] = values[1, 1, :1500] = NAN
    series = load([{"target": np.ones(2500), field: each.tolist()} for each in values], 1)
    wanted = [pd.DataFrame(each.T).ffill().fillna(0).to_numpy("f4") for each in values]
    np.testing.assert_equal([each[field].T for each in series], wanted)
    (batch,) = bk.Loader(Windows(series, 3, 1, stride=3), 2000)
    found = batch[field] if field in batch else batch["past_time_feat"][..., 1:]
    np.testing.assert_equal(found.reshape(2, -1, 2), [each[:2499] for each in wanted])


@pytest.mark.parametrize(
    ("cells", "labels"),
    [
        (["xmas", None, "easter"], ["easter", "xmas"]),
        (pd.Categorical(["xmas", None, "easter"], ["easter", "xmas"]), ["easter", "xmas"]),
        ([1, None, 0], [0, 1]),
        (["1", None, "0"], [0, 1]),
    ],
    ids=["text", "category", "integers", "digits"],
)
def test_a_missing_label_has_a_code_that_serving_keeps(read, cells, labels):
    frame, options = frame_of(days(0, 1, 3), event=cells), NAMES | {"feat_dynamic_cat": "event"}
    series = read(frame, "D", **options)
    assert series[0]["feat_dynamic_cat"].tolist() == [[1, 2, 2, 0]]
    assert series.categories == {"event": [*labels, None]}
    served = read(frame[1:], "D", **options, categories=json.loads(json.dumps(series.categories)))
    assert served[0]["feat_dynamic_cat"].tolist() == [[2, 2, 0]]
    with pytest.raises(bk.SourceError, match=r"(?s)'event' of series 'north' has a gap.*fill="):
        read(frame, "D", **options, categories={"event": labels})
    filled = read(frame, "D", **options, categories={"event": labels}, fill={"event": labels[0]})
    assert filled[0]["feat_dynamic_cat"].tolist() == [[1, 0, 0, 0]]


def test_digits_that_would_share_a_code_are_labels():
    frame = frame_of(days(0, 1), code=["7", "07"])
    series = Series.from_dataframe(frame, "D", **NAMES, feat_dynamic_cat="code")
    assert series[0]["feat_dynamic_cat"].tolist() == [[1, 0]]


def test_any_row_may_give_a_static_feature(read):
    north = frame_of(days(0, 1, 2), kind=[None, "mall", None], size=[None, 2.5, None])
    frame = pd.concat([north, frame_of(days(0), "south", size=4.0)])
    series = read(frame, "D", **NAMES, feat_static_cat="kind", feat_static_real="size")
    found = [(*each["feat_static_cat"], *each["feat_static_real"]) for each in series]
    assert (found, series.categories) == ([(0, 2.5), (1, 4)], {"kind": ["mall", None]})


@pytest.mark.parametrize(
    ("freq", "rows", "stray"),
    [
        ("h", 1000, "1970"),
        ("D", 5, "2131"),
        ("D", 100, "2032"),
        ("D", 3000, "2030"),
        ("MS", 60, "1970"),
    ],
)
def test_a_stray_date_is_refused_until_max_gap_allows_it(read, freq, rows, stray):
    times = pd.date_range(DAY, periods=rows, freq=freq)
    frame = pd.concat([frame_of(times), frame_of([*times, pd.Timestamp(stray)], "south")])
    with pytest.raises(bk.SourceError, match=f"series 'south' jumps .*{stray}-01-01") as error:
        read(frame, freq, **NAMES)
    longest = advised(error, "max_gap")
    assert len(read(frame, freq, **NAMES, max_gap=longest)[1]["target"]) == rows + longest
    with pytest.raises(bk.SourceError, match="series 'south' jumps"):
        read(frame, freq, **NAMES, max_gap=longest - 1)


@pytest.mark.parametrize(
    ("own", "freq"), [("MS", "h"), ("ME", "D"), ("BME", "D"), ("W", "D"), ("B", "h"), ("QS", "M")]
)
def test_steps_that_are_finer_than_the_rows_are_refused_until_they_are_meant(read, own, freq):
    frame = frame_of(pd.date_range(DAY, periods=12, freq=own).delete(5))
    with pytest.raises(bk.SourceError, match=r"series 'north' .* one step apart") as error:
        read(frame, freq, **NAMES)
    (meant,) = read(frame, freq, **NAMES, max_gap=advised(error, "max_gap"))
    assert np.nansum(meant["target"]) == 11
    assert read(frame, freq, **NAMES, fill={"target": "ffill"})[0]["target"].all()


HOURS = pd.date_range(DAY, periods=24 * 45, freq="h")
SPARSE = {
    "weekends": ("D", pd.bdate_range(DAY, periods=200)),
    "nights": ("h", HOURS[HOURS.hour < 8]),
    "closed for a month": ("h", HOURS[:168].append(HOURS[-168:])),
    "just reopened": ("D", days(range(400), 500)),
    "a season a year": ("D", days(range(30), range(365, 395))),
    "three sales": ("D", days(0, 4, 200)),
    "never on two days running": ("D", days(0, 2, 9, 12, 40, 47, 120)),
    "by chance every other day": ("D", days(0, 2, 4, 6)),
}


@pytest.mark.parametrize("kind", SPARSE)
def test_sparse_data_is_not_refused(kind):
    freq, times = SPARSE[kind]
    (record,) = Series.from_dataframe(frame_of(times), freq, **NAMES)
    assert np.nansum(record["target"]) == len(times)


@pytest.mark.parametrize("placeholder", [NAN, 0])
def test_a_series_without_its_future_rows_is_refused_until_end_says_what_is_meant(
    read, placeholder
):
    def lengths(frame, **options):
        return [len(each["target"]) for each in read(frame, **NAMES, future_length=2, **options)]

    north = frame_of(days(range(6)), target=[1, 2, 3, 4, placeholder, placeholder])
    south = north.assign(shop="south")
    assert lengths(pd.concat([north, south])) == [4, 4]
    frame = pd.concat([north, south[:4]])
    with pytest.raises(bk.SourceError, match=r"(?s)'south' has no future rows.*'global'.*'each'"):
        lengths(frame)
    assert (lengths(frame, end="global"), lengths(frame, end="each")) == ([4, 4], [4, 2])


def test_too_few_future_rows_are_refused_also_with_a_global_end():
    frame, options = frame_of(days(range(4)), target=[1, 2, 3, NAN]), NAMES | {"future_length": 2}
    for end, advice in [(None, "each"), ("global", "2031-01-04")]:
        with pytest.raises(bk.SourceError, match=f"(?s)'north' has no future.*pass end='{advice}'"):
            Series.from_dataframe(frame, **options, end=end)
        assert Series.from_dataframe(frame, **options, end=advice)[0]["target"].tolist() == [1, 2]


@pytest.mark.parametrize(
    ("columns", "options"),
    [
        ({"unique_id": list("aaabbb")}, {}),
        ({"shop": list("ababab")}, {}),
        ({"storeId": [7, 7, 7, 8, 8, 8], "time": days(range(6))}, {"timestamp": "time"}),
    ],
    ids=["an id", "any labels without times", "one series after the other"],
)
def test_a_column_that_may_hold_ids_is_named_or_ruled_out(read, columns, options):
    frame, name = pd.DataFrame(columns | {"target": range(6)}), next(iter(columns))
    with pytest.raises(bk.SourceError, match=rf"Pass item_id='{name}', or item_id=\[\]"):
        read(frame, **options)
    assert [len(read(frame, **options, item_id=given)) for given in (name, [])] == [2, 1]
    assert len(read(frame.assign(**{name: "a"}), **options)) == 1


def test_a_long_frame_is_not_taken_for_a_wide_one():
    frame = pd.DataFrame({"unique_id": [7, 7, 8, 8], "y": range(4)})
    with pytest.raises(bk.SourceError, match="Pass item_id='unique_id' and target"):
        Series.from_dataframe(frame)
    assert Series.from_dataframe(frame, item_id=[]).item_ids == ["unique_id", "y"]


@pytest.mark.main_env("pyarrow")
@pytest.mark.parametrize("name", ["unique_id", "id", "item_id"])
def test_records_are_numbered_only_if_they_have_no_ids_or_that_is_asked_for(load, name):
    records = [{name: "a", "target": [1.0]}, {name: None, "target": [2.0]}]
    for options in ({}, {"item_id": name}):
        with pytest.raises(bk.SourceError, match=r"(?s)record \d has no .*item_id=\[\]"):
            load(records, 1, **options)
    assert load(records, 1, item_id=[]).item_ids == [0, 1]
    assert load(records[:1], 1, item_id=name).item_ids == ["a"]


LISTED = {
    "days": ("D", list(days(range(5)))),
    "months": ("M", list(pd.date_range(DAY, periods=5, freq="ME"))),
    "a zone": ("D", list(pd.date_range("2031-03-28", periods=5, tz="Europe/Berlin"))),
    "dates": ("D", list(days(range(5)).date)),
    "text": ("D", [str(day) for day in days(range(5))]),
    "months by name": ("D", list(days(range(5)).strftime("%d %b %Y"))),
    "integers": (1, list(range(5))),
}


@pytest.mark.main_env("pyarrow")
@pytest.mark.parametrize("kind", LISTED)
def test_every_listed_time_is_checked_unless_values_go_by_position(load, kind):
    freq, times = LISTED[kind]
    good = {"id": "a", "timestamp": times, "target": [0.0, 1, 2, 3, 4]}
    wanted = list(load([good, good | {"id": "b"}], freq))
    for middle in ([times[2], times[1]], [times[1], times[1]], [times[1], None]):
        records = [good, good | {"id": "b", "timestamp": [times[0], *middle, *times[3:]]}]
        with pytest.raises(bk.SourceError, match=r"(?s)series 'b' has the time.*by_position=True"):
            load(records, freq)
        np.testing.assert_equal(list(load(records, freq, by_position=True)), wanted)


def test_a_state_from_before_gaps_were_closed_still_resumes():
    columns = {"price": [2, None, 3, 3, 4, 5], "event": [*"ab", None, *"aba"]}
    frame = pd.DataFrame({"t": [0, 1, 3, 4, 5, 6], "target": 1.0, **columns})
    features = {"feat_dynamic_real": "price", "feat_dynamic_cat": "event"}
    record = {"target": range(7), "feat_dynamic_real": [1, None, 2, 3, None, 4, 5]}
    # As version 0.1 saved them, after one batch.
    state = {"version": 1, "epoch": 0, "step": 1, "position": 2, "finished": False, "skipped": 0}
    state |= {"steps": [2, 1, None], "rows": 5, "seed": 0, "order": "shuffled", "cycles": False}
    state |= dict.fromkeys(["opening", "origin", "sampler_ranks", "shuffle_window", "shard"])
    for source, series in {
        "375633495c9a85fe": Series.from_dataframe(frame, timestamp="t", **features),
        "5c4c9df5d17201a9": Series.from_records([record], 1),
    }.items():
        loader = bk.Loader(Windows(series.select(series.item_ids), 2, 1), 2, shuffle=True)
        loader.load_state_dict(state | {"tasks": "batches", "source": source})
        assert [batch.indices.tolist() for batch in loader] == [[1, 3], [4]]


def test_any_value_or_id_changes_the_fingerprint():
    def fingerprint(**changes):
        record = {"item_id": "a", "target": np.ones(50_000), "feat_static_cat": [1]}
        return Series.from_records([record | changes], 1).fingerprint()

    changes = [{}, {"item_id": "b"}, {"start": 1}, {"feat_static_cat": [2]}]
    changes += [{"target": np.where(np.arange(50_000) == 31_007, value, 1)} for value in (0, NAN)]
    assert len({fingerprint(**each) for each in changes * 2}) == len(changes)


def test_the_names_of_days_and_events_are_not_taken_for_ids():
    days = pd.date_range("2031-01-01", periods=60)
    names = {"day_name": days.day_name(), "Month Name": days.month_name()}
    frame = pd.DataFrame({"target": 1.0, "holiday_name": ["new year"] + [""] * 59, **names}, days)
    assert len(Series.from_dataframe(frame)) == 1
