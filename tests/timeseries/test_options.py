"""Scaling, lags, time features, min_observed, a holdout time, and sampling by series."""

import itertools
import pickle

import numpy as np
import pandas as pd
import pytest

import batchkit as bk
from batchkit.timeseries import Series, Windows

NAN = np.nan


def series_of(*targets, freq="D", start="2031-02-03", **options):
    records = [{"start": start, "target": target} for target in targets]
    return Series.from_records(records, freq, **options)


def gappy(*dimensions, lengths=(40, 25), missing=0.3):
    rng = np.random.default_rng(0)
    targets = [rng.normal(3, 10, (*dimensions, length)) for length in lengths]
    return [np.where(rng.random(each.shape) < missing, NAN, each) for each in targets]


def whole(windows, **options):
    (batch,) = bk.Loader(windows, len(windows), **options)
    return batch


@pytest.mark.main_env
@pytest.mark.parametrize("dimensions", [(), (2,)], ids=str)
@pytest.mark.gluonts
def test_mean_scaling_equals_gluonts_wherever_the_past_has_a_size(dimensions):
    import torch
    from gluonts.torch.scaler import MeanScaler

    series = series_of(*gappy(*dimensions), np.zeros((*dimensions, 20)))
    plain, scaled = (whole(Windows(series, 11, 3, min_past=0, scale=s)) for s in (None, "mean"))
    past = (torch.tensor(plain[name]) for name in ("past_target", "past_observed_values"))
    target, loc, scale = (each.numpy() for each in MeanScaler(dim=1)(*past))
    has_size = plain["past_target"].any(axis=1)
    assert 0 < has_size.mean() < 1
    np.testing.assert_allclose(scaled["scale"], np.where(has_size, scale, 1), rtol=1e-6)
    np.testing.assert_allclose(scaled["past_target"], target, rtol=1e-6)
    np.testing.assert_array_equal(scaled["loc"], loc)
    future = plain["future_target"] / scaled["scale"][:, None]
    np.testing.assert_array_equal(scaled["future_target"], future)


@pytest.mark.parametrize("dimensions", [(), (2,)], ids=str)
def test_standard_scaling_uses_the_observed_past_and_leaves_gaps_zero(dimensions):
    series = series_of(*gappy(*dimensions), dtype="float64")
    plain, scaled = (whole(Windows(series, 11, 3, scale=s)) for s in (None, "standard"))
    past = np.where(plain["past_observed_values"], plain["past_target"], NAN)
    loc, scale = np.nanmean(past, axis=1), np.nanstd(past, axis=1)
    np.testing.assert_allclose([scaled["loc"], scaled["scale"]], [loc, scale])
    for part in ("past", "future"):
        wanted = (plain[f"{part}_target"] - loc[:, None]) / scale[:, None]
        wanted *= plain[f"{part}_observed_values"]
        np.testing.assert_allclose(scaled[f"{part}_target"], wanted, atol=1e-12)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("past", "loc"), [([0.1] * 7, 0.1), ([NAN] * 7, 0), ([0] * 7, 0), ([1] * 6 + [np.inf], 0)]
)
def test_a_past_without_a_spread_has_the_scale_1(past, loc, dtype):
    window = Windows(series_of([*past, 5], dtype=dtype), 7, 1, scale="standard", lags=[1])[0]
    assert (window["loc"], window["scale"]) == (np.dtype(dtype).type(loc), 1)
    assert not any(np.isnan(values).any() for values in window.values())


def test_nothing_leaks_from_the_future_or_the_holdout():
    options = {"scale": "standard", "lags": [1, 9], "holdout": 4, "mode": "validation"}
    target = np.arange(30.0)
    changed = np.where(target < 23, target, -1e6)
    one, other = (Windows(series_of(each), 6, 3, **options)[0] for each in (target, changed))
    assert [name for name in one if not np.array_equal(one[name], other[name])] == ["future_target"]


