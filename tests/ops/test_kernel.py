import os

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from batchkit.ops import _host, _kernel, _steps, _threads
from tests.ops.reference import case
from tests.support import run_python


def both_passes(module, f, x, h0, dh, lengths, reverse, threads):
    h, df, dx, dh0 = (np.full_like(like, 7) for like in (f, f, x, h0))
    inputs, rows = (f, x, h0, lengths, reverse, h), f.shape[1]
    _threads.share(lambda *span: module.forward(*inputs, *span), rows, threads)
    _threads.share(lambda *span: module.backward(*inputs, dh, df, dx, dh0, *span), rows, threads)
    return h, df, dx, dh0


@settings(max_examples=150)
@given(
    st.tuples(st.integers(0, 9), st.integers(0, 6), st.integers(0, 70)),
    st.sampled_from(["float32", "float64"]),
    st.booleans(),
    st.integers(1, 4),
    st.integers(0, 1000),
)
def test_the_kernel_on_any_threads_equals_numpy_to_the_bit(shape, dtype, reverse, threads, seed):
    arrays = case(shape, dtype, seed)
    lengths = np.random.default_rng(seed).integers(0, shape[0] + 1, shape[1])
    compiled = both_passes(_kernel, *arrays, lengths, reverse, threads)
    plain = both_passes(_steps, *arrays, lengths, reverse, 1)
    assert [array.tobytes() for array in compiled] == [array.tobytes() for array in plain]


def test_the_kernel_is_the_one_in_use():
    assert (_host._forward, _host._backward) == (_kernel.forward, _kernel.backward)


@pytest.mark.parametrize(
    "change",
    [
        {"x": np.zeros((7, 4, 2), "f4")},
        {"x": np.zeros((7, 4, 3), "f8")},
        {"x": np.zeros((7, 4, 3), ">f4")},
        {"f": np.zeros((7, 4, 6), "f4")[..., ::2]},
        {"h0": None},
        {"h": np.frombuffer(bytes(7 * 4 * 3 * 4), "f4").reshape(7, 4, 3)},
        {"lengths": np.zeros(3, "i8")},
        {"lengths": np.zeros(4, "i4")},
        {"stop": 5},
    ],
)
def test_the_kernel_refuses_arrays_that_do_not_fit(change):
    f, x, h0, h = case()
    fitting = {"f": f, "x": x, "h0": h0, "lengths": np.full(4, 7), "h": h, "stop": 4}
    with pytest.raises(ValueError, match=r"strided|plain"):
        _kernel.forward(reverse=False, start=0, **fitting | change)


def test_threads_serve_large_arrays_and_forked_children_but_not_a_loaders_workers():
    program = """
        import atexit, multiprocessing, os, threading
        import numpy as np
        import batchkit as bk
        from batchkit.ops import _threads, forget_mult

        os.environ.pop("OMP_NUM_THREADS", None)
        f, x = np.random.default_rng(0).random((2, 128, 16, 1024), np.float32)
        def helpers():
            return sum(t.name.startswith("batchkit-ops") for t in threading.enumerate())
        def row(_):
            return {"last": forget_mult(f, x)[-1], "helpers": helpers()}

        forget_mult(f[:4], x[:4])
        (batch,) = bk.Loader([0], transform=row, num_workers=1, pool=bk.Threads())
        assert helpers() == 0
        last, several = batch["last"][0], _threads._cpus() > 1
        assert (row(0)["last"] == last).all() and bool(helpers()) == several

        with multiprocessing.get_context("fork").Pool(1) as pool:
            child = pool.apply_async(row, [0]).get(30)
        assert (child["last"] == last).all() and bool(child["helpers"]) == several
        pool = bk.Processes("fork")
        (batch,) = bk.Loader([0], transform=row, num_workers=1, pool=pool, timeout=30)
        assert (batch["last"] == last).all() and batch["helpers"] == 0
        atexit.register(lambda: print((row(0)["last"] == last).all()))
    """
    assert run_python(program).stdout == "True\n"


@pytest.mark.parametrize(("asked", "most"), [("1", 1), ("1,4", 1), ("", None), ("many", None)])
def test_omp_num_threads_limits_the_threads(monkeypatch, asked, most):
    monkeypatch.setitem(os.environ, "OMP_NUM_THREADS", asked)
    assert _threads.threads_for(1 << 40, 1) == (most or _threads._cpus())


class Subarray(np.ndarray):
    pass


@pytest.mark.parametrize("shape", [(7, 4, 3), (0, 4, 3), (7, 0, 3), (7, 4, 0)])
@pytest.mark.parametrize(
    "layout",
    [
        lambda array: array.view(Subarray),
        lambda array: array.astype(array.dtype.newbyteorder()),
        lambda array: np.stack([array, array], -1)[..., 0],
        lambda array: np.ndarray(array.shape, array.dtype, b"-" + array.tobytes(), 1),
    ],
)
def test_odd_layouts_give_what_plain_arrays_do(shape, layout):
    f, x, h0, dh = case(shape)
    arrays = [f, x, h0, np.full(shape[1], shape[0] // 2)]
    for run, more in (_host.forward, []), (_host.backward, [x, dh]):
        plain, odd = run(arrays + more, False), run(list(map(layout, arrays + more)), False)
        assert [array.tobytes() for array in odd] == [array.tobytes() for array in plain]


@pytest.mark.parametrize("reverse", [False, True])
def test_lengths_that_change_after_their_check_stay_inside_the_arrays(reverse):
    wild = np.array([-(2**63), -1, 8, 2**63 - 1])
    given, clipped = (both_passes(_kernel, *case(), n, reverse, 1) for n in (wild, wild.clip(0, 7)))
    assert [array.tobytes() for array in given] == [array.tobytes() for array in clipped]
