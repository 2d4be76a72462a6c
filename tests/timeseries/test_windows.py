import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import batchkit as bk
from batchkit.timeseries import Series, Windows
from tests.support import everything, plain


def counting(*lengths, **fields):
    """Step t of series i has the value 1000 i + t + 1."""
    records = [
        {"item_id": "abcdef"[i], "start": "2031-01-01", "target": 1000 * i + np.arange(n) + 1}
        for i, n in enumerate(lengths)
    ]
    return Series.from_records([record | fields for record in records], "D")


def column(windows, name="future_target"):
    return [window[name].tolist() for window in windows]


@given(
    st.lists(st.integers(0, 25), max_size=4),
    *[st.integers(1, 5)] * 3,
    *[st.integers(0, 4)] * 3,
    st.sampled_from(["train", "backtest"]),
)
def test_every_valid_split_is_one_row(
    lengths, past, future, stride, lead_time, min_past, holdout, mode
):
    lengths = [*lengths, 20]
    options = {"stride": stride, "lead_time": lead_time, "min_past": min_past, "holdout": holdout}
    windows = Windows(counting(*lengths), past, future, mode=mode, **options)
    splits = []
    for i, length in enumerate(lengths):
        valid = range(min_past, length - holdout - lead_time - future + 1)
        splits += [(i, t) for t in (valid[::stride] if mode == "train" else valid[::-stride][::-1])]
    (batch,) = bk.Loader(windows, len(windows))
    assert batch["past_target"].tolist() == [
        [1000 * i + step + 1 if step >= 0 else 0 for step in range(t - past, t)] for i, t in splits
    ]
    assert batch["future_target"].tolist() == [
        [1000 * i + t + lead_time + step + 1 for step in range(future)] for i, t in splits
    ]
    assert (batch["past_is_pad"] == (batch["past_target"] == 0)).all()
    assert (batch["past_observed_values"] == 1 - batch["past_is_pad"]).all()
    ids, starts = windows.locate(batch.indices)
    assert ids == ["abcdef"[i] for i, _ in splits]
    assert list(starts) == [pd.Period("2031-01-01", "D") + t + lead_time for _, t in splits]
    assert plain(bk.batchify(list(windows))) == plain(batch)


def test_modes_choose_their_splits():
    series = counting(9)
    assert column(Windows(series, 4, 2, holdout=2)) == [[5, 6], [6, 7]]
    assert column(Windows(series, 4, 2, mode="validation")) == [[8, 9]]
    assert column(Windows(series, 4, 2, mode="validation", lead_time=2), "past_target") == [
        [2, 3, 4, 5]
    ]
    assert column(Windows(series, 2, 2, mode="backtest")) == [[4, 5], [6, 7], [8, 9]]
    assert column(Windows(series, 2, 2, mode="backtest", windows=2)) == [[6, 7], [8, 9]]
    assert column(Windows(series, 2, 2, mode="predict"), "past_target") == [[8, 9]]


def test_prediction_before_a_holdout_hides_its_values_but_not_its_features():
    series = counting(5, feat_dynamic_real=[[10, 20, 30, 40, 50]])
    (window,) = Windows(series, 2, 2, mode="predict", holdout=2)
    assert window["past_target"].tolist() == [2, 3]
    assert window["future_target"].tolist() == window["future_observed_values"].tolist() == [0, 0]
    assert window["future_time_feat"][:, -1].tolist() == [40, 50]


def test_a_series_too_short_for_any_window_gives_its_length_and_the_need():
    with pytest.raises(bk.SourceError, match=r"(?s)'a' has 5 points, but 12 are needed.*min_past"):
        Windows(counting(5), 8, 4)


def test_a_short_series_is_padded_to_be_evaluated_and_the_long_ones_keep_their_windows():
    series = counting(12, 5)
    padded = Windows(series, 6, 2, mode="validation")[1]
    assert padded["past_target"].tolist() == [0, 0, 0, 1001, 1002, 1003]
    assert padded["past_is_pad"].tolist() == [1, 1, 1, 0, 0, 0]
    long, short = [[7, 8], [9, 10], [11, 12]], [[1002, 1003], [1004, 1005]]
    assert column(Windows(series, 6, 2, mode="backtest")) == long + short[1:]
    assert column(Windows(series, 6, 2, mode="backtest", windows=3)) == long + short
    assert column(Windows(series, 6, 2, mode="backtest", min_past=6)) == long
    assert Windows(series, 6, 2, mode="predict")[1]["past_is_pad"].tolist() == [1, 0, 0, 0, 0, 0]
    with pytest.raises(bk.SourceError, match="'b' has 5 points, but 6 are needed"):
        Windows(series, 6, 2, mode="predict", min_past=6)


def test_a_series_that_cannot_be_evaluated_is_left_out_only_if_min_past_says_so():
    with pytest.raises(bk.SourceError, match=r"(?s)'b' has 3 points, but 4 .* with min_past=0"):
        Windows(counting(13, 3), 8, 4, mode="validation")
    assert len(Windows(counting(13, 3), 8, 4, mode="validation", min_past=0)) == 1


def test_training_that_would_miss_most_series_must_name_min_past():
    assert len(Windows(counting(13, 5), 8, 4)) == 2
    with pytest.raises(bk.SourceError, match=r"(?s)2 of the 3 series.*min_past=0 .* min_past=8"):
        Windows(counting(13, 5, 4), 8, 4)
    assert [len(Windows(counting(13, 5, 4), 8, 4, min_past=n)) for n in (0, 8)] == [13, 2]


