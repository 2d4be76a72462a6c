import numpy as np
import pandas as pd
import pytest
from gluonts import transform as gt
from gluonts.dataset.common import ListDataset
from gluonts.dataset.split import split
from gluonts.time_feature import time_features_from_frequency_str

import batchkit as bk
from batchkit.timeseries import Series, Windows

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")

PAST, FUTURE = 9, 4
SIX = ["h", "D", "B", "W", "M", "15min"]
OTHERS = ["Q", "Y", "10s", "2h", "3D", "W-MON", "2W", "2M"]
# A new year with a 53rd week, a leap day, another phase, a Saturday, and beyond nanoseconds.
STARTS = ["2020-12-28 22:30", "2024-02-27 21:45", "2020-12-31 23:35", "2021-01-02", "1650-06-01"]


def make_records(dimensions=(), ahead=0):
    rng = np.random.default_rng(0)
    records = []
    for number, (start, length) in enumerate(zip(STARTS, [60, 23, 7, 30, 14])):
        target = rng.normal(100, 30, (*dimensions, length))
        target[rng.random(target.shape) < 0.15] = np.nan
        records.append(
            {
                "item_id": f"item {number}",
                "start": start,
                "target": target,
                "feat_static_cat": [number, 7],
                "feat_static_real": rng.random(3),
                "feat_dynamic_real": rng.random((2, length + ahead)),
                "feat_dynamic_cat": rng.integers(0, 9, (1, length + ahead)),
                "past_feat_dynamic_real": rng.random((2, length)),
            }
        )
    return records


def by_gluonts(dataset, freq, sampler, *, lead_time=0, is_train=True):
    reach, features = FUTURE + lead_time, time_features_from_frequency_str(freq)
    chain = [
        gt.AsNumpyArray("feat_static_cat", 1, np.int64),
        gt.AsNumpyArray("feat_dynamic_cat", 2, np.int64),
        gt.RenameFields({"past_feat_dynamic_real": "known"}),
        gt.AddObservedValuesIndicator("target", "observed_values"),
        gt.AddTimeFeatures("start", "target", "time_feat", features, reach),
        gt.AddAgeFeature("target", "age", reach),
        gt.VstackFeatures("time_feat", ["time_feat", "age", "feat_dynamic_real"]),
        gt.InstanceSplitter(
            *("target", "is_pad", "start", "forecast_start", sampler, PAST, FUTURE, lead_time),
            time_series_fields=["time_feat", "observed_values", "feat_dynamic_cat", "known"],
        ),
        gt.RemoveFields(["start", "future_known"]),
        gt.RenameFields({"past_known": "past_feat_dynamic_real"}),
    ]
    return list(gt.Chain(chain)(iter(dataset), is_train))


def both(freq, dimensions=(), ahead=0):
    records = make_records(dimensions, ahead)
    return Series.from_records(records, freq), ListDataset(records, freq, not dimensions)


def assert_same(windows, instances, but=()):
    assert len(windows) == len(instances)
    (batch,) = bk.Loader(windows, len(windows))
    ids, starts = windows.locate(batch.indices)
    assert ids == [instance["item_id"] for instance in instances]
    assert list(starts) == [instance["forecast_start"] for instance in instances]
    assert set(batch) == set(instances[0]) - {"item_id", "forecast_start"}
    for name in set(batch) - set(but):
        wanted = np.stack([instance[name] for instance in instances])
        assert (name, batch[name].dtype, batch[name].shape) == (name, wanted.dtype, wanted.shape)
        np.testing.assert_array_equal(batch[name], wanted, name)
    return batch


@pytest.mark.parametrize("freq", SIX + OTHERS)
@pytest.mark.parametrize(("dimensions", "lead_time", "min_past"), [((), 0, 0), ((3,), 2, 1)])
def test_every_training_window_equals_gluonts(freq, dimensions, lead_time, min_past):
    ours, theirs = both(freq, dimensions)
    every = gt.UniformSplitSampler(p=1, min_past=min_past, min_future=FUTURE + lead_time)
    windows = Windows(ours, PAST, FUTURE, lead_time=lead_time, min_past=min_past)
    assert_same(windows, by_gluonts(theirs, freq, every, lead_time=lead_time))


@pytest.mark.parametrize("freq", SIX)
def test_validation_windows_equal_gluonts(freq):
    ours, theirs = both(freq)
    windows = Windows(ours, PAST, FUTURE, mode="validation", min_past=0)
    assert_same(windows, by_gluonts(theirs, freq, gt.ValidationSplitSampler(min_future=FUTURE)))


@pytest.mark.parametrize("freq", SIX)
@pytest.mark.parametrize("lead_time", [0, 2])
def test_prediction_windows_equal_gluonts_but_for_a_masked_future(freq, lead_time):
    ours, theirs = both(freq, ahead=FUTURE + lead_time)
    windows = Windows(ours, PAST, FUTURE, mode="predict", min_past=0, lead_time=lead_time)
    wanted = by_gluonts(theirs, freq, gt.TestSplitSampler(), lead_time=lead_time, is_train=False)
    unknown = ["future_target", "future_observed_values"]
    batch = assert_same(windows, wanted, but=unknown)
    assert all(batch[name].tolist() == [[0] * FUTURE] * len(ours) for name in unknown)


@pytest.mark.parametrize("freq", SIX)
def test_backtest_windows_are_gluonts_test_instances(freq):
    records = [record for record in make_records() if len(record["target"]) > 20]
    _, template = split(ListDataset(records, freq), offset=-(FUTURE + 2 * 3))
    pairs = list(template.generate_instances(FUTURE, windows=3, distance=3))
    series = Series.from_records(records, freq)
    windows = Windows(series, PAST, FUTURE, mode="backtest", windows=3, stride=3)
    assert list(windows.locate(range(len(windows)))[1]) == [label["start"] for _, label in pairs]
    for window, (given, label) in zip(windows, pairs):
        assert window["past_target"].tolist() == np.nan_to_num(given["target"][-PAST:]).tolist()
        assert window["future_target"].tolist() == np.nan_to_num(label["target"]).tolist()


@pytest.mark.main_env
@pytest.mark.parametrize("freq", SIX)
def test_plain_series_give_the_batch_of_deepars_own_chain(freq):
    from gluonts.torch import DeepAREstimator

    records = [
        {key: each[key] for key in ("item_id", "start", "target")} for each in make_records()
    ]
    every = gt.UniformSplitSampler(p=1, min_future=FUTURE)
    estimator = DeepAREstimator(freq, FUTURE, train_sampler=every)
    module = estimator.create_lightning_module()
    chain = estimator.create_transformation() + estimator._create_instance_splitter(
        module, "training"
    )
    instances = list((chain + gt.RemoveFields(["start"]))(ListDataset(records, freq), True))
    series = Series.from_records(records, freq)
    assert_same(Windows(series, module.model._past_length, FUTURE, min_past=0), instances)


def test_series_serve_as_a_gluonts_dataset():
    ours, theirs = both("h")
    last = gt.ValidationSplitSampler(min_future=FUTURE)
    np.testing.assert_equal(by_gluonts(ours, "h", last), by_gluonts(theirs, "h", last))
    assert ours[0]["start"] == pd.Period("2020-12-28 22:00", "h")
