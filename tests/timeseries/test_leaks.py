"""Training, evaluation and prediction that would not agree with each other are refused."""

import pickle

import numpy as np
import pandas as pd
import pytest

import batchkit as bk
from batchkit.timeseries import Series, Windows


def records(first=0, stop=60, base=0):
    start = pd.Timestamp("2031-01-01") + pd.Timedelta(days=first)
    return [
        {"item_id": name, "start": start, "target": np.arange(first, stop) + base + 100.0 * number}
        for number, name in enumerate(["leaky", "other"])
    ]


def series_of(**options):
    return Series.from_records(records(**options), "D")


def targets(windows):
    return {value for window in windows for value in window["future_target"].tolist()}


def leak(holdout):
    return pytest.raises(bk.SourceError, match=rf"(?s)series 'leaky' .*holdout={holdout}, or")


@pytest.mark.parametrize(
    ("options", "holdout"),
    [
        ({"mode": "validation"}, 7),
        ({"mode": "validation", "holdout": 5, "min_observed": 1}, 12),
        ({"mode": "backtest", "windows": 3}, 21),
        ({"mode": "predict", "holdout": "2031-02-20"}, 10),
    ],
    ids=str,
)
def test_training_on_what_is_evaluated_is_refused_in_either_order(options, holdout):
    series = series_of()
    Windows(series, 14, 7)
    with leak(holdout):
        Windows(series, 14, 7, **options)
    training = Windows(series, 14, 7, holdout=holdout)
    evaluation = Windows(series, 14, 7, **options)
    assert not targets(training) & targets(evaluation)
    del evaluation
    with leak(holdout):
        Windows(series, 14, 7)
    assert len(Windows(series, 14, 7, holdout=0)) == 80


def test_training_windows_that_are_still_there_count_after_others_have_named_a_holdout():
    series = series_of()
    training = Windows(series, 14, 7)
    Windows(series, 14, 7, holdout=7)
    with leak(7):
        Windows(series, 14, 7, mode="validation")
    assert len(pickle.loads(pickle.dumps(training))) == len(training)


def test_the_same_data_is_recognised_in_another_series_and_the_advice_needs_no_restart():
    first = series_of(stop=55)
    Windows(first, 14, 7)
    for again in (series_of(), series_of(first=30), series_of().select(["leaky"])):
        with leak(2):
            Windows(again, 14, 7, mode="validation")
    Windows(series_of(stop=55), 14, 7, holdout=2)
    Windows(series_of(), 14, 7, mode="validation")


@pytest.mark.main_env("pyarrow")
def test_files_are_recognised_as_the_data_in_memory(tmp_path):
    pd.DataFrame(records()).to_feather(tmp_path / "data.arrow", compression="uncompressed")
    training = Windows(Series.load(tmp_path, "D", mmap=True), 14, 7)
    with leak(7):
        Windows(Series.from_records(records(), "D", dtype="float64"), 14, 7, mode="validation")
    del training


def test_windows_that_share_no_evaluated_step_need_no_holdout():
    whole, earlier = series_of(), series_of(stop=53)
    kept = [Windows(earlier, 14, 7), Windows(whole, 14, 7, stride=32)]
    kept += [Windows(whole, 14, 7, mode=mode) for mode in ("validation", "predict")]
    kept += [Windows(series_of(base=0.5), 14, 7), Windows(series_of(base=0.25), 14, 7)]
    split = series_of(base=0.75)
    kept += [Windows(split.select(["leaky"]), 14, 7)]
    kept += [Windows(split.select(["other"]), 14, 7, mode="validation")]


def test_series_that_merely_end_alike_are_not_the_same():
    one, other = (Series.from_records([{"target": [first] + [0] * 99}], 1) for first in (1, 2))
    Windows(one, 14, 7)
    Windows(other, 14, 7, mode="validation")


@pytest.mark.parametrize(
    "labels", [["b", "c", "b"], [1, None, 1]], ids=["text", "codes with a gap"]
)
def test_prediction_needs_the_codes_of_training(labels):
    def made(**options):
        frame = pd.DataFrame({"target": [1, 2, 3], "kind": labels})
        return Series.from_dataframe(frame, feat_dynamic_cat="kind", future_length=1, **options)

    series = made()
    for untrained in (series, series.select(series.item_ids)):
        with pytest.raises(bk.SourceError, match=r"(?s)column 'kind'.*categories="):
            Windows(untrained, 1, 1, mode="predict")
    Windows(made(categories=series.categories), 1, 1, mode="predict")
    Windows(series, 1, 1)
    for trained in (series, series.select(series.item_ids), pickle.loads(pickle.dumps(series))):
        assert len(Windows(trained, 1, 1, mode="predict")) == 1


@pytest.mark.parametrize(
    ("mode", "dtype"), [("validation", object), ("backtest", "category"), ("predict", "category")]
)
def test_evaluation_needs_the_codes_that_training_has(mode, dtype):
    def made(shops, **options):
        frame = pd.DataFrame({"item_id": sorted(shops * 3), "target": 1.0})
        frame[mode] = frame["item_id"].astype(dtype)
        return Series.from_dataframe(frame, feat_static_cat=mode, **options)

    training = Windows(made("abc"), 1, 1, holdout=1)
    with pytest.raises(bk.SourceError, match=r"(?s)'b' .* code 0, .* have 1.*categories="):
        Windows(made("bc"), 1, 1, mode=mode)
    agreeing = made("bc", categories=made("abc").categories)
    assert Windows(agreeing, 1, 1, mode=mode)[-1]["feat_static_cat"] == 2
    Windows(made("ab"), 1, 1, mode=mode)
    Windows(made("bc", categories=made("bc").categories), 1, 1, mode=mode)
    other_model = Windows(made("bc"), 1, 1, holdout=1)
    Windows(made("bc"), 1, 1, mode=mode)
    del training, other_model


def test_no_holdout_is_advised_that_would_leave_nothing_to_train_on():
    series = series_of(base=0.125)
    Windows(series, 14, 7)
    with pytest.raises(bk.SourceError, match="windows=1"):
        Windows(series, 14, 7, mode="backtest")