@pytest.mark.parametrize(("mode", "steps"), [("predict", 6), ("predict", 8), ("train", 7)])
def test_features_that_stop_within_the_forecast_are_refused(mode, steps):
    series = counting(6, feat_dynamic_real=np.ones((1, steps)))
    with pytest.raises(bk.SourceError, match=f"'a' has 6 points and {steps} steps of .* needs 9"):
        Windows(series, 2, 2, lead_time=1, mode=mode)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mode": "test"}, "mode must be one of"),
        ({"mode": "predict", "stride": 2}, "takes no stride"),
        ({"windows": 2}, "is for mode='backtest'"),
        ({"stride": 0}, "stride must be at least 1"),
        ({"lead_time": -1}, "lead_time must be at least 0"),
        ({"min_past": 1.5}, "min_past must be an integer"),
    ],
)
def test_senseless_arguments_are_refused(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Windows(counting(9), 2, 2, **options)


def test_rows_that_do_not_exist_are_refused():
    windows = Windows(counting(5), 2, 2)
    assert windows[-1]["future_target"].tolist() == [4, 5]
    with pytest.raises(IndexError):
        windows[2]
    with pytest.raises(bk.SourceError, match="row -1"):
        windows.locate([0, -1])
    assert [len(part) for part in windows.locate([])] == [0, 0]


def test_every_backend_gets_the_same_batch_and_can_locate_its_index_field(backend):
    windows = Windows(counting(6, 5), 3, 1)
    options = {"batch_size": 3, "index_field": "row"}
    batches = list(bk.Loader(windows, backend=backend, **options))
    assert plain(batches) == plain(list(bk.Loader(windows, **options)))
    assert windows.locate(batches[1]["row"])[0] == ["b", "b"]


@pytest.mark.parametrize(
    "pool",
    [None, bk.Threads(), bk.Processes(start_method="spawn")],
    ids=["default", "threads", "fresh"],
)
def test_workers_give_the_same_stream(pool):
    windows = Windows(counting(40, 30, 9), 8, 3, min_past=2)
    options = {"batch_size": 8, "shuffle": True, "pad_last": True, "index_field": "row"}
    with bk.Loader(windows, num_workers=2, pool=pool, **options) as loader:
        found = list(map(everything, loader))
    assert found == list(map(everything, bk.Loader(windows, **options)))
    last, rows, valid, *_ = found[-1]
    assert last["row"] == [row if real else -1 for row, real in zip(rows, valid)]
    assert not all(valid)
    assert last["past_target"] == [windows[row]["past_target"].tolist() for row in rows]


@pytest.mark.parametrize(
    "fields",
    [
        {"past_time_feat": bk.Drop(), "feat_static_cat": bk.Drop()},
        {"past_target": bk.Stack(np.float16), "past_is_pad": bk.Drop()},
        {"future_target": bk.Pad(-1, length=5, mask="mask"), "past_target": bk.Ragged("offsets")},
        {"past_target": lambda values: np.sum(values, axis=1)},
    ],
)
def test_field_rules_apply_as_they_do_to_a_list_of_the_windows(fields):
    windows = Windows(counting(9, 8), 3, 2)
    (ours,), (wanted,) = (bk.Loader(rows, 16, fields=fields) for rows in (windows, list(windows)))
    assert plain(ours) == plain(wanted) != plain(bk.batchify(list(windows)))
    assert [value.dtype for value in ours.values()] == [value.dtype for value in wanted.values()]


def test_a_rule_for_no_field_is_an_error():
    with pytest.raises(bk.CollateError, match="past_target"):
        list(bk.Loader(Windows(counting(9), 3, 2), 4, fields={"target": bk.Drop()}))


def test_changing_a_window_or_a_batch_never_changes_the_series():
    def double(window):
        window["past_target"] *= 2
        return window

    windows = Windows(counting(4), 2, 1)
    for _ in range(2):
        (batch,) = bk.Loader(windows, 2, transform=double)
        assert batch["past_target"].tolist() == [[2, 4], [4, 6]]
        for value in next(iter(bk.Loader(windows, 2))).values():
            value += 1


def test_a_subclass_that_changes_rows_is_not_gathered_past():
    class Futures(Windows):
        def __getitem__(self, row):
            return {"y": super().__getitem__(row)["future_target"]}

    assert plain(list(bk.Loader(Futures(counting(4), 2, 1), 2))) == [{"y": [[3], [4]]}]


def test_a_state_resumes_on_equal_windows_and_on_no_others():
    def loader(series=None, **options):
        return bk.Loader(Windows(series or counting(30, 20), 4, 2, **options), 5, shuffle=True)

    first = loader()
    batches = iter(first)
    next(batches)
    state = first.state_dict()
    second = loader()
    second.load_state_dict(state)
    assert list(map(everything, second)) == list(map(everything, batches))
    for other in (loader(counting(20, 30)), loader(lead_time=1, min_past=3)):
        with pytest.raises(bk.StateError):
            other.load_state_dict(state)


def test_memory_does_not_grow_with_the_number_of_windows():
    records = [{"start": "2031-01-01", "target": np.ones(5000)}] * 200
    series = Series.from_records(records, "h")
    tracemalloc.start()
    try:
        many = Windows(series, 500, 48)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert len(many) == 200 * 4453
    assert peak < len(many)
    few = Windows(series, 500, 48, stride=1000)
    assert abs(len(pickle.dumps(many)) - len(pickle.dumps(few))) < 100