@pytest.mark.parametrize("dimensions", [(), (2,)], ids=str)
@pytest.mark.parametrize("scale", [None, "standard"])
def test_lags_equal_pandas_shift(dimensions, scale):
    lags, (target, other) = [7, 1, 30, 10**15], gappy(*dimensions)
    windows = Windows(series_of(other, target), 5, 2, min_past=0, lags=lags, scale=scale)
    frame = pd.DataFrame(target.T.astype(np.float32))
    for point, row in enumerate(range(len(windows) - 39, len(windows))):
        window = windows[row]
        shifted = [frame.shift(min(lag, 99)).reindex(range(point - 5, point)) for lag in lags]
        wanted = (np.stack(shifted, axis=1) - window.get("loc", 0)) / window.get("scale", 1)
        wanted = np.nan_to_num(wanted).reshape(5, 4, *dimensions)
        np.testing.assert_array_equal(window["past_lags"], wanted)


def test_dropping_any_field_changes_no_other():
    windows = Windows(series_of(*gappy()), 5, 2, lags=[2], scale="standard")
    everything = whole(windows)
    for dropped in everything:
        rest = {name: values for name, values in everything.items() if name != dropped}
        np.testing.assert_equal(dict(whole(windows, fields={dropped: bk.Drop()})), rest)
    np.testing.assert_equal(dict(whole(pickle.loads(pickle.dumps(windows)))), dict(everything))


@pytest.mark.parametrize(
    "options",
    [{}, {"stride": 3, "min_past": 0}, {"mode": "backtest", "holdout": 2}, {"stride": 300}],
    ids=str,
)
@pytest.mark.parametrize("dimensions", [(), (2,)], ids=str)
def test_min_observed_leaves_out_just_the_windows_with_too_few(options, dimensions, monkeypatch):
    monkeypatch.setattr("batchkit.timeseries._splits._VALUES_AT_ONCE", 1200)
    targets = gappy(*dimensions, lengths=(1500, 900), missing=0.5 + 0.2 * len(dimensions))
    series = series_of(*targets, np.ones((*dimensions, 700)))
    plain, kept = (whole(Windows(series, 8, 2, min_observed=n, **options)) for n in (0, 4))
    enough = plain["past_observed_values"].reshape(plain.size, 8, -1).any(axis=2).sum(axis=1) >= 4
    assert 0 < enough.mean() < 1
    np.testing.assert_equal(dict(kept), {name: values[enough] for name, values in plain.items()})


def test_a_series_that_min_observed_leaves_out_is_named_in_prediction():
    series = series_of([1, 2, 3, 4], [1, NAN, NAN, NAN])
    assert len(Windows(series, 2, 1, min_observed=2)) == 2
    with pytest.raises(bk.SourceError, match="series 1 has no window"):
        Windows(series, 2, 1, min_observed=2, mode="predict")


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("freq", ["15min", "D", "W", "M"])
@pytest.mark.gluonts
def test_listed_time_features_are_those_of_gluonts_in_the_order_given(freq):
    from gluonts import time_feature

    names = ["month_of_year", "hour_of_day", "age", "week_of_year", "day_of_week"]
    window = Windows(series_of(np.ones(41), freq=freq), 40, 1, time_features=names)[0]
    periods = pd.period_range("2031-02-03", periods=40, freq=freq)
    wanted = [
        np.log10(np.arange(2, 42)) if name == "age" else getattr(time_feature, name)(periods)
        for name in names
    ]
    np.testing.assert_allclose(window["past_time_feat"].T, wanted, atol=1e-6)


def test_without_time_features_only_the_dynamic_ones_are_left():
    record = {"start": "2031", "target": [1, 2, 3]}
    bare, priced = (
        Windows(Series.from_records([each], "D"), 2, 1, time_features=False)[0]
        for each in (record, record | {"feat_dynamic_real": [7, 8, 9]})
    )
    assert priced.keys() - bare.keys() == {"past_time_feat", "future_time_feat"}
    assert priced["past_time_feat"].tolist() == [[7], [8]]


