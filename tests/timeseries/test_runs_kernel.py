"""Frames that are sorted and checked by runs, against the same done row by row."""

import numpy as np
import pandas as pd
import pytest

from batchkit.timeseries import Series, Windows, _codes, _runs


@pytest.mark.parametrize("distinct", [1, 1024, 1025, 300_000])
def test_integers_are_numbered_as_pandas_numbers_them(distinct):
    values = np.random.default_rng(0).permutation(2 * distinct) // 2 * 3_600_000_000 - 2**62
    (codes, found), wanted = _codes.factorize(values[::-1]), pd.factorize(values[::-1])
    assert np.array_equal(codes, wanted[0])
    assert np.array_equal(found, wanted[1])


@pytest.mark.parametrize("limit", [16, 2**20, 2**58])
@pytest.mark.parametrize("repeats", [False, True])
def test_rows_are_sorted_stably_however_many_times_there_are(limit, repeats):
    items, codes = np.divmod(np.random.default_rng(0).choice(128, 100, replace=repeats), 16)
    codes *= limit // 16
    order, found, rows = _codes.sort_rows(items, codes, limit)
    assert np.array_equal(order, np.lexsort((codes, items)))
    assert np.array_equal(found, codes[order])
    assert np.array_equal(rows, np.bincount(items))


@pytest.mark.parametrize("count", [1, 127, 128, 700])
@pytest.mark.parametrize("shuffled", [False, True])
def test_links_say_what_the_rows_would(count, shuffled):
    rng = np.random.default_rng(count)
    items, codes = np.nonzero(rng.random((9, count)) < np.linspace(0.01, 1, 9)[:, None])
    order = rng.permutation(len(items)) if shuffled else np.arange(len(items))
    runs, positions = _runs.Runs(items[order], codes[order], count), np.arange(count) ** 2
    gaps = np.where(np.diff(items, prepend=-1), -1, np.diff(positions[codes], prepend=0))
    links = runs.gaps(positions)
    assert np.array_equal(order[runs.order], np.arange(len(items)))
    assert np.array_equal(runs.by_row(links, -1), gaps)
    assert sorted(links.repeat(runs.weights)) == sorted(gaps[gaps > 0])
    for gap in 1, 4, 101:
        assert set(runs.series[runs.have(links == gap)]) == set(items[gaps == gap])


def test_changing_the_frame_changes_no_series_made_of_it():
    times, target = np.arange(4).astype("M8[D]").astype("M8[ns]"), np.float32([1, np.nan, 3, 4])
    frame = pd.DataFrame({"time": times, "target": target}, copy=False)
    windows = Windows(Series.from_dataframe(frame, timestamp="time"), 2, 2)
    before = windows.to_dataframe([0], [[0, 0]])
    assert np.isnan(target[1])
    times[:], target[:] = times[0], 0
    assert windows[0]["future_target"].tolist() == [3, 4]
    assert windows.to_dataframe([0], [[0, 0]]).equals(before)
