import contextlib
import threading

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from batchkit.timeseries import _cut, _kernel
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
    assert _cut.cut is _kernel.cut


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