def test_frequencies_mix_with_the_option_that_the_error_names():
    def mixed(**options):
        parts = [Windows(series_of(np.ones(9), freq=freq), 4, 2, **options) for freq in "hD"]
        return whole(bk.sources.Mix(parts, [1, 1]))

    with pytest.raises(bk.CollateError, match="time_features="):
        mixed()
    assert mixed(time_features=["hour_of_day", "age"])["past_time_feat"].shape == (8, 4, 2)


@pytest.mark.parametrize(
    "time", ["2031-02-10", pd.Timestamp("2031-02-10 12:00"), np.datetime64("2031-02-10")], ids=str
)
def test_a_holdout_time_hides_the_same_days_of_every_series(time):
    starts = {"2031-02-03": 20, "2031-02-06": 20, "2031-01-01": 5}
    series = Series.from_records([{"start": s, "target": range(n)} for s, n in starts.items()], "D")
    last = Windows(series, 2, 1, mode="validation", holdout=time)
    assert whole(last)["future_target"].tolist() == [[6], [3], [4]]
    ahead = Windows(series, 2, 1, mode="predict", holdout=time)
    assert list(map(str, ahead.locate(range(3))[1])) == ["2031-02-10", "2031-02-10", "2031-01-06"]
    assert not whole(ahead)["future_observed_values"].any()


def test_a_holdout_time_that_holds_out_nothing_is_refused():
    series = series_of(range(5), range(10))
    assert len(Windows(series, 2, 1, holdout="2031-02-12")) == 10
    with pytest.raises(bk.SourceError, match=r"(?s)series 1 ends at 2031-02-12.*holdout=0"):
        Windows(series, 2, 1, holdout="2031-02-13")
    assert len(Windows(series, 2, 1, holdout=0)) == 11
    assert len(Windows(series, 2, 1, mode="predict", holdout="2031-02-13")) == 2
    with pytest.raises(bk.SourceError, match="nothing is held out"):
        Windows(series, 2, 1, mode="predict", holdout="2031-02-14")


def test_a_holdout_time_with_a_zone_is_the_same_instant_in_the_zone_of_the_frame():
    times = pd.date_range("2031-02-03", periods=20, freq="h", tz="Asia/Tokyo")
    series = Series.from_dataframe(pd.DataFrame({"target": range(20)}, times))
    for time in (times[12].tz_convert("UTC"), "2031-02-03T03:00Z", "2031-02-03 12:00"):
        assert Windows(series, 2, 1, holdout=time)[-1]["future_target"] == 11


