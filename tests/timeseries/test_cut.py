import contextlib
import threading

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from batchkit.timeseries import _cut, _kernel, _scaling
from tests.support import run_python


@st.composite
def cases(draw):
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    dtype = draw(st.sampled_from([np.float32, np.float64, np.int64]))
    series, windows, steps = (
        draw(st.integers(1, 4)),
        draw(st.integers(0, 6)),
        draw(st.integers(1, 13)),
    )
    tracks = []
    for width in draw(st.lists(st.integers(0, 8), min_size=1, max_size=3)):
        rows = draw(st.integers(0, 30))
        firsts = rng.integers(0, rows + 1, series)
        table = rng.integers(1, 1000, (rows, width)).astype(dtype)
        tracks.append(_cut.Track(table, firsts, rng.integers(0, rows - firsts + 1)))
    out = np.full((windows, steps, sum(track.table.shape[1] for track in tracks)), -1, dtype)
    places = rng.integers(0, series, windows), rng.integers(0, 25, windows)
    return tuple(tracks), *places, draw(st.integers(-15, 5)), out


@given(cases())
@settings(max_examples=300)
def test_kernel_and_numpy_cut_the_same_as_a_plain_loop(case):
    tracks, items, points, offset, out = case
    wanted = [
        [
            [
                value if 0 <= step < lengths[item] else 0
                for table, firsts, lengths in tracks
                for value in (
                    table[firsts[item] + step]
                    if 0 <= step < lengths[item]
                    else range(table.shape[1])
                )
            ]
            for step in range(point + offset, point + offset + out.shape[1])
        ]
        for item, point in zip(items, points)
    ]
    for cut in (_kernel.cut, _cut.with_numpy):
        filled = out.copy()
        cut(tracks, items, points, offset, filled)
        assert filled.tolist() == wanted


@pytest.mark.parametrize(
    "wrong",
    [
        {"items": np.array([1])},
        {"items": np.array([-1])},
        {"items": np.array([0, 0])},
        {"items": np.array([0], np.int32)},
        {"points": np.array([2**63 - 1])},
        {"firsts": np.array([-1])},
        {"firsts": np.array([2])},
        {"lengths": np.array([2**63 - 1])},
        {"lengths": np.array([], np.int64)},
        {"table": np.ones((5, 2))},
        {"table": np.ones((10, 1))[::2]},
        {"table": np.ones((5, 1), np.float32)},
        {"out": np.broadcast_to(np.zeros((1, 3, 1)), (1, 3, 1))},
    ],
    ids=str,
)
def test_kernel_refuses_whatever_would_reach_outside_an_array(wrong):
    def cut(table, firsts, lengths, items, points, out):
        _kernel.cut(((table, firsts, lengths),), items, points, 0, out)

    zero = np.array([0])
    right = {"table": np.ones((5, 1)), "firsts": zero, "lengths": np.array([4]), "items": zero}
    right |= {"points": zero, "out": np.zeros((1, 3, 1))}
    cut(**right)
    with pytest.raises((IndexError, TypeError, ValueError)):
        cut(**right | wrong)


def test_windows_use_the_kernel():
    assert (_cut.cut, _cut.cut_stored) == (_kernel.cut, _kernel.cut_stored)
    assert _scaling.measure is _kernel.measure


def test_windows_need_neither_the_kernel_nor_gluonts_and_pandas_is_imported_late():
    run_python(
        """
        import sys
        sys.modules["batchkit.timeseries._kernel"] = sys.modules["gluonts"] = None
        import batchkit as bk
        assert bk.timeseries.__all__ == ["Series", "Windows"] and "pandas" not in sys.modules
        series = bk.timeseries.Series.from_records([{"start": "2031", "target": [1, 2, 3]}], "Y")
        (batch,) = bk.Loader(bk.timeseries.Windows(series, 2, 1, min_past=1), 2)
        assert batch["past_target"].tolist() == [[0, 1], [1, 2]]
        """
    )


class Subarray(np.ndarray):
    pass


@pytest.mark.parametrize("at", range(6))
def test_kernel_takes_subclasses_and_refuses_other_layouts(at):
    def cut(change):
        arrays = [np.arange(6.0).reshape(6, 1), np.array([0, 3]), np.array([3, 3])]
        arrays += [np.array([1, 0]), np.array([1, -1]), np.ones((2, 2, 1))]
        arrays[at] = change(arrays[at])
        _kernel.cut((tuple(arrays[:3]),), *arrays[3:5], 0, arrays[5])
        return arrays[5].ravel().tolist()

    assert cut(lambda array: array.view(Subarray)) == [4, 5, 0, 0]
    for change in (
        lambda array: array.astype(array.dtype.newbyteorder()),
        lambda array: array[::-1],
        lambda array: array[:0],
        lambda array: np.ndarray(array.shape, array.dtype, bytearray(array.nbytes + 1), 1),
    ):
        with pytest.raises((IndexError, TypeError, ValueError)):
            cut(change)