def test_each_option_changes_the_fingerprint_and_its_default_does_not():
    series = series_of(np.arange(20))
    options = [{}, {"scale": "mean"}, {"scale": "standard"}, {"lags": [1]}, {"min_observed": 1}]
    options += [{"time_features": False}, {"holdout": "2031-02-20"}, {"holdout": "2031-02-21"}]
    prints = [Windows(series, 3, 2, **each).fingerprint() for each in options]
    assert len(set(prints)) == len(options)
    assert Windows(series, 3, 2, lags=[], time_features=True).fingerprint() == prints[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scale": True}, "scale must be"),
        ({"lags": 24}, "lags must be a list"),
        ({"lags": [0]}, "a lag must be at least 1"),
        ({"time_features": "hour_of_day"}, "a list of different names"),
        ({"time_features": ["hour"]}, "'hour_of_day'"),
        ({"min_observed": 4}, "at most past"),
        ({"holdout": "02/03/2031"}, "must be a time such as"),
        ({"holdout": 0.2}, "must be an integer"),
    ],
    ids=str,
)
def test_a_bad_option_is_refused(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Windows(series_of(np.arange(20)), 3, 2, **options)


def uneven():
    return Windows(series_of(range(6), range(2002), [1], range(12)), 2, 1)


def drawn(windows, count, weights=None, batch_size=5000, **options):
    return bk.Loader(windows, batch_size, sampler=windows.sampler(count, weights), **options)


def rows_of(batches):
    return [row for batch in batches for row in batch.indices.tolist()]


@pytest.mark.parametrize(
    ("weights", "shares"),
    [
        (None, [1 / 3, 1 / 3, 0, 1 / 3]),
        ([3, 0, 5, 1], [0.75, 0, 0, 0.25]),
        (pd.Series({3: 1, 2: 5, 1: 0, 0: 3}), [0.75, 0, 0, 0.25]),
    ],
    ids=["alike", "list", "by id"],
)
def test_series_are_drawn_by_weight_and_their_windows_alike(weights, shares):
    windows = uneven()
    rows = np.array(rows_of(drawn(windows, 30_000, weights)))
    assert len(rows) == 30_000
    found = np.bincount(windows.locate(rows)[0], minlength=4) / len(rows)
    np.testing.assert_allclose(found, shares, rtol=0.04)
    np.testing.assert_allclose(np.bincount(rows[rows < 4]) / len(rows), shares[0] / 4, rtol=0.08)


def test_draws_depend_on_seed_and_epoch_and_not_on_workers_or_batch_size():
    windows = uneven()
    loader = drawn(windows, 50)
    first, second = rows_of(loader), rows_of(loader)
    assert first != second != rows_of(drawn(windows, 50, seed=1)) != first
    with drawn(windows, 50, batch_size=7, num_workers=2) as loader:
        assert (len(loader), rows_of(loader), rows_of(loader)) == (8, first, second)


def test_draws_are_split_by_shard_and_resume_at_another_world_size():
    windows = uneven()
    ranks = [drawn(windows, 96, batch_size=4, shard=bk.Shard(rank, 2)) for rank in range(2)]
    rows = [row for rank in ranks for row in rows_of(itertools.islice(rank, 3))]
    state = ranks[0].state_dict()
    for rank in range(3):
        loader = drawn(windows, 96, batch_size=4, shard=bk.Shard(rank, 3))
        loader.load_state_dict(state)
        rows += rows_of(loader)
    assert sorted(rows) == sorted(rows_of(drawn(windows, 96)))
    with pytest.raises(bk.StateError, match="by series"):
        drawn(windows, 96, [1, 2, 3, 4], batch_size=4).load_state_dict(state)


def test_an_epoch_of_any_length_starts_at_once():
    loader = drawn(uneven(), 10**15, batch_size=4)
    assert (len(loader), next(iter(loader)).size) == (10**15 // 4, 4)


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ([1, 2], "for each of the 4 series"),
        ([1, NAN, 1, 1], "weight of series 1 is nan"),
        ([1, 1, 1, -1], "weight of series 3 is -1"),
        ([0, 0, 1, 0], "0 for every series that has a window"),
        ({0: 1}, "none for series 1"),
    ],
    ids=str,
)
def test_bad_weights_are_refused(weights, message):
    with pytest.raises(ValueError, match=message):
        uneven().sampler(10, weights)


@pytest.mark.parametrize(
    ("count", "options"),
    [(9001, {}), (9001, {"drop_last": True}), (70, {"batches_per_epoch": 3})],
    ids=str,
)
def test_find_gives_each_step_and_rank_that_has_drawn_a_window(count, options):
    windows = Windows(series_of(range(9), range(2000)), 2, 1)
    expected = {row: [] for row in (0, 3, 500, len(windows) - 1)}
    for rank in range(2):
        sampler, shard = windows.sampler(count), bk.Shard(rank, 2)
        loader = bk.Loader(windows, 50, sampler=sampler, shard=shard, **options)
        loader.set_epoch(1)
        for batch in loader:
            for row in batch.indices[batch.valid].tolist():
                expected.get(row, []).append((batch.step, rank))
    for row, pairs in expected.items():
        assert sorted(zip(*loader.find([row], 1))) == (sorted(pairs) or [(-1, -1)])
    with pytest.raises(ValueError, match="one index at a time"):
        loader.find([500, 3], 1)


def test_a_sampler_of_other_windows_is_refused():
    with pytest.raises(bk.SourceError, match="the Windows that made the sampler"):
        list(bk.Loader(Windows(series_of(range(9)), 2, 1), sampler=uneven().sampler(5)))