def test_positions_that_another_thread_changes_never_lead_outside_the_table():
    table, firsts, lengths = np.ones((512, 1)), np.array([0]), np.array([512])
    items, points, out = np.zeros(512, "i8"), np.zeros(512, "i8"), np.zeros((512, 512, 1))
    done = threading.Event()

    def meddle():
        while not done.is_set():
            for array in firsts, lengths, items, points:
                array += 600
                array -= 600

    thread = threading.Thread(target=meddle)
    thread.start()
    try:
        for _ in range(20):
            with contextlib.suppress(IndexError):
                _kernel.cut(((table, firsts, lengths),), items, points, 0, out)
    finally:
        done.set()
        thread.join()
    assert ((out == 0) | (out == 1)).all()


@pytest.mark.parametrize("seed", range(40))
def test_kernel_and_numpy_scale_and_lag_to_the_same_bytes(seed):
    rng = np.random.default_rng(seed)
    dtype, standard = [np.float32, np.float64][seed % 2], seed % 4 > 1
    windows, steps, width = 9, rng.integers(1, 70), rng.integers(1, 4)
    observed = (rng.random((windows, steps, width)) < rng.random((windows, 1, 1))).astype(dtype)
    values = rng.normal(5, 1, observed.shape) * 10.0 ** rng.integers(-30, 30, (windows, 1, 1))
    values[0, 0], values[1], observed[2] = np.inf, 0.1, 0
    values, starts = np.where(observed, values, 0).astype(dtype), rng.integers(0, steps // 2 + 1, 3)

    def run(measure, rescale, lag):
        scaled, (loc, scale) = values.copy(), np.empty((2, windows, width), dtype)
        lags = np.empty((windows, steps // 2, 3, width), dtype)
        measure(scaled, observed, standard, loc, scale)
        rescale(scaled, observed, loc, scale)
        lag(scaled, starts, lags)
        return [each.tobytes() for each in (loc, scale, scaled, lags)]

    slow = _scaling.measure_with_numpy, _scaling.rescale_with_numpy, _scaling.lag_with_numpy
    assert run(_kernel.measure, _kernel.rescale, _kernel.lag) == run(*slow)


@pytest.mark.parametrize("stored", ["f4", "f8", "i4", "i8"])
@pytest.mark.parametrize("form", [_cut.AS_STORED, _cut.ZEROED, _cut.OBSERVED])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_kernel_and_numpy_read_the_same_from_stored_pieces(stored, form, dtype):
    rng = np.random.default_rng(0)
    values = rng.normal(0, 100, (2, 60)).astype(stored)
    values[:, ::7] = np.nan if stored[0] == "f" else 0
    bits = rng.integers(0, 256, 8, np.uint8)
    pieces = _cut.Piece(values[0], None, 0), _cut.Piece(values[1], bits, 3)
    places = np.array([[0, 2, 20, 17], [1, 0, 5, 5], [1, 10, 25, 25], [0, 60, 0, 0]])
    arguments = pieces, places, rng.integers(0, 4, 50), rng.integers(0, 30, 50), -9, form
    fast, slow = np.full((2, 50, 12, 3), -1, dtype)
    assert _kernel.cut_stored(*arguments, fast[:, :, 1:])
    _cut.stored_with_numpy(*arguments, slow[:, :, 1:])
    np.testing.assert_array_equal(fast, slow)


@pytest.mark.parametrize(
    "place",
    [[1, 0, 4, 4], [-1, 0, 4, 4], [0, -1, 4, 4], [0, 2, 4, 4], [0, 0, 4, 5], [0, 0, 2**62, 1]],
)
def test_kernel_refuses_a_place_outside_its_piece(place):
    zero, pieces = np.array([0]), (_cut.Piece(np.ones(9), None, 0),)
    with pytest.raises(IndexError):
        _kernel.cut_stored(pieces, np.array([place]), zero, zero, 0, 0, np.empty((1, 3, 2)))


def test_kernel_refuses_bits_scales_and_lags_that_do_not_fit():
    zero, values, row = np.array([0]), np.ones((2, 3, 1)), np.ones((2, 1))
    short = (_cut.Piece(np.ones(9), np.ones(1, np.uint8), 0),)
    for call in (
        lambda: _kernel.cut_stored(short, np.array([[0, 0, 9, 9]]), zero, zero, 0, 0, values[:1]),
        lambda: _kernel.measure(values, values[:1], True, row, row),
        lambda: _kernel.measure(values, values, True, row[:1], row),
        lambda: _kernel.rescale(values, values, row, row.astype("f4")),
        lambda: _kernel.lag(values, np.array([2]), np.ones((2, 2, 1, 1))),
        lambda: _kernel.lag(values, np.array([-1]), np.ones((2, 2, 1, 1))),
    ):
        with pytest.raises((IndexError, ValueError)):
            call()
